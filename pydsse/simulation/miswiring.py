"""Where a real feeder can be wired otherwise than its map: a tap on another phase, a service on another transformer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from pydsse.grid import topology
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND


@dataclass(frozen=True)
class Connection:
    """The terminal by which an element or a load hangs on a bus."""

    name: str
    terminal: int  # from 1
    nodes: np.ndarray
    loads: np.ndarray  # the devices that it supplies


class Wiring:
    def __init__(self, feeder: Feeder) -> None:
        self.feeder = feeder
        self._bus = feeder.buses.of_node
        self._is_phase = np.append(feeder.phase_nodes, False)  # GROUND indexes the last
        self._phase_count = np.bincount(self._bus, feeder.phase_nodes, len(feeder.buses.names))
        self._load_nodes = {
            k: np.where(ends < len(feeder.nodes), ends, GROUND)
            for k, ends in enumerate(feeder.service_points.ends)
            if feeder.loads[k] and feeder.live_devices[k]
        }
        self._loads_at = defaultdict(list)
        for k, nodes in self._load_nodes.items():
            self._loads_at[self._bus_of(nodes)].append(k)
        self._series = [
            each
            for each in feeder.elements
            if each.kind in ("line", "transformer")
            and each.status
            and self._is_phase[each.nodes].any(axis=1).all()
        ]
        self._ends = np.array([[*map(self._bus_of, each.nodes[:2])] for each in self._series], int).reshape(
            -1, 2
        )

    def taps(self) -> list[Connection]:
        """The one-phase laterals, transformers and loads that hang on a bus with three phases, and supply a load."""
        found = [
            Connection(self.feeder.devices[k], 1, nodes, np.array([k]))
            for k, nodes in self._load_nodes.items()
            if self._is_one_phase(k) and self._phase_count[self._bus_of(nodes)] == 3
        ]
        for element, ends in zip(self._series, self._ends, strict=True):
            is_full = self._phase_count[ends] == 3
            if element.phases == 1 and is_full.sum() == 1:
                near = int(is_full.argmax())
                if len(loads := self._loads_beyond(*ends[[near, 1 - near]])):
                    found.append(Connection(element.name, near + 1, element.nodes[near], loads))
        return [
            each for each in found if (self.feeder.phase[each.nodes[self._is_phase[each.nodes]]] <= 3).all()
        ]

    def rotated(self, tap: Connection, turns: int) -> np.ndarray:
        """Its nodes, with each phase one or two further on."""
        phases = self.feeder.bus_phases[self._bus_of(tap.nodes)]
        return np.where(
            self._is_phase[tap.nodes], phases[(self.feeder.phase[tap.nodes] - 1 + turns) % 3], tap.nodes
        )

    def services(self) -> list[Connection]:
        """The last line to each customer of a service transformer, or the load itself if it has no line of its own."""
        transformer = self.feeder.service_points.transformer
        touching = defaultdict(list)
        for k, ends in enumerate(self._ends.tolist()):
            for terminal, bus in enumerate(ends):
                touching[bus].append((self._series[k], terminal))
        found = []
        for bus, loads in self._loads_at.items():
            if not (loads := [k for k in loads if transformer[k] >= 0]):
                continue
            (element, far), *others = touching[bus]
            if element.kind == "line" and not others:
                found.append(Connection(element.name, 2 - far, element.nodes[1 - far], np.array(loads)))
            else:
                own = filter(self._is_one_phase, loads)
                found += [
                    Connection(self.feeder.devices[k], 1, self._load_nodes[k], np.array([k])) for k in own
                ]
        return found

    def neighbours(self, service: Connection) -> Iterator[tuple[int, np.ndarray]]:
        """The other service transformers that have its voltages, nearest first, each with the nodes to hang it on."""
        feeder = self.feeder
        transformers = feeder.service_points.transformer
        own = feeder.elements[int(transformers[service.loads[0]])]
        start = self._bus_of(own.nodes[1])
        size = len(feeder.buses.names)
        graph = scipy.sparse.csr_matrix((np.ones(len(self._ends)), self._ends.T), (size, size))
        hops = scipy.sparse.csgraph.dijkstra(graph, directed=False, indices=start, unweighted=True)
        others = np.unique(transformers[transformers >= 0])
        second = feeder.elements.first_conductor[others] + feeder.elements.width[others]
        buses = self._bus[feeder.elements.node[[second, second + 1]].max(axis=0)]
        for k in np.argsort(hops[buses], kind="stable").tolist():
            if buses[k] != start and (nodes := self._like(service.nodes, buses[k])) is not None:
                yield int(others[k]), nodes

    def _like(self, nodes: np.ndarray, bus: int) -> np.ndarray | None:
        """The nodes of another bus that have about the same phasors."""
        feeder, offered = self.feeder, np.flatnonzero(self._bus == bus)
        found = nodes.copy()
        for k in np.flatnonzero(nodes != GROUND):
            apart = np.abs(feeder.voltages[offered] - feeder.voltages[nodes[k]])
            if (
                apart.min() > 0.25 * feeder.base_volts[nodes[k]]
            ):  # phases are 1.7 apart, and a delta's shift 0.5
                return None
            found[k] = offered[apart.argmin()]
        return found

    def _is_one_phase(self, device: int) -> bool:
        return self.feeder.service_points.phases[device] == 1

    def _bus_of(self, nodes: np.ndarray) -> int:
        return int(self._bus[nodes.max()])

    def _loads_beyond(self, near: int, far: int) -> np.ndarray:
        """None unless one element is all that supplies the far bus."""
        links = self.feeder.buses.links
        is_cut = (np.sort(links) == sorted((near, far))).all(axis=1)
        island = topology.islands(links[~is_cut, 0], links[~is_cut, 1], len(self._phase_count))
        is_alone = (np.sort(self._ends) == sorted((near, far))).all(axis=1).sum() == 1
        beyond = island == island[far]
        if not is_alone or beyond[near] or beyond[self._bus[self.feeder.source_nodes]].any():
            return np.zeros(0, int)
        return np.array(
            [k for bus in np.flatnonzero(beyond).tolist() for k in self._loads_at.get(bus, ())], int
        )
