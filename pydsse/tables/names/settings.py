"""A stream's scale, sigma and interval, from its row of the sensors file and from the options that reach it."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

from pydsse.errors import InputError
from pydsse.tables.layout import Layout
from pydsse.tables.names.headings import UNITS, Meaning, measures
from pydsse.tables.names.streams import Stream
from pydsse.tables.sensor_file import Row
from pydsse.tables.timing.spacing import HOUR


def settled(stream: Stream, row: Row, said: Meaning, layout: Layout, scopes: Sequence[str]) -> Stream:
    """`said` is the table's own word. `scopes` are the names by which an option reaches it, from the narrowest.

    Raises InputError if the table's unit is of another quantity.
    """
    channel = stream.channel

    def reaching(option: str) -> Iterator[Any]:
        given = layout.by_name[option]
        patterns = [name for name in given if "*" in name and fnmatch.fnmatchcase(channel, name)]
        after = scopes.index(channel) + 1
        return (given[name] for name in (*scopes[:after], *patterns, *scopes[after:]) if name in given)

    def stated(option: str, in_row: Any = None) -> Any:
        return next(reaching(option), None) if in_row is None and layout.by_name[option] else in_row

    scale = row.scale or 1
    if stream.of == "state":
        return stream._replace(scale=scale, sigma=row.sigma)

    unit = ""
    if row.scale in (None, -1):  # any other scale already holds the unit
        units = (each for each in reaching("units") if measures(each, channel))
        unit = row.unit or next(units, said.unit)
    if unit and not measures(unit, channel):
        raise InputError(
            f"{scopes[1]!r} is in {unit}, which is not a unit of {channel}; mend it, or state its --unit"
        )
    if unit:
        scale *= UNITS[unit].factor
    is_volts = measures("v", channel)
    is_power = stream.of == "power"
    base = 1 if unit == "pu" else is_volts and stated("voltage_base")
    if base:
        scale /= base
    elif is_volts or is_power:
        scale *= stated("pt_ratio", row.pt_ratio) or 1
    if is_power or measures("a", channel):
        scale *= stated("ct_ratio", row.ct_ratio) or 1

    mean_over = stated("mean_over", row.mean_over)
    energy = ""
    if stream.is_energy:
        energy = layout.energy or ("total" if said.is_total else "")
        if mean_over is None and layout.energy_hours:
            mean_over = round(layout.energy_hours * HOUR)
    sigma = stated("sigmas", row.sigma)
    return stream._replace(
        scale=scale, is_per_unit=bool(base), sigma=sigma, mean_over=mean_over, energy=energy
    )
