"""Each stream's scale, sigma and interval, from its row of the sensors file and from the options that reach it."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pydsse.errors import InputError
from pydsse.metering.channels import Channels
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.tables.layout import Layout
from pydsse.tables.names.headings import UNITS
from pydsse.tables.names.streams import measured
from pydsse.tables.sensor_file import Row, with_sigmas
from pydsse.tables.timing.spacing import HOUR

_OPTIONS = ("units", "sigmas", "mean_over", "voltage_base", "pt_ratio", "ct_ratio")


class Settings:
    def __init__(self, layout: Layout) -> None:
        self.options = {name: given for name in _OPTIONS if (given := layout.by_name(name))}
        self.energy_interval = round((layout.energy_hours or 0) * HOUR)
        self.sigmas: dict[str, tuple[float, float]] = {}  # by channel, where they are stated
        self.mean_over: dict[str, int] = {}

    def scale(self, channel: str, row: Row, written_unit: str, scopes: Sequence[str]) -> tuple[float, bool]:
        """A stream's scale, and whether it lacks the nominal volts. Also notes the channel's sigma and interval.

        `scopes` are the names by which an option reaches the stream, from the narrowest.
        Raises InputError if the table's unit is of another quantity.
        """

        def stated(option: str, in_row: Any) -> Any:
            if in_row is not None or option not in self.options or kind == "state":
                return in_row
            return next(self._reaching(option, channel, scopes), None)

        kind = measured(channel)
        if (sigma := stated("sigmas", row.sigma)) is not None:
            self.sigmas[channel] = sigma
        if (interval := stated("mean_over", row.mean_over)) is not None and kind != "state":
            self.mean_over[channel] = interval

        scale = row.scale or 1
        unit = ""
        if row.scale in (None, -1) and kind != "state":  # any other scale already holds the unit
            given = (row.unit, *self._reaching("units", channel, scopes))
            unit = next(
                (each for each in given if each and measures(each, channel)), row.unit or written_unit
            )
        if unit and not measures(unit, channel):
            raise InputError(
                f"{scopes[1]!r} is in {unit}, which is not a unit of {channel}; mend it, or state its --unit"
            )
        if unit:
            scale *= UNITS[unit].factor
        is_volts = measures("v", channel)
        if unit == "pu":
            return scale, True
        if is_volts and (base := stated("voltage_base", None)):
            return scale / base, True
        if is_volts or kind == "power":
            scale *= stated("pt_ratio", row.pt_ratio) or 1
        if measures("a", channel) or kind == "power":
            scale *= stated("ct_ratio", row.ct_ratio) or 1
        return scale, False

    def sensors(self, channels: Channels, intervals: Sequence[int], known: Sensors | None) -> Sensors:
        """With the stated sigmas, or else those of a model's `known` sensors, or else the defaults."""
        sensors = replace(default_sensors(channels), mean_over=np.array(intervals, "m8[us]"))
        remembered: dict[str, tuple[float, float]] = {}
        if known is not None:  # these are in kW already, so a power's serves for its energy too
            pairs = list(zip(known.absolute.tolist(), known.share.tolist(), strict=True))
            for names in (known.channels.keys, known.channels.names):
                remembered.update(zip(names, pairs, strict=True))
        sigmas: list[tuple[float, float] | None] = []
        for name, key, hours in zip(
            channels.names, channels.keys, energy_hours(sensors).tolist(), strict=True
        ):
            if name in self.sigmas:
                absolute, share = self.sigmas[name]
                sigmas.append((absolute / hours, share))
            else:
                sigmas.append(remembered.get(name) or remembered.get(key))
        return with_sigmas(sensors, sigmas)

    def _reaching(self, option: str, channel: str, scopes: Sequence[str]) -> Iterator[Any]:
        given = self.options.get(option, {})
        patterns = [name for name in given if "*" in name and fnmatch.fnmatchcase(channel, name)]
        after = scopes.index(channel) + 1
        return (given[name] for name in (*scopes[:after], *patterns, *scopes[after:]) if name in given)


def energy_hours(sensors: Sensors) -> np.ndarray:
    """By which each channel's readings are divided: an energy's interval, and else 1."""
    is_timed = sensors.channels.is_energy & sensors.mean_over.astype(bool)
    return np.where(is_timed, sensors.mean_over / np.timedelta64(1, "h"), 1)


def measures(unit: str, channel: str) -> bool:
    return unit in UNITS and channel.partition(":")[0] in UNITS[unit].quantities
