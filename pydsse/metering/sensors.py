"""Channels with their noise."""

from dataclasses import dataclass, field, replace

import numpy as np

from pydsse.metering.channels import Channels
from pydsse.metering.quantities import QUANTITY


@dataclass(frozen=True, eq=False)
class Sensors:
    """A reading's standard deviation is  absolute + share · |reading|.

    `mean_over` is the interval that each channel's readings are means of, as timedelta64[us], and zero for
    snapshots. Where a meter's interval changes, it is the latest.
    """

    channels: Channels
    absolute: np.ndarray
    share: np.ndarray
    mean_over: np.ndarray = field(default_factory=lambda: np.zeros((), "m8[us]"))

    def __post_init__(self) -> None:
        if not self.mean_over.ndim:
            object.__setattr__(self, "mean_over", np.full(len(self.channels), self.mean_over))

    def sigma(self, values: np.ndarray) -> np.ndarray:
        return self.absolute + self.share * np.abs(values)

    @property
    def is_smart(self) -> np.ndarray:
        """A mask of the interval means that customers' meters record, which are mostly collected hours later."""
        feeder, channels = self.channels.feeder, self.channels
        at_customer = np.isin(channels.node, feeder.branches.ends)
        is_flow = np.isin(channels.place, ("terminal", "element"))
        return ((self.mean_over > np.timedelta64(0)) | channels.is_energy) & at_customer & ~is_flow

    def __getitem__(self, which: np.ndarray) -> "Sensors":
        return Sensors(self.channels[which], self.absolute[which], self.share[which], self.mean_over[which])

    def equals(self, other: "Sensors") -> bool:
        return self is other or (
            self.channels.feeder is other.channels.feeder
            and self.channels.names == other.channels.names
            and np.array_equal(self.absolute, other.absolute)
            and np.array_equal(self.share, other.share)
            and np.array_equal(self.mean_over, other.mean_over)
        )

    def with_power_noise(self, share: float) -> "Sensors":
        power = self.channels.of("p", "q")
        return replace(
            self, absolute=np.where(power, 0, self.absolute), share=np.where(power, share, self.share)
        )


def default_sensors(channels: Channels) -> Sensors:
    absolute = np.array([QUANTITY[name].sigma for name in channels.quantity], dtype=float)
    share = np.array([QUANTITY[name].sigma_share for name in channels.quantity], dtype=float)
    parts, volts = channels.of("vre", "vim"), np.append(channels.feeder.base_volts, 0)
    absolute[parts] = share[parts] * np.hypot(
        volts[channels.index[parts]], 2**0.5 * volts[channels.other[parts]]
    )
    share[parts] = 0
    return Sensors(channels, absolute, share)
