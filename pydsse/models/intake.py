"""Reads a tracker's tables, with each energy beside the rows that came before it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pydsse.errors import PydsseWarning
from pydsse.estimator import arrivals
from pydsse.estimator.tracking import Filter
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings
from pydsse.models.rows import SAME, Rows
from pydsse.tables.cells import Source
from pydsse.tables.clean_frames import clean_frame
from pydsse.tables.findings import Findings
from pydsse.tables.names.naming import Namer
from pydsse.tables.names.streams import sensors_of
from pydsse.tables.reader import all_blocks, common_zone, on_steps
from pydsse.tables.timing.joining import joined
from pydsse.tables.timing.zones import as_index

EARLIER_ROWS = 96  # that are read again; they tell a register from the energies of intervals


@dataclass(frozen=True)
class Intake:
    readings: Readings
    rows: Rows  # of energies, with the new ones
    is_waiting: bool = False  # the readings are blank, since only the next rows will show what these mean


def take_in(sources: Source | Sequence[Source], namer: Namer, rows: Rows, tracked: Filter) -> Intake:
    """The readings start at the tables' first step, or at an earlier one whose meaning they change."""
    several = sources if isinstance(sources, list | tuple) else [sources]
    clean = clean_frame(several[0], namer) if len(several) == 1 else None
    if isinstance(clean, Readings):
        is_energy = clean.sensors.channels.is_energy
        if namer.layout.energy == "interval" or np.isnan(clean.values[:, is_energy]).all():
            return Intake(clean, rows)
        clean = None
    findings = Findings()
    blocks = [clean] if clean else all_blocks(several, namer, findings)
    if not any(stream.is_energy for block in blocks if len(block.time) for stream in block.streams):
        return Intake(on_steps(blocks, namer, findings), rows)

    zone = common_zone([*blocks, *rows.blocks])
    blocks = joined([block for block in blocks if len(block.time)], namer.layout.duplicates, findings)
    findings.raise_problems()
    findings.give_notes()
    energies = [block for block in blocks if any(stream.is_energy for stream in block.streams)]
    others = [block for block in blocks if not any(stream.is_energy for stream in block.streams)]
    stamps = as_index(np.unique(np.concatenate([block.time for block in blocks])), zone)
    rows = rows.added(energies)
    with warnings.catch_warnings():
        # The earlier steps lack their other readings here, and only here.
        warnings.filterwarnings("ignore", "the readings make", PydsseWarning)
        readings = Rows([*rows.around(energies, EARLIER_ROWS).blocks, *others]).readings(namer)
    if readings is not None and (first := _first_news(readings, stamps[0], tracked)) < len(readings):
        return Intake(readings[first:], rows)
    stream = energies[0].streams[0]
    sensors = sensors_of(parse_channels(namer.feeder, [stream.channel]), [stream], [0], None)
    blank = Readings.of_snapshots(stamps, np.full((len(stamps), 1), np.nan), sensors)
    return Intake(blank, rows, is_waiting=True)


def _first_news(readings: Readings, start: pd.Timestamp, tracked: Filter) -> int:
    first = int(readings.time.searchsorted(start))
    horizon = tracked.marks[0].time
    oldest = 0 if horizon is None else int(readings.time.searchsorted(horizon, "right"))
    if oldest >= first:
        return first
    has = arrivals.arrived(readings[oldest:first])
    blank = Readings.of_snapshots(has.time, np.full(has.values.shape, np.nan), has.sensors)
    had = arrivals.merged(
        [blank, *(each for each in tracked.pieces if each.time[-1] >= has.time[0])], has.sensors
    )
    known = had.values[had.time.get_indexer(has.time)]
    is_new = ~np.isnan(has.values) & ~np.isclose(known, has.values, SAME, 0)
    return oldest + int(np.append(is_new.any(axis=1), True).argmax())
