"""Joins channels to a feeder's equations.

The source's magnitude and unbalance, doubtful controls and metered currents each become a further
unknown with an equation of its own. A current beside a switch is then read off that unknown, and the
switch's admittance is never squared.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.estimator.relays import Relay
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND, SwitchedMatrix
from pydsse.metering.channels import Channels
from pydsse.metering.quantities import QUANTITY
from pydsse.physics import posterior
from pydsse.physics.posterior import SOURCE_VARIABLES, Conditioner, NetworkReading

_OF_PHASOR = {
    "modulus": posterior.MODULUS,
    "angle": posterior.DEGREES,
    "real": posterior.REAL,
    "imaginary": posterior.IMAGINARY,
}
_OF_POWER = {"real": posterior.KILOWATTS, "imaginary": posterior.KILOVARS}
STIFF_AMPS = 1e11  # an admittance times its volts, from which round-off adds amperes to a current's sigma


def bus_tree(feeder: Feeder) -> tuple[np.ndarray, np.ndarray]:
    """The buses that the first source reaches, nearest first, and each bus's parent."""
    size = len(feeder.buses.names)
    first, second = feeder.buses.links.T
    graph = scipy.sparse.csr_matrix((np.ones(len(first)), (first, second)), shape=(size, size))
    root = feeder.buses.of_node[feeder.source_nodes[0]]
    return scipy.sparse.csgraph.breadth_first_order(graph, root, directed=False)


def node_parents(feeder: Feeder) -> np.ndarray:
    """For each node, the phase node of its bus's parent that it is most strongly coupled to, or −1."""
    bus, y = feeder.buses.of_node, feeder.network
    upstream = np.flatnonzero(
        (bus_tree(feeder)[1][bus[y.row]] == bus[y.column]) & feeder.phase_nodes[y.column]
    )
    upstream = upstream[np.argsort(np.abs(y.value[upstream]))]
    parent = np.full(len(bus), -1)
    parent[y.row[upstream]] = y.column[upstream]  # the strongest coupling is written last
    return parent


class Equations:
    """The solver for these channels, with a variable for each of the `doubtful` controls.

    Its probes are what the `relays` sense. Its moduli are the voltages of Supply.pairs, and then the currents of Feeder.gauges.
    """

    def __init__(self, channels: Channels, doubtful: np.ndarray, angle_offset: float = 0.0) -> None:
        feeder = _rotated(channels.feeder, angle_offset)
        feeder.require_estimable()
        table, circuit = feeder.control_table, _Circuit(feeder)
        self.doubtful = doubtful
        # A bank's variable closes all its steps at once.
        self.control_steps = np.where(table.kind == "tap", table.step, 1 / table.highest)[doubtful]
        _add_source(circuit)
        variable_of_control = np.full(len(feeder.controls), -1)
        moved_nodes = [
            feeder.network.term_row[feeder.network.term_control == control] for control in doubtful
        ]
        variable_of_control[doubtful] = [circuit.unknown(nodes) for nodes in moved_nodes]
        depth = [circuit.depth[feeder.buses.of_node[nodes]].min() for nodes in moved_nodes]
        self.deciding_order = np.lexsort(
            (depth, table.kind[doubtful] == "tap")
        )  # banks, then taps from the source on

        first, last = _own_branches(channels)
        self.device = np.where(
            last > first, np.append(feeder.branches.device, -1)[first], -1
        )  # whose own reading it is
        own = np.flatnonzero(last > first)
        own = own[np.argsort(first[own], kind="stable")]
        readings = [_network_reading(circuit, channels, k) for k in np.flatnonzero(last <= first).tolist()]

        sensed: list[Sequence[int]] = []
        self.relays = {
            regulator.control: _relay(circuit, k, sensed)
            for k, regulator in enumerate(feeder.regulators)
            if regulator.active and regulator.control in doubtful
        }
        probes = [NetworkReading(k, posterior.MODULUS, pair) for k, pair in enumerate(sensed)]
        moduli = _moduli(circuit, channels.feeder)

        circuit.reserve([each.unknowns for each in (*readings, *probes)], moduli)
        extended = circuit.as_feeder(variable_of_control)

        def grounded(each: NetworkReading) -> NetworkReading:
            return replace(each, unknowns=[len(extended.nodes) if k == GROUND else k for k in each.unknowns])

        self.conditioner = Conditioner(
            extended,
            root=circuit.root,
            nodes=len(feeder.nodes),
            free=SOURCE_VARIABLES + len(doubtful),
            readings=list(map(grounded, readings)),
            device_readings=np.column_stack([own, channels.of("q")[own], first[own], last[own]]),
            probes=list(map(grounded, probes)),
            moduli=replace(moduli, shape=(moduli.shape[0], len(extended.nodes))),
            variable_of_control=variable_of_control,
        )


class _Circuit:
    """A feeder's Y, with the entries that further unknowns add to it."""

    def __init__(self, feeder: Feeder) -> None:
        self.feeder = feeder
        order, _ = bus_tree(feeder)
        self.root = int(order[0])
        self.depth = np.full(len(feeder.buses.names), len(order))
        self.depth[order] = np.arange(len(order))
        self.currents: dict[tuple[str, int], int] = {}
        self._bus = feeder.buses.of_node.tolist()
        y = feeder.network
        self._entries = [(y.row, y.column, y.value)]
        self._terms = [(y.term_row, y.term_column, y.term_value, y.term_control, y.term_order)]

    def unknown(self, beside: np.ndarray) -> int:
        """It is eliminated with the farthest of these nodes, after which it is no longer stiffly tied."""
        buses = self.feeder.buses.of_node[beside]
        self._bus.append(int(buses[self.depth[buses].argmax()]))
        index = len(self._bus) - 1
        self.add([index], [index], [1.0])
        return index

    def add(self, rows: object, columns: object, values: object) -> None:
        row, column, value = np.broadcast_arrays(rows, columns, values)  # type: ignore[arg-type]
        self._entries.append((row, column, value))

    def current(
        self, matrix: SwitchedMatrix, row: int, sign: float = 1.0, beside: np.ndarray | None = None
    ) -> int:
        """A new unknown equal to sign times a row of matrix · V."""
        own = slice(*np.searchsorted(matrix.row, [row, row + 1]))
        terms = matrix.term_row == row
        columns = np.concatenate([matrix.column[own], matrix.term_column[terms]])
        if not len(columns):
            return GROUND
        index = self.unknown(columns if beside is None else beside)
        self.add(index, matrix.column[own], -sign * matrix.value[own])
        rows, values = np.full(terms.sum(), index), -sign * matrix.term_value[terms]
        self._terms.append(
            (rows, matrix.term_column[terms], values, matrix.term_control[terms], matrix.term_order[terms])
        )
        return index

    def reserve(self, read_together: Sequence[Sequence[int]], moduli: SwitchedMatrix) -> None:
        """A reading or a modulus ties its unknowns together, and a device all its nodes, even where Y does not."""
        branches, nodes = self.feeder.branches, len(self.feeder.nodes)
        sizes = [len(each) for each in read_together]
        group = np.append(
            branches.device.repeat(2), len(self.feeder.devices) + np.arange(len(sizes)).repeat(sizes)
        )
        ends = np.where(branches.ends == nodes, GROUND, branches.ends).ravel()
        member = np.append(ends, np.array([k for each in read_together for k in each], np.int64))
        wired = member != GROUND
        incidence = scipy.sparse.csr_matrix(
            (np.ones(wired.sum()), (group[wired], member[wired])),
            shape=(len(self.feeder.devices) + len(sizes), len(self._bus)),
        )
        entries = np.append(moduli.row, moduli.term_row), np.append(moduli.column, moduli.term_column)
        summed = scipy.sparse.csr_matrix(
            (np.ones(len(entries[0])), entries), shape=(moduli.shape[0], len(self._bus))
        )
        rows, columns = (incidence.T @ incidence + summed.T @ summed).nonzero()
        self.add(rows, columns, 0.0)

    def as_feeder(self, variable_of_control: np.ndarray) -> Feeder:
        feeder, size, nodes = self.feeder, len(self._bus), len(self.feeder.nodes)
        terms = [np.concatenate(part) for part in zip(*self._terms, strict=True)]
        term_row, variable = terms[0], variable_of_control[terms[3]]
        self.add(term_row[variable >= 0], variable[variable >= 0], 0.0)
        entries = [np.concatenate(part) for part in zip(*self._entries, strict=True)]

        def padded(array: np.ndarray) -> np.ndarray:
            return np.pad(array, (0, size - nodes))

        sources, ends = feeder.sources, feeder.branches.ends
        return replace(
            feeder,
            nodes=(*feeder.nodes, *[""] * (size - nodes)),
            voltages=padded(feeder.voltages),
            network=SwitchedMatrix((size, size), *entries, *terms),
            buses=replace(feeder.buses, of_node=np.array(self._bus)),
            sources=replace(
                sources,
                admittance=replace(sources.admittance, shape=(size, size)),
                scaled=padded(sources.scaled),
                fixed=padded(sources.fixed),
            ),
            branches=replace(feeder.branches, ends=np.where(ends == nodes, size, ends)),
        )


def _rotated(feeder: Feeder, radians: float) -> Feeder:
    if not radians:
        return feeder
    by, sources = np.exp(1j * radians), feeder.sources
    sources = replace(sources, scaled=by * sources.scaled, fixed=by * sources.fixed)
    return replace(feeder, voltages=by * feeder.voltages, sources=sources)


def _add_source(circuit: _Circuit) -> None:
    feeder, sources = circuit.feeder, circuit.feeder.sources
    nodes, driven = feeder.source_nodes, np.flatnonzero(sources.scaled)
    circuit.add(driven, circuit.unknown(nodes[:1]), -sources.scaled[driven])
    angle = 2 * np.pi / 3 * feeder.phase[nodes]
    own_admittance = sources.admittance.at_base()[driven][:, nodes]
    for pattern in (np.cos(angle), np.sin(angle)):
        current = own_admittance @ (pattern * feeder.voltages[nodes]) if len(nodes) >= 3 else 0.0
        circuit.add(driven, circuit.unknown(nodes[:1]), -current)


def _own_branches(channels: Channels) -> tuple[np.ndarray, np.ndarray]:
    """The run of one device's branches whose power each channel reads. It is empty for any other channel."""
    feeder = channels.feeder
    first, last = np.zeros((2, len(channels)), np.int64)
    ends, ground = feeder.branches.ends, len(feeder.nodes)
    at_device = channels.place == "device"
    first[at_device] = np.searchsorted(feeder.branches.device, channels.index[at_device], "left")
    last[at_device] = np.searchsorted(feeder.branches.device, channels.index[at_device], "right")

    only_branch = np.full(ground + 1, -1)
    only_branch[ends[:, 0]] = np.where(ends[:, 1] == ground, np.arange(len(ends)), -1)
    only_branch[np.bincount(ends.ravel(), minlength=ground + 1) != 1] = -1
    only_branch[np.concatenate([feeder.sources.admittance.row, np.flatnonzero(feeder.sources.fixed)])] = -1
    at_node = np.flatnonzero((channels.place == "node") & channels.of("p", "q"))
    at_node = at_node[only_branch[channels.index[at_node]] >= 0]
    first[at_node] = only_branch[channels.index[at_node]]
    last[at_node] = first[at_node] + 1
    return first, last


def _network_reading(circuit: _Circuit, channels: Channels, k: int) -> NetworkReading:
    feeder, place, index = circuit.feeder, channels.place[k], int(channels.index[k])
    quantity = QUANTITY[channels.quantity[k]]

    def current(of: str, row: int) -> int:
        if (of, row) not in circuit.currents:
            if of == "terminal":
                circuit.currents[of, row] = circuit.current(feeder.terminals.current, row)
            else:
                circuit.currents[of, row] = circuit.current(feeder.network, row, -1.0, beside=np.array([row]))
        return circuit.currents[of, row]

    if quantity.of == "state":
        return NetworkReading(k, posterior.UNUSED, (GROUND, GROUND))
    if quantity.of == "voltage":
        return NetworkReading(
            k, _OF_PHASOR[quantity.part], (index, int(channels.other[k]) if place == "pair" else GROUND)
        )
    if quantity.of == "current":
        return NetworkReading(k, _OF_PHASOR[quantity.part], (current("terminal", index), GROUND))
    if place == "node":
        return NetworkReading(
            k, _OF_POWER[quantity.part], (index, current("node", index) if index in feeder.ports else GROUND)
        )
    terminals = channels.terminal_rows(k).tolist()
    unknowns = [
        each for row in terminals for each in (int(feeder.terminals.node[row]), current("terminal", row))
    ]
    return NetworkReading(k, _OF_POWER[quantity.part], unknowns)


def _moduli(circuit: _Circuit, feeder: Feeder) -> SwitchedMatrix:
    """A current whose admittance is too large to be squared is read off an unknown of its own."""
    pairs, matrix = feeder.supply.pairs.ends, feeder.gauges.current
    rows, columns = np.append(matrix.row, matrix.term_row), np.append(matrix.column, matrix.term_column)
    amperes = np.abs(np.append(matrix.value, matrix.term_value)) * feeder.base_volts[columns]
    stiff = np.unique(rows[amperes > STIFF_AMPS])
    unknowns = np.array([circuit.current(matrix, row) for row in stiff.tolist()], np.int64)
    currents = matrix.without_rows(stiff)
    currents = replace(
        currents,
        row=np.append(currents.row, stiff),
        column=np.append(currents.column, unknowns),
        value=np.append(currents.value, np.ones(len(stiff))),
    )
    across = np.arange(len(pairs)).repeat(2), pairs.ravel(), np.tile([1, -1 + 0j], len(pairs))
    return SwitchedMatrix((len(pairs), matrix.shape[1]), *across).above(currents)


def _relay(circuit: _Circuit, index: int, sensed: list[Sequence[int]]) -> Relay:
    """Appends to `sensed` the pairs of unknowns that a regulator reads."""
    regulator = circuit.feeder.regulators[index]
    amps = circuit.feeder.sensed_currents(regulator)

    def listed(pairs: Sequence[Sequence[int]]) -> slice:
        sensed.extend(pairs)
        return slice(len(sensed) - len(pairs), len(sensed))

    currents = [(circuit.current(amps, row), GROUND) for row in range(len(regulator.ends))]
    return Relay(regulator, listed(regulator.ends), listed(currents), listed(regulator.remote_ends))
