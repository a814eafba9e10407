"""Users' meter exports, in any of the usual layouts, as readings of channels on one grid of steps."""

import datetime
from collections.abc import Sequence
from functools import partial

import numpy as np

from pydsse import limits
from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.tables.blocks import Block, is_heading, read_blocks
from pydsse.tables.cells import Source, open_table, stem_of
from pydsse.tables.clean_frames import clean_frame
from pydsse.tables.findings import Findings
from pydsse.tables.formats import monitors
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout, microseconds
from pydsse.tables.memory import drained
from pydsse.tables.names.naming import Namer, namer_of
from pydsse.tables.names.places import channels_of
from pydsse.tables.names.streams import sensors_of
from pydsse.tables.sensor_file import NO_SENSORS, read_sensor_file
from pydsse.tables.timing.intervals import tracks_of
from pydsse.tables.timing.joining import joined
from pydsse.tables.timing.placing import placed
from pydsse.tables.timing.registers import mark_running_totals
from pydsse.tables.timing.steps import choose_steps, step_times
from pydsse.tables.timing.sums import summed


def read_readings(
    sources: Source | Sequence[Source],
    feeder: Feeder,
    sensors: Source | None = None,
    layout: Layout | None = None,
    known: Sensors | None = None,
    expects_more: bool = False,
) -> Readings:
    """Reads files and DataFrames, as docs/readings.md describes.

    A channel's sigma and interval come from `sensors`, then from `layout`, then from `known`, which are a
    model's, and else from the defaults and the stamps. Warns of what is left out, and of steps that are not
    the stamps themselves. Raises InputError, with every problem found, for tables that cannot be used.
    With `expects_more`, an option for a file or a column that is not among these only gets a note.
    """
    namer = namer_for(feeder, sensors, layout, known, expects_more)
    several = sources if isinstance(sources, list | tuple) else [sources]
    clean = clean_frame(several[0], namer) if len(several) == 1 else None
    if isinstance(clean, Readings):
        return clean
    findings = Findings()
    return on_steps([clean] if clean else all_blocks(several, namer, findings), namer, findings)


def namer_for(
    feeder: Feeder, sensors: Source | None, layout: Layout | None, known: Sensors | None, expects_more: bool
) -> Namer:
    layout = layout or DEFAULT_LAYOUT
    listed = NO_SENSORS if sensors is None else read_sensor_file(sensors, feeder, layout)
    return namer_of(feeder, listed, layout, known, expects_more)


def blocks_of(source: Source, namer: Namer, findings: Findings) -> list[Block]:
    """One table's rows, before anything is made of their stamps. Problems are raised, or go to `findings`."""
    table = open_table(source, "readings", partial(is_heading, layout=namer.layout), namer.layout, findings)
    read = monitors.read_blocks if monitors.is_monitor(table) else read_blocks
    return read(table, namer, findings)


def all_blocks(sources: Sequence[Source], namer: Namer, findings: Findings) -> list[Block]:
    blocks = []
    stems = [stem_of(source, "readings") for source in sources]
    for source, stem in zip(sources, stems, strict=True):
        try:
            if not namer.ignores(stem):
                blocks += blocks_of(source, namer, findings)
        except InputError as error:
            findings.refuse(str(error))
    findings.raise_problems()
    namer.require_names_used(stems)
    if not blocks:
        raise InputError("there are no readings")
    return blocks


def on_steps(blocks: list[Block], namer: Namer, findings: Findings) -> Readings:
    """Empties `blocks`."""
    layout = namer.layout
    zone = common_zone(blocks)
    local = blocks[0].local or zone
    streams = [stream for block in blocks for stream in block.streams]
    intervals = {stream.channel: stream.known_interval for stream in streams}
    names = tuple(intervals)
    limits.require(len(names), limits.CHANNELS, "channels")
    channels = channels_of(namer.feeder, names, some_of(dict.fromkeys(block.label for block in blocks)))

    blocks = joined(blocks, layout.duplicates, findings)
    if not layout.energy:
        mark_running_totals(blocks, channels, findings)
    tracks = [track for block in drained(blocks) for track in tracks_of(block, findings)]
    findings.raise_problems()
    tracks = summed(tracks, namer, findings)
    findings.give_notes()
    if not tracks:
        raise InputError("no readings are left")
    for last in np.argsort([track.time[-1] for track in tracks], kind="stable"):
        intervals.update((stream.channel, tracks[last].interval) for stream in tracks[last].streams)
    sensors = sensors_of(channels, streams, list(intervals.values()), namer.known)

    steps = choose_steps(tracks, local, microseconds(layout.every or 0))
    limits.require(len(steps.time), limits.STEPS, "time stamps")
    series = placed(tracks, steps, names, are_chosen=bool(layout.every))
    return Readings(step_times(steps, zone, local), sensors, series)


def common_zone(blocks: list[Block]) -> datetime.tzinfo | None:
    labels = {block.zone is None: block.label for block in blocks}
    if len(labels) > 1:
        raise InputError(
            f"{labels[False]} has a time zone and {labels[True]} has none; give the missing one with --timezone"
        )
    return blocks[0].zone
