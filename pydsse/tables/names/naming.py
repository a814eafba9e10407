"""From the user's name for a series of readings to its channel."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.quantities import QUANTITIES
from pydsse.tables.layout import Layout
from pydsse.tables.names import headings
from pydsse.tables.names.headings import CHANNEL, Meaning
from pydsse.tables.names.places import channels_of, nominal_volts, places_of
from pydsse.tables.names.settings import Settings, measures
from pydsse.tables.names.streams import Stream, measured
from pydsse.tables.sensor_file import Row, SensorFile

_ALSO_WORDS = re.compile(r"[ _/](w|mv|ma)$")  # west, medium voltage: these are units only in brackets
_UNLISTED = Row()
_NOTHING = Meaning()


class Origin(NamedTuple):
    """Where readings stand in a table."""

    stem: str
    column: str
    key: str = ""  # the cell that names the row's meter
    detail: str = ""  # the row's other words, such as a unit, or the column's second header
    is_lone: bool = False  # the table has no other column of readings


class Unknown(NamedTuple):
    what: str  # channel, meter or quantity
    name: str


class Namer:
    def __init__(self, feeder: Feeder, listed: SensorFile, layout: Layout) -> None:
        self.feeder = feeder
        self.listed = listed
        self.settings = Settings(layout)
        self._places = places_of(feeder)
        self._quantities = layout.by_name("quantities")
        self._used: set[str] = set()
        # A long table asks these for each of its meters.
        self._said = cache(self._meaning)
        self._split_unit = cache(headings.split_unit)
        self.meters = dict(listed.by_meter)
        for meter, name in layout.by_name("meters").items():
            if not (place := self._places.named(name)):
                raise InputError(f"the feeder has no load, device, node or line named {name}")
            self.meters[meter] = Row(place=place, meter=meter)
        self._has_channels = any(row.channel for row in self.meters.values())
        self._sharing = defaultdict(list)
        for meter, row in self.meters.items():
            if not self.ignores(meter):
                self._sharing[row.channel or row.place].append(meter)
        self._with_power: dict[str, bool] = {}

    def stated_quantity(self, name: str) -> str:
        self._used.add(name)
        return self._quantities.get(name, "")

    def ignores(self, name: str) -> bool:
        return self.stated_quantity(name) == "ignore"

    def knows(self, name: str) -> bool:
        """Whether a cell names a meter, a channel or a place."""
        return bool(name in self.meters or self._places.named(name) or CHANNEL.match(name))

    def words(self, text: str) -> Meaning:
        """What a heading or a cell says, with the quantity that the user gave for it."""
        said = headings.meaning(text)
        name, unit = self._split_unit(text)
        if stated := self.stated_quantity(text) or self.stated_quantity(name):
            return said._replace(quantity=stated, unit=said.unit or unit)
        return said

    def stream(self, origin: Origin) -> Stream | Unknown:
        """Raises InputError where the unit that the table states is of another quantity."""
        if origin.key.endswith(".0") and not self.knows(origin.key):  # a number that has been through a float
            origin = origin._replace(key=origin.key[:-2])
        name = origin.key or origin.column
        if not (self._has_channels or ":" in name):
            return self._by_place(origin)
        if (origin.is_lone or not origin.key) and not (origin.detail or self._has_channels):
            unit = self._said(origin.column, "").unit if origin.key else ""
            if CHANNEL.fullmatch(name) and self._places.has(name):
                return self._stream(origin, _UNLISTED, name, Meaning(unit=unit))
        return self._by_whole_name(origin) or self._by_place(origin)

    def _meaning(self, heading: str, detail: str) -> Meaning:
        column = self.words(heading)
        if not detail:
            return column
        row = self.words(detail)
        if self.stated_quantity(detail):
            return row
        if self.stated_quantity(heading):
            return column._replace(unit=row.unit or column.unit, direction=row.direction or column.direction)
        both = headings.meaning(f"{heading} {detail}")
        return both if both.quantity or column.quantity else row

    def _by_whole_name(self, origin: Origin) -> Stream | Unknown | None:
        """As a channel, or by a name that the sensors file gives to one."""
        said = self._said(origin.column, origin.detail)
        heading, unit = self._split_unit(origin.column)
        names = [(origin.column, ""), (heading, unit)]  # each with the unit that it leaves out
        if origin.key:
            names = [(f"{origin.key}:{name}", "") for name in (origin.column, heading, origin.detail)]
            if origin.is_lone or headings.VALUE.fullmatch(heading) or said.quantity:
                names += [(origin.key, ""), self._split_unit(origin.key)]
        stray = None
        for name, left_out in names:
            row = self._row(origin, name)
            is_channel = CHANNEL.fullmatch(name) and not (origin.key and name.startswith(f"{origin.key}:"))
            channel = row.channel or (name if is_channel else "")
            is_other = (
                name == origin.key
                and not origin.is_lone
                and said.quantity not in ("", channel.partition(":")[0])
            )
            if not channel or is_other:
                continue
            if row.channel or self._places.has(channel):
                unit = (
                    left_out
                    or headings.unit_named(origin.detail)
                    or self._said(origin.detail, "").unit
                    or self._unit_in_name(origin, row, said)
                )
                if not (unit or self.words(origin.detail).quantity):
                    unit = origin.detail.strip("()[]- ")  # none that pydsse knows, so it is refused
                # Delivered and received columns that the user maps to one channel make its net.
                is_net = len(self._sharing.get(channel, ())) > 1 and row.scale is None
                return self._stream(
                    origin, row, channel, Meaning("", unit, said.direction * is_net, said.is_total)
                )
            stray = Unknown("channel", name)
        if not stray and CHANNEL.match(origin.key or origin.column):
            return Unknown("channel", origin.key or origin.column)
        return stray

    def _unit_in_name(self, origin: Origin, row: Row, said: Meaning) -> str:
        """A name that the sensors file maps may end in a unit, or in a word that only looks like one."""
        if not row.channel:
            return said.unit if origin.key else ""
        names = [name for name in (origin.column, origin.key) if not _ALSO_WORDS.search(name)]
        units = [said.unit if origin.key else "", *(self._split_unit(name)[1] for name in names)]
        return next((unit for unit in units if measures(unit, row.channel)), "")

    def _row(self, origin: Origin, name: str) -> Row:
        return self.meters.get(f"{origin.stem}:{name}") or self.meters.get(name) or _UNLISTED

    def _by_place(self, origin: Origin) -> Stream | Unknown:
        """By its meter or place, and apart from that its quantity."""
        if origin.key:
            meter = origin.key
            said = self._said(origin.column, origin.detail)
        else:
            meter, said = self._meter_in_heading(origin)
        row = self._row(origin, meter)
        place = row.place or self._places.named(meter)
        if not place:
            return Unknown("meter", meter)
        if self._quantities and (origin.is_lone or not origin.key):
            is_stated = self.stated_quantity(origin.column) or self.stated_quantity(origin.detail)
            if (of_file := self.stated_quantity(origin.stem)) and not is_stated:
                said = said._replace(quantity=of_file)
        if said.quantity not in QUANTITIES:
            return Unknown("quantity", origin.detail or (origin.column if origin.key else origin.stem))
        channel = f"{said.quantity}:{place}"
        if not self._places.has(channel):
            return Unknown("quantity", f"{origin.column} {origin.detail}".strip())
        return self._stream(origin, row, channel, said)

    def _meter_in_heading(self, origin: Origin) -> tuple[str, Meaning]:
        """As in "m17", "m17 (kWh)" or "m17:voltage"."""
        heading = origin.column
        cuts = [len(heading), *(found.start() for found in re.finditer(r"[ :_(\[]", heading))]
        for cut in sorted(cuts, reverse=True):
            meter = heading[:cut]
            if self._row(origin, meter) is not _UNLISTED or self.knows(meter):
                said = self._said(f"{heading[cut:]} {origin.detail}".strip(" :_"), "")
                if said.quantity or cut == len(heading):
                    return meter, said._replace(quantity=self.stated_quantity(heading) or said.quantity)
        return heading, _NOTHING

    def _stream(self, origin: Origin, row: Row, channel: str, said: Meaning) -> Stream:
        own = row if row.channel else _merged(row, self.listed.by_channel.get(channel, _UNLISTED))
        scale = 1.0
        is_per_unit = False
        if own is not _UNLISTED or said.unit or self.settings.options:
            scopes = _scopes(origin, row, channel)
            self._used.update(scopes)
            scale, is_per_unit = self.settings.scale(channel, own, said.unit, scopes)
        meter = row.meter if len(self._sharing.get(row.channel or row.place, ())) > 1 else ""
        is_power = measured(channel) == "power"
        if meter:
            self._with_power[meter] = self._with_power.get(meter) or is_power or bool(row.channel)
        return Stream(
            channel, meter, said.direction * is_power, said.element, scale, is_per_unit, said.is_total
        )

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
        if not any(meters):
            return []
        expected = (
            each for key in (streams[0].channel, streams[0].place) for each in self._sharing.get(key, ())
        )
        return [meter for meter in expected if meter not in meters and self._with_power.get(meter, True)]

    def require_names_used(self, stems: Sequence[str]) -> None:
        """A misspelt name in an option would otherwise leave its readings as they are."""
        names = set(self._quantities).union(*self.settings.options.values())
        names = names.difference(self._used, stems, QUANTITIES, [""])
        if unused := [name for name in sorted(names) if not (CHANNEL.fullmatch(name) or "*" in name)]:
            raise InputError(f"no readings file, column or meter is named {some_of(unused)}")


def _scopes(origin: Origin, row: Row, channel: str) -> list[str]:
    """The names by which an option can reach a stream, from the narrowest."""
    full = f"{origin.key}:{origin.column}" if origin.key else origin.column
    own = [f"{origin.stem}:{full}", full, channel, row.meter, origin.key, origin.column, origin.detail]
    return [*filter(None, own), channel.partition(":")[0], origin.stem, ""]


def _merged(of_meter: Row, of_channel: Row) -> Row:
    """What a channel's row states comes before what its meter's row does."""
    if of_meter is _UNLISTED or of_channel is _UNLISTED:
        return of_channel if of_meter is _UNLISTED else of_meter
    return replace(
        of_meter, **{name: value for name, value in vars(of_channel).items() if value not in (None, "")}
    )
