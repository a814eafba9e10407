"""Cuts a feeder into overlapping patches of meters, so that the work grows only as the feeder does.

A parameter is fitted in the one patch that owns it, from that patch's meters. Leaving out distant meters loses a little
information, and adds no bias. The first patch is the trunk's, and samples the whole feeder.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.estimator.equations import bus_tree
from pydsse.grid.feeder import Feeder
from pydsse.grid.topology import LOW_VOLTAGE_KV
from pydsse.metering.channels import Channels

SAMPLE = 240  # channels in the trunk's patch
OWN = 96  # channels that a patch owns
NEIGHBOURS = 12  # that it borrows at each end
LANDMARKS = 16  # that it borrows from nearest the source, and again from all over the feeder


class Tree:
    """The buses in depth-first order from the source. Those beyond a bus have the places from its own up to its `end`."""

    def __init__(self, feeder: Feeder) -> None:
        reached, parent = bus_tree(feeder)
        count, bus_of = len(feeder.buses.names), feeder.buses.of_node
        self.parent = np.maximum(parent, -1)
        self.graph = scipy.sparse.csr_matrix(
            (np.ones(len(reached) - 1), (parent[reached[1:]], reached[1:])), (count, count)
        )
        self.order = scipy.sparse.csgraph.depth_first_order(self.graph, reached[0])[0]
        self.place, self.depth, size = np.full(count, count), np.full(count, count), np.ones(count, int)
        self.place[self.order] = np.arange(len(self.order))
        for bus in reached[:0:-1].tolist():
            size[parent[bus]] += size[bus]
        self.end = self.place + size

        self.is_low = np.zeros(count, bool)
        self.is_low[bus_of] = feeder.base_volts < 1000 * LOW_VOLTAGE_KV
        self.secondary = np.full(count, -1)  # the bus at which each one's low-voltage wires begin
        self.depth[reached[0]] = 0
        self.secondary[reached[0]] = reached[0] if self.is_low[reached[0]] else -1
        for bus in reached[1:].tolist():
            self.depth[bus] = self.depth[parent[bus]] + 1
            if self.is_low[bus]:
                self.secondary[bus] = self.secondary[parent[bus]] if self.is_low[parent[bus]] else bus

        self.in_loop = np.zeros(count, bool)  # the link to its parent is not its only supply
        for first, second in feeder.buses.links.tolist():
            if first != parent[second] and second != parent[first] and self.place[first] < count:
                while first != second:
                    first, second = sorted((first, second), key=self.depth.item)
                    self.in_loop[second] = True
                    second = parent[second]

        # Each element's buses: the nearest to the source, and the farthest
        elements = feeder.elements
        owner, joined = elements.conductors[0], (elements.node >= 0) & (elements.node < len(bus_of))
        places = self.place[bus_of[elements.node[joined]]]
        near, far = np.full(len(elements), count), np.zeros(len(elements), int)
        np.minimum.at(near, owner[joined], places)
        np.maximum.at(far, owner[joined], places)
        at = np.append(self.order, np.full(count + 1 - len(self.order), -1))
        self.near, self.far = at[near], at[far]
        self.is_link = (elements.status > 0) & (self.near >= 0) & (self.far >= 0) & (near < far)
        self.device_bus = np.zeros(len(feeder.devices), int)
        self.device_bus[feeder.branches.device] = bus_of[feeder.branches.ends.min(axis=1)]

    def beyond(self, bus: int, buses: np.ndarray) -> np.ndarray:
        """A mask of the `buses` that are this one, or are fed through it."""
        return (self.place[buses] >= self.place[bus]) & (self.place[buses] < self.end[bus])

    def counts(self, buses: np.ndarray) -> np.ndarray:
        """By bus: how many of the `buses` are it or beyond it."""
        places = np.sort(self.place[buses])
        return np.searchsorted(places, self.end) - np.searchsorted(places, self.place)


@dataclass(frozen=True)
class Patches:
    channels: list[np.ndarray]  # of each patch
    at_bus: np.ndarray  # the patch that owns a bus's meters and devices
    feeding_bus: np.ndarray  # the patch that owns the elements that feed it
    roots: list[np.ndarray]  # the trunk's buses at which each patch's first and last meters are fed

    @property
    def is_whole(self) -> bool:
        """Whether one patch, besides the trunk's, has everything."""
        return len(self.channels) == 2

    def deciding(self, bus: int, meters: int) -> int:
        """The patch that decides how something at a bus is connected. With many meters, it would fill its own."""
        return 0 if meters > OWN // 4 and not self.is_whole else int(self.at_bus[bus])

    @classmethod
    def of(cls, tree: Tree, channels: Channels) -> "Patches":
        bus = channels.feeder.buses.of_node[channels.node]
        if len(bus) <= 3 * OWN // 2:
            owner = np.ones(len(tree.place), int)
            return cls([np.arange(len(bus))] * 2, owner, owner, [bus[:0]] * 2)
        is_trunk, order = tree.counts(bus) > OWN, np.argsort(tree.place[bus], kind="stable")
        places = tree.place[bus[order]]
        # A patch ends only where a branch leaves the trunk.
        allowed = np.sort(tree.place[is_trunk[tree.parent] & (tree.parent >= 0)])
        before = np.searchsorted(places, allowed)
        cuts, edges = [0], [0]
        for place, done, following in zip(allowed, before, [*before[1:], len(bus)], strict=True):
            if following - edges[-1] > OWN and edges[-1] < done < len(bus):
                cuts.append(place)
                edges.append(done)
        owner = np.searchsorted(cuts, tree.place, "right")

        def sample(count: int) -> np.ndarray:
            return order[np.linspace(0, len(bus) - 1, count).astype(int)]

        nearest = np.argsort(tree.depth[bus], kind="stable")[:LANDMARKS]
        landmarks = np.append(nearest, sample(LANDMARKS))
        parts = [
            np.union1d(order[max(first - NEIGHBOURS, 0) : stop + NEIGHBOURS], landmarks)
            for first, stop in zip(edges, [*edges[1:], len(bus)], strict=True)
        ]
        flows = np.flatnonzero(~channels.of("v") & is_trunk[bus])[:OWN]
        trunk = np.unique(np.concatenate([sample(SAMPLE), nearest, flows, _behind_taps(tree, channels)]))

        def root(at: int) -> int:
            while not is_trunk[at] and tree.parent[at] >= 0:
                at = tree.parent[at]
            return at

        ends = zip(bus[order[edges]], bus[order[np.append(edges[1:], len(bus)) - 1]], strict=True)
        roots = [np.unique([root(first), root(last)]) for first, last in ends]
        return cls([trunk, *parts], owner, np.where(is_trunk, 0, owner), [bus[:0], *roots])


def _behind_taps(tree: Tree, channels: Channels) -> np.ndarray:
    """The voltage meters nearest behind each regulator, from which the trunk's patch follows its taps."""
    table, bus = channels.feeder.control_table, channels.feeder.buses.of_node[channels.node]
    found = [np.zeros(0, int)]
    for far in np.unique(tree.far[table.element[table.kind == "tap"]]).tolist():
        behind = np.flatnonzero(tree.beyond(far, bus) & channels.of("v"))
        found.append(behind[np.argsort(tree.depth[bus[behind]], kind="stable")[:NEIGHBOURS]])
    return np.concatenate(found)
