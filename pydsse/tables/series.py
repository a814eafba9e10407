"""Finds the series in a table of any of the usual layouts, and the channel of each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pydsse.errors import InputError, nearest, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import normalised
from pydsse.metering.quantities import QUANTITIES
from pydsse.tables import times as clock
from pydsse.tables.cells import Cells, Source, distinct, read_cells
from pydsse.tables.layout import Layout
from pydsse.tables.sensor_file import SensorFile

_TIME_NAME = re.compile(
    r"(?!.*(zone|:))(.*[^a-z])?(time|date|datetime|datum|zeit|timestamp|zeitstempel|ts|fecha|interval.?end)([^a-z].*)?"
)
_KEY_NAME = re.compile(
    r"(channel|meter|bus|node|device|load|sensor|tag|point|name|id)[ _-]?(name|id|no|number)?"
)
CHANNEL = re.compile(rf"({'|'.join(QUANTITIES)}):\S+")
_INDEX_NAMES = ("index", "__index_level_0__", "unnamed:0")


@dataclass(frozen=True)
class Block:
    """Series that share their time stamps."""

    label: str
    time: pd.DatetimeIndex
    names: list[str]
    values: np.ndarray


class Namer:
    """From the user's names for a series to its channel."""

    def __init__(self, feeder: Feeder, listed: SensorFile, layout: Layout) -> None:
        self.meters, self.places = listed.meter, {*feeder.nodes, *feeder.devices}
        self.quantities = {
            normalised(name): normalised(quantity) for name, quantity in layout.quantities.items()
        }
        self.used: set[str] = set()
        for quantity in self.quantities.values():
            if quantity not in (*QUANTITIES, "ignore"):
                raise InputError(
                    f"{quantity!r} is not a quantity; use one of {', '.join(QUANTITIES)} or ignore"
                )

    def ignores(self, *names: str) -> bool:
        self.used.update(names)
        return any(self.quantities.get(name) == "ignore" for name in names)

    def channel(self, table: Cells, place: str, column: str | None) -> str:
        """`place` heads a wide table's column, or is the key of a long table's row."""
        full = f"{place}:{column}" if column else place
        for name in (f"{table.stem}:{full}", full):
            if name in self.meters:
                return self.meters[name]
        if not column and CHANNEL.fullmatch(full):
            return full
        quantity = self.quantities.get(column or "") or self.quantities.get(table.stem) or column
        if quantity in QUANTITIES:
            is_load = place not in self.places and f"load.{place}" in self.places
            return f"{quantity}:{'load.' * is_load}{place}"
        example = f"--as {column or table.stem}=p"
        raise InputError(
            f"{table.label}: {full!r} is not a channel (quantity:place){nearest(full, self.meters)}. Map it in the sensors "
            f"file's meter column, name its quantity as in {example}, or leave it out with --as {column or place}=ignore"
        )


def read_blocks(source: Source, namer: Namer, layout: Layout) -> Iterator[Block]:
    def is_heading(name: str) -> bool:
        return name == normalised(layout.time_column) or any(
            each.fullmatch(name) for each in (CHANNEL, _TIME_NAME)
        )

    def is_number(name: str) -> bool:
        is_time = name == normalised(layout.time_column) or _TIME_NAME.fullmatch(name)
        return not (is_time or _KEY_NAME.fullmatch(name) or name in ("", *_INDEX_NAMES))

    table = read_cells(source, "readings", is_heading, layout.decimal, is_number)
    if namer.ignores(table.stem):
        return
    stamps, rest = _time_column(table, layout)
    rest = [name for name in rest if not namer.ignores(name)]
    key = next((name for name in rest if _KEY_NAME.fullmatch(name)), None)
    columns = [name for name in rest if name != key]
    if not len(stamps):
        raise InputError(f"{table.label} has no rows of readings")
    if not columns:
        raise InputError(f"{table.label} has no column of readings")
    series, keys = 0, []
    if key:
        if table.columns[key].null_count:
            raise InputError(f"{table.label}: a row has readings but no {key}")
        codes, written = distinct(table.columns[key])
        merged, unique = pd.factorize(pd.Index(map(normalised, written)))
        series, keys = merged[codes], list(unique)
    try:
        time = clock.parse_times(stamps, layout.day_first)
        time = clock.in_zone(time, clock.zone_named(layout.timezone), series) if layout.timezone else time
    except InputError as error:
        raise InputError(f"{table.label}: {error}") from None
    if not key:
        yield Block(
            table.label, time, [namer.channel(table, name, None) for name in columns], table.numbers(columns)
        )
        return

    if "value" in columns and len(columns) > 1:
        extra = next(name for name in columns if name != "value")
        raise InputError(
            f"{table.label} has the column {extra!r} beside its values; leave it out with --as {extra}=ignore"
        )
    bare = len(columns) == 1 and columns[0] not in (*namer.quantities, *QUANTITIES)
    names = {
        k: [
            namer.channel(table, name, None if bare and f"{name}:{each}" not in namer.meters else each)
            for each in columns
        ]
        for k, name in enumerate(keys)
        if not namer.ignores(name)
    }
    values, order = table.numbers(columns), np.argsort(series, kind="stable")
    for k, rows in enumerate(np.split(order, np.cumsum(np.bincount(series))[:-1])):
        if k in names:
            yield Block(table.label, time[rows], names[k], values[rows])


def _time_column(table: Cells, layout: Layout) -> tuple[pa.ChunkedArray, list[str]]:
    """The stamps, and the names of the other columns."""
    names = list(table.columns)
    index = [name for name in names if name in _INDEX_NAMES]
    if layout.time_column:
        found = [name for name in names if name == normalised(layout.time_column)]
    else:
        found = [name for name in names if _TIME_NAME.fullmatch(name)]
        found = found or [name for name in names if pa.types.is_timestamp(table.columns[name].type)] or index
    rest = [name for name in names if name not in (*found, *index)]
    if len(found) == 1:
        return table.columns[found[0]], rest
    if len(found) == 2:
        for day, hour in (found, found[::-1]):
            if pc.all(pc.match_substring_regex(table.text(hour), r"^\d?\d:\d\d")).as_py():
                days = pc.replace_substring(table.text(day), " 00:00:00", "")
                return pc.binary_join_element_wise(days, table.text(hour), " "), rest
    problem = (
        f"several columns of times ({some_of(found)})" if found else f"no time column among {some_of(names)}"
    )
    raise InputError(f"{table.label} has {problem}; name the right one with --time-column")
