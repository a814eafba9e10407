"""Turns a column of time stamps into instants, and refuses to guess where it is ambiguous."""

import datetime
import warnings
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa

from pydsse.errors import InputError
from pydsse.tables.cells import distinct

_NUMERIC_DATE = r"^(\d{1,2})([/.-])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d),?(.*)$"
_OFFSET = r"(?i)\d:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:[ap]m)?\s*(?:z|utc|gmt|(?:utc|gmt)?[+-]\d\d?:?(?:\d\d)?)$|t\d{4,6}z$"


def parse_times(column: pa.ChunkedArray, day_first: bool | None) -> pd.DatetimeIndex:
    """Stamps that carry an offset come back in a time zone, and the others without one."""
    if column.null_count:
        raise InputError("a row has readings but no time; remove any row of units or totals")
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return pd.DatetimeIndex(column.to_pandas()).as_unit("us")
    codes, stamps = distinct(column)
    return _parsed(pd.Series(stamps, dtype=object), day_first).as_unit("us").take(codes)


def _parsed(stamps: pd.Series, day_first: bool | None) -> pd.DatetimeIndex:
    if stamps.str.fullmatch(r"\d+([.,]\d*)?(e\+?\d+)?").all():
        return _from_numbers(stamps)
    text = _year_first(stamps, day_first)
    midnight = text.str.contains(r"[ T]24:00", regex=True).to_numpy()  # meters end a day's last interval so
    text = text.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True)
    zoned = text.str.contains(_OFFSET, regex=True)
    if zoned.any() and not zoned.all():
        raise InputError(
            f"the time {stamps[zoned].iloc[0]!r} has an offset, but {stamps[~zoned].iloc[0]!r} has none"
        )
    text = text.str.replace(
        r"(?i)\s*(?:utc|gmt)(?=[+-])", "", regex=True
    )  # dateutil reads UTC+1 as one hour behind
    times = pd.to_datetime(text, format="ISO8601", utc=bool(zoned.any()), errors="coerce")
    if times.isna().any():
        dated = text.str.contains(
            r"\d{4}|\d[ -][A-Za-z]{3,}[ -]\d", regex=True
        )  # else today's date would be filled in
        try:
            with warnings.catch_warnings(action="error", category=FutureWarning):
                times = pd.to_datetime(
                    text.where(dated), format="mixed", utc=bool(zoned.any()), errors="coerce"
                )
        except (ValueError, FutureWarning):
            raise InputError(
                f"the time zone of {stamps.iloc[0]!r} is ambiguous; write an offset, such as -05:00"
            ) from None
    if times.isna().any():
        raise InputError(
            f"{stamps[times.isna()].iloc[0]!r} is not a date and time; write them as 2024-01-31 17:45"
        )
    return pd.DatetimeIndex(times) + pd.to_timedelta(midnight.astype(int), unit="D")


def _from_numbers(stamps: pd.Series) -> pd.DatetimeIndex:
    numbers = stamps.str.replace(",", ".").astype(float).to_numpy()
    if not len(numbers) or (numbers.min() >= 20_000 and numbers.max() < 80_000):  # a spreadsheet's days
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s")
    if stamps.str.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?").all():
        return pd.DatetimeIndex(pd.to_datetime(stamps.str.ljust(14, "0"), format="%Y%m%d%H%M%S"))
    for unit, per_second in (("s", 1), ("ms", 1e3)):
        if numbers.min() >= 5e8 * per_second and numbers.max() < 5e9 * per_second:
            return pd.to_datetime(numbers, unit=unit, utc=True).round("ms")
    raise InputError(f"{stamps.iloc[0]!r} is not a date and time; write them as 2024-01-31 17:45")


def _year_first(stamps: pd.Series, day_first: bool | None) -> pd.Series:
    parts = stamps.str.extract(_NUMERIC_DATE).dropna()
    if parts.empty:
        return stamps
    first, second = parts[0].astype(int), parts[2].astype(int)
    if day_first is None:
        if (first > 12).any() or (second > 12).any():
            day_first = bool((first > 12).any())
        elif (parts[1] == ".").all() or (first == second).all():
            day_first = True
        else:
            example = stamps[parts.index[first != second][0]]
            raise InputError(
                f"{example!r} could have the day or the month first; give --day-first or --month-first"
            )
    day, month = (parts[0], parts[2]) if day_first else (parts[2], parts[0])
    if (wrong := month.astype(int) > 12).any():
        raise InputError(
            f"{stamps[parts.index[wrong][0]]!r} does not have the {'day' if day_first else 'month'} first"
        )
    year = parts[3].where(parts[3].str.len() == 4, "20" + parts[3])
    return (year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]).combine_first(stamps)


def zone_named(name: str) -> datetime.tzinfo:
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"{name!r} is not a time zone; use a name such as America/Chicago or UTC") from None


def in_zone(times: pd.DatetimeIndex, zone: datetime.tzinfo, series: np.ndarray | int) -> pd.DatetimeIndex:
    """Local stamps as instants. `series` numbers the meter of each row."""
    if times.tz is not None:
        return times.tz_convert(zone)
    summer, winter = (
        times.tz_localize(zone, ambiguous=np.full(len(times), dst), nonexistent="NaT")
        for dst in (True, False)
    )
    if summer.hasnans:
        raise InputError(
            f"{times[summer.isna()][0]} does not exist in {zone}; if the meters ignore summer time, name a fixed zone such as Etc/GMT+6"
        )
    if not (twice := summer != winter).any():
        return summer
    rows = pd.DataFrame({"time": times, "day": times.normalize(), "series": series})
    return summer.where(~_is_second_pass(rows, twice), winter)


def _is_second_pass(rows: pd.DataFrame, twice: np.ndarray) -> np.ndarray:
    """When clocks go back an hour comes twice, and only the order of a series' rows tells the two apart."""
    change = rows.groupby("series")["time"].diff().dt.total_seconds()
    forward, backward = (change > 0).sum(), (change < 0).sum()
    hour = rows[twice][:: 1 if forward >= backward else -1]
    if min(forward, backward) > max(hour["series"].nunique(), 0.2 * (forward + backward)):
        raise InputError(
            f"{hour['time'].min()} came twice as the clocks went back, and the rows are not in order; sort them, or write offsets"
        )
    keys = [hour["series"], hour["day"]]
    second = hour["time"] <= hour["time"].groupby(keys).cummax().groupby(keys).shift()
    return second.reindex(rows.index, fill_value=False).to_numpy()
