"""Tells broken meters from real events.

A step whose readings surprise the prior is solved again and again. Each time, the likeliest
explanation is adopted: a reading is wrong and is left out, or a device has really left its usual
range and gets a wide prior. Evidence is in units of chi-square, twice the log of the odds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pydsse.estimators.classical.problem import FAILED_STEP, Problem, redundancy
from pydsse.metering.channels import ANGLES
from pydsse.metering.measure import wrapped
from pydsse.physics.posterior import Observations, PointEstimate, Posterior

FALSE_ALARMS = 0.02  # the share of clean steps that get a second look
HEAVY_TAIL = 8.0  # sigmas that a load may stray from its prior without one, among a few hundred readings
BLOCK = 64  # steps over which a voltage meter's bias is judged
MAX_PASSES = 16
# In multiples of a device's usual size, and the evidence that each costs.
EVENT_SPREADS = ((2.0, 2.0), (8.0, 8.0))
PERSISTENCE = 12.0  # evidence for an event that lasts
FLIP = 6.0  # and for a reading that would fit with the other sign
RIVAL_MARGIN = (
    1.5  # times the evidence of a fault that lasts one step, for an unmetered device to take the blame
)
WIDESPREAD = 0.1  # when this share of the metered devices has events, the others may too


@dataclass(frozen=True)
class Suspects:
    step: np.ndarray
    channel: np.ndarray
    expected: np.ndarray
    sigmas: np.ndarray


class Safeguards:
    def __init__(self, problem: Problem) -> None:
        problem.calibrate_scores()
        self._problem, channels = problem, problem.sensors.channels
        self._device, self._count = problem.wiring.device, len(channels)
        self._is_local, self._is_angle = self._device >= 0, channels.of(*ANGLES)
        self._limit = float(np.sqrt(2 * np.log(max(self._count, 50) / FALSE_ALARMS / 5)))
        # Loads have exponential tails, so the largest of many grows faster than that of Gaussian noise.
        self._tail = np.where(self._is_local, max(self._limit**2 / 15, 1), 1)
        self._size = problem.prior.size
        self._group = np.where(self._is_local, self._device, len(self._size) + np.arange(self._count))
        self._metered = max(len(np.unique(self._device[self._is_local])), 1)

    def review(self, given: Observations, found: PointEstimate, blocks: bool = True) -> Suspects:
        """Mends `given` and `found` where they need it. Steps inform each other only within a BLOCK."""
        values, alarms = given.values, self._alarms(given.values, found)
        score = found.score.copy(order="F") if alarms.any() else found.score
        suspects = self._mend(given, found, score, np.flatnonzero(alarms), None)
        # Only now, since a real event also biases the voltages nearby until it is followed.
        biased = self._biased(given.values, found) if blocks else None
        if biased is None:
            return suspects
        given.values = values
        return self._mend(given, found, score, np.flatnonzero(alarms | biased.any(axis=1)), biased)

    def _mend(
        self,
        given: Observations,
        found: PointEstimate,
        score: np.ndarray,
        rows: np.ndarray,
        biased: np.ndarray | None,
    ) -> Suspects:
        if not len(rows):
            return Suspects(rows, rows, np.zeros(0), np.zeros(0))
        part = given[rows]
        values, part.slack = part.values, np.zeros((len(rows), len(self._size)))
        beside = rows + np.array([[-2], [-1], [1], [2]])
        beside = np.where((beside // BLOCK == rows // BLOCK) & (beside < len(given.values)), beside, -1)
        final = self._wild(values)  # these get no second chance
        if biased is not None:
            final |= biased[rows]
        rejected, forgiven = final.copy(), np.zeros_like(final)
        (expected, sigmas), judged = np.zeros((2, *values.shape)), found.score[rows]

        active = np.arange(len(rows))
        for turn in range(MAX_PASSES):
            part.values = np.where(rejected, np.nan, values)
            latest = self._problem.evidence(part[active])
            judged[active] = latest.score
            expected[active], sigmas[active], precision = self._left_out(
                values[active], rejected[active], latest
            )
            if turn == MAX_PASSES - 1:
                break
            back = (
                rejected[active]
                & ~final[active]
                & ~forgiven[active]
                & (np.abs(sigmas[active]) < self._limit - 0.5)
            )
            evidence = np.where(rejected[active], 0, sigmas[active])
            wrong, spread = self._explain(
                values[active],
                expected[active],
                evidence,
                precision,
                partial(self._lasting, given, score, beside[:, active]),
                latest,
                turn,
            )
            wrong |= (
                ~(latest.change < FAILED_STEP)[:, None]
                & ~rejected[active]
                & self._wild(values[active], 0.5 ** (turn + 1))
            )
            grown = self._with_company(np.maximum(part.slack[active], spread))
            changed = (
                back.any(axis=1)
                | wrong.any(axis=1)
                | (grown > part.slack[active]).any(axis=1)
                | (~(latest.change < FAILED_STEP) & (turn < 6))
            )
            rejected[active], part.slack[active] = (rejected[active] & ~back) | wrong, grown
            forgiven[active] |= back
            if not len(active := active[changed]):
                break

        solve = self._problem.solve_with_error_bars if isinstance(found, Posterior) else self._problem.solve
        found.replace_rows(rows, solve(part))
        found.score[rows] = judged
        given.values = given.values.copy(order="F")
        given.values[rows] = part.values
        given.slack = np.zeros((len(given.values), len(self._size)))
        given.slack[rows] = part.slack
        step, channel = np.nonzero(rejected)
        return Suspects(rows[step], channel, expected[step, channel], sigmas[step, channel])

    def _alarms(self, values: np.ndarray, found: PointEstimate) -> np.ndarray:
        alarms, score = ~(found.change < FAILED_STEP), found.score[:, : self._count]
        largest = np.fmax(np.fmax.reduce(score, initial=0), -np.fmin.reduce(score, initial=0))
        columns = np.flatnonzero(largest > self._limit)
        size, usual_sign = np.abs(score[:, columns]), values[:, columns] * self._problem.usual[0][columns] > 0
        tolerated = self._is_local[columns] & usual_sign & (size < HEAVY_TAIL * self._tail[columns])
        alarms |= ((size > self._limit) & ~tolerated).any(axis=1)
        return alarms

    def _biased(self, values: np.ndarray, found: PointEstimate) -> np.ndarray | None:
        """A voltage meter on the wrong phase can be too close to show in one step, but not in many."""
        columns = np.flatnonzero(self._problem.is_voltage)
        if len(values) < BLOCK // 4 or len(columns) < 3:
            return None
        starts, score = np.arange(0, len(values), BLOCK), found.score[:, columns]
        present = (np.abs(score) < 3 * self._limit) & ~np.isnan(values[:, columns])
        count = np.add.reduceat(present, starts, dtype=float)
        mean = np.add.reduceat(np.where(present, score, 0), starts) / np.maximum(count, 1)
        excess = np.where(
            count >= BLOCK // 4, np.abs(mean) / (self._allowed_bias + 4 / np.sqrt(np.maximum(count, 1))), 0
        )
        if not (excess > 1).any():
            return None
        biased = np.zeros(values.shape, bool)
        biased[:, columns] = ((excess > 1) & (excess > 0.7 * excess.max(axis=1, keepdims=True))).repeat(
            BLOCK, axis=0
        )[: len(values)]
        return biased & ~np.isnan(values)

    @cached_property
    def _allowed_bias(self) -> np.ndarray:
        """By voltage channel, in its scores: what an unmetered load that doubles, or a wrong impedance, could cause."""
        problem = self._problem
        noise = problem.gaussian.noise[: self._count]
        unit = problem.sensors.sigma(problem.usual[0]) ** 2 + noise[:, 2] + noise[:, 3]
        lasting = (
            np.maximum(16 * noise[:, 3], 4 * problem.prediction_variance(self._size**2))
            + 16 * problem.model_error**2
        )
        return (0.5 + np.sqrt(lasting / unit))[problem.is_voltage]

    def _wild(self, values: np.ndarray, strictness: float = 1.0) -> np.ndarray:
        """Readings that no state of the feeder explains, and that would keep the solver from converging."""
        problem, (mean, spread) = self._problem, self._problem.usual
        distance = np.abs(np.where(self._is_angle, wrapped(values - mean), values - mean))
        reach = np.where(
            problem.is_voltage,
            0.35 * problem.scale + 6 * spread,
            20 * np.maximum(problem.scale, np.abs(mean) + spread),
        )
        wild = (distance > strictness * reach) & ~problem.is_control
        # A current transformer the wrong way round flips P and Q. Generation does not.
        flipped = (
            self._is_local
            & (np.abs(values + mean) < 2.5 * spread)
            & (values * mean < 0)
            & (distance > 3 * spread)
        )
        row, channel = np.nonzero(flipped)
        is_q = problem.sensors.channels.of("q")[channel]
        keys = row * len(self._size) + self._device[channel]
        both = np.isin(keys, keys[is_q]) & np.isin(keys, keys[~is_q])
        wild[row[both], channel[both]] = True
        return wild

    def _left_out(
        self, values: np.ndarray, rejected: np.ndarray, found: Posterior
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each reading's prediction from the others, its distance from that in sigmas, and that sigma^-2."""
        expected, variance = found.expected[:, : self._count], found.variance[:, : self._count].clip(0)
        residual = np.where(self._is_angle, wrapped(values - expected), values - expected)
        declared = self._problem.sensors.sigma(expected) ** 2 + self._problem.gaussian.noise[: self._count, 2]
        noise = np.where(rejected, declared, found.sigma[:, : self._count] ** 2)
        shown = redundancy(variance, noise)
        residual, precision = (
            np.where(rejected, residual, residual / shown),
            np.where(rejected, 1 / (noise + variance), shown / noise),
        )
        return values - residual, np.nan_to_num(residual * np.sqrt(precision)), np.nan_to_num(precision)

    def _explain(
        self,
        values: np.ndarray,
        expected: np.ndarray,
        sigmas: np.ndarray,
        precision: np.ndarray,
        lasting: Callable[..., tuple[np.ndarray, np.ndarray]],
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

        lasts, alone = lasting(row, channel, value, predicted)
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

    def _lasting(
        self,
        given: Observations,
        score: np.ndarray,
        beside: np.ndarray,
        row: np.ndarray,
        channel: np.ndarray,
        value: np.ndarray,
        predicted: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far the steps before and after share each reading's surprise, from 0 to 1, and where none of them does."""
        steps = beside[:, row]
        theirs = np.where(steps >= 0, given.values[steps, channel], np.nan)
        shared = (np.abs(theirs - value) < np.abs(theirs - predicted)) & (
            score[steps, channel] * np.sign(value - predicted) > 1.5
        )
        present = (~np.isnan(theirs)).sum(axis=0)
        return np.minimum(2 * shared.sum(axis=0) / np.maximum(present, 1), 1), (present > 0) & ~shared.any(
            axis=0
        )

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

    def _with_company(self, slack: np.ndarray) -> np.ndarray:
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
