"""Conditions a prior on each step's readings."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd

from pydsse.estimator.controls import Knowledge, Travel, known_controls
from pydsse.estimator.equations import SOURCE_VARIABLES, Wiring
from pydsse.estimator.interface import FAILED, NO_READINGS, OK, POOR_FIT, Estimate, Estimator
from pydsse.estimator.prior import Prior
from pydsse.estimator.problem import FAILED_STEP, Problem
from pydsse.estimator.safeguards import Safeguards, Suspects
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.physics.posterior import Observations, PointEstimate, Posterior

SURPRISE_RANGE = (0.85, 6.0)  # by which a step scales its variances
FACTOR_DOUBT = 0.035  # the variance that each of many learned factors adds, by fitting the history too well


class ClassicalEstimator(Estimator):
    def __init__(self, kind: str, sensors: Sensors, prior: Prior) -> None:
        super().__init__(kind, sensors)
        self.prior, self._travel = prior, Travel.of(self.feeder)
        self._last: tuple[Problem, Safeguards] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The solver's native tables cannot be copied. They are built again on first use."""
        return vars(self) | {"_last": None}

    def parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self.prior, field.name) for field in dataclasses.fields(self.prior)}

    @classmethod
    def restored(cls, kind: str, sensors: Sensors, parameters: dict[str, Any]) -> Self:
        prior = Prior(**parameters)
        prior.validate(sensors.channels.feeder)
        return cls(kind, sensors, prior)

    def for_feeder(self, feeder: Feeder) -> "ClassicalEstimator":
        def padded(name: str, rows: int) -> np.ndarray:
            array = getattr(self.prior, name)
            return np.concatenate([array, np.zeros((rows, *array.shape[1:]), array.dtype)])

        controls, nodes = (
            len(feeder.controls) - len(self.feeder.controls),
            len(feeder.nodes) - len(self.feeder.nodes),
        )
        by_control: dict[str, Any] = {
            name: padded(name, controls) for name in ("free_mean", "free_variance", "follows", "drift")
        }
        prior = dataclasses.replace(self.prior, model_error=padded("model_error", nodes), **by_control)
        sensors = dataclasses.replace(
            self.sensors, channels=parse_channels(feeder, self.sensors.channels.names)
        )
        return ClassicalEstimator(self.kind, sensors, prior)

    def _prepared(self, sensors: Sensors, doubtful: np.ndarray) -> tuple[Problem, Safeguards]:
        """Kept for the next call, which in service brings the same sensors."""
        last, wiring = self._last, None
        if (
            last
            and last[0].sensors.channels.names == sensors.channels.names
            and set(doubtful) <= set(last[0].wiring.doubtful)
        ):
            before, wiring = last[0].sensors, last[0].wiring
            if np.array_equal(before.absolute, sensors.absolute) and np.array_equal(
                before.share, sensors.share
            ):
                return last
        problem = Problem(self.prior, sensors, wiring or Wiring(sensors.channels, doubtful))
        last = self._last = problem, Safeguards(problem)
        return last

    def chunks(self, readings: Readings, size: int, uncertainty: bool = True) -> Iterator[Estimate]:
        known = known_controls(readings, self.prior, self._travel)
        problem, safeguards = self._prepared(readings.sensors, np.flatnonzero(known.variance.any(axis=0)))
        for first in range(0, len(readings), size):
            rows = slice(first, min(first + size, len(readings)))
            given = problem.snapshot(readings.values[rows], readings.time[rows], known, rows)
            in_doubt = given.free_slack is not None and bool(given.free_slack.any())
            found = problem.solve_with_error_bars(given) if uncertainty or in_doubt else problem.solve(given)
            suspects = safeguards.review(given, found)
            state = np.array(known.state[rows])
            if in_doubt and isinstance(found, Posterior):
                state = self._settled_controls(problem, given, found)
            estimate = self._estimate(problem, readings.time[rows], given, found, state)
            if uncertainty and isinstance(found, Posterior):
                estimate = self._with_sigmas(estimate, found)
            yield dataclasses.replace(estimate, suspects=_suspect_table(readings, rows, suspects, known))

    def _settled_controls(self, problem: Problem, given: Observations, found: Posterior) -> np.ndarray:
        """Moves each doubtful control to its likeliest position, and solves again from there."""
        assert given.state is not None and given.free_slack is not None
        which, controls = problem.wiring.doubtful, np.s_[:, SOURCE_VARIABLES:]
        # A bank's variable moves all its steps.
        steps = np.where(self._travel.is_tap, 1, self._travel.highest)[which]
        estimate = np.nan_to_num(found.free[controls].real) * steps + given.state[:, which]
        variance = np.nan_to_num(found.free_variance[controls].real).clip(0) * steps**2
        position, left = self._travel.settle(estimate, variance, which)
        doubted = given.free_slack[controls] > 0
        decided = doubted & (
            (variance < (0.4 * self._travel.step[which]) ** 2)
            | (np.abs(estimate - position) > self._travel.step[which])
        )
        # A regulator that is far from where it was assumed is solved again too, since the first step was linear.
        moved = decided | (
            doubted & (np.abs(position - given.state[:, which]) > 2.5 * self._travel.step[which])
        )
        state = given.state.copy()
        state[:, which] = np.where(doubted, position, state[:, which])
        given.state[:, which] = np.where(moved, position, given.state[:, which])
        given.free_slack[controls] = np.where(
            decided, np.minimum(left / steps**2, given.free_slack[controls]), given.free_slack[controls]
        )
        rows = np.flatnonzero(moved.any(axis=1))
        found.replace_rows(rows, problem.solve_with_error_bars(given[rows]))
        return state

    def _estimate(
        self,
        problem: Problem,
        time: pd.DatetimeIndex,
        given: Observations,
        found: PointEstimate,
        state: np.ndarray,
    ) -> Estimate:
        count = given.values.shape[1] - np.isnan(given.values).sum(axis=1)
        used = np.maximum(count - (~np.isnan(given.values[:, problem.is_control])).sum(axis=1), 1)
        fit = found.misfit / used
        code = np.where(count == 0, NO_READINGS, np.where(fit > 2 + 8 * np.sqrt(2 / used), POOR_FIT, OK))
        failed = ~(found.change < FAILED_STEP)
        code[failed], found.voltages[failed], found.drawn[failed] = FAILED, np.nan, np.nan
        return Estimate(self.feeder, time, found.voltages, code, state, power=found.drawn, fit=fit)

    def _with_sigmas(self, estimate: Estimate, found: Posterior) -> Estimate:
        feeder, prior = self.feeder, self.prior
        first, second = feeder.floating_pairs.T
        v_ll_sigma = np.sqrt(found.variance[:, found.variance.shape[1] - len(first) :].clip(0))
        power = found.power.view(np.float64)
        loading = np.abs(power, out=power).sum(axis=1) / (
            np.abs([prior.mean.real, prior.mean.imag]).sum() + 1e-9
        )
        widening = np.clip(found.surprise, *SURPRISE_RANGE) * (
            1 + FACTOR_DOUBT * max(prior.factors.shape[1] - 6, 0)
        )
        widening[estimate.code == FAILED] = np.nan
        for sigma, error in (
            (found.v_sigma, feeder.base_volts * prior.model_error),
            (found.vang_sigma, np.degrees(prior.model_error)),
            (v_ll_sigma, 3**0.5 * feeder.base_volts[first] * prior.model_error[second]),
        ):
            sigma *= sigma
            sigma *= widening[:, None]
            sigma += np.outer(loading**2, error**2)
            np.sqrt(sigma, out=sigma)
        found.power_variance[:, ~feeder.live_devices] = 0
        variance = found.power_variance.view(np.float64)
        spread = np.sqrt(
            np.abs(variance, out=variance), out=variance
        )  # round-off can leave a zero just below
        return dataclasses.replace(
            estimate,
            v_sigma=found.v_sigma,
            vang_sigma=found.vang_sigma,
            v_ll_sigma=v_ll_sigma,
            p_sigma=spread[:, ::2],
            q_sigma=spread[:, 1::2],
        )


_NO_SUSPECTS = pd.DataFrame(
    {
        "time": pd.DatetimeIndex([]),
        "channel": pd.Series([], dtype=str),
        "reading": [],
        "expected": [],
        "sigmas": [],
    }
)


def _suspect_table(readings: Readings, rows: slice, found: Suspects, known: Knowledge) -> pd.DataFrame:
    channels, parts = (
        readings.sensors.channels,
        [(found.step + rows.start, found.channel, found.expected, found.sigmas)],
    )
    for k, steps in known.impossible:
        steps = steps[(steps >= rows.start) & (steps < rows.stop)]
        parts.append(
            (
                steps,
                np.full(len(steps), k),
                known.state[steps, channels.index[k]],
                np.full(len(steps), np.inf),
            )
        )
    step, channel, expected, sigmas = map(np.concatenate, zip(*parts, strict=True))
    if not len(step) and readings.time.tz is None:
        return _NO_SUSPECTS.copy(deep=False)
    names = pd.array([channels.names[k] for k in channel.tolist()], dtype=str)
    table = {
        "time": readings.time[step],
        "channel": names,
        "reading": readings.values[step, channel],
        "expected": expected,
        "sigmas": sigmas,
    }
    return pd.DataFrame(table).iloc[np.lexsort((channel, step))].reset_index(drop=True)
