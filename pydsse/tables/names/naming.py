"""From the user's name for a series of readings to its channel."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pydsse.errors import InputError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.metering.quantities import QUANTITIES
from pydsse.metering.sensors import Sensors
from pydsse.metering.voltmeters import nominal_volts
from pydsse.tables.findings import note
from pydsse.tables.layout import Layout
from pydsse.tables.names import headings
from pydsse.tables.names.headings import CHANNEL, Meaning, measures, split_unit
from pydsse.tables.names.places import KEPT, channels_of, measured, places_of
from pydsse.tables.names.settings import settled
from pydsse.tables.names.streams import Stream
from pydsse.tables.sensor_file import Row, SensorFile

_ALSO_WORDS = re.compile(r"[ _/](w|mv|ma)$")  # west, medium voltage: these are units only in brackets
_NUMBER = re.compile(r"0*(\d+)(\.0)?")  # as a spreadsheet or a float may have changed it
_UNLISTED = Row()
_NOTHING = Meaning()
_KEPT_STREAMS = 1 << 16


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
    def __init__(
        self,
        feeder: Feeder,
        listed: SensorFile,
        layout: Layout,
        known: Sensors | None,
        expects_more: bool = False,
    ) -> None:
        """`known` are a model's sensors. Raises InputError if the layout puts a meter on no place.

        With `expects_more`, an option may name what only later tables will have.
        """
        self._expects_more = expects_more
        self.feeder = feeder
        self.listed = listed
        self.layout = layout
        self.known = known
        self.stream = lru_cache(_KEPT_STREAMS)(self._stream)
        self._places = places_of(feeder)
        self._used: set[str] = set()
        self._remembered: dict[str, int] = {}
        if known is not None:
            intervals = known.mean_over.astype(np.int64).tolist()
            self._remembered = dict(zip(known.channels.names, intervals, strict=True))
        self.meters = dict(listed.by_meter)
        for meter, name in layout.by_name["meters"].items():
            if not (place := self._places.named(name)):
                raise InputError(f"the feeder has no load, device, node or line named {name}")
            self.meters[meter] = Row(place=place, meter=meter)
        self._by_number = {found[1]: found[0] for found in map(_NUMBER.fullmatch, self.meters) if found}
        self._sharing = defaultdict(list)
        for meter, row in self.meters.items():
            if not self.ignores(meter):
                self._sharing[row.channel or row.place].append(meter)

    def stated_quantity(self, name: str) -> str:
        return self._as_stated(name, _NOTHING).quantity

    def _as_stated(self, name: str, said: Meaning) -> Meaning:
        """With the quantity that the user gave for this name, if any."""
        if not (stated := self.layout.by_name["quantities"].get(name)):
            return said
        self._used.add(name)
        return said._replace(quantity=stated[0], direction=stated[1] or said.direction)

    def ignores(self, name: str) -> bool:
        return self.stated_quantity(name) == "ignore"

    def knows(self, name: str) -> bool:
        """Whether a cell names a meter, a channel or a place."""
        return bool(name in self.meters or self._places.named(name) or CHANNEL.match(name))

    def meters_of(self, channel_or_place: str) -> Sequence[str]:
        return self._sharing.get(channel_or_place, ())

    def words(self, heading: str, detail: str = "") -> Meaning:
        """What a heading and a row's other words say, with the quantity that the user gave for either."""
        said = headings.meaning(heading)
        name, unit = split_unit(heading)
        if stated := self.stated_quantity(heading) or self.stated_quantity(name):
            said = self._as_stated(heading, self._as_stated(name, said._replace(unit=said.unit or unit)))
        if not detail:
            return said
        row = self.words(detail)
        if self.stated_quantity(detail):
            return row._replace(unit=row.unit or (said.unit if said.quantity == row.quantity else ""))
        if stated:
            return said._replace(unit=row.unit or said.unit, direction=row.direction or said.direction)
        both = headings.meaning(f"{heading} {detail}")
        return both if both.quantity or said.quantity else row

    def _stream(self, origin: Origin) -> Stream | Unknown:
        """Raises InputError where the unit that the table states is of another quantity."""
        if not self.knows(origin.key) and (number := _NUMBER.fullmatch(origin.key)):
            origin = origin._replace(key=self._by_number.get(number[1], origin.key.removesuffix(".0")))
        return self._by_whole_name(origin) or self._by_place(origin)

    def _by_whole_name(self, origin: Origin) -> Stream | Unknown | None:
        """As a channel, or by a name that the sensors file gives to one."""
        said = self.words(origin.column, origin.detail)
        heading, unit = split_unit(origin.column)
        names = [(origin.column, ""), (heading, unit)]  # each with the unit that it leaves out
        if origin.key:
            names = [(f"{origin.key}:{name}", "") for name in (origin.column, heading, origin.detail)]
            if origin.is_lone or headings.VALUE.fullmatch(heading) or said.quantity:
                names += [(origin.key, ""), split_unit(origin.key)]
        written = origin.key or origin.column
        unknown = Unknown("channel", written) if CHANNEL.match(written) else None
        for name, left_out in names:
            row = self._row(origin, name)
            channel = row.channel
            if unknown and not channel and written.startswith(name) and CHANNEL.fullmatch(name):
                unknown = Unknown("channel", name)
                channel = name if self._places.has(name) else ""
            is_other = said.quantity not in ("", channel.partition(":")[0])
            if not channel or (is_other and name == origin.key and not origin.is_lone):
                continue
            # Delivered and received columns that the user maps to one channel make its net.
            is_net = len(self.meters_of(channel)) > 1 and row.scale is None
            unit = left_out or self._written_unit(origin, row, said)
            said = Meaning(unit=unit, direction=said.direction if is_net else "", is_total=said.is_total)
            return self._named(origin, row, channel, said)
        return unknown

    def _written_unit(self, origin: Origin, row: Row, said: Meaning) -> str:
        if unit := headings.unit_named(origin.detail) or self.words(origin.detail).unit:
            return unit
        unit = said.unit if origin.key else ""
        if row.channel:  # a name that is mapped may end in a unit, or in a word that only looks like one
            names = [name for name in (origin.column, origin.key) if not _ALSO_WORDS.search(name)]
            units = [unit, *(split_unit(name)[1] for name in names)]
            unit = next((each for each in units if measures(each, row.channel)), "")
        if unit or self.words(origin.detail).quantity:
            return unit
        return origin.detail.strip("()[]- ")  # none that pydsse knows, so it is refused

    def _row(self, origin: Origin, name: str) -> Row:
        return self.meters.get(f"{origin.stem}:{name}") or self.meters.get(name) or _UNLISTED

    def _by_place(self, origin: Origin) -> Stream | Unknown:
        """By its meter or place, and apart from that its quantity."""
        if origin.key:
            meter = origin.key
            said = self.words(origin.column, origin.detail)
        else:
            meter, said = self._meter_in_heading(origin)
        row = self._row(origin, meter)
        place = row.place or self._places.named(meter)
        if not place:
            return Unknown("meter", meter)
        is_stated = self.stated_quantity(origin.column) or self.stated_quantity(origin.detail)
        if (origin.is_lone or not origin.key) and not is_stated:
            said = self._as_stated(origin.stem, said)
        if said.quantity not in QUANTITIES:
            return Unknown("quantity", origin.detail or (origin.column if origin.key else origin.stem))
        channel = f"{said.quantity}:{place}"
        if not self._places.has(channel):
            return Unknown("quantity", f"{origin.column} {origin.detail}".strip())
        return self._named(origin, row, channel, said)

    def _meter_in_heading(self, origin: Origin) -> tuple[str, Meaning]:
        """As in "m17", "m17 (kWh)" or "m17:voltage"."""
        heading = origin.column
        cuts = [len(heading), *(found.start() for found in re.finditer(r"[ :_(\[]", heading))]
        for cut in sorted(cuts, reverse=True):
            meter = heading[:cut]
            if self._row(origin, meter) is not _UNLISTED or self.knows(meter):
                said = self.words(f"{heading[cut:]} {origin.detail}".strip(" :_"))
                if said.quantity or cut == len(heading):
                    return meter, self._as_stated(heading, said)
        return heading, _NOTHING

    def _named(self, origin: Origin, row: Row, channel: str, said: Meaning) -> Stream:
        stream = Stream(
            channel,
            row.meter if len(self.meters_of(row.channel or row.place)) > 1 else "",
            said.direction if measured(channel) == "power" else "",
            said.element,
            remembered=self._remembered.get(channel, 0),
        )
        full = f"{origin.key}:{origin.column}" if origin.key else origin.column
        own = [f"{origin.stem}:{full}", full, channel, row.meter, origin.key, origin.column, origin.detail]
        scopes = [*filter(None, own), stream.quantity, origin.stem, ""]
        self._used.update(self.layout.names.intersection(scopes))
        if not row.channel and (of_channel := self.listed.by_channel.get(channel)):  # this one comes first
            stated = {name: value for name, value in vars(of_channel).items() if value not in (None, "")}
            row = replace(row, **stated) if row.meter else of_channel
        return settled(stream, row, said, self.layout, scopes)

    def in_volts(self, streams: list[Stream]) -> list[Stream]:
        """With the nominal volts in the scales of those that are per unit."""
        names = tuple(stream.channel for stream in streams if stream.is_per_unit)
        if not names:
            return streams
        volts = iter(nominal_volts(channels_of(self.feeder, names, "the readings")).tolist())
        return [
            each._replace(scale=each.scale * next(volts), is_per_unit=False) if each.is_per_unit else each
            for each in streams
        ]

    def require_names_used(self, stems: Sequence[str]) -> None:
        """A misspelt name in an option would otherwise leave its readings as they are."""
        if self._expects_more:
            self._used.update(self.layout.names.intersection(stems))
        names = self.layout.names.difference(self._used, stems, QUANTITIES, [""])
        if unused := [name for name in sorted(names) if not (CHANNEL.fullmatch(name) or "*" in name)]:
            problem = f"no readings file, column or meter is named {some_of(unused)}"
            if not self._expects_more:
                raise InputError(problem)
            note(f"so far, {problem}")


namer_of = lru_cache(KEPT)(Namer)
