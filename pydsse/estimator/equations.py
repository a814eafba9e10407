"""Joins channels to a feeder's equations.

The source's magnitude and unbalance, doubtful controls and metered currents each become a further
unknown with an equation of its own. A current beside a switch is then read off that unknown, and the
switch's admittance is never squared.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import SwitchedMatrix
from pydsse.metering.channels import Channels
from pydsse.physics import posterior
from pydsse.physics.posterior import Conditioner

SOURCE_VARIABLES = 3  # the share by which all phases move, and two patterns of unbalance
_KINDS = {
    "v": posterior.MODULUS,
    "i": posterior.MODULUS,
    "vang": posterior.DEGREES,
    "iang": posterior.DEGREES,
    "vre": posterior.REAL,
    "vim": posterior.IMAGINARY,
    "p": posterior.KILOWATTS,
    "q": posterior.KILOVARS,
}
_GROUND = -1


def bus_tree(feeder: Feeder) -> tuple[np.ndarray, np.ndarray]:
    """The buses that the first source reaches, nearest first, and each bus's parent."""
    size, (a, b) = len(feeder.buses.names), feeder.buses.links.T
    graph = scipy.sparse.csr_matrix((np.ones(len(a)), (a, b)), shape=(size, size))
    return scipy.sparse.csgraph.breadth_first_order(
        graph, feeder.buses.of_node[feeder.source_nodes[0]], directed=False
    )


def regulator_table(feeder: Feeder) -> dict[str, np.ndarray]:
    """Of the regulators that sense their own winding; r and x are in volts for each ampere."""
    rows = []
    for each in feeder.regulators:
        if each.active and each.control >= 0 and not each.bus:
            ends = np.array(each.ends[each.ptphase - 1 if isinstance(each.ptphase, int) else 0])
            relay = each.ptratio, each.vreg, each.band, each.r / each.ctprim, each.x / each.ctprim
            table = feeder.control_table
            travel = table.step[each.control], table.lowest[each.control], table.highest[each.control]
            rows.append((each.control, *ends % (len(feeder.nodes) + 1), *relay, *travel))
    columns = "control node return_node ptratio vreg band r x step lowest highest".split()
    return dict(zip(columns, np.array(rows, np.float64).reshape(-1, len(columns)).T, strict=True))


class _Equations:
    """The entries that the further unknowns add to Y."""

    def __init__(self, feeder: Feeder) -> None:
        self.feeder, self.bus = feeder, feeder.buses.of_node.tolist()
        order, _ = bus_tree(feeder)
        self.root, self._depth = int(order[0]), np.full(len(feeder.buses.names), len(order))
        self._depth[order] = np.arange(len(order))
        y = feeder.network
        self.entries = [(y.row, y.column, y.value)]
        self.terms = [(y.term_row, y.term_column, y.term_value, y.term_control, y.term_order)]

    def unknown(self, beside: np.ndarray) -> int:
        """It is eliminated with the farthest of these nodes, after which it is no longer stiffly tied."""
        buses = self.feeder.buses.of_node[beside]
        self.bus.append(int(buses[self._depth[buses].argmax()]))
        index = len(self.bus) - 1
        self.add([index], [index], [1.0])
        return index

    def add(self, rows: object, columns: object, values: object) -> None:
        row, column, value = np.broadcast_arrays(rows, columns, values)  # type: ignore[arg-type]
        self.entries.append((row, column, value))

    def current(self, matrix: SwitchedMatrix, row: int, sign: float, beside: np.ndarray | None = None) -> int:
        """A new unknown equal to sign times a row of matrix · V."""
        own, terms = slice(*np.searchsorted(matrix.row, [row, row + 1])), matrix.term_row == row
        columns = np.concatenate([matrix.column[own], matrix.term_column[terms]])
        if not len(columns):
            return _GROUND
        index = self.unknown(columns if beside is None else beside)
        self.add(index, matrix.column[own], -sign * matrix.value[own])
        self.add_terms(index, matrix, terms, -sign)
        return index

    def add_terms(self, index: int, matrix: SwitchedMatrix, which: np.ndarray, factor: complex) -> None:
        rows = np.full(which.sum(), index)
        self.terms.append(
            (
                rows,
                matrix.term_column[which],
                factor * matrix.term_value[which],
                matrix.term_control[which],
                matrix.term_order[which],
            )
        )

    def circuit(self, variable_of_control: np.ndarray) -> Feeder:
        feeder, size, nodes = self.feeder, len(self.bus), len(self.feeder.nodes)
        terms = [np.concatenate(part) for part in zip(*self.terms, strict=True)]
        moved = variable_of_control[terms[3]] >= 0
        self.add(terms[0][moved], variable_of_control[terms[3]][moved], 0.0)
        network = SwitchedMatrix((size, size), *map(np.concatenate, zip(*self.entries, strict=True)), *terms)

        def padded(array: np.ndarray) -> np.ndarray:
            return np.pad(array, (0, size - nodes))

        sources = feeder.sources
        return replace(
            feeder,
            nodes=(*feeder.nodes, *[""] * (size - nodes)),
            voltages=padded(feeder.voltages),
            network=network,
            buses=replace(feeder.buses, of_node=np.array(self.bus)),
            sources=replace(
                sources,
                admittance=replace(sources.admittance, shape=(size, size)),
                scaled=padded(sources.scaled),
                fixed=padded(sources.fixed),
            ),
            branches=replace(
                feeder.branches, ends=np.where(feeder.branches.ends == nodes, size, feeder.branches.ends)
            ),
        )


class Wiring:
    """The solver for these channels, with a variable for each of the `doubtful` controls.

    After the given channels come the relay of each regulator in `regulators`, then Feeder.floating_pairs.
    """

    def __init__(self, channels: Channels, doubtful: np.ndarray) -> None:
        feeder = channels.feeder
        feeder.require_estimable()
        if totals := [
            name for name, place in zip(channels.names, channels.place, strict=True) if place == "element"
        ]:
            raise InputError(
                f"the estimator reads a flow phase by phase, not as a total like {some_of(totals, 3)}"
            )
        self.doubtful, equations = doubtful, _Equations(feeder)
        _add_source(equations)
        variable_of_control = np.full(len(feeder.controls), -1)
        for control in doubtful:
            variable_of_control[control] = equations.unknown(
                feeder.network.term_row[feeder.network.term_control == control]
            )

        first, last = _own_branches(channels)
        self.device = np.where(
            last > first, np.append(feeder.branches.device, -1)[first], -1
        )  # for a device's own readings
        local = np.flatnonzero(last > first)
        local = local[np.argsort(first[local], kind="stable")]
        device_readings = np.column_stack([local, channels.of("q")[local], first[local], last[local]])

        currents: dict[tuple[str, int], int] = {}
        readings: list[tuple[int, ...]] = [
            (k, *_network_reading(equations, channels, k, currents))
            for k in np.flatnonzero(last <= first).tolist()
        ]
        relays = {
            k: _relay(equations, k)
            for k, control in enumerate(regulator_table(feeder)["control"])
            if control in doubtful
        }
        self.regulators = np.array([k for k, index in relays.items() if index != _GROUND], dtype=np.int64)
        more = [*((relays[k], _GROUND) for k in self.regulators), *feeder.floating_pairs]
        readings += [(len(channels) + k, posterior.MODULUS, *ends) for k, ends in enumerate(more)]
        self.more_channels = len(more)

        table = np.array(readings, dtype=np.int64).reshape(-1, 4)
        _reserve_entries(equations, table[:, 2:])
        circuit = equations.circuit(variable_of_control)
        table[table == _GROUND] = len(circuit.nodes)
        free = SOURCE_VARIABLES + len(doubtful)
        self.conditioner = Conditioner(
            circuit, equations.root, len(feeder.nodes), free, table, device_readings, variable_of_control
        )


def _add_source(equations: _Equations) -> None:
    feeder, sources = equations.feeder, equations.feeder.sources
    nodes, driven = feeder.source_nodes, np.flatnonzero(sources.scaled)
    equations.add(driven, equations.unknown(nodes[:1]), -sources.scaled[driven])
    phase = 2 * np.pi / 3 * np.array([int(feeder.nodes[node].rsplit(".", 1)[1]) for node in nodes])
    own_admittance = sources.admittance.at_base()[driven][:, nodes]
    for pattern in (np.cos(phase), np.sin(phase)):
        equations.add(
            driven,
            equations.unknown(nodes[:1]),
            -(own_admittance @ (pattern * feeder.voltages[nodes])) * (len(nodes) >= 3),
        )


def _reserve_entries(equations: _Equations, read_together: np.ndarray) -> None:
    """A reading ties its two unknowns together, and a device all its nodes, even where Y does not."""
    pairs = read_together[(read_together != _GROUND).all(axis=1)]
    equations.add(pairs[:, 0], pairs[:, 1], 0.0)
    branches, ground = equations.feeder.branches, len(equations.feeder.nodes)
    wired = branches.ends.ravel() < ground
    incidence = scipy.sparse.csr_matrix(
        (np.ones(wired.sum()), (branches.device.repeat(2)[wired], branches.ends.ravel()[wired])),
        shape=(len(equations.feeder.devices), ground),
    )
    rows, columns = (incidence.T @ incidence).nonzero()
    equations.add(rows, columns, 0.0)


def _own_branches(channels: Channels) -> tuple[np.ndarray, np.ndarray]:
    """The run of one device's branches whose power each channel reads. It is empty for any other channel."""
    feeder, (first, last) = channels.feeder, np.zeros((2, len(channels)), np.int64)
    ends, ground = feeder.branches.ends, len(feeder.nodes)
    at_device = channels.place == "device"
    first[at_device], last[at_device] = (
        np.searchsorted(feeder.branches.device, channels.index[at_device], side) for side in ("left", "right")
    )

    only_branch = np.full(ground + 1, -1)
    only_branch[ends[:, 0]] = np.where(ends[:, 1] == ground, np.arange(len(ends)), -1)
    only_branch[np.bincount(ends.ravel(), minlength=ground + 1) != 1] = -1
    only_branch[np.concatenate([feeder.sources.admittance.row, np.flatnonzero(feeder.sources.fixed)])] = -1
    at_node = np.flatnonzero((channels.place == "node") & channels.of("p", "q"))
    at_node = at_node[only_branch[channels.index[at_node]] >= 0]
    first[at_node], last[at_node] = (
        only_branch[channels.index[at_node]],
        only_branch[channels.index[at_node]] + 1,
    )
    return first, last


def _network_reading(
    equations: _Equations, channels: Channels, k: int, currents: dict[tuple[str, int], int]
) -> tuple[int, int, int]:
    """The kind and the two unknowns of a reading. One that depends on none reads the ground."""
    feeder, place, index, quantity = (
        channels.feeder,
        channels.place[k],
        int(channels.index[k]),
        channels.quantity[k],
    )
    is_power = quantity in ("p", "q")
    if place == "control" or (is_power and place == "node" and index not in feeder.ports):
        return posterior.REAL, _GROUND, _GROUND
    if place != "terminal" and not is_power:
        return _KINDS[quantity], index, int(channels.other[k]) if place == "pair" else _GROUND
    if (place, index) not in currents:
        if place == "terminal":
            currents[place, index] = equations.current(feeder.terminals.current, index, 1.0)
        else:
            currents[place, index] = equations.current(feeder.network, index, -1.0, beside=np.array([index]))
    current = currents[place, index]
    return (
        (_KINDS[quantity], int(channels.node[k]), current)
        if is_power
        else (_KINDS[quantity], current, _GROUND)
    )


def _relay(equations: _Equations, regulator: int) -> int:
    """A new unknown equal to the voltage that a regulator's relay sees, after its line-drop compensator."""
    feeder, y = equations.feeder, equations.feeder.network
    row = {name: column[regulator] for name, column in regulator_table(feeder).items()}
    control, node, back = int(row["control"]), int(row["node"]), int(row["return_node"])
    terms = (y.term_control == control) & (
        y.term_row == node
    )  # in the tapped winding, these are the whole row
    if not (y.term_order[terms] == -2).any():
        return _GROUND
    index, compensator = equations.unknown(y.term_column[terms]), complex(row["r"], row["x"])
    equations.add(
        index,
        y.term_column[terms],
        -compensator * y.term_value[terms] * feeder.state[control] ** y.term_order[terms],
    )
    equations.add_terms(index, y, terms, -compensator)
    for end, sign in ((node, -1), (back, 1)):
        if end < len(feeder.nodes):
            equations.add([index], [end], [sign / row["ptratio"]])
    return index
