"""From the user's name for a series of readings to its channel and its scale."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.quantities import ENERGY, QUANTITIES, QUANTITY
from pydsse.tables import headings
from pydsse.tables.headings import CHANNEL, UNITS, Meaning
from pydsse.tables.layout import Layout
from pydsse.tables.places import channels_of, nominal_volts, places_of
from pydsse.tables.sensor_file import Row, SensorFile

_OPTIONS = ("quantities", "units", "sigmas", "mean_over", "voltage_base", "pt_ratio", "ct_ratio")
_ALSO_WORDS = re.compile(r"[ _/](w|mv|ma)$")  # west, medium voltage: these are units only in brackets
_UNLISTED = Row()


@dataclass(frozen=True)
class Stream:
    """One series of readings. A channel's streams add up, where it has several."""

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
        """Voltage, current, power or state."""
        return QUANTITY[ENERGY.get(self.quantity, self.quantity)].of


@dataclass(frozen=True)
class Series:
    """Where readings stand in a table."""

    stem: str
    column: str
    key: str = ""  # the cell that names the row's meter
    detail: str = ""  # the row's other words, such as a unit, or the column's second header
    is_lone: bool = False  # the table has no other column of readings


@dataclass(frozen=True)
class Unknown:
    what: str  # channel, meter or quantity
    name: str


class Namer:
    """Also notes each channel's sigma and interval, where the sensors file or an option states them."""

    def __init__(self, feeder: Feeder, listed: SensorFile, layout: Layout) -> None:
        self.feeder = feeder
        self.listed = listed
        self.sigmas: dict[str, tuple[float, float]] = {}
        self.mean_over: dict[str, int] = {}
        self._places = places_of(feeder)
        self._options = {name: layout.by_name(name) for name in _OPTIONS}
        self._used: set[str] = set()
        self._meaning = cache(headings.meaning)
        self._split_unit = cache(headings.split_unit)
        self.meters = dict(listed.by_meter)
        for meter, name in layout.by_name("meters").items():
            if not (place := self._places.named(name)):
                raise InputError(f"the feeder has no load, device, node or line named {name}")
            self.meters[meter] = Row(place=place, meter=meter)
        self._sharing = defaultdict(list)
        for meter, row in self.meters.items():
            if self.stated_quantity(meter) != "ignore":
                self._sharing[row.channel or row.place].append(meter)
        self._with_power: dict[str, bool] = {}

    def stated_quantity(self, name: str) -> str:
        self._used.add(name)
        return self._options["quantities"].get(name, "")

    def ignores(self, name: str) -> bool:
        return self.stated_quantity(name) == "ignore"

    def knows(self, name: str) -> bool:
        """Whether a cell names a meter, a channel or a place."""
        return bool(name in self.meters or self._places.named(name) or CHANNEL.match(name))

    def words(self, text: str) -> Meaning:
        """What a heading or a cell says, with the quantity that the user gave for it."""
        said = self._meaning(text)
        stated = self.stated_quantity(text) or self.stated_quantity(self._split_unit(text)[0])
        if stated:
            return said._replace(quantity=stated, unit=said.unit or self._split_unit(text)[1])
        return said

    def stream(self, series: Series) -> Stream | Unknown:
        said = self._said(series)
        return self._named_whole(series, said) or self._named_by_place(series, said)

    def _said(self, series: Series) -> Meaning:
        column, detail = self.words(series.column), self.words(series.detail)
        if self.stated_quantity(series.detail):
            return detail
        both = self._meaning(f"{series.column} {series.detail}")
        if self.stated_quantity(series.column) or not series.detail:
            return column._replace(unit=detail.unit or column.unit)
        return both if both.quantity or column.quantity else detail

    def _named_whole(self, series: Series, said: Meaning) -> Stream | Unknown | None:
        """As a channel, or by a name that the sensors file gives to one."""
        heading, unit = self._split_unit(series.column)
        names = [(series.column, ""), (heading, unit)]
        if series.key:
            names = [(f"{series.key}:{name}", unit) for name in (series.column, heading, series.detail)]
            if series.is_lone or headings.VALUE.fullmatch(heading) or said.quantity:
                names += [(series.key, ""), self._split_unit(series.key)]
        stray = None
        for name, own_unit in names:
            row = self.meters.get(f"{series.stem}:{name}") or self.meters.get(name)
            if row and row.channel:
                if (
                    name == series.key
                    and not series.is_lone
                    and not row.channel.startswith(f"{said.quantity}:")
                ):
                    continue
                written = series.key or series.column
                hint = "" if _ALSO_WORDS.search(written) else self._split_unit(written)[1]
                hint = hint if _measures(hint, row.channel) else ""
                # The user's row says what this is, so only the unit is taken from the words.
                units = (own_unit, headings.unit_named(series.detail), said.unit if series.key else "", hint)
                return self._stream(
                    series,
                    row,
                    row.channel,
                    Meaning(unit=next(filter(None, units), ""), is_total=said.is_total),
                )
            if CHANNEL.fullmatch(name) and not (series.key and name.startswith(f"{series.key}:")):
                if self._places.has(name):
                    unit = own_unit or headings.unit_named(series.detail) or (said.unit if series.key else "")
                    return self._stream(series, _UNLISTED, name, Meaning(unit=unit))
                stray = Unknown("channel", name)
        if not stray and CHANNEL.match(series.key or series.column):
            return Unknown("channel", series.key or series.column)
        return stray

    def _named_by_place(self, series: Series, said: Meaning) -> Stream | Unknown:
        """By its meter or place, and apart from that its quantity."""
        meter = series.key
        if not meter:
            meter, said = self._meter_in_heading(series)
        row = self.meters.get(f"{series.stem}:{meter}") or self.meters.get(meter) or _UNLISTED
        place = row.place or self._places.named(meter)
        if not place:
            return Unknown("meter", meter)
        of_file = self.stated_quantity(series.stem)
        is_stated = self.stated_quantity(series.column) or self.stated_quantity(series.detail)
        if of_file and not is_stated and (series.is_lone or not series.key):
            said = said._replace(quantity=of_file)
        if said.quantity not in QUANTITIES:
            return Unknown("quantity", series.detail or (series.column if series.key else series.stem))
        channel = f"{said.quantity}:{place}"
        if not self._places.has(channel):
            return Unknown("quantity", f"{series.column} {series.detail}".strip())
        return self._stream(series, row, channel, said)

    def _meter_in_heading(self, series: Series) -> tuple[str, Meaning]:
        """As in "m17", "m17 (kWh)" or "m17:voltage"."""
        cuts = [len(series.column), *(found.start() for found in re.finditer("[ :_(\\[]", series.column))]
        for cut in sorted(cuts, reverse=True):
            meter, rest = series.column[:cut], f"{series.column[cut:]} {series.detail}".strip(" :_")
            said = self.words(rest)
            is_known = f"{series.stem}:{meter}" in self.meters or self.knows(meter)
            if is_known and (said.quantity or cut == len(series.column)):
                stated = self.stated_quantity(series.column)
                return meter, said._replace(quantity=stated or said.quantity)
        return series.column, Meaning()

    def _stream(self, series: Series, row: Row, channel: str, said: Meaning) -> Stream:
        stream = Stream(channel)
        listed = self.listed.by_channel.get(channel, _UNLISTED)
        own = row if row.channel else _merged(row, listed)
        full = f"{series.key}:{series.column}" if series.key else series.column
        scopes: tuple[str, ...] = (
            f"{series.stem}:{full}",
            full,
            channel,
            series.column,
            series.detail or full,
            row.meter or full,
        )
        scopes += (series.key or full, stream.quantity, series.stem, "")

        def setting(name: str, stated: Any) -> Any:
            return next(self._chosen(name, scopes, channel), None) if stated is None else stated

        if stream.of != "state":
            if (sigma := setting("sigmas", own.sigma)) is not None:
                self.sigmas[channel] = sigma
            if (interval := setting("mean_over", own.mean_over)) is not None:
                self.mean_over[channel] = interval
        elif own.sigma:
            self.sigmas[channel] = own.sigma
        given = (own.unit or "", *self._chosen("units", scopes, channel))
        unit = next((each for each in given if _measures(each, channel)), said.unit)
        scale = own.scale or 1
        if own.scale in (None, -1) and unit:  # any other scale already holds the unit
            if not _measures(unit, channel):
                raise InputError(f"{full!r} is in {unit}, which is not a unit of {channel}")
            scale *= UNITS[unit].factor
        is_per_unit = unit == "pu" and own.scale in (None, -1)
        if _measures("v", channel) and not is_per_unit and (base := setting("voltage_base", None)):
            scale /= base
            is_per_unit = True
        if (_measures("v", channel) and not is_per_unit) or stream.of == "power":
            scale *= setting("pt_ratio", own.pt_ratio) or 1
        if _measures("a", channel) or stream.of == "power":
            scale *= setting("ct_ratio", own.ct_ratio) or 1
        meter = row.meter if len(self._sharing.get(row.channel or row.place, ())) > 1 else ""
        if meter:
            self._with_power[meter] = self._with_power.get(meter) or stream.of == "power" or bool(row.channel)
        direction = said.direction if stream.of == "power" else ""
        return Stream(channel, meter, direction, said.element, scale, is_per_unit, said.is_total)

    def _chosen(self, option: str, scopes: Sequence[str], channel: str) -> Iterator[Any]:
        """An option's values that apply, from the narrowest scope to the widest."""
        if given := self._options[option]:
            patterns = [name for name in given if "*" in name and fnmatch.fnmatchcase(channel, name)]
            self._used.update(scopes)
            yield from (given[name] for name in (*scopes[:3], *patterns, *scopes[3:]) if name in given)

    def in_volts(self, streams: list[Stream]) -> list[Stream]:
        """With the nominal volts in the scales of those that are per unit."""
        names = tuple(stream.channel for stream in streams if stream.is_per_unit)
        if not names:
            return streams
        volts = iter(nominal_volts(channels_of(self.feeder, names, "the readings")).tolist())
        return [
            replace(stream, scale=stream.scale * next(volts), is_per_unit=False)
            if stream.is_per_unit
            else stream
            for stream in streams
        ]

    def silent_meters(self, streams: Sequence[Stream]) -> list[str]:
        """Those that share a channel's load with these streams, and might measure power, but are not among them."""
        meters = {stream.meter for stream in streams}
        expected = (
            each for key in (streams[0].channel, streams[0].place) for each in self._sharing.get(key, ())
        )
        if not any(meters):
            return []
        return [meter for meter in expected if meter not in meters and self._with_power.get(meter, True)]

    def require_names_used(self, stems: Sequence[str]) -> None:
        """A misspelt name in an option would otherwise leave its readings as they are."""
        known = {*self._used, *stems, *QUANTITIES, ""}
        names = {name for given in self._options.values() for name in given if name not in known}
        if unused := [name for name in sorted(names) if not (CHANNEL.fullmatch(name) or "*" in name)]:
            raise InputError(f"no readings file, column or meter is named {some_of(unused)}")


def _measures(unit: str, channel: str) -> bool:
    return bool(unit) and channel.partition(":")[0] in UNITS[unit].quantities


def _merged(of_meter: Row, of_channel: Row) -> Row:
    """What a channel's row states comes before what its meter's row does."""
    if of_meter is _UNLISTED or of_channel is _UNLISTED:
        return of_channel if of_meter is _UNLISTED else of_meter
    return replace(
        of_meter, **{name: value for name, value in vars(of_channel).items() if value not in (None, "")}
    )
