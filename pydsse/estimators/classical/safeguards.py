"""Tells broken meters from real events.

A step whose readings surprise the prior is solved again and again. Each time, the likeliest
explanation is adopted: a reading is wrong and is left out, or a device has really left its usual
range and gets a wide prior. Evidence is in units of chi-square, twice the log of the odds.
"""

from dataclasses import dataclass

import numpy as np

from pydsse.estimators.classical.problem import FAILED_STEP, Problem, redundancy
from pydsse.metering.channels import ANGLES
from pydsse.metering.measure import wrapped
from pydsse.physics.posterior import Posterior, Snapshot

FALSE_ALARMS = 0.02  # the share of clean steps that get a second look
HEAVY_TAIL = 8.0  # sigmas that a load may stray from its prior without one
BLOCK = 64  # steps over which a voltage meter's bias is judged
MAX_PASSES = 16
EVENT_SPREADS = (
    (2.0, 2.0),
    (8.0, 8.0),
)  # in multiples of a device's usual size, and the evidence that each costs
PERSISTENCE, FLIP = (
    12.0,
    6.0,
)  # evidence for an event that lasts, and for a reading that would fit with the other sign
WIDESPREAD = 0.1  # when this share of the metered devices has events, the others may too


@dataclass(frozen=True)
class Suspects:
    step: np.ndarray
    channel: np.ndarray
    expected: np.ndarray
    sigmas: np.ndarray


class Safeguards:
    def __init__(self, problem: Problem) -> None:
        self._problem, channels = problem.calibrated(), problem.sensors.channels
        self._device, self._count = problem.wiring.device, len(channels)
        self._is_local, self._is_angle = self._device >= 0, channels.of(*ANGLES)
        self._limit = float(np.sqrt(2 * np.log(max(self._count, 50) / FALSE_ALARMS / 5)))
        self._size = problem.prior.size
        self._group = np.where(self._is_local, self._device, len(self._size) + np.arange(self._count))
        self._metered = max(len(np.unique(self._device[self._is_local])), 1)

    def review(
        self, given: Snapshot, found: Posterior, around: np.ndarray, offset: int, blocks: bool = True
    ) -> Suspects:
        """Mends `given` and `found` where they need it. given.values is `around` from row `offset` on."""
        biased = self._biased(given.values, found) if blocks else None
        rows = np.flatnonzero(
            self._alarms(given.values, found) | (biased.any(axis=1) if biased is not None else False)
        )
        if not len(rows):
            return Suspects(rows, rows, np.zeros(0), np.zeros(0))
        part = given[rows]
        values, part.slack = part.values, np.zeros((len(rows), len(self._size)))
        neighbours = np.stack(
            [
                np.where(
                    ((k := rows + offset + step) >= 0)[:, None] & (k < len(around))[:, None],
                    around[k % len(around)],
                    np.nan,
                )
                for step in (-2, -1, 1, 2)
            ]
        )
        final = self._wild(values) | (
            biased[rows] if biased is not None else False
        )  # these get no second chance
        rejected, forgiven = final.copy(), np.zeros_like(final)
        expected, sigmas = np.zeros((2, *values.shape))

        active = np.arange(len(rows))
        for turn in range(MAX_PASSES):
            part.values = np.where(rejected, np.nan, values)
            latest = self._problem.solve(part[active], variances=True, strain=True)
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
                values[active], expected[active], evidence, precision, neighbours[:, active], latest, turn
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

        found.replace_rows(
            rows,
            self._problem.solve(part)
            if found.variance is None
            else self._problem.solve_with_error_bars(part),
        )
        given.values = given.values.copy(order="F")
        given.values[rows] = part.values
        given.slack = np.zeros((len(given.values), len(self._size)))
        given.slack[rows] = part.slack
        step, channel = np.nonzero(rejected)
        return Suspects(rows[step], channel, expected[step, channel], sigmas[step, channel])

    def _alarms(self, values: np.ndarray, found: Posterior) -> np.ndarray:
        alarms, score = ~(found.change < FAILED_STEP), found.score[:, : self._count]
        for k in np.flatnonzero(
            np.fmax(np.fmax.reduce(score, initial=0), -np.fmin.reduce(score, initial=0)) > self._limit
        ):
            size = np.abs(score[:, k])
            tolerated = (
                self._is_local[k] & (size < HEAVY_TAIL) & (values[:, k] * self._problem.usual[0][k] > 0)
            )
            alarms |= (size > self._limit) & ~tolerated
        return alarms

    def _biased(self, values: np.ndarray, found: Posterior) -> np.ndarray | None:
        """A voltage meter on the wrong phase can be too close to show in one step, but not in many."""
        problem, columns = self._problem, np.flatnonzero(self._problem.is_voltage)
        if len(values) < BLOCK // 4 or len(columns) < 3:
            return None
        starts, score = np.arange(0, len(values), BLOCK), found.score[:, columns]
        present = (np.abs(score) < 3 * self._limit) & ~np.isnan(values[:, columns])
        count = np.add.reduceat(present, starts, dtype=float)
        mean = np.add.reduceat(np.where(present, score, 0), starts) / np.maximum(count, 1)
        typical = problem.gaussian.noise[columns, 3]
        lasting = typical + problem.model_error[columns] ** 2  # errors that averaging does not shrink
        share = lasting / (
            typical
            + problem.gaussian.noise[columns, 2]
            + problem.sensors[columns].sigma(problem.usual[0][columns]) ** 2
        )
        excess = np.where(
            count >= BLOCK // 4, np.abs(mean) / (0.6 + 4 * np.sqrt(share + 1 / np.maximum(count, 1))), 0
        )
        if not (excess > 1).any():
            return None
        biased = np.zeros(values.shape, bool)
        biased[:, columns] = ((excess > 1) & (excess > 0.7 * excess.max(axis=1, keepdims=True))).repeat(
            BLOCK, axis=0
        )[: len(values)]
        return biased & ~np.isnan(values)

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
        assert found.variance is not None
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
        neighbours: np.ndarray,
        found: Posterior,
        turn: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The readings to leave out, and the variance to add to each device."""
        wrong, added = np.zeros(values.shape, bool), np.zeros((len(values), len(self._size)))
        row, channel = np.nonzero(np.abs(sigmas) > self._limit)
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

        near = np.abs(neighbours[:, row, channel] - value) < np.abs(neighbours[:, row, channel] - predicted)
        lasts = np.where(
            near.any(axis=0),
            near.sum(axis=0) / np.maximum((~np.isnan(neighbours[:, row, channel])).sum(axis=0), 1),
            0,
        )
        lasting = np.zeros(added.shape)
        local = self._is_local[channel]
        np.maximum.at(lasting, (row[local], self._device[channel[local]]), np.minimum(2 * lasts[local], 1))
        fault += PERSISTENCE / 2 * ((lasts == 0) & (~np.isnan(neighbours[:, row, channel])).any(axis=0))
        event, spread_needed = self._events(found)
        event += PERSISTENCE * lasting
        event_row, device = np.nonzero(
            (event > self._limit**2 / 2) & np.isin(np.arange(len(values)), row)[:, None]
        )

        # The best explanation for each device or other meter, then the best few for each step.
        rows, gain = np.concatenate([row, event_row]), np.concatenate([fault, event[event_row, device]])
        group = np.concatenate([self._group[channel], device])
        order = np.lexsort((-gain, rows))
        order = order[
            np.sort(
                np.unique(rows[order] * (len(self._size) + self._count) + group[order], return_index=True)[1]
            )
        ]
        first = np.searchsorted(rows[order], rows[order])
        rank = np.arange(len(order)) - first
        chosen = order[
            (rank == 0)
            | (
                (rank < 2 ** (turn - 1))
                & (gain[order] > np.maximum(0.3 * gain[order][first], 2 * self._limit**2))
            )
        ]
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

    def _with_company(self, slack: np.ndarray) -> np.ndarray:
        widespread = (slack > 0).sum(axis=1) >= max(3, WIDESPREAD * self._metered)
        return np.maximum(slack, widespread[:, None] * self._size**2)
