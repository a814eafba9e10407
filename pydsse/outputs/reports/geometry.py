"""Where to draw each bus, and how far it is from the source."""

import cmath
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.grid.feeder import Feeder
from pydsse.grid.topology import LOW_VOLTAGE_KV
from pydsse.outputs.assets import placed
from pydsse.outputs.voltage_limits import Points

_PLACED_SHARE = 0.3  # of the buses, for the model's own coordinates to be used
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)


class Tree:
    """The shortest paths from the source. An island hangs from one of its own buses."""

    def __init__(self, feeder: Feeder) -> None:
        buses = feeder.buses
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
        self.is_low_voltage = np.zeros(count, bool)
        self.is_low_voltage[buses.of_node] = feeder.base_volts < 1000 * LOW_VOLTAGE_KV
        self._coordinates = placed(feeder)
        self._known = np.unique(self._coordinates[np.isfinite(self._coordinates).all(axis=1)], axis=0)
        # A service's buses seldom have coordinates, so only as many count as a wholly low-voltage feeder needs.
        drawn = max(int(np.count_nonzero(~self.is_low_voltage)), count / 4)
        self.is_schematic = bool(len(self._known) < max(2, _PLACED_SHARE * drawn))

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

    def farthest(self, buses: Sequence[int]) -> int:
        return max(buses, key=self.km.__getitem__)

    def positions(self) -> np.ndarray:
        """(buses, 2). No two are the same."""
        return self._schematic() if self.is_schematic else self._completed()

    def _completed(self) -> np.ndarray:
        """Buses without coordinates of their own, as services often are, fan out from the bus that feeds them."""
        given = self._coordinates
        count = len(given)
        places = given[:, 0] + 1j * given[:, 1]
        stride = np.ptp(self._known, axis=0).max() * min(0.25 / count**0.5, 0.04)
        fed = np.flatnonzero(self.parent >= 0)
        places[fed[places[fed] == places[self.parent[fed]]]] = np.nan
        corner = complex(*self._known.min(axis=0))
        parents = self.parent.tolist()
        children = defaultdict(list)
        ends = np.zeros(count)  # of the branches that fan out from a bus
        for bus in reversed(self._outward):
            parent = parents[bus]
            children[parent].append(bus)
            if cmath.isnan(places[bus]) and parent < 0:
                places[bus] = corner - stride
            elif cmath.isnan(places[bus]):
                ends[bus] = max(ends[bus], 1)
                ends[parent] += ends[bus]

        is_fixed = ~np.isnan(places)
        for bus in np.flatnonzero(is_fixed & (ends > 0)).tolist():
            wired = [each for each in (parents[bus], *children[bus]) if each >= 0 and is_fixed[each]]
            middle, width = _widest_opening(np.angle(places[wired] - places[bus]))
            waiting = [(bus, middle - width / 2, width / ends[bus], 1)]
            while waiting:
                above, start, wedge, depth = waiting.pop()
                for child in children[above]:
                    if not is_fixed[child]:
                        places[child] = places[bus] + cmath.rect(
                            depth * stride, start + wedge * ends[child] / 2
                        )
                        waiting.append((child, start, wedge, depth + 1))
                        start += wedge * ends[child]

        # What still coincides, such as the two ends of an open tie, goes on a sunflower's spiral.
        turn = pd.Series(places).groupby(pd.factorize(places)[0]).cumcount().to_numpy()
        places += stride / 2 * turn**0.5 * np.exp(1j * _GOLDEN_ANGLE * turn)
        return np.column_stack([places.real, places.imag])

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


def _widest_opening(angles: np.ndarray) -> tuple[float, float]:
    """The middle of the widest angle between some directions, and a width within it that keeps clear of them."""
    angles = np.sort(angles) if len(angles) else np.zeros(1)
    widths = np.diff(angles, append=angles[0] + 2 * np.pi)
    widest = widths.argmax()
    return angles[widest] + widths[widest] / 2, 0.7 * min(widths[widest], 1.2 * np.pi)
