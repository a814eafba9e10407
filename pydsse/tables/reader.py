"""Users' meter exports, in any of the usual layouts, as readings of channels on one grid of steps."""

import datetime
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from pydsse import limits
from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.tables.blocks import Block, is_heading, read_blocks
from pydsse.tables.by_meter import Releaser
from pydsse.tables.cells import Source, open_table, stem_of
from pydsse.tables.clean_frames import clean_frame
from pydsse.tables.findings import Findings, note
from pydsse.tables.formats import monitors
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout, microseconds
from pydsse.tables.names.naming import Namer
from pydsse.tables.names.places import channels_of
from pydsse.tables.sensor_file import NO_SENSORS, read_sensor_file
from pydsse.tables.timing.intervals import Timing, Track, tracks_of
from pydsse.tables.timing.joining import joined
from pydsse.tables.timing.placing import Placer
from pydsse.tables.timing.registers import running_totals
from pydsse.tables.timing.spacing import in_words
from pydsse.tables.timing.steps import choose_steps, step_times
from pydsse.tables.timing.sums import summed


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
    if len(several) == 1 and (clean := clean_frame(several[0], feeder, listed, layout, known)):
        return clean.as_readings() or _on_steps(
            [clean.as_block()], clean.header.namer, layout, known, findings
        )
    namer = Namer(feeder, listed, layout)
    return _on_steps(_blocks(several, namer, layout, findings), namer, layout, known, findings)


def _blocks(sources: Sequence[Source], namer: Namer, layout: Layout, findings: Findings) -> list[Block]:
    blocks = []
    names_a_column = partial(is_heading, layout=layout)
    stems = [stem_of(source, "readings") for source in sources]
    for source, stem in zip(sources, stems, strict=True):
        try:
            if not namer.ignores(stem):
                table = open_table(source, "readings", names_a_column, layout, findings)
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
    totals = running_totals(blocks, channels, layout.energy, findings)
    timing = Timing.of(channels, namer.settings, known, totals)
    tracks = _tracks(blocks, timing, findings)
    findings.raise_problems()
    tracks = summed(tracks, namer, findings)
    findings.give_notes()
    if not tracks:
        raise InputError("no readings are left")
    sensors = namer.settings.sensors(channels, timing.latest(names, tracks), known)

    steps = choose_steps(tracks, local, microseconds(layout.every or 0))
    limits.require(len(steps.time), limits.STEPS, "time stamps")
    placer = Placer(steps, {name: k for k, name in enumerate(names)})
    series = placer.place(tracks)
    pa.default_memory_pool().release_unused()
    departures = "; ".join(placer.departures())
    if departures and (steps.skipped or not layout.every):
        apart = f", {in_words(steps.length)} apart" if steps.length else ""
        note(f"the readings make {len(steps.time):,} steps{apart}: {departures}. --every chooses others")
    return Readings(step_times(steps, zone, local), sensors, series)


def _tracks(blocks: list[Block], timing: Timing, findings: Findings) -> list[Track]:
    """Empties `blocks`."""
    tracks = []
    releaser = Releaser()
    blocks.reverse()
    while blocks:
        releaser.freed(blocks[-1].values.nbytes)
        tracks += tracks_of(blocks.pop(), timing, findings)
    return tracks


def _zone(blocks: list[Block]) -> datetime.tzinfo | None:
    labels = {block.zone is None: block.label for block in blocks}
    if len(labels) > 1:
        raise InputError(
            f"{labels[False]} has a time zone and {labels[True]} has none; give the missing one with --timezone"
        )
    return blocks[0].zone
