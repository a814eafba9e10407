"""The flows in a window of readings, and what their steps say of outages."""

from collections.abc import Callable, Sequence

import numpy as np

from pydsse.estimator.switching.changes import State
from pydsse.estimator.switching.flow_steps import FlowSteps, Step
from pydsse.metering.readings import Readings

KEPT_STEPS = 13  # an hour of five-minute steps to look back over

Recent = dict[str, Sequence[float]]  # by channel: its last KEPT_STEPS values


class Flows:
    """`notable` marks the steps with a rare change. `recent` and `volatility` are for the next window."""

    def __init__(
        self,
        model: FlowSteps,
        readings: Readings,
        hours: np.ndarray,
        recent: Recent,
        volatility: float,
        is_reported: np.ndarray,
        causal: bool,
    ) -> None:
        """`is_reported` marks the steps at which a switch reports a change, so that the flows' step says nothing more."""
        self._model, self._hours, self._is_reported = model, hours, is_reported
        keys = [readings.sensors.channels.keys[k] for k in model.columns]
        before = np.array([recent.get(key, [np.nan] * KEPT_STEPS) for key in keys]).reshape(-1, KEPT_STEPS)
        self._values = np.vstack([before.T, _snapshots(readings, model.columns)])
        self.notable, self._volatility = model.volatility(self._values[KEPT_STEPS - 1 :], hours, volatility)
        self.recent: Recent = dict(zip(keys, self._values[-KEPT_STEPS:].T.tolist(), strict=True))
        self.volatility = float(self._volatility[-1])
        longest_mean = readings.sensors.mean_over.max(initial=0) / np.timedelta64(1, "h")
        self._delay = 2 * longest_mean if causal else 0.0  # hours from an outage to the mean that shows it

    def of_sections(self, step: int, sections: np.ndarray, found_dark: np.ndarray) -> np.ndarray:
        """The log-likelihood ratio that each went off."""
        return self._log_ratios(step, lambda each: self._model.of_sections(each, sections), found_dark)

    def of_transitions(
        self, step: int, pairs: list[tuple[State, State]], found_dark: np.ndarray
    ) -> np.ndarray:
        return self._log_ratios(step, lambda each: self._model.of_transitions(each, pairs), found_dark)

    def _log_ratios(self, step: int, of: Callable[[Step], np.ndarray], found_dark: np.ndarray) -> np.ndarray:
        """Meters that are `found_dark` as their means arrive went off at any of the last few steps."""
        count = np.clip(round(found_dark.any() * self._delay / self._hours[step]), 1, KEPT_STEPS - 1)
        unreported = np.nan if self._is_reported[step] else 0.0
        ratios = [
            of(
                Step(
                    self._values[row - 1],
                    self._values[row] + unreported,
                    self._hours[step],
                    self._volatility[step],
                )
            )
            for row in step + KEPT_STEPS - np.arange(count)
        ]
        return np.where(found_dark, np.logaddexp.reduce(ratios), ratios[0])


def _snapshots(readings: Readings, columns: np.ndarray) -> np.ndarray:
    values = np.full((len(readings), len(columns)), np.nan)
    for series in readings.series:
        if series.span == 1:
            _, mine, theirs = np.intersect1d(columns, series.columns, return_indices=True)
            cells = np.ix_(series.last_steps, mine)
            values[cells] = np.fmax(values[cells], series.values[:, theirs])
    return values
