"""Weighs a broken meter against a real event. Evidence is in units of chi-square, twice the log of the odds."""

from dataclasses import dataclass

import numpy as np

from pydsse.estimator.problem import Problem
from pydsse.estimator.screening import BLOCK, Screen
from pydsse.physics.posterior import Posterior

# In multiples of a device's usual size, and the evidence that each costs.
EVENT_SPREADS = ((2.0, 2.0), (8.0, 8.0))
PERSISTENCE = 12.0  # evidence for an event that lasts
FLIP = 6.0  # and for a reading that would fit with the other sign
RIVAL_MARGIN = 1.5  # over a one-step fault's evidence, for an unmetered device to take the blame
WIDESPREAD = 0.1  # the share of metered devices


@dataclass(frozen=True)
class Neighbours:
    """The two steps before and after each of `rows`, within its block."""

    values: np.ndarray  # of all steps, as is the score
    score: np.ndarray
    rows: np.ndarray

    def share(
        self, row: np.ndarray, channel: np.ndarray, value: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far they share each reading's surprise, from 0 to 1, and where none of them does."""
        steps = self.rows[row] + np.array([[-2], [-1], [1], [2]])
        steps = np.where((steps // BLOCK == self.rows[row] // BLOCK) & (steps < len(self.values)), steps, -1)
        theirs = np.where(steps >= 0, self.values[steps, channel], np.nan)
        same_way = self.score[steps, channel] * np.sign(value - predicted) > 1.5
        sharing = (same_way & (np.abs(theirs - value) < np.abs(theirs - predicted))).sum(axis=0)
        present = (~np.isnan(theirs)).sum(axis=0)
        return np.minimum(2 * sharing / np.maximum(present, 1), 1), (present > 0) & (sharing == 0)


class Explanations:
    def __init__(self, problem: Problem, screen: Screen) -> None:
        self._problem, self._device, self._size = problem, problem.wiring.device, problem.prior.size
        self._limit, self._tail, self._is_local = screen.limit, screen.tail, screen.is_local
        self._group = np.where(self._is_local, self._device, len(self._size) + np.arange(len(self._device)))
        self._metered = max(len(np.unique(self._device[self._is_local])), 1)

    def likeliest(
        self,
        values: np.ndarray,
        expected: np.ndarray,
        sigmas: np.ndarray,
        precision: np.ndarray,
        neighbours: Neighbours,
        found: Posterior,
        turn: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The readings to leave out, and the variance to add to each device."""
        wrong, added = np.zeros(values.shape, bool), np.zeros((len(values), len(self._size)))
        row, channel = np.nonzero(np.abs(sigmas) > self._limit * self._tail)
        if not len(row):
            return wrong, added
        value, predicted, (mean, spread) = values[row, channel], expected[row, channel], self._problem.usual
        error, sharpness = value - predicted, precision[row, channel]
        fault = sigmas[row, channel] ** 2 - np.log1p(sharpness * np.maximum(error**2, (0.3 * predicted) ** 2))
        fault += FLIP * (
            (value * mean[channel] < 0)
            & (
                (np.abs(value + predicted) < 0.3 * np.abs(error))
                | (np.abs(value + mean[channel]) < spread[channel])
            )
        )

        lasts, alone = neighbours.share(row, channel, value, predicted)
        fault += PERSISTENCE / 2 * alone
        support, local = np.zeros(added.shape), self._is_local[channel]
        np.maximum.at(support, (row[local], self._device[channel[local]]), lasts[local])
        event, spread_needed = self._events(found)
        event += PERSISTENCE * support
        # An event that no meter of its own shows is a rival of the broken meter, and soaks up other faults too.
        seen = np.zeros(added.shape, bool)
        seen[row[local], self._device[channel[local]]] = True
        passing = np.zeros(len(values))
        np.maximum.at(passing, row, fault * alone)
        event[~seen & (event < RIVAL_MARGIN * passing[:, None])] = 0
        event[np.bincount(row, minlength=len(values)) == 0] = 0
        event_row, device = np.nonzero(event > self._limit**2 / 2)

        step, gain = np.concatenate([row, event_row]), np.concatenate([fault, event[event_row, device]])
        group = np.concatenate([self._group[channel], device])
        may_join = np.concatenate([fault > 2 * self._limit**2, seen[event_row, device]])
        chosen = _best_few(step, group, gain, may_join, 2 ** (turn - 1))
        faults, events = chosen[chosen < len(row)], chosen[chosen >= len(row)] - len(row)
        wrong[row[faults], channel[faults]] = True
        added[event_row[events], device[events]] = spread_needed[event_row[events], device[events]]
        return wrong, added

    def _events(self, found: Posterior) -> tuple[np.ndarray, np.ndarray]:
        """The evidence that each device has left its range, in P alone or in both parts, and the variance for that."""
        assert found.strain is not None
        p, q, pp, pq, qq = np.nan_to_num(found.strain).transpose(2, 0, 1)
        pp, qq = pp.clip(0), qq.clip(0)
        best, variance = np.full(p.shape, -np.inf), np.zeros(p.shape)
        for multiple, cost in EVENT_SPREADS:
            s = (multiple * self._size) ** 2
            a, d = pp + 1 / s, qq + 1 / s
            determinant = np.maximum(a * d - pq**2, 1 / s**2)
            both = (d * p**2 - 2 * pq * p * q + a * q**2) / determinant - np.log(determinant * s**2)
            gain = np.maximum(both, p**2 / a - np.log(a * s)) - cost
            best, variance = np.maximum(best, gain), np.where(gain > best, s, variance)
        return best, variance

    def with_company(self, slack: np.ndarray) -> np.ndarray:
        """Where events are widespread, every device gets some slack."""
        widespread = (slack > 0).sum(axis=1) >= max(3, WIDESPREAD * self._metered)
        return np.maximum(slack, widespread[:, None] * self._size**2)


def _best_few(
    step: np.ndarray, group: np.ndarray, gain: np.ndarray, may_join: np.ndarray, most: float
) -> np.ndarray:
    """Indices of each step's best explanation, and of good ones in other groups that may join it."""
    order = np.lexsort((-gain, step))
    keys = step[order] * (group.max() + 1) + group[order]
    order = order[np.sort(np.unique(keys, return_index=True)[1])]
    best = np.searchsorted(step[order], step[order])
    rank = np.arange(len(order)) - best
    return order[(rank == 0) | ((rank < most) & may_join[order] & (gain[order] > 0.3 * gain[order][best]))]
