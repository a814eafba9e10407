"""What a page holds. The scripts in browser/ read these as JSON, under the same names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

COLOURS = ("#0b6fbf", "#d9660b", "#129672", "#b8529b", "#8a6d00", "#3fa7d6", "#5d3a9b", "#7a4b2a")
INK = "#17212b"
GREY = "#8a94a1"
PALE = "#d3dccf"
CAUTION = "#e39b1b"
ALARM = "#c62a22"
EVENT = "#7b4fc0"

Tone = Literal["", "caution", "alarm"]


def key(kind: str, name: str) -> str:
    """How one part of a page names a Subject."""
    return f"{kind}:{name}"


def keys(kind: str, names: Iterable[str]) -> list[str]:
    return [key(kind, name) for name in names]


def plain(values: np.ndarray, digits: int) -> list[float | None]:
    """Rounded, and with None for what is not finite, which JSON cannot hold."""
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values.round(digits), np.array(None)).tolist()


def stamps(times: pd.Series) -> list[str]:
    """On their own clock, and with seconds only if some have them. NaT is empty."""
    local = pd.DatetimeIndex(times).tz_localize(None)
    unit: Literal["s", "m"] = "s" if (local.second > 0).any() else "m"
    written = np.datetime_as_string(local.to_numpy(), unit).tolist()
    return ["" if each == "NaT" else each.replace("T", " ") for each in written]


@dataclass
class Line:
    """One column of an Envelope, times `scale`, over time."""

    label: str
    envelope: str
    column: int
    colour: str = COLOURS[0]
    style: Literal["estimate", "readings", "suspects"] = "estimate"
    scale: float = 1
    base_volts: float = 0  # for a line in per unit, so that its tip gives volts too
    mean_ms: float = 0  # the interval that readings are means of


@dataclass
class TimeChart:
    title: str
    unit: str
    lines: Sequence[Line]
    limits: Sequence[float] = ()
    holds_readings: bool = False  # however far they stray, rather than marking them at the axis's edge
    from_zero: bool = False
    text: str = ""
    height: int = 200
    type: str = "chart"


@dataclass
class Subject:
    """A thing that can be searched for and opened: a bus, a customer, a meter, an event."""

    kind: str
    name: str
    buses: Sequence[int]  # the map puts it midway between them
    charts: Sequence[TimeChart] = ()
    text: str = ""
    related: Sequence[str] = ()  # keys. Each of those leads back to this one
    aliases: Sequence[str] = ()
    area: Sequence[int] = ()  # buses that the map shades while it is open
    window: Sequence[float] | None = None  # the times that its charts open at


@dataclass(frozen=True)
class Format:
    """How a value is written. A `chance` is a probability, and a `strip` a channel whose gaps are drawn.

    A `stretch` is a pair of times, drawn on the whole run.
    """

    style: Literal["text", "time", "number", "percent", "chance", "significant", "strip", "stretch"]
    digits: int = 0


TEXT = Format("text")
TIME = Format("time")
COUNT = Format("number")
CHANCE = Format("chance")
PER_UNIT = Format("number", 4)


@dataclass
class Column:
    heading: str
    values: Sequence[Any]
    format: Format = TEXT
    tones: Sequence[Tone] = ()
    is_listed: bool = True  # or else only the row's subject shows it

    @classmethod
    def of_figures(cls, heading: str, values: np.ndarray, format: Format, **more: Any) -> "Column":
        return cls(
            heading, plain(values, 15 if format.style == "significant" else format.digits + 4), format, **more
        )


@dataclass
class Table:
    title: str
    columns: Sequence[Column]
    subjects: Sequence[str] = ()  # the key that each row leads to
    text: str = ""
    rest: str = ""  # where to find what the page does not hold
    notes: Sequence[str] = ()  # a sentence under each row
    type: str = "table"


@dataclass
class Figure:
    """Traces and a layout as plotly.js takes them. A trace's `customdata` has the key that each point leads to."""

    title: str
    traces: Sequence[dict[str, Any]]
    layout: dict[str, Any]
    x_format: Format
    y_format: Format
    text: str = ""
    height: int = 320
    type: str = "figure"


@dataclass
class Colour:
    """A stop of a colour bar, or a class of a legend."""

    colour: str
    label: str = ""
    value: float = 0
    is_limit: bool = False


@dataclass
class View:
    """Marks on the map, the worst first. A value is coloured by the `stops`, or is an index into the `classes`."""

    label: str
    text: str
    subjects: Sequence[str]
    values: Sequence[float | None]
    stops: Sequence[Colour] = ()
    classes: Sequence[Colour] = ()
    prominent: int = 0  # so many of the first are drawn larger
    notes: Sequence[str] = ()
    format: Format = COUNT
    unit: str = ""
    area: Sequence[int] = ()  # buses to shade


@dataclass
class FeederMap:
    x: Sequence[float | None]
    y: Sequence[float | None]
    links: Sequence[Sequence[int]]  # pairs of buses
    services: Sequence[Sequence[int]]  # likewise, at or to a low voltage
    ties: Sequence[Sequence[int]]  # likewise, at an open switch
    source: int
    is_schematic: bool
    labels: Sequence[str]  # of all buses, or none
    views: Sequence[View]
    type: str = "map"


Block = FeederMap | Table | TimeChart | Figure


@dataclass
class Section:
    title: str
    blocks: Sequence[Block] = ()
    text: str = ""

    def __post_init__(self) -> None:
        self.anchor = self.title.lower().replace(" ", "-")
