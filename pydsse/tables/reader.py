"""Users' meter exports, in any of the usual layouts, as readings of channels on one grid of steps."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa

from pydsse import limits
from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, normalised
from pydsse.metering.measure import base_case, measure
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.tables import monitors
from pydsse.tables.blocks import Block, is_heading, read_blocks, with_mean_volts
from pydsse.tables.by_meter import Releaser
from pydsse.tables.cells import Source, open_table, stem_of
from pydsse.tables.findings import Findings, note
from pydsse.tables.intervals import Timing, Track, tracks_of
from pydsse.tables.joining import joined
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout, microseconds
from pydsse.tables.naming import Namer, Origin
from pydsse.tables.places import KEPT, ByValue, channels_of
from pydsse.tables.placing import Placer
from pydsse.tables.registers import running_totals
from pydsse.tables.sensor_file import NO_SENSORS, SensorFile, read_sensor_file, with_sigmas
from pydsse.tables.spacing import HOUR, in_words
from pydsse.tables.steps import choose_steps, step_times
from pydsse.tables.streams import Stream
from pydsse.tables.sums import summed

_FRAME = "the readings table"


def read_readings(
    sources: Source | Sequence[Source],
    feeder: Feeder,
    sensors: Source | None = None,
    layout: Layout | None = None,
    known: Sensors | None = None,
) -> Readings:
    """Reads files and DataFrames, as docs/readings.md describes.

    A channel's sigma and interval come from `sensors`, then from `layout`, then from `known`, which are a
    model's, and else from the defaults and the stamps. Warns of what is left out, and of steps that are not
    the stamps themselves. Raises InputError, with every problem found, for tables that cannot be used.
    """
    layout = layout or DEFAULT_LAYOUT
    listed = NO_SENSORS if sensors is None else read_sensor_file(sensors, feeder, layout)
    several = sources if isinstance(sources, list | tuple) else [sources]
    findings = Findings()
    if len(several) == 1 and (clean := _clean_frame(several[0], layout)):
        columns, time, values = clean
        if header := _header(ByValue(columns), feeder, listed, layout, known):
            if ready := header.as_they_are(time, values):
                return ready
            block = Block(_FRAME, with_mean_volts(header.streams, values), time.asi8, values, time.tz)
            return _on_steps([block], header.namer, layout, known, findings)
    namer = Namer(feeder, listed, layout)
    return _on_steps(_blocks(several, namer, layout, findings), namer, layout, known, findings)


def _clean_frame(source: Source, layout: Layout) -> tuple[pd.Index, pd.DatetimeIndex, np.ndarray] | None:
    """The columns, times and values of a DataFrame that holds nothing but numbers, found with no work by column."""
    if not isinstance(source, pd.DataFrame) or layout.time_column or layout.meter_column or layout.stamps:
        return None
    frame = source
    if isinstance(frame.index, pd.RangeIndex) and frame.columns.is_unique and "time" in frame.columns:
        frame = frame.set_index("time")
    time = frame.index
    if not isinstance(time, pd.DatetimeIndex) or frame.empty or time.hasnans:
        return None
    if time.name not in (None, "time") and "start" in normalised(time.name):
        return None
    if layout.timezone:
        if time.tz is None:
            return None
        time = time.tz_convert(layout.zone())
    if frame.iloc[:0].to_numpy().dtype.kind not in "fiu":
        return None
    values = frame.to_numpy(np.float64)
    return (
        None
        if np.isinf(values).any()
        else (frame.columns, time if time.unit == "us" else time.as_unit("us"), values)
    )


@dataclass(frozen=True)
class _Header:
    """What a clean DataFrame's columns mean."""

    namer: Namer
    streams: list[Stream]
    sensors: Sensors | None  # None where the stamps are needed to understand the readings
    scale: np.ndarray | None
    has_means: bool

    def as_they_are(self, time: pd.DatetimeIndex, values: np.ndarray) -> Readings | None:
        """One row, or evenly spaced snapshots, are their own steps."""
        if self.sensors is None:
            return None
        if len(time) > 1:
            apart = np.diff(time.asi8)
            if self.has_means or apart[0] <= 0 or (apart != apart[0]).any():
                return None
            limits.require(len(time), limits.STEPS, "time stamps")
        return Readings.of_snapshots(
            time, values if self.scale is None else values * self.scale, self.sensors
        )


@lru_cache(KEPT)
def _header(
    columns: ByValue, feeder: Feeder, listed: SensorFile, layout: Layout, known: Sensors | None
) -> _Header | None:
    """None unless every column is a stream of its own."""
    namer = Namer(feeder, listed, layout)
    streams = []
    for name in map(normalised, columns.table.tolist()):
        found = None if namer.ignores(name) else namer.stream(Origin("readings", name))
        if not isinstance(found, Stream):
            return None
        streams.append(found)
    if len(set(streams)) < len(streams) or namer.ignores("readings"):
        return None
    namer.require_names_used(["readings"])
    streams = namer.in_volts(streams)
    names = tuple(dict.fromkeys(stream.channel for stream in streams))
    channels = channels_of(feeder, names, _FRAME)
    timing = _timing(channels, namer, layout, known, set())
    kinds = [timing.kind(stream) for stream in with_mean_volts(streams, np.zeros((1, len(streams))))]
    intervals = [kind.stated or kind.remembered if kind else 0 for kind in kinds]
    of_place = {
        stream.place: interval
        for stream, interval in zip(streams, intervals, strict=True)
        if stream.is_energy
    }
    intervals = [
        interval or (of_place.get(stream.place, 0) if kind else 0)
        for stream, kind, interval in zip(streams, kinds, intervals, strict=True)
    ]
    is_plain = not (layout.every or layout.energy == "total") and all(
        stream == Stream(stream.channel) and not stream.is_total and (interval or not stream.is_energy)
        for stream, interval in zip(streams, intervals, strict=True)
    )
    if not is_plain:
        return _Header(namer, streams, None, None, any(kinds))
    sensors = _sensors(channels, np.array(intervals), namer, known)
    scale = np.array([stream.scale for stream in streams]) / _hours(sensors)
    return _Header(namer, streams, sensors, scale if (scale != 1).any() else None, any(kinds))


def _blocks(sources: Sequence[Source], namer: Namer, layout: Layout, findings: Findings) -> list[Block]:
    blocks = []
    stems = [stem_of(source, "readings") for source in sources]
    for source, stem in zip(sources, stems, strict=True):
        try:
            if not namer.ignores(stem):
                table = open_table(
                    source, "readings", lambda name: is_heading(name, layout), layout, findings
                )
                read = monitors.read_blocks if monitors.is_monitor(table) else read_blocks
                blocks += read(table, namer, layout, findings)
        except InputError as error:
            findings.refuse(str(error))
    findings.raise_problems()
    namer.require_names_used(stems)
    if not blocks:
        raise InputError("there are no readings")
    return blocks


def _on_steps(
    blocks: list[Block], namer: Namer, layout: Layout, known: Sensors | None, findings: Findings
) -> Readings:
    """Empties `blocks`."""
    zone = _zone(blocks)
    local = blocks[0].local or zone
    names = tuple(dict.fromkeys(stream.channel for block in blocks for stream in block.streams))
    limits.require(len(names), limits.CHANNELS, "channels")
    channels = channels_of(namer.feeder, names, some_of(dict.fromkeys(block.label for block in blocks)))
    blocks = joined(blocks, layout.duplicates, findings)
    timing = _timing(channels, namer, layout, known, _totals(blocks, channels, layout, findings))
    tracks: list[Track] = []
    releaser = Releaser()
    blocks.reverse()
    while blocks:
        releaser.freed(blocks[-1].values.nbytes)
        tracks += tracks_of(blocks.pop(), timing, findings)
    findings.raise_problems()
    tracks = summed(tracks, namer, findings)
    findings.give_notes()
    if not tracks:
        raise InputError("no readings are left")

    latest = {name: timing.stated.get(name, timing.remembered.get(name, 0)) for name in names}
    for track in sorted(tracks, key=lambda track: track.time[-1]):
        latest.update((stream.channel, track.interval) for stream in track.streams)
    del track
    steps = choose_steps(tracks, local, microseconds(layout.every or 0))
    placer = Placer(steps, {name: k for k, name in enumerate(names)})
    series = placer.place(tracks)
    pa.default_memory_pool().release_unused()
    if (departures := placer.departures()) and (steps.skipped or not layout.every):
        apart = f", {in_words(steps.length)} apart" if steps.length else ""
        note(
            f"the readings make {len(steps.time):,} steps{apart}: {'; '.join(departures)}. --every chooses others"
        )
    return Readings(
        step_times(steps, zone, local), _sensors(channels, np.array([*latest.values()]), namer, known), series
    )


def _zone(blocks: list[Block]) -> datetime.tzinfo | None:
    labels = {block.zone is None: block.label for block in blocks}
    if len(labels) > 1:
        raise InputError(
            f"{labels[False]} has a time zone and {labels[True]} has none; give the missing one with --timezone"
        )
    return blocks[0].zone


def _totals(blocks: list[Block], channels: Channels, layout: Layout, findings: Findings) -> set[Stream]:
    if layout.energy or not channels.is_energy.any():
        streams = (stream for block in blocks for stream in block.streams)
        return {stream for stream in streams if stream.is_energy and layout.energy == "total"}
    energies = channels[channels.is_energy]
    kva = np.abs(measure(energies, base_case(channels.feeder))[0])
    at_device = energies.place == "device"
    kva[at_device] = np.abs(channels.feeder.nominal_power[energies.index[at_device]])
    return running_totals(blocks, dict(zip(energies.names, kva.tolist(), strict=True)), findings)


def _timing(
    channels: Channels, namer: Namer, layout: Layout, known: Sensors | None, totals: set[Stream]
) -> Timing:
    stated = {}
    if layout.energy_hours:
        stated = dict.fromkeys(channels[channels.is_energy].names, round(layout.energy_hours * HOUR))
    remembered = {}
    if known is not None:
        remembered = dict(zip(known.channels.names, known.mean_over.astype(np.int64).tolist(), strict=True))
    return Timing(stated | namer.settings.mean_over, remembered, totals)


def _hours(sensors: Sensors) -> np.ndarray:
    """By which each channel's readings are divided: an energy's interval, and else 1."""
    is_timed = sensors.channels.is_energy & sensors.mean_over.astype(bool)
    return np.where(is_timed, sensors.mean_over / np.timedelta64(1, "h"), 1)


def _sensors(channels: Channels, intervals: np.ndarray, namer: Namer, known: Sensors | None) -> Sensors:
    sensors = replace(default_sensors(channels), mean_over=intervals.astype(np.int64).astype("m8[us]"))
    sigmas: list[tuple[float, float] | None] = [None] * len(channels)
    if known is not None:  # these are in kW already
        learnt = list(zip(known.absolute.tolist(), known.share.tolist(), strict=True))
        by_name = dict(zip(known.channels.keys, learnt, strict=True)) | dict(
            zip(known.channels.names, learnt, strict=True)
        )
        sigmas = [
            by_name.get(name) or by_name.get(key)
            for name, key in zip(channels.names, channels.keys, strict=True)
        ]
    for k, (name, hours) in enumerate(zip(channels.names, _hours(sensors).tolist(), strict=True)):
        if stated := namer.settings.sigmas.get(name):
            sigmas[k] = (stated[0] / hours, stated[1])
    return with_sigmas(sensors, sigmas)
