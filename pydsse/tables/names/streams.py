"""A series of readings once it has a name: its channel, and all that is known of it apart from its stamps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pydsse.metering.channels import Channels
from pydsse.metering.quantities import ENERGY
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.tables.layout import Sigma
from pydsse.tables.names.places import measured
from pydsse.tables.sensor_file import with_sigmas
from pydsse.tables.timing.spacing import HOUR

_ENERGIES = tuple(f"{quantity}:" for quantity in ENERGY)


class Stream(NamedTuple):
    """A channel's streams add up, where it has several. Intervals are in microseconds."""

    channel: str
    meter: str = ""  # only where the channel has several meters
    direction: str = ""
    element: str = ""
    scale: float = 1
    is_per_unit: bool = False  # the scale still lacks the nominal volts
    sigma: Sigma | None = None
    mean_over: int | None = None  # as the user states it, with 0 for a snapshot
    remembered: int = 0  # a model's interval
    energy: str = ""  # interval, since-last or total, where that is settled
    says_mean: bool = False  # its table says that it is no snapshot

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """The same in each table that continues the stream."""
        return self[:4]

    @property
    def quantity(self) -> str:
        return self.channel.partition(":")[0]

    @property
    def place(self) -> str:
        return self.channel.partition(":")[2]

    @property
    def is_energy(self) -> bool:
        return self.channel.startswith(_ENERGIES)

    @property
    def of(self) -> str:
        return measured(self.channel)

    @property
    def is_mean(self) -> bool:
        by_default = self.mean_over is None and (self.says_mean or self.remembered)
        return bool(by_default or self.mean_over or self.is_energy)

    @property
    def known_interval(self) -> int:
        """0 for a snapshot, and where only the stamps can show it."""
        return (self.mean_over or self.remembered) if self.is_mean else 0

    def per_hour(self, interval: int) -> float:
        """The factor that turns an energy into its mean power, and leaves any other reading as it is."""
        return HOUR / interval if interval and self.is_energy else 1


def sensors_of(
    channels: Channels, streams: Sequence[Stream], intervals: Sequence[int], known: Sensors | None
) -> Sensors:
    """With the streams' sigmas, or else those of a model's `known` sensors, or else the defaults."""
    remembered: dict[str, Sigma] = {}
    if known is not None:  # these are in kW already, so a power's serves for its energy too
        pairs = list(zip(known.absolute.tolist(), known.share.tolist(), strict=True))
        for names in (known.channels.keys, known.channels.names):
            remembered.update(zip(names, pairs, strict=True))
    stated = {stream.channel: stream for stream in streams if stream.sigma}
    sigmas: list[Sigma | None] = []
    for name, key, interval in zip(channels.names, channels.keys, intervals, strict=True):
        if (stream := stated.get(name)) and stream.sigma:
            absolute, share = stream.sigma
            sigmas.append((absolute * stream.per_hour(interval), share))
        else:
            sigmas.append(remembered.get(name) or remembered.get(key))
    return with_sigmas(replace(default_sensors(channels), mean_over=np.array(intervals, "m8[us]")), sigmas)
