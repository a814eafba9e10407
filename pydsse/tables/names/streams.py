"""A series of readings once it has a name: its channel, and how it counts towards that."""

from dataclasses import dataclass, field

from pydsse.metering.quantities import ENERGY, QUANTITY


@dataclass(frozen=True)
class Stream:
    """A channel's streams add up, where it has several."""

    channel: str
    meter: str = ""  # only where the channel has several meters
    direction: str = ""
    element: str = ""
    scale: float = field(default=1, compare=False)
    is_per_unit: bool = field(default=False, compare=False)  # the scale still lacks the nominal volts
    is_total: bool = field(default=False, compare=False)  # its heading says that it is a running total
    is_mean: bool = field(default=False, compare=False)  # its table says that it is no snapshot

    @property
    def quantity(self) -> str:
        return self.channel.partition(":")[0]

    @property
    def place(self) -> str:
        return self.channel.partition(":")[2]

    @property
    def is_energy(self) -> bool:
        return self.quantity in ENERGY

    @property
    def of(self) -> str:
        return measured(self.channel)


def measured(channel: str) -> str:
    """Voltage, current, power or state."""
    written = channel.partition(":")[0]
    return QUANTITY[ENERGY.get(written, written)].of
