"""Finds the readings that surprise the prior."""

from functools import cached_property

import numpy as np

from pydsse.estimator.gross_errors import gross_errors
from pydsse.estimator.problem import FAILED_STEP, Problem, redundancy
from pydsse.metering.measure import wrapped
from pydsse.metering.quantities import ANGLES
from pydsse.physics.posterior import PointEstimate, Posterior

FALSE_ALARMS = 0.02  # the share of clean steps that get a second look
HEAVY_TAIL = 8.0  # sigmas that a load may stray from its prior without one, among a few hundred readings
BLOCK = 64  # steps over which a voltage meter's bias is judged


class Screen:
    """A reading is surprising beyond `limit` sigmas, times its `tail`. A local one reads a device's own power."""

    def __init__(self, problem: Problem) -> None:
        problem.calibrate_scores()
        self._problem, channels = problem, problem.sensors.channels
        self._device, self._count, self._size = problem.wiring.device, len(channels), problem.prior.size
        self.is_local, self._is_angle = self._device >= 0, channels.of(*ANGLES)
        self.limit = float(np.sqrt(2 * np.log(max(self._count, 50) / FALSE_ALARMS / 5)))
        # Loads have exponential tails, so the largest of many grows faster than that of Gaussian noise.
        self.tail = np.where(self.is_local, max(self.limit**2 / 15, 1), 1)

    def alarms(self, values: np.ndarray, found: PointEstimate) -> np.ndarray:
        alarms, score = ~(found.change < FAILED_STEP), found.score[:, : self._count]
        largest = np.fmax(np.fmax.reduce(score, initial=0), -np.fmin.reduce(score, initial=0))
        columns = np.flatnonzero(largest > self.limit)
        size, usual_sign = np.abs(score[:, columns]), values[:, columns] * self._problem.usual[0][columns] > 0
        tolerated = self.is_local[columns] & usual_sign & (size < HEAVY_TAIL * self.tail[columns])
        alarms |= ((size > self.limit) & ~tolerated).any(axis=1)
        return alarms

    def biased(self, values: np.ndarray, found: PointEstimate) -> np.ndarray | None:
        """A voltage meter on the wrong phase can be too close to show in one step, but not in many."""
        columns = np.flatnonzero(self._problem.is_voltage)
        if len(values) < BLOCK // 4 or len(columns) < 3:
            return None
        starts, score = np.arange(0, len(values), BLOCK), found.score[:, columns]
        present = (np.abs(score) < 3 * self.limit) & ~np.isnan(values[:, columns])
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

    def wild(self, values: np.ndarray, strictness: float = 1.0) -> np.ndarray:
        """Readings that no state of the feeder explains, and that would keep the solver from converging."""
        problem, (mean, spread) = self._problem, self._problem.usual
        distance = np.abs(np.where(self._is_angle, wrapped(values - mean), values - mean))
        size = np.maximum(problem.scale, np.abs(mean) + spread)
        wild = gross_errors(problem.sensors.channels, distance / strictness, size, spread)
        # A current transformer the wrong way round flips P and Q. Generation does not.
        flipped = (
            self.is_local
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

    def left_out(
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
