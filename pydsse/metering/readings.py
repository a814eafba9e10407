"""Users' meter exports, in any of the usual layouts, as one table of channels on one clock."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pydsse import limits
from pydsse.errors import InputError, nearest, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering import times as clock
from pydsse.metering.cells import Cells, Source, read_cells
from pydsse.metering.channels import QUANTITIES, normalised, parse_channels
from pydsse.metering.sensors import SensorFile, Sensors, default_sensors, read_sensor_file

_TIME_NAME = re.compile(
    r"(?!.*(zone|:))(.*[^a-z])?(time|date|datetime|datum|zeit|timestamp|zeitstempel|ts|fecha|interval.?end)([^a-z].*)?"
)
_KEY_NAME = re.compile(
    r"(channel|meter|bus|node|device|load|sensor|tag|point|name|id)[ _-]?(name|id|no|number)?"
)
_CHANNEL = re.compile(rf"({'|'.join(QUANTITIES)}):\S+")
SPREAD_ENERGY_SHARE = 0.1  # how far the power at an instant may be from the mean of a longer interval


@dataclass(frozen=True)
class Layout:
    """What a table does not say about itself. docs/readings.md explains each field."""

    quantities: Mapping[str, str] = field(
        default_factory=dict
    )  # a file's stem or a column, to a quantity or "ignore"
    time_column: str | None = None
    day_first: bool | None = None
    timezone: str | None = None
    decimal: str | None = None
    duplicates: str = "refuse"  # or first, last, mean
    every: str | None = None
    energy_hours: float | None = None


@dataclass(frozen=True, eq=False)
class Readings:
    time: pd.DatetimeIndex
    values: np.ndarray  # (steps, channels); NaN is a missing reading
    sensors: Sensors

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, steps: slice | np.ndarray) -> "Readings":
        return Readings(self.time[steps], self.values[steps], self.sensors)

    def columns(self, which: np.ndarray) -> "Readings":
        return Readings(self.time, self.values[:, which], self.sensors[which])


@dataclass(frozen=True)
class _Block:
    """Series that share their time stamps."""

    label: str
    time: pd.DatetimeIndex
    names: list[str]
    values: np.ndarray


def read_readings(
    sources: Source | Sequence[Source],
    feeder: Feeder,
    sensors: Source | None = None,
    layout: Layout | None = None,
    known: SensorFile | None = None,
) -> Readings:
    """Sigmas come from `sensors`, then from `known`, then from the defaults."""
    layout = layout or Layout()
    _check(layout)
    listed = SensorFile() if sensors is None else read_sensor_file(sensors, feeder)
    namer = _Namer(feeder, listed, layout)
    several = sources if isinstance(sources, list | tuple) else [sources]
    blocks = [block for source in several for block in _blocks(source, namer, layout)]
    if unused := set(namer.quantities) - namer.used:
        raise InputError(f"no readings file or column is named {some_of(sorted(unused))}")
    time, names, values = _merged(blocks, layout)
    try:
        channels = parse_channels(feeder, names)
    except InputError as error:
        raise InputError(f"{blocks[0].label}: {error}" if len(several) == 1 else str(error)) from None
    if listed.scale:
        values = values * np.array([listed.scale.get(name, 1.0) for name in names])
    found = listed.applied_to((known or SensorFile()).applied_to(default_sensors(channels)))
    readings = Readings(time, values, found)
    return _with_energy_as_power(readings, layout) if channels.is_energy.any() else readings


def _check(layout: Layout) -> None:
    if layout.duplicates not in ("refuse", "first", "last", "mean"):
        raise InputError(f"duplicates can be first, last or mean, not {layout.duplicates!r}")
    if layout.decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark is . or , and not {layout.decimal!r}")
    if layout.energy_hours is not None and not layout.energy_hours > 0:
        raise InputError(f"an energy interval is a positive number of hours, not {layout.energy_hours}")
    if layout.every and not (
        re.search("[a-zA-Z]", layout.every)
        and pd.to_timedelta(layout.every, errors="coerce") > pd.Timedelta(0)
    ):
        raise InputError(f"{layout.every!r} is not an interval, such as 15min or 1h")


class _Namer:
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
        self.used.add(table.stem)
        for name in (f"{table.stem}:{full}", full):
            if name in self.meters:
                return self.meters[name]
        if _CHANNEL.fullmatch(full):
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


def _blocks(source: Source, namer: _Namer, layout: Layout) -> Iterator[_Block]:
    def is_heading(name: str) -> bool:
        return name == normalised(layout.time_column) or any(
            each.fullmatch(name) for each in (_CHANNEL, _TIME_NAME)
        )

    table = read_cells(source, "readings", is_heading, layout.decimal)
    stamps, rest = _time_column(table, layout)
    rest = [name for name in rest if not namer.ignores(name)]
    key = next((name for name in rest if _KEY_NAME.fullmatch(name)), None)
    columns = [name for name in rest if name != key]
    if not len(stamps):
        raise InputError(f"{table.label} has no rows of readings")
    series, keys = 0, []
    if key:
        if table.columns[key].null_count:
            raise InputError(f"{table.label}: a row has readings but no {key}")
        codes, written = pd.factorize(table.text(key).to_pandas())
        merged, unique = pd.factorize(written.map(normalised))
        series, keys = merged[codes], list(unique)
    try:
        time = clock.parse_times(stamps, layout.day_first)
        time = clock.in_zone(time, clock.zone_named(layout.timezone), series) if layout.timezone else time
    except InputError as error:
        raise InputError(f"{table.label}: {error}") from None
    if not key:
        yield _Block(
            table.label, time, [namer.channel(table, name, None) for name in columns], table.numbers(columns)
        )
        return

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
            yield _Block(table.label, time[rows], names[k], values[rows])


def _time_column(table: Cells, layout: Layout) -> tuple[pa.ChunkedArray, list[str]]:
    """The stamps, and the names of the other columns."""
    names = list(table.columns)
    index = [name for name in names if name in ("index", "__index_level_0__", "unnamed:0")]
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


def _merged(blocks: list[_Block], layout: Layout) -> tuple[pd.DatetimeIndex, list[str], np.ndarray]:
    if not blocks:
        raise InputError("there are no readings")
    if len({block.time.tz is None for block in blocks}) > 1:
        raise InputError(
            "some readings have a time zone and some have none; give the missing one with --timezone"
        )
    first = blocks[0]
    names = list(dict.fromkeys(name for block in blocks for name in block.names))
    is_clean = len(blocks) == 1 and len(names) == len(first.names) and first.time.is_unique
    if is_clean and first.time.is_monotonic_increasing and not layout.every:
        return first.time, names, first.values

    step = pd.Timedelta(layout.every) // pd.Timedelta(1, "us") if layout.every else 1
    instants = [(block.time.asi8 + step // 2) // step * step for block in blocks]
    grid = np.unique(np.concatenate(instants))
    time = pd.DatetimeIndex(grid.astype("datetime64[us]"))
    time = time if first.time.tz is None else time.tz_localize("UTC").tz_convert(first.time.tz)
    limits.require(len(time), limits.STEPS, "time stamps")
    limits.require_memory(
        8.0 * len(time) * len(names), "a table of these readings", "align their stamps with --every"
    )

    pieces: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in names}
    for block, instant in zip(blocks, instants, strict=True):
        rows = np.searchsorted(grid, instant)
        for name, column in zip(block.names, block.values.T, strict=True):
            pieces[name].append((rows, column))
    values = np.full((len(names), len(time)), np.nan).T
    for k, (name, parts) in enumerate(pieces.items()):
        rows, column = map(np.concatenate, zip(*parts, strict=True))
        rows, column = rows[~np.isnan(column)], column[~np.isnan(column)]
        values[rows, k] = column
        if (clash := values[rows, k] != column).any():
            if layout.duplicates == "refuse":
                row = rows[clash][0]
                raise InputError(
                    f"{name} has two different readings at {time[row]}: {some_of(column[rows == row], 2)}. If the clocks "
                    "went back, give --timezone; otherwise choose with --duplicates first, last or mean"
                )
            chosen = pd.Series(column).groupby(rows).agg(layout.duplicates)
            values[chosen.index, k] = chosen
    return time, names, values


def _with_energy_as_power(readings: Readings, layout: Layout) -> Readings:
    """An energy reading, stamped at its interval's end, becomes the mean power at every step of that interval."""
    sensors, instants, values = readings.sensors, readings.time.asi8, readings.values.copy(order="F")
    hours, share = np.ones(len(sensors.channels)), sensors.share.copy()
    for k in np.flatnonzero(sensors.channels.is_energy):
        name, present = sensors.channels.names[k], ~np.isnan(values[:, k])
        ends, energy = instants[present], values[present, k]
        if not len(ends):
            continue
        interval = 3.6e9 * layout.energy_hours if layout.energy_hours else _interval(name, ends)
        if (
            len(ends) > 8
            and (np.diff(energy) >= 0).all()
            and energy[0] > 5 * np.diff(energy).mean() > 0
            and not layout.energy_hours
        ):
            raise InputError(
                f"{name} only ever rises, like a register's total; give the energy of each interval"
            )
        hours[k] = interval / 3.6e9
        covering = np.minimum(np.searchsorted(ends, instants), len(ends) - 1)
        inside = (ends[covering] >= instants) & (ends[covering] - instants < 0.98 * interval)
        values[:, k] = np.where(inside, energy[covering] / hours[k], np.nan)
        if inside.sum() > len(ends):
            share[k] = max(share[k], SPREAD_ENERGY_SHARE)
    return Readings(readings.time, values, Sensors(sensors.channels, sensors.absolute, share).as_power(hours))


def _interval(name: str, ends: np.ndarray) -> float:
    """In microseconds: the shortest spacing of a meter's stamps, since the longer ones are gaps."""
    spacing = np.diff(ends)
    shortest = spacing[spacing < 1.2 * spacing.min()] if len(spacing) else spacing
    if not len(shortest) or len(shortest) < len(spacing) / 4:
        raise InputError(
            f"the stamps of {name} are too few or too irregular to show its interval; give --energy-hours"
        )
    return float(np.median(shortest))
