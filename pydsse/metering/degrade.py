"""Noise and gaps. A missing reading is NaN, never zero."""

import numpy as np

from pydsse.errors import InputError
from pydsse.metering.channels import Channels
from pydsse.metering.sensors import Sensors

GAP_KINDS = ("reading", "meter", "outage")
OUTAGE_STEPS = 16  # on average


def with_noise(clean: np.ndarray, sensors: Sensors, random: np.random.Generator) -> np.ndarray:
    if not (sensors.absolute.any() or sensors.share.any()):
        return clean
    noise = random.standard_normal(clean.shape[::-1]).T
    noise *= sensors.sigma(clean)
    return np.add(noise, clean, out=noise)


def check_gaps(ratio: float, kind: str) -> None:
    if not 0 <= ratio <= 1:
        raise InputError(f"a missing ratio is between 0 and 1, such as 0.4, not {ratio:g}")
    if kind not in GAP_KINDS:
        raise InputError(f"gaps are of the kind {', '.join(GAP_KINDS)}, not {kind!r}")


def draw_gaps(
    channels: Channels,
    shape: tuple[int, ...],
    ratio: float | np.ndarray,
    kind: str,
    random: np.random.Generator,
) -> np.ndarray:
    """A mask (*shape, channels) of readings to hide. The last axis of `shape` is time."""
    if kind == "reading":
        return random.random((*shape, len(channels)), np.float32) < ratio
    draws = random.random((*shape, channels.meter.max(initial=0) + 1), np.float32)
    if kind == "outage":  # each meter keeps its draw for a spell of geometric length
        renewed = random.random(draws.shape, np.float32) < 1 / OUTAGE_STEPS
        since = np.maximum.accumulate(renewed * np.arange(shape[-1])[:, None], axis=-2)
        draws = np.take_along_axis(draws, since, axis=-2)
    return (draws < ratio)[..., channels.meter]
