"""Reads the buses: their nodes, coordinates and voltage bases."""

from collections.abc import Sequence

import numpy as np

from pydsse.grid import topology
from pydsse.grid.elements import Elements
from pydsse.grid.feeder import AbsentNode
from pydsse.grid.matrices import GROUND
from pydsse.grid.network import Buses
from pydsse.opendss.engine import Engine, split_node


def read_buses(engine: Engine, nodes: Sequence[str]) -> tuple[Buses, np.ndarray, np.ndarray]:
    """The buses, as yet without links; each node's phase number; and each bus's base in the script, or 0."""
    index: dict[str, int] = {}
    places = [split_node(node) for node in nodes]
    of_node = np.array([index.setdefault(bus, len(index)) for bus, _ in places])
    coordinates, base_volts = np.full((len(index), 2), np.nan), np.zeros(len(index))
    bus = engine.dss.Bus
    for name, k in index.items():
        engine.dss.Circuit.SetActiveBus(name)
        base_volts[k] = 1000 * bus.kVBase()
        if bus.Coorddefined():
            coordinates[k] = bus.X(), bus.Y()
    buses = Buses(tuple(index), of_node, coordinates, np.zeros((0, 2), np.int64), np.zeros(0))
    return buses, np.array([number for _, number in places]), base_volts


def fitting_bases(
    engine: Engine,
    elements: Elements,
    buses: Buses,
    phase: np.ndarray,
    given: np.ndarray,
    voltages: np.ndarray,
) -> np.ndarray:
    """By node, the `given` bases. A bus that has none, or another level's, gets the nearest equipment rating."""
    highest = np.zeros(len(given))
    np.maximum.at(highest, buses.of_node, np.abs(voltages))
    wrong = (given == 0) | (highest > 2 * given) | ((highest < 0.4 * given) & (highest > 0))
    if not wrong.any():
        return given[buses.of_node]
    ratings = _ratings(engine, elements, phase)
    misfit = np.abs(np.log(np.where(highest > 0, highest, ratings[0])[:, None] / ratings))
    replaced = wrong & ((given == 0) | (misfit.min(axis=1) < 0.2))
    return np.where(replaced, ratings[misfit.argmin(axis=1)], given)[buses.of_node]


def describe_absent(
    names: Sequence[str], elements: Elements, base_volts: np.ndarray
) -> tuple[AbsentNode, ...]:
    """Each takes the base of the nodes that disabled elements join it to, or else of the feeder's first node."""
    if not names:
        return ()
    owner, count = elements.conductors[0], len(base_volts)
    wired = np.flatnonzero(~elements.enabled[owner] & (elements.node != GROUND))
    size = count + len(names)
    island = topology.islands(elements.node[wired], size + owner[wired], size + len(elements))
    base = np.zeros(len(island))
    np.maximum.at(base, island[:count], base_volts)
    return tuple(
        AbsentNode(*split_node(name), float(base[island[k]] or base_volts[0]))
        for k, name in enumerate(names, count)
    )


def _ratings(engine: Engine, elements: Elements, phase: np.ndarray) -> np.ndarray:
    """The volts to ground that the sources and transformer windings are rated for."""
    kilovolts = [
        engine.number("basekv") / (3**0.5 if engine.number("phases") > 1 else 1)
        for _ in engine.members("vsource")
    ]
    is_phase = np.append(phase <= 3, False)
    for k in np.unique(elements.windings.element):
        transformer = elements[k]
        for winding, nodes in zip(transformer.windings, transformer.nodes, strict=True):
            between_phases = len(nodes) > 2 or is_phase[nodes].all()
            kilovolts.append(winding.kv / (3**0.5 if between_phases else 1))
    return 1000 * np.array(list(dict.fromkeys(kilovolts)))
