"""The parts of a feeder that one opening cuts off.

In depth-first order, all that a node feeds is one run of nodes. So a sum over any section is a difference of running
sums. A thing on several phases is cut off only where all its phases are, and such things have a second copy of that order.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.equations import bus_tree, node_parents
from pydsse.grid.feeder import Feeder
from pydsse.grid.topology import islands

SOURCE = -1  # in place of an element
ALL = 0  # in place of a conductor's number


class Tree:
    """The phase nodes in depth-first order. A *place* is a position in it, or that plus `size` for several phases."""

    def __init__(self, feeder: Feeder) -> None:
        self.size = size = len(feeder.nodes)
        self.is_phase = np.append(feeder.phase_nodes, False)
        self.parent = parent = np.where(feeder.phase_nodes, node_parents(feeder), -1)
        nodes = np.arange(size)
        graph = scipy.sparse.csr_matrix((np.ones(size), (parent % (size + 1), nodes)), (size + 1, size + 1))
        order = scipy.sparse.csgraph.depth_first_order(graph, size, return_predecessors=False)[1:]
        self.start = np.argsort(order)
        count, above = [1] * (size + 1), parent.tolist()
        for node in order[::-1].tolist():
            count[above[node]] += count[node]
        self.stop = self.start + count[:-1]
        self.trunk = islands(nodes[parent >= 0], parent[parent >= 0], size)  # equal for nodes of one phase
        bus = feeder.buses.of_node
        on_tap = (parent >= 0) & (np.bincount(bus, feeder.phase_nodes)[bus[parent]] < 3)
        self.tap = islands(nodes[on_tap], parent[on_tap], size)[order]  # by position: equal along a lateral

    def places(self, owner: np.ndarray, nodes: np.ndarray, count: int) -> np.ndarray:
        """Of so many things, from each one's nodes. It is −1 for a thing on no phase."""
        on_phase = self.is_phase[nodes]
        owner, nodes = owner[on_phase], nodes[on_phase]
        first = np.full(count, -1)
        first[owner[::-1]] = nodes[::-1]
        several = np.bincount(owner, self.trunk[nodes] != self.trunk[first[owner]], count) > 0
        return np.where(first < 0, -1, self.start[first] + self.size * several)


@dataclass(frozen=True)
class Runs:
    """Some runs of places for each of `count` owners, which rise."""

    count: int
    owner: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def totals(self, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        """From (places, ...) to (owners, ...)."""
        order = np.argsort(places, kind="stable")
        running = np.zeros((len(places) + 1, *values.shape[1:]), np.result_type(values, np.int32))
        np.cumsum(values[order], axis=0, out=running[1:])
        ends = np.searchsorted(places[order], np.append(self.stop, self.start))
        signs = np.repeat(np.array([1, -1], running.dtype), len(self.owner))
        shape = self.count, len(running)
        return scipy.sparse.csr_matrix((signs, (np.tile(self.owner, 2), ends)), shape) @ running

    def holds(self, owner: int, places: np.ndarray) -> np.ndarray:
        own = slice(*np.searchsorted(self.owner, [owner, owner + 1]))
        return np.logical_or.reduce((places >= self.start[own, None]) & (places < self.stop[own, None]))

    def of(self, owners: np.ndarray) -> "Runs":
        """Those of some rising owners, which are numbered anew."""
        kept = np.isin(self.owner, owners)
        return Runs(len(owners), np.searchsorted(owners, self.owner[kept]), self.start[kept], self.stop[kept])


@dataclass(frozen=True)
class Openings:
    """All that can open and leave something without supply: the source, an element, or one conductor of a line."""

    element: np.ndarray
    conductor: np.ndarray
    phases: np.ndarray  # that it cuts
    rate: np.ndarray  # in a year
    runs: Runs

    @classmethod
    def of(cls, feeder: Feeder, tree: Tree) -> "Openings":
        element, conductor, node = _far_conductors(feeder, tree)
        bus, elements = feeder.buses.of_node, feeder.elements
        whole, first, owner = np.unique(element, return_index=True, return_inverse=True)
        phases = np.bincount(owner, minlength=len(whole))
        all_phases = phases >= np.bincount(bus, feeder.phase_nodes)[bus[node[first]]]
        several = np.bincount(owner, tree.trunk[node] != tree.trunk[node[first]][owner], len(whole)) > 0
        single = np.flatnonzero(several[owner] & (elements.kind[element] == "line"))

        again = all_phases[owner]
        owners = np.concatenate([owner, owner[again], len(whole) + np.arange(len(single))])
        nodes = np.concatenate([node, node[again], node[single]])
        offset = np.repeat([0, tree.size, 0], [len(node), again.sum(), len(single)])
        order = np.argsort(owners, kind="stable")
        count = len(whole) + len(single)
        runs = Runs(
            count + 1,
            np.append(owners[order], count),
            np.append((tree.start[nodes] + offset)[order], 0),
            np.append((tree.stop[nodes] + offset)[order], 2 * tree.size),
        )

        is_primary = np.bincount(element, feeder.base_volts[node] > 1000, len(elements)) > 0
        rate = np.where(is_primary & (elements.kind == "line"), assumed.LINE_OPENINGS, assumed.OTHER_OPENINGS)
        rate[elements.is_switch] = assumed.SWITCH_OPENINGS
        rate[[each.element for each in feeder.switchgear]] = assumed.SWITCH_OPENINGS
        return cls(
            element=np.concatenate([whole, element[single], [SOURCE]]),
            conductor=np.concatenate([np.full(len(whole), ALL), conductor[single], [ALL]]),
            phases=np.concatenate([phases, np.ones(len(single), int), [0]]),
            rate=np.concatenate(
                [rate[whole], assumed.ONE_CONDUCTOR * rate[element[single]], [assumed.SUPPLY_LOSSES]]
            ),
            runs=runs,
        )


class Sections:
    """Openings that cut off the same `marked` places, grouped. The likeliest opening of each stands for it."""

    def __init__(self, feeder: Feeder, tree: Tree, marked: np.ndarray, reported: np.ndarray) -> None:
        """The elements that are `reported` open only as their reports say."""
        self.openings = openings = Openings.of(feeder, tree)
        content = openings.runs.totals(marked, _labels(len(marked)))
        can_open = (content != 0) & ~np.isin(openings.element, reported)
        can_open &= ~_fed_otherwise(feeder, tree, openings.runs) | (openings.element == SOURCE)
        by_rate = np.argsort(-openings.rate, kind="stable")
        by_rate = by_rate[can_open[by_rate]]
        _, first, group = np.unique(content[by_rate], return_index=True, return_inverse=True)
        self.likeliest = np.sort(by_rate[first])
        self.of_opening = np.full(len(content), -1)
        self.of_opening[by_rate] = np.searchsorted(self.likeliest, by_rate[first][group])
        self.rate = np.bincount(self.of_opening[by_rate], openings.rate[by_rate], len(first))
        self.runs = openings.runs.of(self.likeliest)

    def __len__(self) -> int:
        return len(self.likeliest)

    def members(self, section: int) -> tuple[np.ndarray, np.ndarray]:
        """Its openings, and the probability of each."""
        own = np.flatnonzero(self.of_opening == section)
        return own, self.openings.rate[own] / self.rate[section]


def _labels(count: int) -> np.ndarray:
    """Numbers whose sums differ from set to set."""
    return np.random.default_rng(0).integers(1, 2**40, count)


def _far_conductors(feeder: Feeder, tree: Tree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The element, the number and the node of each conductor that feeds a node."""
    elements, bus = feeder.elements, feeder.buses.of_node
    owner, _, place = elements.conductors
    is_phase = tree.is_phase[np.minimum(elements.node, tree.size)]
    wired = np.flatnonzero(is_phase & elements.closed & (elements.status[owner] > 0))
    owner, place, node = owner[wired], place[wired], elements.node[wired]
    size = len(feeder.buses.names)
    feeds = (tree.parent[node] >= 0) & np.isin(
        owner * size + bus[tree.parent[node]], owner * size + bus[node]
    )
    _, first = np.unique(owner[feeds] * tree.size + node[feeds], return_index=True)
    return owner[feeds][first], place[feeds][first] + 1, node[feeds][first]


def _fed_otherwise(feeder: Feeder, tree: Tree, runs: Runs) -> np.ndarray:
    """By owner: a loop or a second source also reaches its nodes."""
    order, above = bus_tree(feeder)
    bus, row, column = feeder.buses.of_node, feeder.network.row, feeder.network.column
    closes = (bus[row] < bus[column]) & (above[bus[row]] != bus[column]) & (above[bus[column]] != bus[row])
    closes &= (feeder.phase[row] == feeder.phase[column]) & tree.is_phase[row] & tree.is_phase[column]
    sources = feeder.source_nodes[bus[feeder.source_nodes] != order[0]]
    labels = _labels(closes.sum() + len(sources))
    nodes = np.concatenate([row[closes], sources, column[closes]])
    return runs.totals(tree.start[nodes], np.append(labels, -labels[: closes.sum()])) != 0
