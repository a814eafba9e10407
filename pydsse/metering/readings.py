"""Readings of many channels, as snapshots and as means, on one grid of steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from pydsse.metering.sensors import Sensors

_COLUMNS_AT_ONCE = 128  # so that working copies stay small beside the table


@dataclass(frozen=True, eq=False)
class Series:
    """Channels on one clock. Row k is the mean over steps [start + k*span, start + (k+1)*span)."""

    columns: np.ndarray  # indices into sensors.channels, rising
    values: (
        np.ndarray
    )  # (rows, len(columns)), NaN for gaps; energy as mean kW. It may be a view of the user's frame
    span: int = 1  # 1 for snapshots, and for means over one step
    start: int = 0  # may be negative, where the first interval began before the first step

    def within(self, first: int, stop: int) -> "Series":
        """The rows that overlap steps [first, stop), with steps counted from `first`."""
        first_row = max(0, (first - self.start) // self.span)
        stop_row = max(0, -((self.start - stop) // self.span)) if stop > first else 0
        start = self.start + first_row * self.span - first
        return Series(self.columns, self.values[first_row:stop_row], self.span, start)

    @property
    def last_steps(self) -> np.ndarray:
        """The step that ends each row."""
        return self.start + self.span * (1 + np.arange(len(self.values))) - 1


@dataclass(frozen=True, eq=False)
class Readings:
    """A channel may be in several series, as when its interval changes, but its readings never overlap."""

    time: pd.DatetimeIndex
    sensors: Sensors
    series: tuple[Series, ...]

    @classmethod
    def of_snapshots(cls, time: pd.DatetimeIndex, values: np.ndarray, sensors: Sensors) -> "Readings":
        """From (steps, channels) values, which are not copied."""
        return cls(time, sensors, (Series(np.arange(values.shape[1]), values),))

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def values(self) -> np.ndarray:
        """(steps, channels), with a mean repeated at each step of its interval, and NaN for no reading."""
        if len(self.series) == 1:
            (only,) = self.series
            if (only.span, only.start) == (1, 0) and only.values.shape == (
                len(self),
                len(self.sensors.channels),
            ):
                return only.values
        return self.at(np.arange(len(self)))

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Some rows of `values`, without making the others."""
        table = np.full((len(steps), len(self.sensors.channels)), np.nan, order="F")
        for series in self.series:
            rows = (steps - series.start) // series.span
            covered = np.flatnonzero((rows >= 0) & (rows < len(series.values)))
            for first in range(0, len(series.columns), _COLUMNS_AT_ONCE):
                some = slice(first, first + _COLUMNS_AT_ONCE)
                cells = np.ix_(covered, series.columns[some])
                table[cells] = np.fmax(
                    table[cells], series.values[rows[covered], some]
                )  # fmax passes over NaN
        return table

    @cached_property
    def counts(self) -> np.ndarray:
        """The readings present, by channel. A mean counts once, however many steps it spans."""
        counts = np.zeros(len(self.sensors.channels), np.int64)
        for series in self.series:
            counts[series.columns] += len(series.values) - np.isnan(series.values).sum(axis=0)
        return counts

    def __getitem__(self, steps: slice) -> "Readings":
        """Consecutive steps, with every interval that overlaps them. Nothing is copied."""
        first, stop, stride = steps.indices(len(self))
        if stride != 1:
            raise IndexError("readings are sliced by consecutive steps; use `at` for others")
        parts = (series.within(first, stop) for series in self.series)
        return Readings(self.time[steps], self.sensors, tuple(part for part in parts if len(part.values)))

    def columns(self, which: np.ndarray) -> "Readings":
        """The channels that a mask or a list of distinct indices chooses, in that order."""
        chosen = np.arange(len(self.sensors.channels))[which]
        position = np.full(len(self.sensors.channels), -1)
        position[chosen] = np.arange(len(chosen))
        parts = []
        for series in self.series:
            columns = position[series.columns]
            kept = np.argsort(columns)[np.count_nonzero(columns < 0) :]
            if len(kept):
                parts.append(replace(series, columns=columns[kept], values=series.values[:, kept]))
        return Readings(self.time, self.sensors[chosen], tuple(parts))

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.values, self.time, self.sensors.channels.names)
