"""What voltage meters would read of a series of node voltages."""

import numpy as np

from pydsse.metering.channels import Channels
from pydsse.metering.readings import Readings


def volts_across(voltages: np.ndarray, channels: Channels) -> np.ndarray:
    """From (steps, nodes) phasors to the (steps, channels) magnitudes between each channel's two ends."""
    phasors, paired = voltages[:, channels.index], channels.other < voltages.shape[1]
    phasors[:, paired] -= voltages[:, channels.other[paired]]
    return np.abs(phasors)


def nominal_volts(channels: Channels) -> np.ndarray:
    """(channels,) between each one's two ends."""
    feeder = channels.feeder
    nominal = feeder.base_volts * feeder.phase_nodes * np.exp(1j * np.angle(feeder.voltages))
    return volts_across(nominal[None], channels)[0]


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
