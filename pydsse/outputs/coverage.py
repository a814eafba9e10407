"""Which readings were due and did not come. A meter is not missing between two readings at its own pace."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from pydsse.metering.last_reports import latest_report
from pydsse.metering.readings import Readings

_COLUMNS_AT_ONCE = 256  # so that working copies stay small beside the readings
_LONE_STEP = 60_000_000  # microseconds, where one stamp gives no spacing


def usual_step(time: pd.DatetimeIndex) -> int:
    """The median spacing, in microseconds."""
    spacing = np.diff(time.as_unit("us").asi8)
    return int(np.quantile(spacing, 0.5, method="lower")) if len(spacing) else _LONE_STEP


class Coverage:
    """A reading covers its own interval or, if it is a snapshot, the steps until its meter's next is due."""

    def __init__(self, readings: Readings) -> None:
        self._series = [
            replace(series, values=_covered(series.values))
            for series in readings.series
            if len(series.values)
        ]
        self._time = readings.time
        self._channels = len(readings.sensors.channels)

    def steps_heard(self, edges: np.ndarray) -> np.ndarray:
        """(len(edges) − 1, channels): how many of the steps between two edges a reading covers."""
        heard = np.zeros((len(edges) - 1, self._channels), np.int32)
        for series in self._series:
            steps = np.clip(edges - series.start, 0, series.span * len(series.values))
            row = np.minimum(steps // series.span, len(series.values) - 1)
            beyond = ((row + 1) * series.span - steps)[:, None]  # the steps of that row from the edge on
            for first in range(0, len(series.columns), _COLUMNS_AT_ONCE):
                some = slice(first, first + _COLUMNS_AT_ONCE)
                covered = series.values[:, some]
                before = series.span * covered.cumsum(axis=0, dtype=np.int32)[row] - beyond * covered[row]
                heard[:, series.columns[some]] += np.diff(before, axis=0)
        return heard

    def channels_heard(self) -> np.ndarray:
        """By step, how many channels have a reading that covers it."""
        heard = np.zeros(len(self._time), int)
        for series in self._series:
            rows = (np.arange(len(heard)) - series.start) // series.span
            within = (rows >= 0) & (rows < len(series.values))
            heard[within] += np.count_nonzero(series.values, axis=1)[rows[within]]
        return heard

    @cached_property
    def missing(self) -> np.ndarray:
        """By channel, the share of the time that no reading covers, with any stretch of a regular clock that has no rows."""
        steps = np.diff(self._time.as_unit("us").asi8) / usual_step(self._time)
        is_regular = 2 * np.count_nonzero(steps == 1) > len(steps)
        due = 1 + np.maximum(steps.round(), 1).sum() if is_regular else len(self._time)
        return 1 - self.steps_heard(np.array([0, len(self._time)]))[0] / due


def paces(values: np.ndarray) -> np.ndarray:
    """By column, the spacing in rows that recurs most among its values."""
    present = ~np.isnan(values)
    counts = np.count_nonzero(present, axis=0)
    in_a_row = np.count_nonzero(present[1:] & present[:-1], axis=0)
    found = np.ones(len(counts), int)
    for column in np.flatnonzero((counts > 2) & (2 * in_a_row < counts)).tolist():
        times_seen = np.bincount(np.diff(np.flatnonzero(present[:, column])))
        if times_seen.max() > 1:
            found[column] = times_seen.argmax()
    return found


def _covered(values: np.ndarray) -> np.ndarray:
    present, pace = ~np.isnan(values), paces(values)
    rows = np.arange(len(values))
    for column in np.flatnonzero(pace > 1).tolist():
        present[:, column] = rows - latest_report(present[:, column]) < pace[column]
    return present
