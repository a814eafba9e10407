"""A feeder as plain, immutable arrays. Names are lower case and units are physical."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import scipy.sparse


_NO_INDICES, _NO_VALUES = partial(np.zeros, 0, np.int64), partial(np.zeros, 0, np.complex128)


class _ReadOnly:
    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False


@dataclass(frozen=True, eq=False, repr=False)
class SwitchedMatrix(_ReadOnly):
    """A sparse matrix in siemens that follows the controls.

    M(state) = M(base) + Σ (w(state) − w(base)) · term, over the terms of each control.
    A term of order −1 or −2 has w = tap^order. One of order k ≥ 1 has w = 1 where status ≥ k, else 0.
    """

    shape: tuple[int, int]
    row: np.ndarray
    column: np.ndarray
    value: np.ndarray
    term_row: np.ndarray = field(default_factory=_NO_INDICES)
    term_column: np.ndarray = field(default_factory=_NO_INDICES)
    term_value: np.ndarray = field(default_factory=_NO_VALUES)
    term_control: np.ndarray = field(default_factory=_NO_INDICES)
    term_order: np.ndarray = field(default_factory=_NO_INDICES)

    def at_base(self) -> "scipy.sparse.csr_matrix":
        import scipy.sparse

        return scipy.sparse.csr_matrix((self.value, (self.row, self.column)), shape=self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Branches(_ReadOnly):
    """The two-terminal branches that share each device's power equally."""

    device: np.ndarray
    ends: np.ndarray  # (branches, 2) nodes; len(nodes) is the ground
    base_volts: np.ndarray
    law: np.ndarray  # a row of `laws`
    laws: np.ndarray  # see grid.laws


@dataclass(frozen=True, eq=False, repr=False)
class Sources(_ReadOnly):
    """Norton equivalents: the sources inject  scaled · source + fixed − admittance · V  amperes."""

    admittance: SwitchedMatrix
    scaled: np.ndarray  # (nodes,) from Vsources
    fixed: np.ndarray  # (nodes,) from Isources


@dataclass(frozen=True, eq=False, repr=False)
class Terminals(_ReadOnly):
    """The conductors of each line's and transformer's first terminal, such as line.650632.1."""

    names: tuple[str, ...]
    node: np.ndarray
    rated_amps: np.ndarray
    current: SwitchedMatrix  # (terminals, nodes): volts to the amperes that flow in


@dataclass(frozen=True, eq=False, repr=False)
class Buses(_ReadOnly):
    names: tuple[str, ...]
    of_node: np.ndarray
    coordinates: np.ndarray  # (buses, 2), NaN where the model has none
    links: np.ndarray  # (links, 2) buses that a closed element joins
    link_km: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Feeder(_ReadOnly):
    """A feeder with its controls settled at base load."""

    name: str
    script: str  # a built-in's name, or the path of an OpenDSS script
    nodes: tuple[str, ...]  # the order of every node axis
    base_volts: np.ndarray  # nominal, to ground
    voltages: np.ndarray  # the base case, as OpenDSS solves it
    energised: np.ndarray
    floating: np.ndarray  # nodes of a system that has no ground
    network: SwitchedMatrix
    buses: Buses
    terminals: Terminals
    sources: Sources
    ports: np.ndarray  # the nodes where a device or a source connects; the rest inject nothing
    devices: tuple[str, ...]
    nominal_power: np.ndarray  # kVA set points, consumption positive
    drawn_power: np.ndarray  # kVA in the base case, which the voltage moves off the set point
    branches: Branches
    controls: tuple[str, ...]  # the order of a state axis, such as tap:transformer.reg1
    state: np.ndarray  # the settled taps and statuses
    regulators: np.ndarray  # see grid.controls
    unmodelled: tuple[str, ...]  # elements that the native power flow does not reproduce

    def __repr__(self) -> str:
        return f"<Feeder {self.name}: {len(self.nodes):,} nodes, {len(self.devices):,} devices>"

    def portable(self) -> "Feeder":
        """For storing: without the folders of the machine that read it."""
        return replace(self, script=Path(self.script).name)

    def validate(self) -> None:
        """Checks the sizes and indices of a feeder that came from a file."""
        nodes, devices, terminals = len(self.nodes), len(self.devices), len(self.terminals.names)
        matrices = (
            (self.network, nodes),
            (self.sources.admittance, nodes),
            (self.terminals.current, terminals),
        )
        sizes = [
            *(
                (array, nodes)
                for array in (
                    self.base_volts,
                    self.voltages,
                    self.energised,
                    self.floating,
                    self.buses.of_node,
                )
            ),
            *((self.sources.scaled, nodes), (self.sources.fixed, nodes), (self.state, len(self.controls))),
            *((self.nominal_power, devices), (self.drawn_power, devices), (self.terminals.node, terminals)),
            *((self.terminals.rated_amps, terminals), (self.buses.link_km, len(self.buses.links))),
            *(
                (array, len(self.branches.ends))
                for array in (self.branches.device, self.branches.law, self.branches.base_volts)
            ),
            *((array, len(m.value)) for m, _ in matrices for array in (m.row, m.column)),
            *(
                (array, len(m.term_value))
                for m, _ in matrices
                for array in (m.term_row, m.term_column, m.term_control, m.term_order)
            ),
        ]
        ranges = [
            *((self.ports, nodes), (self.terminals.node, nodes), (self.buses.of_node, len(self.buses.names))),
            *(
                (self.branches.ends, nodes + 1),
                (self.branches.device, devices),
                (self.branches.law, len(self.branches.laws)),
            ),
            *((index, rows) for m, rows in matrices for index in (m.row, m.term_row)),
            *((index, nodes) for m, _ in matrices for index in (m.column, m.term_column)),
            *((m.term_control, len(self.controls)) for m, _ in matrices),
            (self.buses.links, len(self.buses.names)),
            (self.regulators[:, 0].astype(int), len(self.controls)),
            (self.regulators[:, 1:3].astype(int), nodes + 1),
        ]
        if (
            self.buses.coordinates.shape != (len(self.buses.names), 2)
            or self.branches.ends.shape[1:] != (2,)
            or any(array.shape != (size,) for array, size in sizes)
            or any(m.shape != (rows, nodes) for m, rows in matrices)
        ):
            raise ValueError("the feeder's arrays differ in size")
        if any(index.dtype.kind != "i" or ((index < 0) | (index >= limit)).any() for index, limit in ranges):
            raise ValueError("an index of the feeder is out of range")

    @cached_property
    def admittance(self) -> "scipy.sparse.csr_matrix":
        """Y in siemens: the network alone, without loads and sources."""
        return self.network.at_base()

    @cached_property
    def phase_nodes(self) -> np.ndarray:
        """A mask of the energised nodes that are not neutrals."""
        number = np.array([int(node.rsplit(".", 1)[1]) for node in self.nodes])
        per_unit = np.abs(self.voltages) / self.base_volts
        return self.energised & (per_unit > np.where(number <= 3, 0.2, 0.5))

    @cached_property
    def floating_pairs(self) -> np.ndarray:
        """(pairs, 2) nodes: the line-to-line voltages of the buses that have no ground."""
        position = {name: k for k, name in enumerate(self.nodes) if self.floating[k] and self.phase_nodes[k]}
        buses = dict.fromkeys(name.rsplit(".", 1)[0] for name in position)
        named = [(f"{bus}.{a}", f"{bus}.{b}") for bus in buses for a, b in ((1, 2), (2, 3), (3, 1))]
        pairs = [(position[a], position[b]) for a, b in named if a in position and b in position]
        return np.array(pairs, dtype=np.int64).reshape(-1, 2)

    @cached_property
    def source_nodes(self) -> np.ndarray:
        return np.flatnonzero((self.sources.scaled != 0) & self.phase_nodes)

    @cached_property
    def live_devices(self) -> np.ndarray:
        """A mask of the devices that a source reaches."""
        live = np.append(self.energised, False)[self.branches.ends].any(axis=1)
        return np.bincount(self.branches.device, live, len(self.devices)) > 0

    @cached_property
    def loads(self) -> np.ndarray:
        """A mask of the devices that are loads."""
        return np.array([name.startswith("load.") for name in self.devices], dtype=bool)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two reads of one electrical model, whatever its files look like."""
        digest = hashlib.sha256("\n".join(self.nodes + self.devices + self.controls).encode())
        strength = np.bincount(self.network.row, np.abs(self.network.value), len(self.nodes))
        for figures in (strength, np.abs(self.nominal_power), np.abs(self.sources.scaled), self.state):
            digest.update(figures.astype("<f4").tobytes())
        digest.update(self.branches.ends.astype("<i8").tobytes())
        return digest.hexdigest()[:16]
