"""Energy in an interval, read as its mean power."""

import numpy as np
import pandas as pd

from pydsse.errors import InputError
from pydsse.metering.sensors import Sensors

SPREAD_ENERGY_SHARE = 0.1  # how far the power at an instant may be from the mean of a longer interval


def energy_as_power(
    time: pd.DatetimeIndex, values: np.ndarray, sensors: Sensors, interval_hours: float | None
) -> tuple[np.ndarray, Sensors]:
    """An energy reading, stamped at its interval's end, becomes the mean power at every step of that interval."""
    instants, values = time.asi8, values.copy(order="F")
    hours, share = np.ones(len(sensors.channels)), sensors.share.copy()
    for k in np.flatnonzero(sensors.channels.is_energy):
        name, present = sensors.channels.names[k], ~np.isnan(values[:, k])
        ends, energy = instants[present], values[present, k]
        if not len(ends):
            continue
        interval = 3.6e9 * interval_hours if interval_hours else _interval(name, ends)
        if _is_register(energy):
            raise InputError(
                f"{name} only ever rises, like a register's total; give the energy of each interval"
            )
        hours[k] = interval / 3.6e9
        covering = np.minimum(np.searchsorted(ends, instants), len(ends) - 1)
        inside = (ends[covering] >= instants) & (ends[covering] - instants < 0.98 * interval)
        values[:, k] = np.where(inside, energy[covering] / hours[k], np.nan)
        if inside.sum() > len(ends):
            share[k] = max(share[k], SPREAD_ENERGY_SHARE)
    return values, Sensors(sensors.channels, sensors.absolute, share).as_power(hours)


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
