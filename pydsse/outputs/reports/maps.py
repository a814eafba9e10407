"""The map of a feeder, and where a name lies on it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pydsse.calibration import patches
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.outputs.reports.contents import FeederMap, View, plain
from pydsse.outputs.reports.geometry import Tree

_LABELLED_BUSES = 25


class Atlas:
    def __init__(self, feeder: Feeder) -> None:
        self.feeder = feeder
        self.tree = Tree(feeder)
        self.source = int(feeder.buses.of_node[feeder.source_nodes[:1]].sum())

    def map(self, views: Sequence[View]) -> FeederMap:
        """With the views that have marks."""
        positions = self.tree.positions()
        positions -= positions.min(axis=0)
        x, y = (plain(axis, 6) for axis in positions.T / (positions.max() or 1))
        marked = [view for view in views if view.subjects] or views[:1]
        buses = self.feeder.buses
        labels = buses.names if len(x) <= _LABELLED_BUSES else ()
        is_service = self.tree.is_low_voltage[buses.links].any(axis=1)
        links, services = buses.links[~is_service].tolist(), buses.links[is_service].tolist()
        is_open = self.feeder.elements.status == 0
        ties = [ends for k in np.flatnonzero(is_open) if len(ends := self.element_buses[k]) == 2]
        return FeederMap(x, y, links, services, ties, self.source, self.tree.is_schematic, labels, marked)

    def behind(self, bus: int, others: np.ndarray) -> np.ndarray:
        """A mask of the `others` that are a bus, or are fed through it."""
        return self._depth_first.beyond(bus, others)

    @cached_property
    def _depth_first(self) -> patches.Tree:
        return patches.Tree(self.feeder)

    @cached_property
    def device_bus(self) -> list[int]:
        branches = self.feeder.branches
        first = np.searchsorted(branches.device, np.arange(len(self.feeder.devices)))
        return self.feeder.buses.of_node[branches.ends[first].min(axis=1)].tolist()

    @cached_property
    def element_buses(self) -> list[list[int]]:
        elements, of_node = self.feeder.elements, self.feeder.buses.of_node
        wired = np.flatnonzero((elements.node != GROUND) & (elements.node < len(of_node)))
        found: list[list[int]] = [[] for _ in elements.names]
        owners = elements.conductors[0][wired].tolist()
        for element, bus in dict.fromkeys(zip(owners, of_node[elements.node[wired]].tolist(), strict=True)):
            found[element].append(bus)
        return found

    def buses_of(self, name: str) -> list[int]:
        """Where a bus, an element, a device, a conductor or node of one, or a channel at any of these lies."""
        name = name.lower()
        for place in (name, name.partition(":")[2]):
            for whole in (place, place.rsplit(".", 1)[0], place.rsplit(".", 2)[0]):
                if whole in self._by_name:
                    return self._by_name[whole]
        return [self.source] if name.startswith("vsource.") else []

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return {
            **{name: [bus] for bus, name in enumerate(self.feeder.buses.names)},
            **{name: [bus] for name, bus in zip(self.feeder.devices, self.device_bus, strict=True)},
            **dict(zip(self.feeder.elements.names, self.element_buses, strict=True)),
        }
