"""Readings that no state of the feeder explains, such as those a thousand times too large."""

import numpy as np

from pydsse.metering.channels import Channels

VOLTAGE_DEVIATION = 0.35  # per unit or radians, beyond the usual spread
SIGMAS = 6
MULTIPLE = 30  # of the usual size of a power or a current


def gross_errors(
    channels: Channels, deviation: np.ndarray, size: np.ndarray, sigma: np.ndarray | float = 0.0
) -> np.ndarray:
    """A mask of the (steps, channels) deviations from each channel's usual value, with angles wrapped.

    `size` and `sigma` are by channel: how large it usually is, and how far it usually strays.
    A current's angle, a control, and a channel of no known size have no gross errors.
    """
    is_angle = channels.of("vang")
    unit = np.where(is_angle, np.degrees(1), channels.feeder.base_volts[channels.node])
    is_voltage = is_angle | channels.of("v", "vre", "vim")
    limit = np.where(is_voltage, VOLTAGE_DEVIATION * unit + SIGMAS * sigma, MULTIPLE * size)
    judged = (limit > 0) & ~channels.of("iang") & (channels.place != "control")
    return (np.abs(deviation) > limit) & judged
