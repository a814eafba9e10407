"""DataFrames that hold nothing but numbers, read with no work by column. A stream of snapshots comes this way."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from pydsse import limits
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import normalised
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.tables.blocks import Block, with_mean_volts
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.names.headings import START
from pydsse.tables.names.naming import Namer, Origin
from pydsse.tables.names.places import KEPT, ByValue, channels_of
from pydsse.tables.names.settings import energy_hours
from pydsse.tables.names.streams import Stream
from pydsse.tables.sensor_file import SensorFile
from pydsse.tables.timing.intervals import Timing

_LABEL = "the readings table"
_STEM = "readings"


@dataclass(frozen=True)
class _Header:
    namer: Namer
    streams: list[Stream]
    has_means: bool
    sensors: Sensors | None = None  # None where the stamps are needed to understand the readings
    scale: np.ndarray | None = None


class CleanFrame(NamedTuple):
    header: _Header
    time: pd.DatetimeIndex
    values: np.ndarray

    def as_readings(self) -> Readings | None:
        """One row, or evenly spaced snapshots, are their own steps. None for any other."""
        header = self.header
        if header.sensors is None:
            return None
        if len(self.time) > 1:
            apart = np.diff(self.time.asi8)
            if header.has_means or apart[0] <= 0 or (apart != apart[0]).any():
                return None
            limits.require(len(self.time), limits.STEPS, "time stamps")
        values = self.values if header.scale is None else self.values * header.scale
        return Readings.of_snapshots(self.time, values, header.sensors)

    def as_block(self) -> Block:
        streams = with_mean_volts(self.header.streams, self.values)
        return Block(_LABEL, streams, self.time.asi8, self.values, self.time.tz)


def clean_frame(
    source: Source, feeder: Feeder, listed: SensorFile, layout: Layout, known: Sensors | None
) -> CleanFrame | None:
    """None for a file, and for a frame that needs any tidying."""
    if not isinstance(source, pd.DataFrame) or layout.time_column or layout.meter_column or layout.stamps:
        return None
    frame = source
    if isinstance(frame.index, pd.RangeIndex) and frame.columns.is_unique and "time" in frame.columns:
        frame = frame.set_index("time")
    time = frame.index
    if not isinstance(time, pd.DatetimeIndex) or frame.empty or time.hasnans:
        return None
    if time.name not in (None, "time") and START.search(normalised(time.name)):
        return None
    if (layout.timezone and time.tz is None) or frame.iloc[:0].to_numpy().dtype.kind not in "fiu":
        return None
    limits.require(frame.shape[1], limits.CHANNELS, "channels")
    header = _header(ByValue(frame.columns), feeder, listed, layout, known)
    values = frame.to_numpy(np.float64)
    if header is None or np.isinf(values).any():
        return None
    if layout.timezone:
        time = time.tz_convert(layout.zone())
    return CleanFrame(header, time if time.unit == "us" else time.as_unit("us"), values)


@lru_cache(KEPT)
def _header(
    columns: ByValue, feeder: Feeder, listed: SensorFile, layout: Layout, known: Sensors | None
) -> _Header | None:
    """None unless every column is a stream of its own."""
    namer = Namer(feeder, listed, layout)
    streams = []
    for name in map(normalised, columns.table.tolist()):
        found = None if namer.ignores(name) else namer.stream(Origin(_STEM, name))
        if not isinstance(found, Stream):
            return None
        streams.append(found)
    if len(set(streams)) < len(streams) or namer.ignores(_STEM):
        return None
    namer.require_names_used([_STEM])
    streams = namer.in_volts(streams)
    channels = channels_of(feeder, tuple(dict.fromkeys(stream.channel for stream in streams)), _LABEL)
    intervals = _known_intervals(streams, Timing.of(channels, namer.settings, known, totals=set()))
    has_means = any(intervals) or any(stream.is_energy for stream in streams)
    needs_stamps = any(
        stream != Stream(stream.channel) or stream.is_total or (stream.is_energy and not interval)
        for stream, interval in zip(streams, intervals, strict=True)
    )
    if needs_stamps or layout.every or layout.energy == "total":
        return _Header(namer, streams, has_means)
    sensors = namer.settings.sensors(channels, intervals, known)
    scale = np.array([stream.scale for stream in streams]) / energy_hours(sensors)
    return _Header(namer, streams, has_means, sensors, scale if (scale != 1).any() else None)


def _known_intervals(streams: list[Stream], timing: Timing) -> list[int]:
    """Of a lone row. 0 for a snapshot, and where the interval is unknown."""
    kinds = [timing.kind(stream) for stream in with_mean_volts(streams, np.zeros((1, len(streams))))]
    means = [(stream, kind) for stream, kind in zip(streams, kinds, strict=True) if kind]
    of_energy = {stream.place: kind.stated or kind.remembered for stream, kind in means if stream.is_energy}
    own = {stream: kind.stated or kind.remembered or of_energy.get(stream.place, 0) for stream, kind in means}
    return [own.get(stream, 0) for stream in streams]
