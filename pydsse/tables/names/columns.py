"""What each column of a table of readings is for: times, the meter's name, readings, flags or nothing."""

import re
from dataclasses import dataclass

import numpy as np

from pydsse.errors import InputError, some_of
from pydsse.metering.channels import normalised
from pydsse.tables.cells import Table
from pydsse.tables.findings import option
from pydsse.tables.names import headings
from pydsse.tables.names.naming import Namer, Origin, Unknown
from pydsse.tables.timing.stamps import TimeColumns, time_columns

_NUMBER = re.compile(r"[-+]?[\d.,' ]*\d[.,]?(e[-+]?\d+)?")
_IDENTIFIER = re.compile(r"\d+|(?=.*[a-z])(?=.*\d)[\w.:/# -]+")
_STATE = re.compile(r"[01](\.0)?|open|closed|on|off|true|false")


@dataclass(frozen=True)
class Columns:
    time: TimeColumns
    key: str  # the column that names each row's meter, if there is one
    meter: str  # or else the one meter of the whole table, if its headings are quantities
    details: list[str]  # columns of words that say what a row's readings are, such as their unit
    readings: list[str]
    flags: dict[str, np.ndarray]  # and which of the readings each is about
    units: dict[str, str]  # from a second header
    extra: list[str]

    @property
    def keys(self) -> list[str]:
        return [self.key, *self.details] if self.key else self.details


def find_columns(table: Table, namer: Namer) -> Columns:
    """Raises InputError where the table has no time or no readings."""
    layout = namer.layout
    names = [name for name in table.names if not namer.ignores(name)]
    time = time_columns(table, [name for name in names if name not in namer.meters], layout)
    units = table.take_units(time.stamp)
    names = [name for name in names if name not in time.names and name not in headings.INDEX]
    if not names:
        raise InputError(f"{table.label} has no column of readings")
    _refuse_what_would_be_misread(table, names)

    def is_series(name: str) -> bool:
        if headings.CHANNEL.match(name):
            return not _is_flag_of(name, table.names)
        found = namer.stream(Origin(table.stem, name, detail=units.get(name, "")))
        return not (isinstance(found, Unknown) and found.what == "meter")

    readings = [] if layout.meter_column else list(filter(is_series, names))
    if readings:
        others = sorted(set(names).difference(readings))
        flags = _flags(others, readings)
        extra = [name for name in others if name not in flags]
        return Columns(
            time, key="", meter="", details=[], readings=readings, flags=flags, units=units, extra=extra
        )
    return _by_meter(table, names, time, units, namer)


def _by_meter(
    table: Table, names: list[str], time: TimeColumns, units: dict[str, str], namer: Namer
) -> Columns:
    """Of a table whose headings name no meter or channel."""

    def is_reading(name: str) -> bool:
        said = namer.words(name).quantity or headings.meaning(f"{name} {units.get(name, '')}").quantity
        return bool(said or headings.VALUE.fullmatch(headings.split_unit(name)[0]) or name in mapped)

    mapped = {meter.rpartition(":")[2] for meter in namer.meters if ":" in meter}
    readings = list(filter(is_reading, names))
    if "status" in readings and not namer.stated_quantity("status"):
        is_switch = len(readings) == 1 and any(map(_STATE.fullmatch, table.sample("status")))
        readings = readings if is_switch else [name for name in readings if name != "status"]
    said = {name: namer.words(name) for name in readings if name not in mapped}
    of_intervals = {(each.quantity, each.direction) for each in said.values() if not each.is_total}
    for name, each in said.items():
        if each.is_total and each.quantity and (each.quantity, each.direction) in of_intervals:
            readings.remove(name)  # a register beside its own intervals says nothing more
    others = [name for name in names if name not in readings]
    flags = _flags(others, readings)
    others = [name for name in others if name not in flags]
    meter = _own_meter(table, namer)
    key = _key(table, others, namer, has_readings=bool(readings), is_named=bool(meter))
    readings = [name for name in readings if name != key]
    others = [name for name in others if name != key]
    if key and not readings:
        numeric = [name for name in others if any(map(_NUMBER.fullmatch, table.sample(name)))]
        readings = numeric or others[:1]
    flags = _flags(list(flags), readings)
    details = [name for name in others if name not in readings and _is_detail(table, name, readings, namer)]
    extra = [name for name in others if name not in (*readings, *details)]
    if not readings:  # its columns may be meters that nobody knows, which the refusal will say
        return Columns(time, key="", meter="", details=[], readings=names, flags={}, units=units, extra=[])
    return Columns(time, key, "" if key else meter or table.stem, details, readings, flags, units, extra)


def _refuse_what_would_be_misread(table: Table, names: list[str]) -> None:
    if re.fullmatch(r"\d?\d:\d\d.*", names[len(names) // 2]):
        raise InputError(
            f"{table.label} has a column for each time of day; give a row for each time, as pandas.melt makes"
        )
    for name in filter(headings.MULTIPLIER.fullmatch, names):
        if not all(re.fullmatch(r"1([.,]0*)?", cell) for cell in table.sample(name)):
            raise InputError(
                f"{table.label} does not say whether its {name} is in its readings already. If it is not, put it in the "
                f"sensors file as ct_ratio. In either case, give {option('--as', name, 'ignore')}"
            )


def _is_flag_of(name: str, names: list[str]) -> bool:
    found = name.endswith(("quality", "flag", "flags", "status")) and headings.FLAG.fullmatch(name)
    return bool(found and found["of"] and any(headings.split_unit(each)[0] == found["of"] for each in names))


def _flags(others: list[str], readings: list[str]) -> dict[str, np.ndarray]:
    """A flag is about the column that it names, or else about its whole row."""
    flags = {}
    for name in others:
        if found := headings.FLAG.fullmatch(name):
            about = np.array([found["of"] in (each, headings.split_unit(each)[0]) for each in readings], bool)
            if about.any():
                flags[name] = about
            elif re.fullmatch("[a-z]*", found["of"]) and found["of"] not in others:
                flags[name] = ~about
    return flags


def _own_meter(table: Table, namer: Namer) -> str:
    """A download for one customer names the meter in its title, or in the file's name."""
    cells = (normalised(cell) for row in table.sheet.title for cell in row[1:2])
    listed = [cell for cell in cells if cell in namer.meters]
    if listed and table.stem not in namer.meters:
        return listed[0]
    return table.stem if namer.knows(table.stem) else ""


def _key(table: Table, names: list[str], namer: Namer, has_readings: bool, is_named: bool) -> str:
    """The column whose cells name meters. Failing that, the one whose heading or look says so."""
    if stated := namer.layout.meter_column:
        if normalised(stated) not in table.names:
            raise InputError(f"{table.label} has no column {stated!r}, only {some_of(table.names)}")
        return normalised(stated)
    if len(names) < 2 and not has_readings:
        return ""
    meters = {part for meter in namer.meters for part in meter.split(":")} | namer.listed.strangers.keys()
    samples = {name: table.sample(name) for name in names}
    known = {
        name: sum(cell in meters or namer.knows(cell) for cell in cells) / max(len(cells), 1)
        for name, cells in samples.items()
    }
    headed = [name for name in names if headings.METER.fullmatch(name)]
    likely = [name for name in names if has_readings or len(names) == 2 or known[name] > 0.5]
    for candidates in (headed, [] if is_named else likely):
        if candidates and known[best := max(candidates, key=known.__getitem__)]:
            return best
    if is_named:
        return ""
    alike = [name for name, cells in samples.items() if cells and all(map(_IDENTIFIER.fullmatch, cells))]
    return next(iter(headed or (alike if has_readings else [])), "")


def _is_detail(table: Table, name: str, readings: list[str], namer: Namer) -> bool:
    cells = table.sample(name)
    are_said = [bool(namer.words(cell).quantity) for cell in cells]
    if not headings.QUALIFIER.fullmatch(name):
        return bool(cells) and all(said and len(cell) > 1 for cell, said in zip(cells, are_said, strict=True))
    is_unsaid = not any(namer.words(each).quantity for each in readings)
    return is_unsaid or any(are_said) or (bool(cells) and bool(re.search("^unit|^uom|direction", name)))
