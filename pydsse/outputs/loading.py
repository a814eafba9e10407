"""What flows in the lines and transformers: their loading and their losses."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import ClassVar

import numpy as np

from pydsse.estimator.interface import Estimate
from pydsse.grid.changes import with_elements
from pydsse.grid.element import TRANSFORMERS, Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.grid.network import conductor_currents
from pydsse.outputs.excursions import Series
from pydsse.physics.native import Product


class _Network:
    """The products that give one network's currents."""

    _known: ClassVar["weakref.WeakKeyDictionary[Feeder, _Network]"] = weakref.WeakKeyDictionary()

    def __init__(self, feeder: Feeder) -> None:
        self.gauges = Product(feeder.gauges.current, feeder.state)
        self._elements, self._controlled, self._state = feeder.elements, feeder.controlled, feeder.state
        self._nodes = len(feeder.nodes)

    @classmethod
    def of(cls, feeder: Feeder) -> "_Network":
        if feeder not in cls._known:
            cls._known[feeder] = cls(feeder)
        return cls._known[feeder]

    @cached_property
    def conductors(self) -> tuple[Product, np.ndarray, np.ndarray]:
        """For all that are not grounded: their currents, nodes and elements."""
        node = self._elements.node
        wired = np.flatnonzero((node != GROUND) & (node < self._nodes))
        row = np.full(len(node), GROUND)
        row[wired] = np.arange(len(wired))
        matrix = conductor_currents(self._elements, self._controlled, row, (len(wired), self._nodes))
        return Product(matrix, self._state), node[wired], self._elements.conductors[0][wired]


def conducting(estimate: Estimate) -> Iterator[tuple[np.ndarray, Feeder]]:
    """Estimate.networks, with the dead conductors open that run beside live ones.

    The live ones induce a few volts in such a conductor. It is reported at 0 V, which would take a large current.
    """
    for rows, network in estimate.networks():
        voltages = estimate.voltages if len(rows) == len(estimate.time) else estimate.voltages[rows]
        if voltages.all():
            yield rows, network
            continue
        by_pattern = defaultdict(list)
        for row, dead in zip(rows.tolist(), (voltages == 0) & network.phase_nodes, strict=True):
            by_pattern[dead.tobytes()].append(row)
        for pattern, alike in by_pattern.items():
            yield np.array(alike), _with_dead_conductors_open(network, pattern)


@lru_cache(4)
def _with_dead_conductors_open(network: Feeder, pattern: bytes) -> Feeder:
    elements = network.elements
    owner, terminal, place = elements.conductors
    is_dead = np.append(np.frombuffer(pattern, bool), np.zeros(len(network.absent_nodes) + 1, bool))[
        elements.node
    ]
    near = np.flatnonzero((terminal == 0) & np.isin(elements.kind, ("line", "reactor"))[owner])
    near = near[(elements.terminals[owner[near]] == 2) & elements.closed[near]]
    is_idle = is_dead[near] & is_dead[near + elements.width[owner[near]]]
    changed: dict[int, Element] = {}
    for conductor in near[is_idle & np.isin(owner[near], owner[near[~is_idle]])].tolist():
        element = changed.get(owner[conductor]) or elements[int(owner[conductor])]
        changed[owner[conductor]] = element.with_open_conductor(1, place[conductor] + 1)
    return with_elements(network, changed.values()) if changed else network


def gauge_currents(estimate: Estimate) -> np.ndarray:
    """(steps, gauges) complex amperes, each step in the network that was then in force."""
    networks = list(conducting(estimate))
    if len(networks) == 1:
        return _Network.of(networks[0][1]).gauges(estimate.voltages, estimate.state)
    currents = np.empty((len(estimate.time), len(estimate.feeder.gauges.element)), complex)
    for rows, network in networks:
        currents[rows] = _Network.of(network).gauges(estimate.voltages[rows], estimate.state[rows])
    return currents


def losses(estimate: Estimate, hours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kW that all elements lose at each step, and the kWh that each loses in steps of these lengths."""
    total, by_element = np.empty(len(hours)), np.zeros(len(estimate.feeder.elements))
    for rows, network in conducting(estimate):
        product, node, element = _Network.of(network).conductors
        steps = slice(None) if len(rows) == len(hours) else rows
        voltages = estimate.voltages[steps]
        watts = product(voltages, estimate.state[steps]).view(float)
        watts *= voltages.take(node, axis=1).view(float)
        total[steps] = watts.sum(axis=1) / 1000
        watts[np.isnan(total[steps])] = 0
        energy = np.einsum("t,tk->k", hours[steps], watts) / 1000
        by_element += np.bincount(element.repeat(2), energy, len(by_element))
    return total, by_element


class Loading:
    """The lines and transformers. Each has the gauges of its phases, which are 1 at its rating."""

    def __init__(self, feeder: Feeder) -> None:
        elements, gauges = feeder.elements, feeder.gauges
        self.element = np.flatnonzero(np.isin(elements.kind, ("line", *TRANSFORMERS)))
        self.names = tuple(elements.names[k] for k in self.element.tolist())
        self.is_line = elements.kind[self.element] == "line"
        self._rated = np.flatnonzero((gauges.rated_amps > 0) | (gauges.rated_va > 0))
        self.owner = np.searchsorted(self.element, gauges.element[self._rated])
        self._scale = 1 / np.fmax(gauges.rated_amps, gauges.rated_va)[self._rated]
        self._wound = np.flatnonzero(gauges.rated_va[self._rated] > 0)
        self._ends = gauges.ends[self._rated[self._wound]].T

    def by_gauge(self, estimate: Estimate) -> Series:
        """A line's current over its rating, and a transformer phase's kVA over its share of the nameplate."""
        first, second = (estimate.voltages.take(nodes, axis=1) for nodes in self._ends)
        volts = np.abs(first - second * (self._ends[1] != GROUND))

        def scaled(amperes: np.ndarray) -> np.ndarray:
            share = amperes.take(self._rated, axis=1)
            share *= self._scale
            share[:, self._wound] *= volts
            return share

        sigma = None if estimate.i_sigma is None else scaled(estimate.i_sigma)
        return Series(scaled(np.abs(gauge_currents(estimate))), sigma)

    def by_asset(self, gauges: Series) -> Series:
        """That of each one's most loaded phase. It is NaN without a rating."""
        loading, sigma = np.full((2, len(gauges.values), len(self.element)), np.nan)
        left = np.arange(len(self.owner))
        while len(left):
            owners, first = np.unique(self.owner[left], return_index=True)
            values = gauges.values[:, left[first]]
            greater = ~(values <= loading[:, owners])
            loading[:, owners] = np.where(greater, values, loading[:, owners])
            if gauges.sigma is not None:
                sigma[:, owners] = np.where(greater, gauges.sigma[:, left[first]], sigma[:, owners])
            left = np.delete(left, first)
        return Series(loading, None if gauges.sigma is None else sigma)

    def of(self, estimate: Estimate) -> Series:
        return self.by_asset(self.by_gauge(estimate))
