"""Where to draw each bus, and how far it is from the source."""

import math
from collections import defaultdict

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.grid.feeder import Feeder
from pydsse.outputs.voltage_limits import Points

_PLACED_SHARE = 0.3  # of the buses, for the model's own coordinates to be used


class Tree:
    """The shortest paths from the source. An island hangs from one of its own buses."""

    def __init__(self, feeder: Feeder) -> None:
        self._buses = buses = feeder.buses
        self._angles = np.angle(feeder.voltages)
        count = len(buses.names)
        graph = scipy.sparse.csr_matrix((buses.link_km + 1e-6, tuple(buses.links.T)), shape=(count, count))
        _, island = scipy.sparse.csgraph.connected_components(graph, directed=False)
        candidates = np.concatenate([buses.of_node[feeder.source_nodes], np.arange(count)])
        roots = candidates[np.unique(island[candidates], return_index=True)[1]]
        self.km, self.parent, _ = scipy.sparse.csgraph.dijkstra(
            graph, directed=False, indices=roots, min_only=True, return_predecessors=True
        )
        self._outward = np.argsort(self.km, kind="stable").tolist()  # a parent comes before its children
        self._placed = np.isfinite(buses.coordinates).all(axis=1)
        distinct = len(np.unique(buses.coordinates[self._placed], axis=0))
        self.is_schematic = distinct < max(2, _PLACED_SHARE * count)

    def phases(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """Each point's row of Points.phases, and the point that feeds it or −1. Both legs of a split phase have their primary's."""
        buses = points.bus.tolist()
        angle = self._angles[points.node].tolist()
        at_bus = defaultdict(list)
        number = points.phases.tolist()
        for k, bus in enumerate(buses):
            at_bus[bus].append(k)
        phase = list(number)
        upstream = np.full(len(buses), -1)
        for bus in self._outward:
            for k in at_bus[bus] if (feeding := at_bus[self.parent[bus]]) else ():
                misfit = [
                    abs(math.sin(angle[k] - angle[j])) + 0.25 * (number[j][0] != number[k][0])
                    for j in feeding
                ]
                upstream[k] = feeding[misfit.index(min(misfit))]
                if len(at_bus[bus]) < 3 and not number[k][1]:
                    phase[k] = phase[upstream[k]]
        return np.array(phase).reshape(-1, 2), upstream

    def positions(self) -> np.ndarray:
        """(buses, 2)."""
        return self._schematic() if self.is_schematic else self._completed()

    def _completed(self) -> np.ndarray:
        """A bus without coordinates goes beside its neighbour."""
        xy = self._buses.coordinates.copy()
        placed = self._placed
        nudge = 0.006 * np.ptp(xy[placed], axis=0).max()
        for bus in reversed(self._outward):
            if (parent := self.parent[bus]) >= 0 and np.isnan(xy[parent, 0]):
                xy[parent] = xy[bus] + nudge
        for bus in self._outward:
            if np.isnan(xy[bus, 0]):
                xy[bus] = xy[self.parent[bus]] - nudge if self.parent[bus] >= 0 else xy[placed].min(axis=0)
        return xy

    def _schematic(self) -> np.ndarray:
        """Rightwards from the source, with each bus midway beside the ends that it feeds."""
        count = len(self.parent)
        ends, depth, first, taken = np.zeros((4, count + 1))  # the last entry stands for the roots' parent
        parents = np.where(self.parent < 0, count, self.parent)
        for bus in reversed(self._outward):
            ends[bus] = max(ends[bus], 1)
            ends[parents[bus]] += ends[bus]
        for bus in self._outward:
            parent = parents[bus]
            depth[bus] = depth[parent] + 1
            first[bus] = first[parent] + taken[parent]
            taken[parent] += ends[bus]
        return np.column_stack([depth, -first - ends / 2])[:count]


def segments(ends: np.ndarray, values: np.ndarray) -> np.ndarray:
    """One coordinate of many separate lines as a single trace, with NaN between them."""
    return np.column_stack([values[ends], np.full(len(ends), np.nan)]).ravel().astype(np.float32)
