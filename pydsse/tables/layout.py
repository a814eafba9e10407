"""The options of the table reader."""

import codecs
import re
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pandas as pd

from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.metering.quantities import QUANTITIES
from pydsse.tables.names.headings import UNITS

# One value for everything, or values by the name of a file, a column, a meter, a channel or a quantity.
Scoped: TypeAlias = Mapping[str, str | float] | str | float | None


def microseconds(interval: object) -> int:
    """Of an interval such as 15min. A snapshot's is 0."""
    text = str(interval).strip()
    if text.lower() in ("0", "0.0", "instant"):
        return 0
    length = pd.to_timedelta(text.lower().replace(",", "."), errors="coerce")
    if not (re.search("[a-zA-Z:]", text) and length >= pd.Timedelta(0)):
        raise InputError(f"{text!r} is not an interval, such as 15min or 1h")
    return length // pd.Timedelta(1, "us")


def ratio(value: object) -> float:
    """Of an instrument transformer, written as 80, 400:5 or 400/5."""
    try:
        primary, *secondary = (
            float(part) for part in re.split("[:/]", str(value).replace(",", "."), maxsplit=1)
        )
        found = primary / secondary[0] if secondary else primary
    except (ValueError, ZeroDivisionError):
        found = 0
    if not 0 < found < float("inf"):
        raise InputError(f"{value!r} is not a positive number, or a ratio such as 400:5")
    return found


def unit(value: object) -> str:
    if normalised(value) not in UNITS:
        raise InputError(f"{value!r} is not a unit; use one of {', '.join(UNITS)}")
    return normalised(value)


def _sigma(value: object) -> tuple[float, float]:
    """In the channel's unit, and as a share of the reading."""
    text = str(value).strip().replace(",", ".")
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)? ?%?", text):
        raise InputError(f"{value!r} is not a sigma, such as 0.5% or 2.4")
    return (0, float(text[:-1]) / 100) if text.endswith("%") else (float(text), 0)


def _quantity(value: object) -> str:
    if normalised(value) not in (*QUANTITIES, "ignore"):
        raise InputError(f"{value!r} is not a quantity; use one of {', '.join(QUANTITIES)} or ignore")
    return normalised(value)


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
    "energy": (None, "interval", "total"),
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
            if given:
                self.by_name(name)

    def __hash__(self) -> int:
        return hash((self.timezone, self.every))

    def by_name(self, option: str) -> dict[str, Any]:
        """A scoped option's parsed values, with the one for everything under the empty name."""
        given = getattr(self, option)
        if given is None:
            return {}
        named = given if isinstance(given, Mapping) else {"": given}
        return {normalised(name): _SCOPED[option](value) for name, value in named.items()}

    def zone(self) -> zoneinfo.ZoneInfo | None:
        try:
            return zoneinfo.ZoneInfo(self.timezone) if self.timezone else None
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(
                f"{self.timezone!r} is not a time zone; use a name such as America/Chicago or UTC"
            ) from None


DEFAULT_LAYOUT = Layout()
