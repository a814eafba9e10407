"""Users' meter exports, in any of the usual layouts, as one table of channels on one clock."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa

from pydsse import limits
from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, normalised
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.tables.cells import Source
from pydsse.tables.energy import as_means
from pydsse.tables.layout import Layout
from pydsse.tables.recent import KEPT, ByValue, channels_of
from pydsse.tables.sensor_file import SensorFile, read_sensor_file
from pydsse.tables.series import CHANNEL, Namer, read_blocks
from pydsse.tables.timeline import merged

_Table = tuple[pd.DatetimeIndex, Channels, np.ndarray]
_NO_SENSORS = SensorFile()


def read_readings(
    sources: Source | Sequence[Source],
    feeder: Feeder,
    sensors: Source | None = None,
    layout: Layout | None = None,
    known: SensorFile | None = None,
) -> Readings:
    """Sigmas come from `sensors`, then from `known`, then from the defaults."""
    layout = layout or Layout()
    listed = _NO_SENSORS if sensors is None else read_sensor_file(sensors, feeder)
    several = sources if isinstance(sources, list | tuple) else [sources]
    time, channels, values = _clean_frame(several, feeder, listed, layout) or _any_tables(
        several, feeder, listed, layout
    )
    limits.require(len(time), limits.STEPS, "time stamps")
    limits.require(len(channels), limits.CHANNELS, "channels")
    found, scale = _described(channels, listed, known or _NO_SENSORS)
    if scale is not None:
        values = values * scale
    if channels.is_energy.any() or found.mean_over.any():
        return as_means(time, values, found, layout.energy_hours)
    return Readings.of_snapshots(time, values, found)


@lru_cache(KEPT)
def _described(
    channels: Channels, listed: SensorFile, known: SensorFile
) -> tuple[Sensors, np.ndarray | None]:
    scale = np.array([listed.scale.get(name, 1.0) for name in channels.names])
    return listed.applied_to(known.applied_to(default_sensors(channels))), scale if (
        scale != 1
    ).any() else None


def _clean_frame(
    sources: Sequence[Source], feeder: Feeder, listed: SensorFile, layout: Layout
) -> _Table | None:
    """A DataFrame that needs no tidying is taken as it is, with no work for each column."""
    if len(sources) != 1 or not isinstance(frame := sources[0], pd.DataFrame):
        return None
    if layout.quantities or layout.time_column or layout.timezone or layout.every:
        return None
    if isinstance(frame.index, pd.RangeIndex) and frame.columns.is_unique and "time" in frame.columns:
        frame = frame.set_index("time")
    if not isinstance(frame.index, pd.DatetimeIndex) or frame.empty or frame.index.hasnans:
        return None
    time = frame.index if frame.index.unit == "us" else frame.index.as_unit("us")
    if (np.diff(time.asi8) <= 0).any() or frame.iloc[:0].to_numpy().dtype.kind not in "fiu":
        return None
    channels, values = _headed(ByValue(frame.columns), feeder, listed), frame.to_numpy(np.float64)
    return None if channels is None or np.isinf(values).any() else (time, channels, values)


@lru_cache(KEPT)
def _headed(columns: ByValue, feeder: Feeder, listed: SensorFile) -> Channels | None:
    names = tuple(listed.meter.get(name, name) for name in map(normalised, columns.table.tolist()))
    if len(set(names)) < len(names) or not all(map(CHANNEL.fullmatch, names)):
        return None
    return channels_of(feeder, names, "the readings table")


def _any_tables(sources: Sequence[Source], feeder: Feeder, listed: SensorFile, layout: Layout) -> _Table:
    namer = Namer(feeder, listed, layout)
    blocks = [block for source in sources for block in read_blocks(source, namer, layout)]
    if unused := set(namer.quantities) - namer.used:
        raise InputError(f"no readings file or column is named {some_of(sorted(unused))}")
    time, names, values = merged(blocks, layout)
    pa.default_memory_pool().release_unused()  # Arrow would keep the memory of the cells
    return (
        time,
        channels_of(feeder, tuple(names), some_of(dict.fromkeys(block.label for block in blocks))),
        values,
    )
