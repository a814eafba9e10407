"""Turns time stamps that are written as text or numbers into times, and refuses to guess where they are ambiguous."""

import datetime
import re
import warnings

import pandas as pd

from pydsse.errors import InputError
from pydsse.tables.layout import Layout

_PLAIN = r"\d{4}-\d\d-\d\d[ T]([01]\d|2[0-3]):\d\d(:\d\d(\.\d+)?)?"
_NUMERIC_DATE = r"^(\d{1,2})([/.-])\s?(\d{1,2})\2\s?(\d{4}|\d{2})(?!\d),?(.*)$"
_DOTTED_TIME = r"(?<=[ T])(\d{1,2})\.(\d\d)(?:\.(\d\d)((?:\.\d+)?))?(?=\s*(?:[A-Za-z+-]|$))"
_COMPACT = r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?:([01]\d|2[0-4])([0-5]\d)?([0-5]\d)?)?"
_OFFSET = r"(?i)\d:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:[ap]m)?\s*(?:z|utc|gmt|(?:utc|gmt)?[+-]\d\d?:?(?:\d\d)?)$|t\d{4,6}z$"
_ZONE_NAME = r"(?i)((?:\d:\d\d|\d ?[ap]m)(?:\.\d+)?)\s+(?!utc|gmt)([a-z]{3,4})$"
_PLACE_NAME = r"[ \[]([A-Z][a-z]+/[\w/+-]+)\]?$"  # such as America/Chicago
_LIKELY_ZONES = {
    "PST": "America/Los_Angeles",
    "IST": "Asia/Kolkata",
    "BST": "Europe/London",
    "AST": "America/Halifax",
}
# Hours east of Greenwich. Names that two places share, such as CST, PST, IST and BST, are not here.
_ZONE_HOURS = {
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
    **{"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9},
    **{"AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
_SPREADSHEET_DAYS = (20_000, 80_000)
_UNIX_SECONDS = (5e8, 5e9)
_YEAR = pd.Timedelta(days=365)


def parse_times(stamps: pd.Series, layout: Layout) -> pd.DatetimeIndex:
    """Stamps that carry an offset come back in the first one's, the others without a zone, and what is no time as NaT.

    Raises InputError where they can be read in two ways.
    """
    if stamps.astype("string[pyarrow]").str.fullmatch(_PLAIN).all():
        return pd.DatetimeIndex(pd.to_datetime(stamps, format="ISO8601", errors="coerce"))
    if stamps.str.fullmatch(_COMPACT).all():
        parts = stamps.str.extract(_COMPACT).fillna("00")
        stamps = parts[0] + "-" + parts[1] + "-" + parts[2] + " " + parts[3] + ":" + parts[4] + ":" + parts[5]
    elif stamps.str.fullmatch(r"\d+([.,]\d*)?(e\+?\d+)?").mean() > 0.5:
        return _from_numbers(pd.to_numeric(stamps.str.replace(",", "."), errors="coerce"))
    places = stamps.str.extract(_PLACE_NAME, expand=False)
    if places.notna().all() and places.nunique() == 1:
        times = parse_times(stamps.str.replace(_PLACE_NAME, "", regex=True), layout)
        return times if times.tz else times.tz_localize(Layout(timezone=places.iloc[0]).zone(), "NaT", "NaT")
    text = _year_first(stamps, layout)
    text = text.str.replace(_DOTTED_TIME, _with_colons, regex=True)
    text = text.str.replace(
        _ZONE_NAME, lambda found: found[1] + _offset(found[2].upper(), layout), regex=True
    )
    midnight = text.str.contains(r"[ T]24:00", regex=True).to_numpy()  # meters end a day's last interval so
    text = text.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True)
    zoned = text.str.contains(_OFFSET, regex=True)
    # dateutil reads UTC+1 as one hour behind.
    text = text.str.replace(r"(?i)\s*(?:utc|gmt)(?=[+-])", "", regex=True)
    times = pd.to_datetime(text, format="ISO8601", utc=bool(zoned.any()), errors="coerce")
    if times.isna().any():
        # Without a date, dateutil would fill in today's.
        dated = text.str.contains(r"\d{4}\D|\D\d{4}|\d[ -][A-Za-z]{3,}[ -]\d", regex=True)
        try:
            with warnings.catch_warnings(action="error", category=FutureWarning):
                times = pd.to_datetime(
                    text.where(dated), format="mixed", utc=bool(zoned.any()), errors="coerce"
                )
        except (ValueError, FutureWarning):
            raise InputError(
                f"the time zone of {stamps.iloc[0]!r} is unknown; write an offset, such as -05:00"
            ) from None
    if zoned.any() and (local := ~zoned & times.notna()).any():
        raise InputError(
            f"the time {stamps[zoned].iloc[0]!r} has an offset, but {stamps[local].iloc[0]!r} has none"
        )
    found = pd.DatetimeIndex(times) + pd.to_timedelta(midnight.astype(int), unit="D")
    if zoned.any() and found.notna().any():
        return found.tz_convert(pd.Timestamp(text[found.notna()].iloc[0]).tz)
    return found


def _with_colons(found: re.Match[str]) -> str:
    return f"{found[1]}:{found[2]}:{found[3] or '00'}{found[4] or ''}"


def _offset(name: str, layout: Layout) -> str:
    """Of a zone's abbreviation, as +hh:mm."""
    seasons = [datetime.datetime(2020, month, 1, tzinfo=layout.zone()) for month in (1, 7)]
    own = {season.tzname(): season.utcoffset() for season in seasons}
    offset = own.get(name)
    if offset is None and name in _ZONE_HOURS:
        offset = datetime.timedelta(hours=_ZONE_HOURS[name])
    if offset is None:
        example = _LIKELY_ZONES.get(name, "America/Chicago")
        raise InputError(
            f"the zone {name} is ambiguous; name the one that is meant, as in --timezone {example}"
        )
    return " " + datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone(offset)).isoformat()[-6:]


def _from_numbers(numbers: pd.Series) -> pd.DatetimeIndex:
    usual = numbers.median()
    for unit, per_second in (("s", 1), ("ms", 1e3)):
        low, high = (per_second * bound for bound in _UNIX_SECONDS)
        if low <= usual < high:
            times = pd.to_datetime(numbers.where(numbers.between(low, high)), unit=unit, utc=True)
            return pd.DatetimeIndex(times).round("ms")
    days = numbers.where(numbers.between(*_SPREADSHEET_DAYS))
    return pd.DatetimeIndex(pd.to_datetime(days, unit="D", origin="1899-12-30")).round("s")


def _year_first(stamps: pd.Series, layout: Layout) -> pd.Series:
    """Rewrites dates such as 31.01.24 as 2024-01-31."""
    parts = stamps.str.extract(_NUMERIC_DATE).dropna()
    if parts.empty:
        return stamps
    first, separator, second, third, rest = (parts[k] for k in range(5))
    is_short = bool((third.str.len() == 2).all())
    orders = {"day": (third, second, first), "month": (third, first, second)}
    if is_short:
        orders["year"] = (first, second, third)
    dates = {
        order: year.where(year.str.len() == 4, "20" + year.str.zfill(2))
        + "-"
        + month.str.zfill(2)
        + "-"
        + day.str.zfill(2)
        for order, (year, month, day) in orders.items()
    }
    if layout.year_first and is_short:
        order = "year"
    elif layout.day_first is not None:
        order = "day" if layout.day_first else "month"
    else:
        order = _only_order(dates, stamps, has_dots=bool((separator == ".").all()))
    if (wrong := orders[order][1].astype(int) > 12).any():
        raise InputError(f"{stamps[parts.index[wrong][0]]!r} does not have the {order} first")
    return (dates[order] + rest).combine_first(stamps)


def _only_order(dates: dict[str, pd.Series], stamps: pd.Series, has_dots: bool) -> str:
    """`dates` are the same stamps as each order reads them."""
    days = {order: pd.to_datetime(each, format="%Y-%m-%d", errors="coerce") for order, each in dates.items()}
    fewest = min(each.isna().sum() for each in days.values())
    possible = [order for order, each in days.items() if each.isna().sum() == fewest]
    if has_dots and "day" in possible:
        return "day"
    if "year" in possible and len(possible) > 1:
        spans = {order: days[order].max() - days[order].min() for order in possible}
        if spans["year"] >= _YEAR > min(spans.values()):  # consecutive days, read as consecutive years
            possible.remove("year")
    differs = dates[possible[0]] != dates[possible[-1]]
    for order in possible[1:-1]:
        differs |= dates[order] != dates[possible[0]]
    if differs.any():
        raise InputError(
            f"{stamps[differs.idxmax()]!r} could have the {' or the '.join(possible)} first; "
            f"give {' or '.join(f'--{order}-first' for order in possible)}"
        )
    return possible[0]
