"""What the network's shape says: dead nodes, systems without a ground, loops and who feeds whom."""

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from pydsse.grid.devices import Branches, Sources
from pydsse.grid.elements import Elements
from pydsse.grid.matrices import GROUND, SwitchedMatrix

LOW_VOLTAGE_KV = 1.0  # the limit in IEC 60038


def islands(first: np.ndarray, second: np.ndarray, size: int) -> np.ndarray:
    """A label for each of `size` vertices, equal for those that the edges from `first` to `second` join."""
    graph = scipy.sparse.coo_matrix((np.ones(len(first)), (first, second)), shape=(size, size))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def joined_to(roots: np.ndarray, first: np.ndarray, second: np.ndarray, size: int) -> np.ndarray:
    """A mask of the vertices that the edges from `first` to `second` join to a root."""
    island = islands(first, second, size)
    return np.isin(island, island[roots])


def find_energised(network: SwitchedMatrix, sources: Sources, branches: Branches) -> np.ndarray:
    """A mask of the nodes that elements or devices join to a source."""
    size = network.shape[0]
    a, b = branches.ends[(branches.ends < size).all(axis=1)].T
    driven = np.flatnonzero((sources.scaled != 0) | (sources.fixed != 0))
    return joined_to(driven, np.concatenate([network.row, a]), np.concatenate([network.column, b]), size)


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


def count_loops(network: SwitchedMatrix, bus: np.ndarray, phase: np.ndarray) -> int:
    """Counted phase by phase, since single-phase branches between the same buses make no loop."""
    row, column = network.row, network.column
    joins = (bus[row] < bus[column]) & (phase[row] == phase[column]) & (network.value != 0)
    most = 0
    for number in (1, 2, 3):
        edges = joins & (phase[row] == number)
        parts = islands(row[edges], column[edges], len(bus)).max() + 1
        most = max(most, edges.sum() - len(bus) + parts)
    return int(most)


def service_transformers(
    elements: Elements, branches: Branches, phase: np.ndarray, device_count: int
) -> scipy.sparse.csr_matrix:
    """A mask (devices, elements) of the transformers that step down to each device's low-voltage wires."""
    owner, terminal, _ = elements.conductors
    node, windings, size = elements.node, elements.windings, len(phase)
    on_phase = (node != GROUND) & elements.closed & (elements.status[owner] > 0)
    on_phase[on_phase] = phase[node[on_phase]] <= 3  # a neutral may run from one transformer to the next

    highest_kv, lowest_kv = np.zeros(len(elements)), np.full(len(elements), np.inf)
    np.maximum.at(highest_kv, windings.element, windings.kv)
    np.minimum.at(lowest_kv, windings.element, windings.kv)
    steps_down = highest_kv > lowest_kv  # a regulator is one more link of its wires

    far = np.flatnonzero(on_phase & (terminal == 1) & ~steps_down[owner])
    far = far[on_phase[far - elements.width[owner[far]]]]
    section = islands(node[far - elements.width[owner[far]]], node[far], size)

    wound = np.flatnonzero(on_phase & steps_down[owner])
    kv = windings.kv[np.searchsorted(windings.element, owner[wound]) + terminal[wound]]
    secondary = wound[(kv <= LOW_VOLTAGE_KV) & (kv < highest_kv[owner[wound]])]
    feeds = _mask(section[node[secondary]], owner[secondary], (size, len(elements)))

    ends, device = branches.ends.ravel(), branches.device.repeat(2)
    return _mask(device[ends < size], section[ends[ends < size]], (device_count, size)) @ feeds


def _mask(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_matrix:
    return scipy.sparse.csr_matrix((np.ones(len(rows), bool), (rows, columns)), shape=shape)
