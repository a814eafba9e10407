"""The sensors file: each channel's noise and interval, and which of the user's meters measures what."""

import csv
import difflib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from pydsse.errors import InputError, nearest
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import normalised
from pydsse.metering.sensors import Sensors
from pydsse.storage import manifests
from pydsse.tables import layout as options
from pydsse.tables.cells import Cells, Source, existing_file, read_cells
from pydsse.tables.findings import Findings
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout
from pydsse.tables.names.places import KEPT, ByValue, channels_of, places_of
from pydsse.tables.numbers import Numbers

_PLACE_COLUMNS = ("load", "device", "element", "place", "node", "bus")
_SETTINGS = ("sigma", "meter", "scale", "unit", "mean_over", "pt_ratio", "ct_ratio")
_COLUMNS = ("channel", "load", *_SETTINGS, "note")


@dataclass(frozen=True)
class Row:
    """It names a channel, or else a place, whose quantities the readings' headings give."""

    channel: str = ""
    place: str = ""
    meter: str = ""
    sigma: options.Sigma | None = None
    scale: float | None = None
    unit: str | None = None
    mean_over: int | None = None  # microseconds
    pt_ratio: float | None = None
    ct_ratio: float | None = None


@dataclass(frozen=True, eq=False)
class SensorFile:
    rows: tuple[Row, ...] = ()
    strangers: dict[str, str] = field(default_factory=dict)  # meters whose load the feeder lacks

    @cached_property
    def by_channel(self) -> dict[str, Row]:
        return {row.channel: row for row in self.rows if row.channel}

    @cached_property
    def by_meter(self) -> dict[str, Row]:
        return {row.meter: row for row in self.rows if row.meter}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.by_channel)

    def applied_to(self, sensors: Sensors) -> Sensors:
        """With the sigmas and intervals that this file states."""
        rows = [self.by_channel.get(name, Row()) for name in sensors.channels.names]
        mean_over = np.array([row.mean_over or 0 for row in rows], "m8[us]")
        return with_sigmas(replace(sensors, mean_over=mean_over), [row.sigma for row in rows])


NO_SENSORS = SensorFile()


def with_sigmas(sensors: Sensors, sigmas: list[options.Sigma | None]) -> Sensors:
    absolute, share = sensors.absolute.copy(), sensors.share.copy()
    for k, sigma in enumerate(sigmas):
        if sigma:
            absolute[k], share[k] = sigma
    return replace(sensors, absolute=absolute, share=share)


def read_sensor_file(source: Source, feeder: Feeder, layout: Layout = DEFAULT_LAYOUT) -> SensorFile:
    """From a path or a DataFrame. The same content gives the same object. Raises InputError for a bad row."""
    if isinstance(source, pd.DataFrame):
        return _read(ByValue(source.copy()), 0, feeder, layout)
    path = existing_file(source, "sensors")
    return _read(path, manifests.checksum(path), feeder, layout)


@lru_cache(KEPT)
def _read(source: ByValue | Path, checksum: int, feeder: Feeder, layout: Layout) -> SensorFile:
    given = source.table if isinstance(source, ByValue) else source
    cells = read_cells(given, "sensors", lambda name: _known_name(name) in ("channel", "load"), layout)
    findings = Findings()
    cells = _with_known_columns(cells, feeder, findings)
    if not len(cells.rows):
        raise InputError(f"{cells.label} lists no channels")
    columns = _parsed_columns(cells, findings)
    rows = [Row(**dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]
    channels_of(feeder, tuple(row.channel for row in rows if row.channel), cells.label)
    rows, strangers = _placed(rows, cells, feeder, findings)
    _refuse_repeats(rows, cells.label, findings)
    findings.raise_problems()
    findings.give_notes()
    return SensorFile(tuple(rows), strangers)


def _known_name(name: str) -> str:
    word = name.replace(" ", "_").replace("-", "_")
    bare = word.removesuffix("name").removesuffix("id").removesuffix("number").removesuffix("no").rstrip("_")
    if bare in ("meter", "nmi", "tag", "pt", "ct"):
        return {"pt": "pt_ratio", "ct": "ct_ratio"}.get(bare, "meter")
    return "load" if bare in _PLACE_COLUMNS else word if word in _COLUMNS else name


def _with_known_columns(cells: Cells, feeder: Feeder, findings: Findings) -> Cells:
    columns: dict[str, Any] = {}
    # Beside channels, only a column named load maps meters: one named bus is a remark.
    is_map = "channel" not in cells.columns
    for name in sorted(cells.columns, key=lambda name: (name not in _COLUMNS, not name.startswith("load"))):
        known = _known_name(name)
        is_remark = known in columns or (known == "load" and not is_map and name != "load")
        if name != "index":
            columns[name if is_remark else known] = cells.columns[name]
    others = [name for name in cells.columns if name in columns and name not in _COLUMNS]
    if is_map and "load" not in columns and len(cells.columns) == 2 and others:

        def loads_in(name: str) -> int:
            return sum(
                bool(places_of(feeder).named(normalised(cell))) for cell in cells.text(name).to_pylist()
            )

        if loads_in(best := max(reversed(others), key=loads_in)):
            columns["load"] = columns.pop(best)
            others.remove(best)
    if is_map and "load" in columns and "meter" not in columns and others:
        columns["meter"] = columns.pop(others.pop(0))
    if is_map and not {"meter", "load"} <= columns.keys():
        raise InputError(
            f"{cells.label} needs the columns channel,sigma or meter,load, but it has {','.join(cells.columns)}"
        )
    for name in others:
        problem = f"{cells.label}: the column {name!r} is not one of {', '.join(_COLUMNS)}"
        lacks_sigma = not is_map and "sigma" not in columns
        if lacks_sigma or difflib.get_close_matches(name, ("channel", *_SETTINGS), cutoff=0.75):
            raise InputError(problem)
        findings.count(f"{cells.label}: columns that it does not use are left out", repr(name))
    return replace(cells, columns=columns)


def _parsed_columns(cells: Cells, findings: Findings) -> dict[str, list[Any]]:
    """By the fields of Row."""

    def parsed(name: str, parse: Callable[[str], Any], blank: Any = None) -> list[Any]:
        found = []
        for row, text in zip(cells.rows, cells.text(name).to_pylist(), strict=True):
            try:
                found.append(blank if text is None else parse(text))
            except InputError as error:
                findings.refuse(f"{cells.label}, row {row}: {error}")
                found.append(blank)
        return found

    parsers = {"unit": options.unit, "mean_over": options.microseconds}
    parsers |= dict.fromkeys(("pt_ratio", "ct_ratio"), options.ratio)
    columns = {name: parsed(name, parse) for name, parse in parsers.items() if name in cells.columns}
    for name in {"channel", "load", "meter"} & cells.columns.keys():
        columns["place" if name == "load" else name] = parsed(name, normalised, "")
    return columns | _sigmas_and_scales(cells, findings)


def _sigmas_and_scales(cells: Cells, findings: Findings) -> dict[str, list[Any]]:
    texts = {name: cells.text(name) for name in ("sigma", "scale") if name in cells.columns}
    bare = replace(cells, columns={name: pc.utf8_rtrim(text, "% \xa0") for name, text in texts.items()})
    reader = Numbers(None, "", findings, allows_words=False)
    numbers = dict(zip(texts, reader.columns(bare, list(texts)), strict=True))
    columns: dict[str, list[Any]] = {}
    if "sigma" in texts:
        is_share = pc.ends_with(texts["sigma"], "%").to_pylist()
        columns["sigma"] = [
            None if np.isnan(value) else (0, value / 100) if share else (value, 0)
            for value, share in zip(numbers["sigma"].tolist(), is_share, strict=True)
        ]
        for row in cells.rows[numbers["sigma"] < 0]:
            findings.refuse(f"{cells.label}: a sigma is negative", [f"row {row}"])
    if "scale" in texts:
        columns["scale"] = [None if np.isnan(value) else value for value in numbers["scale"].tolist()]
        for row in cells.rows[numbers["scale"] == 0]:
            findings.refuse(f"{cells.label}: a scale of 0 would erase its readings", [f"row {row}"])
    return columns


def _placed(
    rows: list[Row], cells: Cells, feeder: Feeder, findings: Findings
) -> tuple[list[Row], dict[str, str]]:
    """The rows with their loads as the feeder names them, and apart from them the meters of unknown loads."""
    places = places_of(feeder)
    kept = []
    strangers = {}
    for number, row in zip(cells.rows, rows, strict=True):
        if row.channel:
            kept.append(replace(row, place=""))
        elif not row.meter:
            findings.refuse(f"{cells.label} has rows with no channel or meter", [f"row {number}"])
        elif place := places.named(row.place):
            kept.append(replace(row, place=place))
        else:
            strangers[row.meter] = row.place
    if strangers and not kept:
        place = next(iter(strangers.values()))
        findings.refuse(
            f"{cells.label} seems to be for another feeder: {feeder.name} has none of its loads, "
            f"such as {place!r}{nearest(place, feeder.devices)}"
        )
    return list(dict.fromkeys(kept)), strangers


def _refuse_repeats(rows: list[Row], label: str, findings: Findings) -> None:
    for meter, count in Counter(row.meter for row in rows if row.meter).items():
        if count > 1:
            findings.refuse(f"{label} maps a meter to two channels or loads", [meter])
    unmetered = {row.channel for row in rows if not row.meter}
    for channel, count in Counter(row.channel for row in rows if row.channel).items():
        if count > 1 and channel in unmetered:
            findings.refuse(f"{label} lists a channel twice", [channel])


def sigma_texts(sensors: Sensors) -> list[str]:
    pairs = zip(sensors.absolute, sensors.share, strict=True)
    return [f"{100 * share:.12g}%" if share else f"{absolute:.12g}" for absolute, share in pairs]


def write_sensors(sensors: Sensors, path: Path) -> None:
    columns = {"channel": sensors.channels.names, "sigma": sigma_texts(sensors)}
    if sensors.mean_over.any():
        minutes = sensors.mean_over / np.timedelta64(1, "m")
        columns["mean_over"] = [f"{each:.12g}min" if each else "0" for each in minutes]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([columns, *zip(*columns.values(), strict=True)])
