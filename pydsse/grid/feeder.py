"""A feeder: its elements, and the immutable arrays compiled from them. Names are lower case and units physical."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pydsse.errors import FeederError, InputError, nearest, some_of
from pydsse.grid.controls import (
    CapacitorControl,
    Control,
    ControlTable,
    Regulator,
    Switchgear,
    control_named,
    control_table,
    state_of,
)
from pydsse.grid.devices import Branches, Sources, compile_sources
from pydsse.grid.elements import Elements
from pydsse.grid.gauges import Gauges, find_gauges
from pydsse.grid.matrices import GROUND, ReadOnly, SwitchedMatrix
from pydsse.grid.network import Buses, Terminals, compile_links, compile_network, currents_into
from pydsse.grid.service_points import ServicePoints, find_service_points
from pydsse.grid.supply import Supply, find_supply

if TYPE_CHECKING:
    import scipy.sparse


@dataclass(frozen=True)
class AbsentNode:
    """A node that only disabled elements touch. Elements number it after the feeder's own nodes."""

    bus: str
    phase: int
    base_volts: float


@dataclass(frozen=True, eq=False, repr=False)
class Feeder(ReadOnly):
    """A feeder with its controls settled at base load."""

    name: str
    script: str  # a built-in's name, or the path of an OpenDSS script; empty once an element was changed
    nodes: tuple[str, ...]  # the order of every node axis
    phase: (
        np.ndarray
    )  # each node's number at its bus: 1 to 3 are phases, or the legs of a split-phase service
    base_volts: np.ndarray  # nominal, to ground
    voltages: np.ndarray  # the base case, as OpenDSS solves it
    energised: np.ndarray
    floating: np.ndarray  # nodes of a system that has no ground
    absent_nodes: tuple[AbsentNode, ...]
    elements: Elements
    network: SwitchedMatrix
    buses: Buses
    terminals: Terminals
    sources: Sources
    ports: np.ndarray  # the nodes where a device or a source connects; the rest inject nothing
    devices: tuple[str, ...]
    device_kind: np.ndarray  # load, generator, pvsystem, storage, or another class of OpenDSS
    device_kva: np.ndarray  # the nameplate; NaN for a load
    nominal_power: np.ndarray  # kVA set points, consumption positive
    drawn_power: np.ndarray  # kVA in the base case, which the voltage moves off the set point
    branches: Branches
    controls: tuple[str, ...]  # the order of a state axis, such as tap:transformer.reg1
    controlled: tuple[Control, ...]  # the element and the winding of each
    state: np.ndarray  # the settled taps and statuses
    regulators: tuple[Regulator, ...]
    capacitor_controls: tuple[CapacitorControl, ...]
    switchgear: tuple[Switchgear, ...]
    unmodelled: tuple[str, ...]  # elements that the native power flow does not reproduce
    frequency: float = 60.0  # hertz. Format 1 did not keep it

    def __repr__(self) -> str:
        return f"<Feeder {self.name}: {len(self.nodes):,} nodes, {len(self.devices):,} devices>"

    def portable(self) -> "Feeder":
        """For storing: without the folders of the machine that read it."""
        return replace(self, script=Path(self.script).name)

    def with_controls(self, names: Iterable[str]) -> "Feeder":
        """Appends controls, such as status:line.x or tap:transformer.x, at the state that the script gave them.

        Returns this feeder if it has them all. Otherwise its controls, nodes, buses and terminals keep
        their indices, and a disabled element adds its own after them. Raises InputError for a name that
        fits no element, or a second control of one element.
        """
        known = set(self.controls)
        added = [name for name in dict.fromkeys(map(str.lower, names)) if name not in known]
        if not added:
            return self
        controls, controlled = [*self.controls], [*self.controlled]
        taken = {control.element: name for name, control in zip(controls, controlled, strict=True)}
        for name in added:
            if (control := control_named(self.elements, name)) is None:
                place = name.partition(":")[2]
                raise InputError(f"the feeder has no control {name}{nearest(place, self.elements.names)}")
            if (other := taken.setdefault(control.element, name)) != name:
                raise InputError(f"{name} and {other} are of one element, which can have only one control")
            controls.append(name)
            controlled.append(control)
        wider = replace(self, controls=tuple(controls), controlled=tuple(controlled)).recompiled()
        # The earlier controls act exactly as they did, even where the elements were recovered from matrices.
        network = wider.network.with_terms_of(self.network, len(self.controls))
        current = wider.terminals.current.with_terms_of(self.terminals.current, len(self.controls))
        return replace(wider, network=network, terminals=replace(wider.terminals, current=current))

    def recompiled(self) -> "Feeder":
        """With the network, terminals, links and state that follow from the elements. The base case stays."""
        feeder = self._with_nodes_in_use()
        elements = feeder.elements
        network, terminals = compile_network(elements, feeder.controlled, feeder.phase)
        links, link_km = compile_links(elements, feeder.buses.of_node)
        return replace(
            feeder,
            network=network,
            terminals=terminals,
            buses=replace(feeder.buses, links=links, link_km=link_km),
            state=state_of(elements, feeder.controlled),
        )

    def _with_nodes_in_use(self) -> "Feeder":
        """Appends, as dead nodes, the absent ones of elements that are now enabled or have a control."""
        elements, count = self.elements, len(self.nodes)
        in_use = elements.enabled.copy()
        in_use[[control.element for control in self.controlled]] = True
        touched = elements.node[in_use[elements.conductors[0]]]
        wanted = np.isin(count + np.arange(len(self.absent_nodes)), touched)
        if not wanted.any():
            return self
        order = np.argsort(~wanted, kind="stable")
        absent = [self.absent_nodes[k] for k in order]
        added, size = absent[: wanted.sum()], count + int(wanted.sum())
        renumbered = np.concatenate([np.arange(count), count + np.argsort(order), [GROUND]])
        buses = {name: k for k, name in enumerate(self.buses.names)}
        bus_of_added = [buses.setdefault(node.bus, len(buses)) for node in added]
        unplaced = np.full((len(buses) - len(self.buses.names), 2), np.nan)
        return replace(
            self,
            nodes=(*self.nodes, *(f"{node.bus}.{node.phase}" for node in added)),
            phase=np.append(self.phase, [node.phase for node in added]),
            base_volts=np.append(self.base_volts, [node.base_volts for node in added]),
            voltages=np.pad(self.voltages, (0, len(added))),
            energised=np.pad(self.energised, (0, len(added))),
            floating=np.pad(self.floating, (0, len(added))),
            absent_nodes=tuple(absent[len(added) :]),
            elements=replace(elements, node=renumbered[elements.node]),
            buses=replace(
                self.buses,
                names=tuple(buses),
                of_node=np.append(self.buses.of_node, bus_of_added),
                coordinates=np.vstack([self.buses.coordinates, unplaced]),
            ),
            sources=compile_sources(self.sources.each, size),
            branches=replace(
                self.branches, ends=np.where(self.branches.ends == count, size, self.branches.ends)
            ),
        )

    def currents_into(
        self, element: int | str, terminal: int, nodes: Iterable[int] | None = None
    ) -> SwitchedMatrix:
        """From the volts of all nodes to the amperes that flow into an element's terminal, counted from 1.

        It has a row for each of `nodes`, by default those of the terminal's phases.
        """
        index = self.elements.index(element)
        if nodes is None:
            nodes = self.elements[index].nodes[terminal - 1, : self.elements.phases[index]]
        return currents_into(self.elements, self.controlled, index, terminal, list(nodes), len(self.nodes))

    def sensed_currents(self, regulator: Regulator) -> SwitchedMatrix:
        """The currents into a regulator's sensing winding, with a row for each pair of its `ends`."""
        return self.currents_into(regulator.element, regulator.winding, [pair[0] for pair in regulator.ends])

    def require_estimable(self) -> None:
        """Raises FeederError if a part of the script is neither in the network nor a device with P and Q."""
        if strangers := [name for name in self.unmodelled if name not in self.devices]:
            raise FeederError(
                f"the estimator does not model {some_of(strangers)} of {self.name}; in the script, disable such an "
                "element or put a Load, Generator or Line in its place, and ground such a system with a finite X0 "
                "on its source or with a Reactor"
            )

    @cached_property
    def admittance(self) -> "scipy.sparse.csr_matrix":
        """Y in siemens: the network alone, without loads and sources."""
        return self.network.at_base()

    @property
    def relays(self) -> tuple[Regulator | CapacitorControl, ...]:
        """All that moves a tap or a capacitor of its own accord."""
        return (*self.regulators, *self.capacitor_controls)

    @cached_property
    def node_index(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.nodes)}

    @cached_property
    def control_table(self) -> ControlTable:
        """Each control's kind, its range, and what moves it."""
        return control_table(
            self.elements, self.controlled, self.regulators, self.capacitor_controls, self.switchgear
        )

    @cached_property
    def service_points(self) -> ServicePoints:
        """Each device's meter and service transformer."""
        return find_service_points(self.elements, self.branches, self.phase, len(self.devices))

    @cached_property
    def phase_nodes(self) -> np.ndarray:
        """A mask of the energised nodes that are not neutrals."""
        per_unit = np.abs(self.voltages) / self.base_volts
        return self.energised & (per_unit > np.where(self.phase <= 3, 0.2, 0.5))

    @cached_property
    def bus_phases(self) -> np.ndarray:
        """(buses, 3): the nodes of each bus that have the numbers 1, 2 and 3, or −1."""
        table = np.full((len(self.buses.names), 3), -1)
        nodes = np.flatnonzero(self.phase <= 3)
        table[self.buses.of_node[nodes], self.phase[nodes] - 1] = nodes
        return table

    @cached_property
    def supply(self) -> Supply:
        """The voltages that limits apply to."""
        return find_supply(self)

    @cached_property
    def gauges(self) -> Gauges:
        """The currents that ratings apply to."""
        return find_gauges(self.elements, self.controlled, self.terminals)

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
        return self.device_kind == "load"

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two reads of one electrical model, whatever its files look like."""
        digest = hashlib.sha256("\n".join(self.nodes + self.devices + self.controls).encode())
        strength = np.bincount(self.network.row, np.abs(self.network.value), len(self.nodes))
        for figures in (strength, np.abs(self.nominal_power), np.abs(self.sources.scaled), self.state):
            digest.update(figures.astype("<f4").tobytes())
        digest.update(self.branches.ends.astype("<i8").tobytes())
        return digest.hexdigest()[:16]
