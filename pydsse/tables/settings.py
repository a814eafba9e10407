"""Each stream's scale, sigma and interval, from its row of the sensors file and from the options that reach it."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

from pydsse.errors import InputError
from pydsse.tables.headings import UNITS
from pydsse.tables.layout import Layout
from pydsse.tables.sensor_file import Row
from pydsse.tables.streams import measured

_OPTIONS = ("units", "sigmas", "mean_over", "voltage_base", "pt_ratio", "ct_ratio")


class Settings:
    def __init__(self, layout: Layout) -> None:
        self.options = {name: given for name in _OPTIONS if (given := layout.by_name(name))}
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

        scale, unit = row.scale or 1, ""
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

    def _reaching(self, option: str, channel: str, scopes: Sequence[str]) -> Iterator[Any]:
        given = self.options.get(option, {})
        patterns = [name for name in given if "*" in name and fnmatch.fnmatchcase(channel, name)]
        after = scopes.index(channel) + 1
        return (given[name] for name in (*scopes[:after], *patterns, *scopes[after:]) if name in given)


def measures(unit: str, channel: str) -> bool:
    return unit in UNITS and channel.partition(":")[0] in UNITS[unit].quantities
