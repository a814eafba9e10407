"""The voltages that limits apply to: phases to ground, or line to line where a system has no ground."""

from dataclasses import dataclass

import numpy as np

from pydsse.errors import InputError
from pydsse.estimator.interface import Estimate
from pydsse.grid.feeder import Feeder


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


class Points:
    """Named like the places of v: channels. Neutrals and dead nodes are left out."""

    def __init__(self, feeder: Feeder) -> None:
        self._grounded = np.flatnonzero(feeder.phase_nodes & ~feeder.floating)
        self._pairs = feeder.floating_pairs
        self.node = np.concatenate([self._grounded, self._pairs[:, 0]])
        # Each point's phase number, and that of its second node or else 0.
        second = np.pad(feeder.phase[self._pairs[:, 1]], (len(self._grounded), 0))
        self.phases = np.column_stack([feeder.phase[self.node], second])
        self.bus = feeder.buses.of_node[self.node]
        self.base_volts = feeder.base_volts[self.node]
        self.base_volts[len(self._grounded) :] *= 3**0.5
        self.names = (
            *(feeder.nodes[k] for k in self._grounded),
            *(f"{feeder.nodes[a]}.{feeder.phase[b]}" for a, b in self._pairs),
        )

    def per_unit(self, voltages: np.ndarray) -> np.ndarray:
        """From (steps, nodes) complex volts to (steps, points)."""
        across = voltages[:, self._pairs[:, 0]] - voltages[:, self._pairs[:, 1]]
        return self._joined(np.abs(voltages), np.abs(across))

    def sigma(self, estimate: Estimate) -> np.ndarray | None:
        """(steps, points) per unit, if the estimator gives it."""
        if estimate.v_sigma is None:
            return None
        unknown = np.full((len(estimate.time), len(self._pairs)), np.nan)
        return self._joined(estimate.v_sigma, unknown if estimate.v_ll_sigma is None else estimate.v_ll_sigma)

    def _joined(self, by_node: np.ndarray, by_pair: np.ndarray) -> np.ndarray:
        volts = by_node if len(self._grounded) == by_node.shape[1] else by_node[:, self._grounded]
        return (np.hstack([volts, by_pair]) if len(self._pairs) else volts) / self.base_volts
