"""DataFrames that hold nothing but numbers, read with no work by column. A stream of snapshots comes this way."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from pydsse import limits
from pydsse.metering.channels import normalised
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.tables.blocks import Block, with_mean_volts
from pydsse.tables.cells import Source
from pydsse.tables.names.headings import START
from pydsse.tables.names.naming import Namer, Origin
from pydsse.tables.names.places import KEPT, ByValue, channels_of
from pydsse.tables.names.streams import Stream, sensors_of

_LABEL = "the readings table"
_STEM = "readings"


class _Header(NamedTuple):
    streams: list[Stream]
    has_means: bool
    sensors: Sensors | None = None  # None where the stamps are needed to understand the readings
    scale: np.ndarray | None = None


def clean_frame(source: Source, namer: Namer) -> Readings | Block | None:
    """One row, or evenly spaced snapshots, are their own steps. None for a file, or a frame that needs tidying."""
    layout = namer.layout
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
    header = _header(ByValue(frame.columns), namer)
    values = frame.to_numpy(np.float64)
    if header is None or np.isinf(values).any():
        return None
    if layout.timezone:
        time = time.tz_convert(layout.zone())
    if time.unit != "us":
        time = time.as_unit("us")
    if header.sensors is None or (len(time) > 1 and (header.has_means or not _is_even(time))):
        return Block(_LABEL, with_mean_volts(header.streams, values), time.asi8, values, time.tz)
    limits.require(len(time), limits.STEPS, "time stamps")
    return Readings.of_snapshots(
        time, values if header.scale is None else values * header.scale, header.sensors
    )


def _is_even(time: pd.DatetimeIndex) -> bool:
    apart = np.diff(time.asi8)
    return bool(apart[0] > 0 and (apart == apart[0]).all())


@lru_cache(KEPT)
def _header(columns: ByValue, namer: Namer) -> _Header | None:
    """None unless every column is a stream of its own."""
    streams = []
    for name in map(normalised, columns.table.tolist()):
        found = None if namer.ignores(name) else namer.stream(Origin(_STEM, name))
        if not isinstance(found, Stream):
            return None
        streams.append(found)
    if len({stream.identity for stream in streams}) < len(streams) or namer.ignores(_STEM):
        return None
    namer.require_names_used([_STEM])
    streams = namer.in_volts(streams)
    has_means = any(stream.is_mean for stream in streams)
    if namer.layout.every or any(map(_needs_stamps, streams)):
        return _Header(streams, has_means)
    of_energy = {stream.place: stream.known_interval for stream in streams if stream.is_energy}
    intervals = [
        each.known_interval or (of_energy.get(each.place, 0) if each.is_mean else 0)
        for each in with_mean_volts(streams, np.zeros((1, len(streams))))
    ]
    channels = channels_of(namer.feeder, tuple(stream.channel for stream in streams), _LABEL)
    scale = np.array(
        [each.scale * each.per_hour(length) for each, length in zip(streams, intervals, strict=True)]
    )
    sensors = sensors_of(channels, streams, intervals, namer.known)
    return _Header(streams, has_means, sensors, scale if (scale != 1).any() else None)


def _needs_stamps(stream: Stream) -> bool:
    is_term = stream.meter or stream.direction or stream.element
    return bool(is_term or stream.energy == "total" or (stream.is_energy and not stream.known_interval))
