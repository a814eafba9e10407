"""Energy in an interval, read as its mean power."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.metering.readings import Readings, Series
from pydsse.metering.sensors import Sensors


def as_means(
    time: pd.DatetimeIndex, values: np.ndarray, sensors: Sensors, interval_hours: float | None
) -> Readings:
    """Energy and other means, stamped at their intervals' ends, as series that span those intervals."""
    instants, channels = time.asi8, sensors.channels
    mean_over, present = sensors.mean_over.astype(np.int64), ~np.isnan(values)
    for k in np.flatnonzero(channels.is_energy & present.any(axis=0)):
        name = channels.names[k]
        if _is_register(values[present[:, k], k]):
            raise InputError(
                f"{name} only ever rises, like a register's total; give the energy of each interval"
            )
        if not mean_over[k]:
            mean_over[k] = (
                3.6e9 * interval_hours if interval_hours else _interval(name, instants[present[:, k]])
            )
        mean_over[channels.of("v") & (channels.meter == channels.meter[k]) & (mean_over == 0)] = mean_over[k]
    hours = np.where(channels.is_energy & (mean_over > 0), mean_over / 3.6e9, 1)
    step = np.median(np.diff(instants)) if len(time) > 1 else np.inf
    spans, series = np.maximum(np.round(mean_over / step), 1).astype(int), []
    for span in np.unique(spans).tolist():
        for first in range(span):
            columns = np.flatnonzero((spans == span) & present[first::span].any(axis=0))
            if len(columns):
                means = values[first::span, columns] / hours[columns]
                series.append(Series(columns, means, span, first + 1 - span))
    return Readings(
        time, replace(sensors.as_power(hours), mean_over=mean_over.astype("m8[us]")), tuple(series)
    )


def _interval(name: str, ends: np.ndarray) -> float:
    """In microseconds: the shortest spacing of a meter's stamps, since the longer ones are gaps."""
    spacing = np.diff(ends)
    shortest = spacing[spacing < 1.2 * spacing.min()] if len(spacing) else spacing
    if not len(shortest) or len(shortest) < len(spacing) / 4:
        raise InputError(
            f"the stamps of {name} are too few or too irregular to show its interval; give --energy-hours"
        )
    return float(np.median(shortest))


def _is_register(energy: np.ndarray) -> bool:
    """A load also climbs for hours, but it does not keep that up for long, nor from so high a start."""
    rises = np.diff(energy)
    if len(rises) < 8 or (rises < 0).any() or (rises > 0).mean() < 0.5:
        return False
    return len(rises) >= 96 or bool(energy[0] > 200 * rises.mean())
