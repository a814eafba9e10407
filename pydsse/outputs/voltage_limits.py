"""The voltages that limits apply to, at the nodes and at the customers."""

from dataclasses import dataclass

import numpy as np

from pydsse.errors import InputError
from pydsse.estimator.assumptions import SUPPLIED_VOLTAGE
from pydsse.estimator.interface import Estimate
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.grid.supply import Spans


@dataclass(frozen=True)
class Limits:
    """Per unit."""

    low: float = 0.95
    high: float = 1.05

    def __post_init__(self) -> None:
        if not 0 <= self.low < self.high < 2:
            raise InputError(
                f"the limits are per unit, the lower first, such as 0.95,1.05, not {self.low:g},{self.high:g}"
            )

    def margin(self, per_unit: np.ndarray) -> np.ndarray:
        """The distance to the nearer limit, negative outside."""
        return np.minimum(per_unit - self.low, self.high - per_unit)


def supplied_voltages(estimate: Estimate) -> np.ndarray:
    """With 0 V where an outage has cut the supply, though other phases feed some back through a delta."""
    if estimate.incidents is None or estimate.incidents.empty:
        return estimate.voltages
    feeder, incidents = estimate.feeder, estimate.incidents
    in_outage = estimate.time.isin(incidents["time"][incidents["kind"] == "outage"])
    is_low = np.abs(estimate.voltages) < SUPPLIED_VOLTAGE * np.abs(feeder.voltages) * feeder.phase_nodes
    return np.where(is_low & in_outage[:, None], 0, estimate.voltages)


class Points:
    """Some spans of Feeder.supply, by default the nodes'. They are named like the places of v: channels."""

    def __init__(self, feeder: Feeder, spans: Spans | None = None) -> None:
        spans = spans or feeder.supply.nodes
        self.node, other = spans.ends.T
        self.bus = feeder.buses.of_node[self.node]
        self.base_volts = spans.nominal
        self.names = tuple(
            feeder.nodes[a] if b == GROUND else f"{feeder.nodes[a]}.{feeder.phase[b]}"
            for a, b in spans.ends.tolist()
        )
        # Each point's phase number, and that of its second node if that is a phase, or else 0.
        second = np.append(feeder.phase * feeder.phase_nodes, 0)[other]
        self.phases = np.column_stack([feeder.phase[self.node], second])
        self._between = np.flatnonzero(other != GROUND)
        self._other = other[self._between]
        self._to_phase = np.flatnonzero(second[self._between])
        key = [len(feeder.nodes), 1]
        self._pair = np.searchsorted(feeder.supply.pairs.ends @ key, spans.ends[self._between] @ key)
        self._is_every_node = np.array_equal(self.node, np.arange(len(feeder.nodes)))

    def per_unit(self, voltages: np.ndarray) -> np.ndarray:
        """From (steps, nodes) complex volts to (steps, points). It is NaN at a dead phase, which is an outage."""
        phasors = voltages if self._is_every_node else voltages.take(self.node, axis=1)
        volts = np.abs(phasors)
        dead = None if volts.all() else volts == 0
        if len(self._between):
            other = voltages.take(self._other, axis=1)
            volts[:, self._between] = np.abs(phasors.take(self._between, axis=1) - other)
            rows, columns = np.nonzero(other.take(self._to_phase, axis=1) == 0)
            volts[rows, self._between[self._to_phase[columns]]] = np.nan
        if dead is not None:
            volts[dead] = np.nan
        volts *= 1 / self.base_volts
        return volts

    def of(self, estimate: Estimate) -> np.ndarray:
        return self.per_unit(supplied_voltages(estimate))

    def sigma(self, estimate: Estimate) -> np.ndarray | None:
        """(steps, points) per unit, if the estimator gives it."""
        if estimate.v_sigma is None or estimate.pair_sigma is None:
            return None
        volts = estimate.v_sigma.take(self.node, axis=1)
        volts[:, self._between] = estimate.pair_sigma.take(self._pair, axis=1)
        volts *= 1 / self.base_volts
        return volts


class Customers:
    """The loads. Each has the `points` at its terminals, unless the script gives it no supply."""

    def __init__(self, feeder: Feeder) -> None:
        self.device = np.flatnonzero(feeder.loads)
        self.names = tuple(feeder.devices[k] for k in self.device.tolist())
        self.points = Points(feeder, feeder.supply.customers)
        self.owner = np.searchsorted(self.device, feeder.supply.device)  # by point
