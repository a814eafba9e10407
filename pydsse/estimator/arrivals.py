"""Readings as they arrive: each at the step that ends it, with its sensor saying what it is the mean of."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from pydsse.estimator.clocks import Mismatch, Table, step_hours
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings, Series
from pydsse.metering.sensors import Sensors

HOUR = np.timedelta64(1, "h")


def arrived(readings: Readings) -> Readings:
    """One series of single steps. An interval that ends after the last step has not arrived."""
    if all(series.span == 1 for series in readings.series):
        return Readings.of_snapshots(readings.time, np.array(readings.values, order="F"), readings.sensors)
    values = np.full((len(readings), len(readings.sensors.channels)), np.nan, order="F")
    for series in readings.series:
        last = series.last_steps
        inside = (last >= 0) & (last < len(readings))
        cells = np.ix_(last[inside], series.columns)
        values[cells] = np.fmax(values[cells], series.values[inside])
    return Readings.of_snapshots(readings.time, values, readings.sensors)


def united(feeder: Feeder, parts: Sequence[Sensors]) -> Sensors:
    """Each channel once, in the order of its first appearance, and as the last part has it."""
    rows: dict[str, tuple[str, float, float, np.timedelta64]] = {}
    for part in {id(each): each for each in parts}.values():
        described = zip(part.channels.names, part.absolute, part.share, part.mean_over, strict=True)
        rows.update(zip(part.channels.keys, described, strict=True))
    names, absolute, share, mean_over = zip(*rows.values(), strict=True) if rows else ((), (), (), ())
    return Sensors(
        parse_channels(feeder, names), np.array(absolute), np.array(share), np.array(mean_over, "m8[us]")
    )


@lru_cache(8)
def redescribed(known: Sensors, given: Sensors) -> np.ndarray:
    """A mask of the given channels that are known with another sigma or interval."""
    index = pd.Index(known.channels.keys).get_indexer(given.channels.keys)
    differs = np.zeros(len(index), bool)
    for part in ("absolute", "share", "mean_over") if len(known.channels) else ():
        differs |= getattr(known, part)[index] != getattr(given, part)
    # Of two channels that measure one thing, `united` keeps the last.
    return differs & (index >= 0) & ~pd.Index(given.channels.keys).duplicated("last")


def merged(parts: Sequence[Readings], sensors: Sensors) -> Readings:
    """Of arrived readings, on these sensors. A later part's reading replaces an earlier one's."""
    if len(parts) == 1 and parts[0].sensors is sensors:
        return parts[0]
    time = parts[0].time.append([part.time for part in parts[1:]]).unique().sort_values()
    values = np.full((len(time), len(sensors.channels)), np.nan, order="F")
    column_of = {key: k for k, key in enumerate(sensors.channels.keys)}
    for part in parts:
        columns = np.array([column_of.get(key, -1) for key in part.sensors.channels.keys], int)
        row, column = np.nonzero(~np.isnan(part.values) & (columns >= 0))
        values[time.get_indexer(part.time)[row], columns[column]] = part.values[row, column]
    return Readings.of_snapshots(time, values, sensors)


def regrouped(readings: Readings) -> Readings:
    """From arrived readings back to series of intervals, on a regular grid."""
    sensors, step = readings.sensors, step_hours(readings.time)
    spans = np.maximum(np.round(sensors.mean_over / HOUR / (step or np.inf)), 1).astype(int)
    if (spans == 1).all():
        return readings
    interval = pd.Timedelta(hours=step).round("us")
    steps = np.round((readings.time - readings.time[0]) / interval).to_numpy().astype(int)
    time = pd.date_range(readings.time[0], periods=steps[-1] + 1, freq=interval, unit="us")
    row, column = np.nonzero(~np.isnan(readings.values))
    span = spans[column]
    start = (steps[row] + 1) % span - span
    series = []
    for clock_span, clock_start in sorted(set(zip(*np.unique([span, start], axis=1).tolist(), strict=True))):
        mine = (span == clock_span) & (start == clock_start)
        columns, position = np.unique(column[mine], return_inverse=True)
        values = np.full((-((clock_start - len(time)) // clock_span), len(columns)), np.nan)
        values[(steps[row[mine]] - clock_start) // clock_span, position] = readings.values[
            row[mine], column[mine]
        ]
        series.append(Series(columns, values, clock_span, clock_start))
    return Readings(time, sensors, tuple(series))


def causal_tables(readings: Readings, shortest_hours: float) -> tuple[Table, list[Table]]:
    """The steps of arrived readings, and apart from them the mean voltages, by their interval.

    Those stray from the step's voltage all together, so they cannot be read as many noisy snapshots.
    A mean over no more than `shortest_hours` counts as a snapshot.
    """
    channels, values = readings.sensors.channels, readings.values
    hours = readings.sensors.mean_over / HOUR
    hours[(hours <= 1.01 * shortest_hours) | (channels.place == "control")] = 0
    mismatches, means = [], []
    for duration in np.unique(hours[hours > 0]).tolist():
        of_duration = np.where(hours == duration, readings.values, np.nan)
        voltages = (hours == duration) & channels.of("v")
        mismatches.append(Mismatch(0.0, duration, 1.0 * ~np.isnan(of_duration)))
        if len(rows := np.flatnonzero(~np.isnan(of_duration[:, voltages]).all(axis=1))):
            means.append(Table.of_all_channels(readings.time[rows], rows, of_duration[rows], duration))
            values = np.where(voltages, np.nan, values)
    steps = Table.of_all_channels(readings.time, np.arange(len(readings)), values)
    return replace(steps, mismatches=mismatches), means
