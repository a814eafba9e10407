"""What voltage meters would read of a series of node voltages."""

import numpy as np

from pydsse.metering.channels import Channels
from pydsse.metering.readings import Readings

_CONNECTIONS = np.array([1, 3**0.5, 2])  # volts across a meter, over those to ground


def volts_across(voltages: np.ndarray, channels: Channels) -> np.ndarray:
    """From (steps, nodes) phasors to the (steps, channels) magnitudes between each channel's two ends."""
    phasors, paired = voltages[:, channels.index], channels.other < voltages.shape[1]
    phasors[:, paired] -= voltages[:, channels.other[paired]]
    return np.abs(phasors)


def nominal_volts(channels: Channels) -> np.ndarray:
    """Of voltage channels: to ground, between two phases, or across a split-phase service."""
    feeder = channels.feeder
    voltages = np.append(feeder.voltages, 0)
    to_ground = np.abs(voltages[channels.index])
    across = np.abs(voltages[channels.index] - voltages[channels.other])
    connection = np.abs(across[:, None] - to_ground[:, None] * _CONNECTIONS).argmin(axis=1)
    return feeder.base_volts[channels.index] * _CONNECTIONS[connection]


def as_read(readings: Readings, by_step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The readings whose intervals lie whole in the steps, and the means of (..., steps, channels) over those.

    Each is at the step that ends its interval, and all else is NaN.
    """
    values, means = np.full(by_step.shape[-2:], np.nan), np.full(by_step.shape, np.nan)
    for series in readings.series:
        last = series.last_steps
        whole = ((last >= series.span - 1) & (last < len(readings)))[:, None]
        row, column = np.nonzero(whole & ~np.isnan(series.values))
        step, channel = last[row], series.columns[column]
        values[step, channel] = series.values[row, column]
        means[..., step, channel] = sum(by_step[..., step - k, channel] for k in range(series.span))
        means[..., step, channel] /= series.span
    return values, means
