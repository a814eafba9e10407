"""The feeder's own names, as tables write them.

What depends only on names is kept between calls. Parsing a thousand channels takes milliseconds, and
reading one snapshot of them takes microseconds.
"""

from functools import lru_cache

import pandas as pd

from pydsse.errors import InputError
from pydsse.grid.controls import control_named
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels
from pydsse.metering.quantities import ENERGY, QUANTITY, Quantity

KEPT = 16


class ByValue:
    """An Index or a DataFrame as the key of a cache. It must not change afterwards."""

    def __init__(self, table: pd.Index | pd.DataFrame) -> None:
        self.table = table

    def __hash__(self) -> int:
        return hash(self.table.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self.table.equals(other.table)


class Places:
    def __init__(self, feeder: Feeder) -> None:
        self._nodes = set(feeder.nodes)
        self._controls = set(feeder.controls)
        self._elements = feeder.elements
        self._kinds = dict.fromkeys(feeder.elements.names, "control")
        self._kinds |= {feeder.elements.names[k]: "element" for k in feeder.terminals.element.tolist()}
        self._kinds |= dict.fromkeys(feeder.terminals.names, "terminal")
        self._kinds |= dict.fromkeys(feeder.devices, "device") | dict.fromkeys(feeder.nodes, "node")

    def _kind(self, place: str) -> str:
        if place.count(".") == 2 and place not in self._kinds:
            bus, first, second = place.split(".")
            return "pair" if first != second and {f"{bus}.{first}", f"{bus}.{second}"} <= self._nodes else ""
        return self._kinds.get(place, "")

    def named(self, name: str) -> str:
        """A node, a device, an element or a load's bare name, as channels write it. Empty for any other."""
        return next((place for place in (name, f"load.{name}") if self._kind(place)), "")

    def has(self, channel: str) -> bool:
        quantity = _quantity(channel)
        if quantity.of == "state":
            return channel in self._controls or control_named(self._elements, channel) is not None
        return self._kind(channel.partition(":")[2]) in quantity.places


def _quantity(channel: str) -> Quantity:
    written = channel.partition(":")[0]
    return QUANTITY[ENERGY.get(written, written)]


def measured(channel: str) -> str:
    """Voltage, current, power or state."""
    return _quantity(channel).of


places_of = lru_cache(KEPT)(Places)
_parsed = lru_cache(KEPT)(parse_channels)


def channels_of(feeder: Feeder, names: tuple[str, ...], label: str) -> Channels:
    """The same object for the same feeder and names. `label` says where the names came from."""
    try:
        return _parsed(feeder, names)
    except InputError as error:
        unknown = sum(not places_of(feeder).named(name.partition(":")[2]) for name in names)
        if unknown < max(3, len(names) / 2):
            raise InputError(f"{label}: {error}") from None
        raise InputError(
            f"{label} seems to be for another feeder: {unknown:,} of {len(names):,} channels are not on {feeder.name}; {error}"
        ) from None
