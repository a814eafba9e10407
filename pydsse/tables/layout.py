"""The options of the table reader."""

import codecs
import re
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import pandas as pd

from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.metering.quantities import QUANTITIES
from pydsse.tables.names.headings import UNITS, measures

# One value for everything, or values by the name of a file, a column, a meter, a channel or a quantity.
Scoped: TypeAlias = Mapping[str, str | float] | str | float | None
Sigma: TypeAlias = tuple[float, float]  # in the channel's unit, and as a share of the reading


def microseconds(interval: object) -> int:
    """Of an interval such as 15min. A snapshot's is 0."""
    text = str(interval).strip()
    if text.lower() in ("0", "0.0", "instant"):
        return 0
    spelled = re.sub(r"(?<![a-z])d(?![a-z])", "D", text.lower().replace(",", "."))  # pandas is dropping "d"
    length = pd.to_timedelta(spelled, errors="coerce")
    if not (re.search("[a-zA-Z:]", text) and length >= pd.Timedelta(0)):
        raise InputError(f"{text!r} is not an interval, such as 15min or 1h")
    return length // pd.Timedelta(1, "us")


def _with_point(value: object) -> str:
    if re.search(r"(?<![\d.])[1-9]\d{0,2},\d{3}(?!\d)", str(value)):
        raise InputError(f"the comma in {value!r} could mark decimals or thousands; write it without")
    return str(value).strip().replace(",", ".")


def ratio(value: object) -> float:
    """Of an instrument transformer, written as 80, 400:5 or 400/5."""
    primary, *secondary = re.split("[:/]", _with_point(value), maxsplit=1)
    try:
        found = float(primary) / float(secondary[0] if secondary else 1)
    except (ValueError, ZeroDivisionError):
        found = 0
    if not 0 < found < float("inf"):
        raise InputError(f"{value!r} is not a positive number, or a ratio such as 400:5")
    return found


def unit(value: object) -> str:
    if normalised(value) not in UNITS:
        raise InputError(f"{value!r} is not a unit; use one of {', '.join(UNITS)}")
    return normalised(value)


def _sigma(value: object) -> Sigma:
    text = _with_point(value)
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)? ?%?", text):
        raise InputError(f"{value!r} is not a sigma, such as 0.5% or 2.4")
    return (0, float(text[:-1]) / 100) if text.endswith("%") else (float(text), 0)


def _quantity(value: object) -> tuple[str, str]:
    """And its direction, as in "kwh received"."""
    quantity, _, direction = normalised(value).partition(" ")
    if quantity not in (*QUANTITIES, "ignore") or direction not in ("", "delivered", "received"):
        raise InputError(f"{value!r} is not a quantity; use one of {', '.join(QUANTITIES)} or ignore")
    return quantity, direction


def _encoding(value: object) -> str:
    try:
        "".encode(str(value))
        return codecs.lookup(str(value)).name
    except LookupError:
        raise InputError(f"{value!r} is not an encoding, such as cp1252 or utf-16") from None


_SCOPED: dict[str, Callable[[object], Any]] = {
    "quantities": _quantity,
    "meters": normalised,
    "units": unit,
    "sigmas": _sigma,
    "mean_over": microseconds,
    "voltage_base": ratio,
    "pt_ratio": ratio,
    "ct_ratio": ratio,
    "encoding": _encoding,
}
_CHOICES = {
    "duplicates": ("refuse", "first", "last", "mean"),
    "decimal": (None, ".", ","),
    "stamps": (None, "start", "end"),
    "energy": (None, "interval", "since-last", "total"),
}


@dataclass(frozen=True)
class Layout:
    """What a table does not say about itself. docs/readings.md explains each field.

    Raises InputError for a value that no table could use.
    """

    quantities: Mapping[str, str] = field(default_factory=dict)
    time_column: str | None = None
    day_first: bool | None = None
    timezone: str | None = None
    decimal: str | None = None
    duplicates: str = "refuse"
    every: str | None = None
    energy_hours: float | None = None
    unit_check: bool = True
    year_first: bool = False
    stamps: str | None = None
    energy: str | None = None
    meter_column: str | None = None
    drop_flags: Sequence[str] | str | None = None
    meters: Scoped = None
    units: Scoped = None
    sigmas: Scoped = None
    mean_over: Scoped = None
    voltage_base: Scoped = None
    pt_ratio: Scoped = None
    ct_ratio: Scoped = None
    encoding: Scoped = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = " or ".join(repr(choice) for choice in choices if choice)
                raise InputError(f"{name} can be {listed}, not {getattr(self, name)!r}")
        if self.energy_hours is not None and not 0 < self.energy_hours < float("inf"):
            raise InputError(f"an energy interval is a positive number of hours, not {self.energy_hours}")
        if self.every and not microseconds(self.every):
            raise InputError(f"{self.every!r} is not an interval, such as 15min or 1h")
        if self.timezone:
            self.zone()
        for name in _SCOPED:
            if isinstance(given := getattr(self, name), Mapping):  # a copy, since a layout is a cache's key
                object.__setattr__(self, name, dict(given) if given or name == "quantities" else None)
        for name, stated in self.by_name["units"].items():  # which also refuses any other bad value
            if name.partition(":")[0] in QUANTITIES and not measures(stated, name):
                raise InputError(f"{stated} is not a unit of {name}")

    def __hash__(self) -> int:
        return hash((self.timezone, self.every))

    @cached_property
    def by_name(self) -> dict[str, dict[str, Any]]:
        """Each scoped option's parsed values, with the one for everything under the empty name."""
        parsed = {}
        for option, parse in _SCOPED.items():
            given = getattr(self, option)
            named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
            parsed[option] = {normalised(name): parse(value) for name, value in named.items()}
        return parsed

    @cached_property
    def names(self) -> frozenset[str]:
        """Of the files, columns, meters and quantities whose readings an option is about."""
        options = _SCOPED.keys() - {"meters", "encoding"}
        return frozenset(name for option in options for name in self.by_name[option])

    def zone(self) -> zoneinfo.ZoneInfo | None:
        try:
            return zoneinfo.ZoneInfo(self.timezone) if self.timezone else None
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(
                f"{self.timezone!r} is not a time zone; use a name such as America/Chicago or UTC"
            ) from None


DEFAULT_LAYOUT = Layout()
