"""What the network's shape says: buses, voltage bases, dead nodes and systems without a ground."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from pydsse.grid.feeder import Branches, Buses, Sources, SwitchedMatrix
from pydsse.opendss.engine import Engine
from pydsse.opendss.network import Element


def read_buses(engine: Engine, nodes: Sequence[str], elements: Iterable[Element]) -> Buses:
    index: dict[str, int] = {}
    of_node = np.array([index.setdefault(node.rsplit(".", 1)[0], len(index)) for node in nodes])
    coordinates = np.full((len(index), 2), np.nan)
    for name, k in index.items():
        engine.dss.Circuit.SetActiveBus(name)
        if engine.dss.Bus.Coorddefined():
            coordinates[k] = engine.dss.Bus.X(), engine.dss.Bus.Y()
    links: dict[tuple[int, int], float] = {}
    for element in elements:
        first, *others = element.conductors[:: element.width].tolist()
        if first >= 0 and element.primitive[: element.width, element.width :].any():
            for other in others:
                if other >= 0 and of_node[other] != of_node[first]:
                    links[of_node[first], of_node[other]] = element.km
    pairs = np.array(list(links), dtype=np.int64).reshape(-1, 2)
    return Buses(tuple(index), of_node, coordinates, pairs, np.array(list(links.values())))


def read_base_volts(engine: Engine, buses: Buses, voltages: np.ndarray) -> np.ndarray:
    """The script's bases. A bus that has none, or another level's, gets the nearest equipment rating."""
    base, highest = np.zeros((2, len(buses.names)))
    for k, name in enumerate(buses.names):
        engine.dss.Circuit.SetActiveBus(name)
        base[k] = 1000 * engine.dss.Bus.kVBase()
    np.maximum.at(highest, buses.of_node, np.abs(voltages))
    wrong = (base == 0) | (highest > 2 * base)
    wrong |= (highest < 0.4 * base) & (highest > 0)
    if wrong.any():
        ratings = _ratings(engine)
        misfit = np.abs(np.log(np.where(highest > 0, highest, ratings[0])[:, None] / ratings))
        base = np.where(
            wrong & ((base == 0) | (misfit.min(axis=1) < 0.2)), ratings[misfit.argmin(axis=1)], base
        )
    return base[buses.of_node]


def _ratings(engine: Engine) -> np.ndarray:
    """The volts to ground that the sources and transformer windings are rated for."""
    kilovolts = []
    for name in engine.elements("TPCClass"):
        if name.startswith("vsource."):
            kilovolts.append(engine.number("basekv") / (3**0.5 if engine.number("phases") > 1 else 1))
    for name in engine.elements("TPDClass"):
        if name.startswith(("transformer.", "autotrans.")):
            numbers = np.reshape(
                engine.dss.CktElement.NodeOrder(), (engine.dss.CktElement.NumTerminals(), -1)
            )
            for kv, ends in zip(engine.numbers("kvs"), numbers, strict=True):
                between_phases = len(ends) > 2 or np.isin(ends, (1, 2, 3)).all()
                kilovolts.append(kv / (3**0.5 if between_phases else 1))
    return 1000 * np.array(list(dict.fromkeys(kilovolts)))


def find_energised(network: SwitchedMatrix, sources: Sources, branches: Branches) -> np.ndarray:
    size = network.shape[0]
    a, b = branches.ends[(branches.ends < size).all(axis=1)].T
    driven = np.flatnonzero((sources.scaled != 0) | (sources.fixed != 0))
    return joined_to(driven, np.concatenate([network.row, a]), np.concatenate([network.column, b]), size)


def joined_to(roots: np.ndarray, first: np.ndarray, second: np.ndarray, size: int) -> np.ndarray:
    """A mask of the nodes that the edges from `first` to `second` join to a root."""
    graph = scipy.sparse.coo_matrix((np.ones(len(first)), (first, second)), shape=(size, size))
    _, island = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return np.isin(island, island[roots])


def find_floating(
    network: SwitchedMatrix, sources: Sources, voltages: np.ndarray, base_volts: np.ndarray
) -> np.ndarray:
    """A system floats if a current common to its phases moves it far more than a balanced one does."""
    live = np.abs(voltages) > 0.2 * base_volts
    matrix = network.at_base() + sources.admittance.at_base()
    leak = scipy.sparse.diags(1e-14 * np.abs(matrix.diagonal()) + 1e-12)
    factors = scipy.sparse.linalg.splu((matrix + leak).tocsc())
    common = live / base_volts + 0j
    balanced = common * np.exp(1j * np.angle(voltages))
    return live & (np.abs(factors.solve(common)) > 50 * np.abs(factors.solve(balanced)))
