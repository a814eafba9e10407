"""What the words and units in a column's heading say. Headings are in lower case."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from pydsse.metering.quantities import QUANTITIES, QUANTITY


class Unit(NamedTuple):
    quantities: tuple[str, ...]  # that it can measure, the likeliest first
    factor: float  # to the channel's own unit; for pu, to the nominal volts


def _units() -> dict[str, Unit]:
    units: dict[str, Unit] = {}
    for name, quantity in QUANTITY.items():
        for written, factor in (
            (quantity.smaller_unit, 0.001),
            (quantity.unit, 1),
            (quantity.larger_unit, 1000),
        ):
            if symbol := written.lower():
                others = units[symbol].quantities if symbol in units else ()
                units[symbol] = Unit((*others, name), factor)
            if quantity.of == "power":
                units[f"{symbol}h"] = Unit((f"{quantity.unit.lower()}h",), factor)
    return units | {"rad": Unit(units["deg"].quantities, 180 / math.pi), "pu": Unit(units["v"].quantities, 1)}


UNITS = _units()
_SPELLINGS = {
    r"kilo-?watt[ -]?hours?|kw[ ·.*]h\b": "kwh",
    r"watt[ -]?hours?": "wh",
    r"kilowatts?": "kw",
    r"megawatts?": "mw",
    r"watts?": "w",
    r"kilovolts?": "kv",
    r"volts?(?![a-z])|vrms": "v",
    r"amp(ere)?s?(?![a-z])": "a",
    r"degrees?|°$": "deg",
    r"radians?": "rad",
    r"p\.u\.?|per[ -]unit": "pu",
    r"(?<=h) ?\+$": " delivered",
    r"(?<=h) ?-$": " received",
}
_SPELLING = re.compile("|".join(f"(?P<s{k}>{pattern})" for k, pattern in enumerate(_SPELLINGS)))

# The quantities that a word can stand for, the likeliest first.
_POWERS = ("kwh", "p", "kvarh", "q")
_DIRECTIONS = {
    **dict.fromkeys(
        "delivered del import imported imp forward fwd consumed consumption".split(), "delivered"
    ),
    **dict.fromkeys("received rec export exported exp reverse rev generated generation".split(), "received"),
}
_WORDS = {
    **{name: (name,) for name in QUANTITIES},
    **dict.fromkeys(("net", "usage", *_DIRECTIONS), _POWERS),
    "energy": ("kwh", "kvarh"),
    "power": ("p", "q"),
    "demand": ("p", "q"),
    "reactive": ("kvarh", "q"),
    "voltage": ("v",),
    "current": ("i",),
}
_RUNNING_TOTAL = {"register", "cumulative", "accumulated", "running"}
_FILLERS = {*"reading readings read value values val measured interval total avg average mean rms".split()}
_FILLERS |= {*"active real in electric electricity surplus".split()}
_BRACKETS = re.compile(r"(.*?)\s*[(\[]\s*([^()\[\]]*?)\s*[)\]]")

CHANNEL = re.compile(rf"({'|'.join(QUANTITIES)}):\S+")
_TIME_WORDS = (
    "time|date|datetime|timestamp|ts|dttm|datum|zeit|uhrzeit|zeitstempel|fecha|hour.?ending|hour.?beginning"
    "|(interval|period|reading|read|local|utc)?(start|end|begin(?:ning)?|ending|starting|(?=date|time))(date)?(time)?(stamp)?(utc|local)?"
)
TIME = re.compile(
    rf"(?!.*(zone|:))(.*[^a-z])?(?=[a-z])({_TIME_WORDS})([^a-z].*)?|hour|he|from|to|until|von|bis"
)
MULTIPLIER = re.compile(r"(meter.?)?(multiplier|constant)|scale|(ct|pt|vt).?ratio")
START = re.compile(r"start|begin|^from$|^von$")
END = re.compile(r"(?<!cal)end|^to$|^until$|^bis$|^he$")
DURATION = re.compile(r"(interval.?)?(duration|length|minutes|seconds)([^a-z].*)?")
METER = re.compile(
    r"(channel|meter|bus|node|device|load|sensor|tag|point|name|id|nmi|serial|service.?point|usage.?point)"
    r"[ _-]?(name|id|no|number)?"
)
VALUE = re.compile(r"value|reading|val")
QUALIFIER = re.compile(
    r"units?|uom|unit.?of.?measure|quantity|measure(ment)?|variable|(flow.?)?direction|channel|register"
)
FLAG = re.compile(
    r"(?P<of>.*?)[ _.:-]*(quality|flags?|status|validity|estimated)([ _-]?(code|flags?|method|indicator|actual))?"
)
INDEX = ("index", "__index_level_0__", "unnamed:0")


class Meaning(NamedTuple):
    quantity: str = ""  # empty where the words do not say
    unit: str = ""
    direction: str = ""  # delivered, received or net
    is_total: bool = False
    element: str = ""  # one of a meter's circuits, which add up


def _respelt(text: str) -> str:
    spellings = list(_SPELLINGS.values())
    return _SPELLING.sub(lambda found: spellings[int(str(found.lastgroup)[1:])], text)


def measures(unit: str, channel: str) -> bool:
    return unit in UNITS and channel.partition(":")[0] in UNITS[unit].quantities


@lru_cache  # a long table asks these for each of its meters
def unit_named(text: str) -> str:
    """The key of UNITS, or else empty text."""
    symbol = _respelt(text.strip("()[] "))
    return symbol if symbol in UNITS else ""


@lru_cache
def split_unit(heading: str) -> tuple[str, str]:
    """A heading without the unit that ends it, in brackets or as a last word, and that unit."""
    found = _BRACKETS.fullmatch(heading) or re.fullmatch(r"(.+?)(?: in | ?/ ?|[ _])([^ _/]+)", heading)
    if found and found[1] and (unit := unit_named(found[2])):
        return found[1], unit
    return heading, ""


@lru_cache
def meaning(text: str) -> Meaning:
    """Of words such as "kWh received". One unknown word, as in "max voltage", leaves the quantity open."""
    text, _, element = text.partition(" element ")
    words = re.findall(r"[a-z]+|\d+", re.sub("(kwh|kvarh)", r" \1 ", _respelt(text)))
    possible: list[str] = []
    unit = direction = ""
    for word in words:
        if word in _FILLERS or word in _RUNNING_TOTAL:
            continue
        allowed = UNITS[word].quantities if word in UNITS else _WORDS.get(word, ())
        possible = [quantity for quantity in possible or allowed if quantity in allowed]
        if not possible:
            return Meaning()
        unit = word if word in UNITS else unit
        direction = _DIRECTIONS.get(word, direction)
    is_total = not _RUNNING_TOTAL.isdisjoint(words)
    direction = "net" if "net" in words else direction
    return Meaning(possible[0] if possible else "", unit, direction, is_total, element)
