"""Names every series of a table, and tells the user of those that have no channel."""

from collections import defaultdict
from collections.abc import Sequence

from pydsse.errors import InputError, nearest, some_of
from pydsse.metering.channels import parse_channels
from pydsse.metering.quantities import ENERGY
from pydsse.tables.cells import Table
from pydsse.tables.findings import Findings, option
from pydsse.tables.names import headings
from pydsse.tables.names.columns import Columns
from pydsse.tables.names.naming import Namer, Origin, Unknown
from pydsse.tables.names.streams import Stream

# The share of a table's names that may be unknown. A channel's name was typed for this feeder, and an export was not.
_TOLERATED = {"channel": 0.1, "meter": 0.5}
_DIRECTION_LETTERS = {"d": "delivered", "f": "delivered", "r": "received", "n": "net"}
_Named = dict[int, Stream]  # by the position among the table's columns of readings


def named_streams(
    table: Table, columns: Columns, keys: Sequence[tuple[str, ...]], namer: Namer, findings: Findings
) -> list[_Named]:
    """For each key, the streams of its columns. Unknown names are counted, and refused if they are many."""
    named: list[_Named] = []
    known: set[str] = set()
    unknown: dict[str, dict[str, None]] = defaultdict(dict)
    for cells in keys:
        named.append({})
        meter = cells[0] if columns.key else columns.meter
        detail = _detail(columns, cells[bool(columns.key) :], namer)
        if (columns.key and not meter) or namer.ignores(meter) or namer.ignores(detail):
            continue
        for k, name in enumerate(columns.readings):
            words = f"{detail} {columns.units.get(name, '')}".strip()
            try:
                found = namer.stream(Origin(table.stem, name, meter, words, len(columns.readings) == 1))
            except InputError as error:
                findings.refuse(f"{table.label}: {error}")
                continue
            if isinstance(found, Unknown):
                unknown[found.what][found.name] = None
            else:
                named[-1][k] = found
                known.add(meter or name)
    # A meter whose other columns are mapped lacks only a channel for this one.
    unknown["meter"] = {name: None for name in unknown["meter"] if name not in known}
    extra = columns.extra
    if not (columns.key or columns.meter) and namer.stated_quantity(table.stem):
        unknown["meter"] |= dict.fromkeys(extra)
        extra = []
    for what, names in unknown.items():
        if names:
            _report(table, columns, what, list(names), len(known), namer, findings)
    for name in extra:
        if not (columns.key and headings.METER.fullmatch(name)):  # another name of the same meter
            findings.count(f"{table.label}: columns that hold no known readings are left out", repr(name))
    streams = iter(namer.in_volts([stream for each in named for stream in each.values()]))
    return [{k: next(streams) for k in each} for each in named]


def _detail(columns: Columns, cells: Sequence[str], namer: Namer) -> str:
    """The words of a row that say what its readings are."""
    words = []
    for name, cell in zip(columns.details, cells, strict=True):
        is_needed = headings.QUALIFIER.fullmatch(name) or not namer.words(columns.readings[0]).quantity
        if cell and (is_needed or namer.words(cell).quantity):
            words.append(_DIRECTION_LETTERS.get(cell, cell) if "direction" in name else cell)
    return " ".join(words)


def _report(
    table: Table, columns: Columns, what: str, names: list[str], known: int, namer: Namer, findings: Findings
) -> None:
    first = names[0]
    if what == "quantity":
        heading = columns.readings[0] if len(columns.readings) == 1 else ""
        options = (option("--as", first, each) for each in _likely(first, heading))
        advice = f"name the quantity, as in {' or '.join(options)}"
    elif what == "channel":
        advice = _why_unknown(first, namer)
    else:
        advice = ""
    total = known + len(names)
    if known and len(names) <= _TOLERATED.get(what, 1) * total:
        subject = (
            "readings of an unknown quantity" if what == "quantity" else f"{what}s that the feeder lacks"
        )
        for name in names:
            findings.count(f"{table.label}: {subject} are left out", name, advice=advice)
        return
    if what == "quantity":
        findings.refuse(f"{table.label} does not say what it measures", names, advice)
        return
    if what == "channel":
        advice += f"; to leave it out, give {option('--as', first, 'ignore')}"
    else:
        advice = _how_to_map(first, namer, is_column=not (columns.key or columns.meter))
    doubt = " seems to be for another feeder, or to need a sensors file: it" if len(names) >= 3 else ""
    problem = (
        f"{table.label}{doubt} has {len(names):,} of {total:,} {what}s that are not on {namer.feeder.name}"
    )
    findings.refuse(problem, names, advice)


def _likely(name: str, heading: str) -> list[str]:
    """The quantities that a name might mean, going by its unit or its column's."""
    unit = headings.split_unit(name)[1] or headings.meaning(heading).unit
    quantity = headings.UNITS[unit].quantities[0] if unit else ""
    if quantity in ENERGY:
        return [quantity, f"{quantity} received"]
    return [quantity] if quantity else ["p", "kwh", "kwh received"]


def _how_to_map(meter: str, namer: Namer, is_column: bool) -> str:
    devices = namer.feeder.devices
    example = option("--meter", meter, next(iter(devices), "LOAD"))
    advice = f"map them in a --sensors file with the columns meter,load or meter,channel, or as in {example}"
    if is_column:
        advice += f", or leave one out with {option('--as', meter, 'ignore')}"
    if meter in namer.listed.strangers:
        advice = f"the sensors file puts {meter} on {namer.listed.strangers[meter]!r}, which the feeder lacks"
    return advice + nearest(meter, [*namer.meters, *devices])


def _why_unknown(channel: str, namer: Namer) -> str:
    name, _, rest = channel.partition(" ")
    try:
        parse_channels(namer.feeder, [name])
    except InputError as error:
        return str(error)
    return f"{rest} is not a unit; use one of {some_of(headings.UNITS, len(headings.UNITS))}"
