"""Readings as tables on nested clocks: the longest intervals first, and the single steps last."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from pydsse.metering.measure import wrapped
from pydsse.metering.quantities import ANGLES
from pydsse.metering.readings import Readings, Series

LONGEST_HOURS = (
    2.0  # a longer interval would hide the course of the day, so its mean is held at each step instead
)


@dataclass(frozen=True)
class Mismatch:
    """Values that are means over another time than their row: they stray by `weight` times the variance between the two."""

    shorter: float  # hours
    longer: float
    weight: np.ndarray  # (rows, channels)


@dataclass(frozen=True)
class Table:
    """The rows of one clock. A faster channel is averaged over each row."""

    hours: float  # that a row is the mean of; 0 for single steps
    columns: np.ndarray  # indices of the readings' channels
    samples: np.ndarray  # by column: the readings in a full row
    time: pd.DatetimeIndex  # of each row's middle
    last_step: np.ndarray  # of each row
    values: np.ndarray
    own: np.ndarray | None = (
        None  # a mask of the values that are one reading and end in their row; None for all
    )
    parent: np.ndarray | None = None  # each row's on the clock before
    mismatches: list[Mismatch] = field(default_factory=list)

    @classmethod
    def of_all_channels(
        cls, time: pd.DatetimeIndex, steps: np.ndarray, values: np.ndarray, hours: float = 0.0
    ) -> "Table":
        count = values.shape[1]
        return cls(hours, np.arange(count), np.ones(count), time, steps, values)

    def __len__(self) -> int:
        return len(self.values)

    def elapsed(self, since: float = -np.inf) -> np.ndarray:
        """Each row's hours after the row before. The first counts from `since`, in hours since 1970."""
        return np.diff(hours_of(self.time), prepend=since)

    def __getitem__(self, rows: np.ndarray | slice) -> "Table":
        return replace(
            self,
            time=self.time[rows],
            last_step=self.last_step[rows],
            values=self.values[rows],
            own=None if self.own is None else self.own[rows],
            parent=None if self.parent is None else self.parent[rows],
            mismatches=[replace(each, weight=each.weight[rows]) for each in self.mismatches],
        )


def rows_under(tables: list[Table], rows: np.ndarray) -> list[Table]:
    """Some rising rows of the first table, and the rows of the others that lie in those."""
    taken = [tables[0][rows]]
    for table in tables[1:]:
        assert table.parent is not None
        inside = np.flatnonzero(np.isin(table.parent, rows))
        taken.append(replace(table[inside], parent=np.searchsorted(rows, table.parent[inside])))
        rows = inside
    return taken


def hours_of(time: pd.DatetimeIndex) -> np.ndarray:
    return time.as_unit("us").asi8 / 3.6e9


def step_hours(time: pd.DatetimeIndex) -> float:
    return float(np.median(np.diff(time.as_unit("us").asi8))) / 3.6e9 if len(time) > 1 else 0.0


class Clocks:
    """Each clock is a span of steps and a step at which an interval starts. Every boundary of one is a boundary of the next."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._is_report = readings.sensors.channels.place == "control"
        self._clocks = [(1, 0)]
        slow = [series for series in readings.series if series.span > 1]
        self._step = step_hours(readings.time) if slow else 0.0
        served: Counter[tuple[int, int]] = Counter()
        for series in slow:
            served[series.span, series.start % series.span] += series.values.size
        for clock, _ in served.most_common():
            fits = all(_nests(clock, other) or _nests(other, clock) for other in self._clocks)
            if fits and clock[0] * self._step <= LONGEST_HOURS:
                self._clocks.append(clock)
        self._clocks.sort(reverse=True)
        self.span, start = self._clocks[0]
        self._origin = start - self.span if start else 0  # the step at which the first row starts
        self.rows = -((self._origin - len(readings)) // self.span)

    def tables(self, rows: np.ndarray, levels: int | None = None) -> list[Table]:
        """Some rising rows of the first clock, and those of the others that have a step in them."""
        readings = self._readings
        if all(series.span == 1 for series in readings.series):
            is_run = len(readings.series) == 1 and rows[-1] - rows[0] == len(rows) - 1
            values = readings.values[rows[0] : rows[-1] + 1] if is_run else readings.at(rows)
            return [Table.of_all_channels(readings.time[rows], rows, values)]
        tables = []
        earlier: np.ndarray | None = None
        for clock in self._clocks[:levels]:
            starts = (self._origin + self.span * rows[:, None] + np.arange(0, self.span, clock[0])).ravel()
            starts = starts[(starts + clock[0] > 0) & (starts < len(readings))]
            parent = None if earlier is None else np.searchsorted(earlier, starts, "right") - 1
            tables.append(replace(self._table(clock, starts), parent=parent))
            earlier = starts
        return tables

    def steps_of(self, rows: np.ndarray) -> slice:
        """Of consecutive rows of the first clock."""
        return slice(
            max(self._origin + self.span * int(rows[0]), 0), self._origin + self.span * (int(rows[-1]) + 1)
        )

    def rows_with_readings(self) -> np.ndarray:
        """Of the first clock."""
        filled = np.zeros(self.rows, bool)
        for series in self._readings.series:
            last = series.last_steps[~np.isnan(series.values).all(axis=1)]
            filled[((last - self._origin) // self.span).clip(0, self.rows - 1)] = True
        return np.flatnonzero(filled)

    def _home(self, series: Series) -> tuple[int, int]:
        """The longest clock whose rows lie whole in the series' intervals."""
        return next(clock for clock in self._clocks if _nests(clock, (series.span, series.start)))

    def _table(self, clock: tuple[int, int], starts: np.ndarray) -> Table:
        readings, span = self._readings, clock[0]
        hours = span * self._step if span > 1 else 0.0
        used = []
        for series in readings.series:
            # A report of a state belongs to the steps, however seldom it comes.
            kept = np.where(self._is_report[series.columns], span == 1, self._home(series)[0] <= span)
            if kept.any():
                used.append((series, kept))
        columns = np.unique(
            np.concatenate([np.zeros(0, int), *(series.columns[kept] for series, kept in used)])
        )
        total, covered = np.zeros((2, len(columns), len(starts))).transpose(0, 2, 1)
        own, samples, mismatches = np.zeros(total.shape, bool), np.ones(len(columns)), []
        is_angle = readings.sensors.channels.of(*ANGLES)
        for series, kept in used:
            at = np.searchsorted(columns, series.columns[kept])
            home = min(self._home(series)[0], span)
            steps = starts[:, None] + np.arange(0, span, home)
            rows = (steps - series.start) // series.span
            inside = (rows >= 0) & (rows < len(series.values))
            if not inside.any():
                continue
            values = series.values[np.ix_(rows.clip(0, len(series.values) - 1).ravel(), kept)].reshape(
                *rows.shape, -1
            )
            values[~inside] = np.nan
            angles = is_angle[series.columns[kept]]
            reference = np.fmax.reduce(values[..., angles], axis=1, keepdims=True)
            values[..., angles] = reference + wrapped(values[..., angles] - reference)
            present = (~np.isnan(values)).sum(axis=1)
            total[:, at] += np.nansum(values, axis=1) * home
            covered[:, at] += present * home
            samples[at] = np.maximum(samples[at], span // home)
            if home == span:
                own[:, at] |= (present > 0) & ((starts + span - series.start) % series.span == 0)[:, None]
            if home == span < series.span:
                weight = np.zeros(total.shape)
                weight[:, at] = present
                mismatches.append(Mismatch(hours, series.span * self._step, weight))
        partial = (covered > 0) & (covered < span)
        if partial.any():
            mismatches.append(
                Mismatch(0.0, hours, np.where(partial, span / np.maximum(covered, 1) - 1, 0) / (span - 1))
            )
        values = np.divide(total, covered, out=np.full(total.shape, np.nan, order="F"), where=covered > 0)
        last = np.minimum(starts + span, len(readings)) - 1
        middle = readings.time[(np.maximum(starts, 0) + last) // 2]
        return Table(hours, columns, samples, middle, last, values, own, None, mismatches)


def _nests(inner: tuple[int, int], outer: tuple[int, int]) -> bool:
    return outer[0] % inner[0] == 0 and (outer[1] - inner[1]) % inner[0] == 0
