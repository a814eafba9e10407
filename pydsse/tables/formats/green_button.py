"""Green Button XML (NAESB ESPI): an Atom feed whose links tie blocks of readings to their meters and units."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.tables.findings import Findings
from pydsse.tables.formats.delimited import open_bytes
from pydsse.tables.formats.sheets import Sheet, from_frame

# ESPI's codes.
_UNITS = {"72": "wh", "73": "varh", "38": "w", "63": "var", "29": "v", "5": "a"}
_DIRECTIONS = {"1": "delivered", "19": "received", "4": "net"}
_RUNNING_TOTALS = ("1", "2", "3", "9")  # of accumulationBehaviour
_ELECTRICITY = ("", "0", "1", "2")  # of commodity
_QUALITIES = {"7": "edited", "8": "estimated", "9": "estimated", "10": "questionable", "12": "estimated"}
_SIZES = ("timePeriod/{*}start", "timePeriod/{*}duration", "value")


@dataclass(frozen=True)
class _Entry:
    title: str
    links: dict[str, list[str]]  # by relation
    fields: dict[str, str]
    readings: list[tuple[str, ...]]  # start, seconds, value and quality

    def holds(self, other: "_Entry") -> bool:
        own = self.links["self"]
        if not set(self.links["related"]).isdisjoint(other.links["up"] + other.links["self"]):
            return True
        return any(address.startswith(f"{top}/") for top in own for address in other.links["self"])


def is_xml(path: Path) -> bool:
    with open_bytes(path) as file:
        start = file.read(8).lstrip(b"\xef\xbb\xbf")
    return ".xml" in path.name.lower() or start.startswith((b"<?xml", b"<feed"))


def from_xml(path: Path, findings: Findings) -> Sheet:
    """A row for each reading. A meter is named by its usage point's title and the last part of its address."""
    entries = _entries(path)

    def owner(kind: str, entry: _Entry | None, is_above: bool = True) -> _Entry | None:
        linked = (
            each for each in entries[kind] if entry and (each.holds(entry) if is_above else entry.holds(each))
        )
        return next(linked, entries[kind][0] if len(entries[kind]) == 1 else None)

    frames = []
    for block in entries["IntervalBlock"]:
        series = owner("MeterReading", block)
        kind = owner("ReadingType", series, is_above=False)
        if kind is None:
            raise InputError(
                f"{path}: a block of readings is not linked to a ReadingType, so its unit is unknown"
            )
        unit = _UNITS.get(kind.fields.get("uom", ""))
        if not unit or kind.fields.get("commodity", "") not in _ELECTRICITY:
            findings.count(
                f"{path}: readings that are not electrical are left out", f"uom {kind.fields.get('uom')}"
            )
            continue
        frame = _rows(block, kind.fields, unit)
        point = owner("UsagePoint", series)
        addresses = point.links["self"] if point else []
        frame["meter"] = addresses[0].rsplit("/", 1)[-1] if addresses else path.stem
        frame["name"] = (point and point.title) or frame["meter"]
        frames.append(frame)
    if not frames:
        raise InputError(f"{path} holds no Green Button readings of electricity")
    table = pd.concat(frames, ignore_index=True)
    # Some feeds repeat the readings as daily or monthly sums.
    seconds = pd.to_numeric(table["seconds"], errors="coerce")
    by_series = seconds.groupby([table["meter"], table["quantity"]])
    is_sum = (seconds >= 23 * 3600) & (by_series.transform("min") < 23 * 3600)
    return from_frame(table[~is_sum].reset_index(drop=True))


def _rows(block: _Entry, kind: dict[str, str], unit: str) -> pd.DataFrame:
    frame = pd.DataFrame(block.readings, columns=["start", "seconds", "value", "quality"])
    frame["start"] = pd.to_datetime(frame["start"].astype(np.int64), unit="s", utc=True)
    frame["seconds"] = frame["seconds"].replace("", kind.get("intervalLength", "0"))
    frame["value"] = pd.to_numeric(frame["value"]) * 10.0 ** int(kind.get("powerOfTenMultiplier") or 0)
    words = [unit]
    if unit not in ("v", "a"):
        words.append(_DIRECTIONS.get(kind.get("flowDirection", ""), ""))
    if unit.endswith("h") and kind.get("accumulationBehaviour") in _RUNNING_TOTALS:
        words.append("register")
        frame["seconds"] = frame["seconds"].replace("0", "")
    return frame.assign(quantity=" ".join(words))


def _entries(path: Path) -> dict[str, list[_Entry]]:
    """By the kind of their content."""
    from defusedxml import DefusedXmlException
    from defusedxml.ElementTree import iterparse

    entries = defaultdict(list)
    try:
        with open_bytes(path) as file:
            for _, element in iterparse(file):
                if _name(element) == "entry":
                    for content in element.findall("{*}content/*"):
                        entries[_name(content)].append(_entry(element, content))
                    element.clear()
    except DefusedXmlException:
        raise InputError(
            f"{path} declares XML entities, which pydsse never expands; remove its DOCTYPE"
        ) from None
    return entries


def _entry(element: Element, content: Element) -> _Entry:
    links = defaultdict(list)
    for link in element.findall("{*}link"):
        links[link.get("rel", "")].append(link.get("href", "").rstrip("/"))
    readings = [
        (
            *(reading.findtext(f"{{*}}{size}", "").strip() for size in _SIZES),
            _QUALITIES.get(reading.findtext("{*}ReadingQuality/{*}quality", "").strip(), ""),
        )
        for reading in content.findall("{*}IntervalReading")
    ]
    fields = {_name(child): (child.text or "").strip() for child in content}
    return _Entry(element.findtext("{*}title", "").strip(), links, fields, readings)


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]
