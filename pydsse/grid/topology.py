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
    network: SwitchedMatrix, sources: Sources, voltages: np.ndarray, base_volts: np.ndarray, bus: np.ndarray
) -> np.ndarray:
    """A system floats if a current common to its phases moves it far more than a balanced one does."""
    live = np.abs(voltages) > 0.2 * base_volts
    matrix = network.at_base() + sources.admittance.at_base()
    leak = scipy.sparse.diags(1e-14 * np.abs(matrix.diagonal()) + 1e-12)
    factors = scipy.sparse.linalg.splu((matrix + leak).tocsc())
    common = live / base_volts + 0j
    balanced = common * np.exp(1j * np.angle(voltages))
    # Unbalanced angles would leave it a common part.
    phases = np.bincount(bus, live)
    mean = (np.bincount(bus, balanced.real) + 1j * np.bincount(bus, balanced.imag)) / np.maximum(phases, 1)
    balanced -= (mean * (phases > 1))[bus] * live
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


def sections(elements: Elements, phase: np.ndarray) -> np.ndarray:
    """By node, a label that is equal along each phase's wires, up to a transformer. A regulator is one more link."""
    owner, terminal, _ = elements.conductors
    on_phase = _on_phase(elements, phase)
    far = np.flatnonzero(on_phase & (terminal == 1) & np.isnan(_highest_kv(elements))[owner])
    far = far[on_phase[far - elements.width[owner[far]]]]
    return islands(elements.node[far - elements.width[owner[far]]], elements.node[far], len(phase))


def step_down_windings(elements: Elements) -> tuple[np.ndarray, np.ndarray]:
    """The (windings, 2) nodes and the rated volts of the secondaries that are one-phase units or the sides of a delta."""
    owner, terminal, place = elements.conductors
    windings, phases = elements.windings, elements.phases[owner]
    wound = np.flatnonzero((elements.kind == "transformer")[owner] & (place < phases))
    winding = np.searchsorted(windings.element, owner[wound]) + terminal[wound]
    kept = (windings.kv[winding] < _highest_kv(elements)[owner[wound]]) & (
        (phases[wound] == 1) | windings.delta[winding]
    )
    wound, winding = wound[kept], winding[kept]
    other = wound - place[wound] + (place[wound] + 1) % np.maximum(phases[wound], 2)
    return elements.node[np.column_stack([wound, other])], 1000 * windings.kv[winding]


def service_transformers(
    elements: Elements, branches: Branches, phase: np.ndarray, device_count: int
) -> scipy.sparse.csr_matrix:
    """A mask (devices, elements) of the transformers that step down to each device's low-voltage wires."""
    owner, terminal, _ = elements.conductors
    node, windings, size = elements.node, elements.windings, len(phase)
    section, highest_kv = sections(elements, phase), _highest_kv(elements)
    wound = np.flatnonzero(_on_phase(elements, phase) & ~np.isnan(highest_kv)[owner])
    kv = windings.kv[np.searchsorted(windings.element, owner[wound]) + terminal[wound]]
    secondary = wound[(kv <= LOW_VOLTAGE_KV) & (kv < highest_kv[owner[wound]])]
    feeds = _mask(section[node[secondary]], owner[secondary], (size, len(elements)))

    ends, device = branches.ends.ravel(), branches.device.repeat(2)
    return _mask(device[ends < size], section[ends[ends < size]], (device_count, size)) @ feeds


def _on_phase(elements: Elements, phase: np.ndarray) -> np.ndarray:
    """A mask of the closed conductors, without the neutrals, which may run from one transformer to the next."""
    node = elements.node
    on_phase = (node != GROUND) & elements.closed & (elements.status[elements.conductors[0]] > 0)
    on_phase[on_phase] = phase[node[on_phase]] <= 3
    return on_phase


def _highest_kv(elements: Elements) -> np.ndarray:
    """By element: of a transformer between two voltage levels, or else NaN."""
    windings = elements.windings
    highest, lowest = np.zeros(len(elements)), np.full(len(elements), np.inf)
    np.maximum.at(highest, windings.element, windings.kv)
    np.minimum.at(lowest, windings.element, windings.kv)
    return np.where(highest > lowest, highest, np.nan)


def _mask(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_matrix:
    return scipy.sparse.csr_matrix((np.ones(len(rows), bool), (rows, columns)), shape=shape)
