"""Finds the columns that say when a row was read, and turns their cells into instants and intervals."""

import datetime
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from pydsse.errors import InputError, some_of
from pydsse.metering.channels import normalised
from pydsse.tables.cells import Cells, Table
from pydsse.tables.findings import MOST_LISTED, Findings
from pydsse.tables.layout import Layout
from pydsse.tables.memory import IN_TURN
from pydsse.tables.names import headings
from pydsse.tables.timing.spacing import DAY, HOUR, MINUTE, SECOND
from pydsse.tables.timing.times import parse_times
from pydsse.tables.timing.zones import LocalClock

_TIME_OF_DAY = re.compile(r"(\d days?,? )?\d?\d:\d\d.*|(he ?)?\d?\d(\.0)?[*x]?")
_LIKE_A_STAMP = re.compile(
    r".*\d[:/-]\d.*|.*\d\.\d+\.\d.*|.*\d.*[a-z]{3}.*|[2-7]\d{4}(\.\d*)?|\d{8,14}(\.\d*)?"
)
_HOUR_NUMBER = re.compile(r"hour.*|he")
_PERIOD = r"\s+(?:to|-|bis)\s+"
_USUAL_MINUTES = (5, 10, 15, 30, 60, 1440)
_USUAL_SECONDS = (300, 600, 900, 1800, 3600, 86400)
_UNKNOWN = pd.NaT.value


@dataclass(frozen=True)
class TimeColumns:
    stamp: tuple[str, ...]  # one column, or a date and a time of day
    end: tuple[str, ...] = ()  # likewise
    duration: tuple[str, ...] = ()
    says_start: bool = False

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((*self.stamp, *self.end, *self.duration)))


def time_columns(table: Table, names: Sequence[str], layout: Layout) -> TimeColumns:
    """Among `names`. Raises InputError where there is none, or a choice."""
    samples = {
        name: [cell for cell in table.sample(name) if re.search(r"\d", cell)]
        for name in _candidates(table, names, layout)
    }
    if len(samples) > 1:
        samples = {name: cells for name, cells in samples.items() if _holds_times(name, cells)} or samples
    hours = [name for name, cells in samples.items() if cells and all(map(_TIME_OF_DAY.fullmatch, cells))]
    starts = [name for name in samples if headings.START.search(name)]
    ends = [name for name in samples if headings.END.search(name) and name not in starts]
    plain = [name for name in samples if name not in (*starts, *ends)]
    days = [
        name
        for name in plain
        if name not in hours and not re.search(r"\d:\d\d", _without_midnight(samples[name]))
    ]

    def stamp(group: list[str]) -> tuple[str, ...]:
        dates = [name for name in group if name not in hours] or days or [n for n in starts if n not in hours]
        times = [name for name in group if name in hours]
        if len(group) == 1 and not dates:
            return (group[0],)
        if len(dates) == 1 and len(times) <= 1 and ((starts and ends) or {*plain} <= {*group, *days}):
            return (*dates, *times)
        problem = (
            f"several columns of times ({some_of(samples)})"
            if samples
            else f"no time column among {some_of(names)}"
        )
        alike = samples or [name for name in names if _holds_times(name, table.sample(name))]
        example = shlex.quote(max(alike, key=lambda name: ":" in "".join(table.sample(name)), default="NAME"))
        raise InputError(f"{table.label} has {problem}; name the right one, as in --time-column {example}")

    durations = tuple(name for name in names if headings.DURATION.fullmatch(name))[:1]
    says_start = layout.stamps == "start" if layout.stamps else bool(starts)
    if starts and ends:
        return TimeColumns(stamp(starts), stamp(ends), says_start=True)
    if not (layout.stamps or starts or ends):  # then a bare "minutes" may be part of the time of day
        durations = tuple(name for name in durations if name.startswith(("interval", "duration")))
    return TimeColumns(stamp(starts or ends or plain), duration=durations, says_start=says_start)


def _candidates(table: Table, names: Sequence[str], layout: Layout) -> list[str]:
    if layout.time_column:
        return [name for name in table.names if name == normalised(layout.time_column)]
    named = [name for name in names if ":" not in name and headings.TIME.fullmatch(name)]
    if any(re.search(r"\d[^\d:]", "".join(table.sample(name)[:1])) for name in named):
        return named
    indices = [name for name in names if name in headings.INDEX]
    typed = [name for name in names if name not in indices and table.holds_timestamps(name)]
    return named + [name for name in indices if table.holds_timestamps(name)] if named else typed or indices


def _holds_times(name: str, cells: list[str]) -> bool:
    pattern = _TIME_OF_DAY if _HOUR_NUMBER.fullmatch(name) else _LIKE_A_STAMP
    return 2 * sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells)


def _without_midnight(cells: list[str]) -> str:
    return re.sub(r"00:00(:00)?", "", " ".join(cells))


class Stamps:
    """The distinct stamps of a table, in microseconds. Those that cannot be read go to `findings`."""

    def __init__(self, cells: Cells, columns: TimeColumns, layout: Layout, findings: Findings) -> None:
        self._cells = cells
        self._layout = layout
        self._findings = findings
        self.says_start = columns.says_start
        starts, ends = self._bounds(columns)
        self.local: datetime.tzinfo | None = layout.zone() or starts.tz  # the meters' own clock
        is_offset = self.local is not None and not (
            layout.timezone or _is_timestamp(cells.columns[columns.stamp[0]].type)
        )
        self.zone = (
            datetime.UTC if is_offset else self.local
        )  # of the results, since offsets change with the seasons
        self._time = starts.asi8
        self._clock = None
        if starts.tz is None and self.zone and not starts.hasnans:
            self._clock = LocalClock(starts, self.zone)
            self._refuse(
                self._clock.nonexistent,
                f"times that do not exist in {self.zone}",
                columns.stamp,
                "if the meters ignore summer time, name a fixed zone, as in --timezone Etc/GMT+6",
            )
        self._lengths = None
        if ends is not None and not (starts.hasnans or ends.hasnans):
            self.says_start = True
            self._lengths = self._between(starts, ends, is_time_of_day=columns.end[:1] == columns.stamp[:1])
            self._refuse(self._lengths < 0, "intervals that end before they start", columns.names)
        elif columns.duration:
            self._lengths = _durations(columns.duration[0], self._text(columns.duration[0]))

    def of(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """One meter's stamps. If the table states the intervals, these are their ends, and their lengths follow."""
        time = IN_TURN.empty(codes.shape, np.int64)
        if self._clock:
            time[:] = self._clock.instants(codes)
        else:
            self._time.take(codes, out=time, mode="clip")
        lengths = None if self._lengths is None else self._lengths.take(codes)
        if lengths is None or not lengths.any():
            return time, None
        return (time + lengths if self.says_start else time), lengths

    def _bounds(self, columns: TimeColumns) -> tuple[pd.DatetimeIndex, pd.DatetimeIndex | None]:
        if columns.end:
            return self._times(columns.stamp), self._times(columns.end)
        if not _is_timestamp(self._cells.columns[columns.stamp[0]].type):
            text = self._joined(columns.stamp)
            if re.search(rf"\d:\d\d.*{_PERIOD}\d", "".join(text.dropna()[:1])):  # both ends in one cell
                halves = text.str.split(_PERIOD, n=1, regex=True)
                first, last = halves.str[0], halves.str[1]
                is_hour = last.str.fullmatch(_TIME_OF_DAY.pattern).fillna(False).astype(bool)
                last = last.mask(is_hour, first.str.replace(r"\d?\d:\d\d.*", "", regex=True) + last)
                return self._parsed(first, columns.stamp), self._parsed(last, columns.stamp)
        return self._times(columns.stamp), None

    def _times(self, names: tuple[str, ...]) -> pd.DatetimeIndex:
        column = self._cells.columns[names[0]]
        if len(names) == 1 and _is_timestamp(column.type):
            times = pd.DatetimeIndex(column.to_pandas()).as_unit("us")
            self._refuse(times.isna(), "readings but no time", names, "remove any row of totals")
        else:
            times = self._parsed(self._joined(names), names)
        if times.tz is None and re.search(r"(utc|gmt)\W*$", names[-1]):
            return times.tz_localize("UTC")
        return times

    def _parsed(self, text: pd.Series, names: tuple[str, ...]) -> pd.DatetimeIndex:
        codes, stamps = pd.factorize(text)
        try:
            times = parse_times(pd.Series(stamps, dtype=object), self._layout).as_unit("us")
        except InputError as error:
            raise InputError(f"{self._cells.label}: {error}") from None
        times = (
            times.take(codes, fill_value=pd.NaT) if len(times) else pd.DatetimeIndex([pd.NaT] * len(codes))
        )
        self._refuse(codes < 0, "readings but no time", names, "remove any row of totals")
        self._refuse(
            times.isna() & (codes >= 0),
            "cells that are not a date and time",
            names,
            "write them as 2024-01-31 17:45",
        )
        return times

    def _text(self, name: str) -> pd.Series:
        return self._cells.text(name).to_pandas()

    def _joined(self, names: tuple[str, ...]) -> pd.Series:
        if len(names) == 1:
            return self._text(names[0])
        column = self._cells.columns[names[0]]
        day = (
            column.to_pandas().dt.strftime("%Y-%m-%d")
            if pa.types.is_timestamp(column.type)
            else self._text(names[0])
        )
        day = day.str.replace(r"[ T]00:00(:00(\.0*)?)?$", "", regex=True)
        day = day.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
        hour = self._text(names[1]).str.replace(r"(?i)^(?:he ?)?(\d?\d)(\.0)?[*x]?$", r"\1:00", regex=True)
        hour = hour.str.replace(r"^1 days?,? 0?0:", "24:", regex=True).str.replace("0 days ", "")
        hour = hour.str.replace(r"^(\d):", r"0\1:", regex=True)
        if self._layout.timezone and day.notna().all() and hour.str.fullmatch(r"\d\d:00", na=False).all():
            hour = self._on_the_clock(day, hour.str[:2].astype(int))
        return day + " " + hour

    def _on_the_clock(self, day: pd.Series, hour: pd.Series) -> pd.Series:
        """Some tables count a day's hours, and so reach 23 or 25 when the clocks change."""
        by_day = hour.groupby(day)
        last = by_day.transform("max")
        is_counted = (
            last.isin((23, 25)) & (by_day.transform("min") == 1) & (by_day.transform("nunique") == last)
        )
        # A 25 in the midst of its day stands for the repeated hour instead.
        rows = pd.Series(self._cells.rows).groupby([day, hour]).min()
        for each in day[is_counted & (last == 25)].unique():
            is_counted[day == each] = (rows[each, 25] > rows[each, 24]) == (rows[each, 24] > rows[each, 1])
        if is_counted.any():
            midnight = parse_times(day, self._layout).tz_localize(self._layout.zone(), "NaT", "shift_forward")
            begun = midnight + pd.to_timedelta(hour.to_numpy() - 1, "h")
            ends_the_day = pd.Series(begun.hour == 23).groupby(day).transform("any")
            hour = hour.mask(is_counted & ends_the_day, begun.hour + 1)
        return hour.map("{:02.0f}:00".format)

    def _between(self, starts: pd.DatetimeIndex, ends: pd.DatetimeIndex, is_time_of_day: bool) -> np.ndarray:
        if (starts.tz is None) != (ends.tz is None):
            raise InputError(f"{self._cells.label}: only one end of its intervals has a time zone")
        lengths = ends.asi8 - starts.asi8
        if is_time_of_day:  # the day's last interval ends at the next midnight
            lengths[lengths < -HOUR] += DAY
        # The last minute or second stands for the end, as in 10:00 to 10:59.
        for tick, whole in ((SECOND, MINUTE), (MINUTE, 5 * MINUTE)):
            is_inclusive = (lengths + tick) % whole == 0
            if is_inclusive.mean() > 0.5:
                lengths[is_inclusive] += tick
        if (
            self._clock and self.zone
        ):  # across a change of the clocks, the wall clock's difference is an hour off
            last = LocalClock(starts + pd.to_timedelta(lengths, unit="us"), self.zone).earliest
            elapsed = last - self._clock.earliest
            is_skip = (last != _UNKNOWN) & (elapsed > 0) & (elapsed < lengths)
            lengths = np.where(is_skip, elapsed, lengths)
            lengths[self._clock.is_twice & (lengths <= 0)] += HOUR
        return lengths

    def _refuse(self, wrong: np.ndarray, what: str, names: Sequence[str], advice: str = "") -> None:
        places = []
        for k in np.flatnonzero(wrong)[:MOST_LISTED]:
            cells = (self._cells.columns[name][k].as_py() for name in names)
            text = " ".join(str(cell) for cell in cells if cell is not None)
            places.append(
                f"{text[:60]!r} in row {self._cells.rows[k]}" if text else f"row {self._cells.rows[k]}"
            )
        if places:
            self._findings.refuse(f"{self._cells.label} has {what}", places, advice)


def _is_timestamp(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def _durations(name: str, text: pd.Series) -> np.ndarray | None:
    """None where their unit is not clear, so that the spacing of the stamps decides."""
    numbers = pd.to_numeric(text, errors="coerce")
    if numbers.isna().all():
        lengths = pd.to_timedelta(text, errors="coerce") / pd.Timedelta(1, "us")
    elif re.search(r"sec|\bs\b", name) or ("min" not in name and numbers.dropna().isin(_USUAL_SECONDS).all()):
        lengths = numbers * SECOND
    elif "min" in name or numbers.dropna().isin(_USUAL_MINUTES).all():
        lengths = numbers * MINUTE
    else:
        return None
    return lengths.where(lengths.between(0, 400 * DAY), 0).to_numpy().astype(np.int64)
