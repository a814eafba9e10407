"""Names every series of a table, and tells the user of those that have no channel."""

from collections import defaultdict
from collections.abc import Sequence

from pydsse.errors import InputError, nearest, some_of
from pydsse.metering.channels import parse_channels
from pydsse.tables.cells import Table
from pydsse.tables.findings import Findings, option
from pydsse.tables.names import headings
from pydsse.tables.names.columns import Columns
from pydsse.tables.names.naming import Namer, Origin, Unknown
from pydsse.tables.names.streams import Stream

# The share of a table's names that may be unknown. A channel's name was typed for this feeder, and an export was not.
_TOLERATED = {"channel": 0.1, "meter": 0.5}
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
        detail = " ".join(filter(None, cells[bool(columns.key) :]))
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
    _report(
        table,
        columns,
        {what: list(names) for what, names in unknown.items() if names},
        len(known),
        namer,
        findings,
    )
    for name in extra:
        findings.count(f"{table.label}: columns that hold no known readings are left out", repr(name))
    streams = iter(namer.in_volts([stream for each in named for stream in each.values()]))
    return [{k: next(streams) for k in each} for each in named]


def _report(
    table: Table,
    columns: Columns,
    unknown: dict[str, list[str]],
    known: int,
    namer: Namer,
    findings: Findings,
) -> None:
    for what, names in unknown.items():
        is_refused = len(names) > _TOLERATED.get(what, 1) * (known + len(names)) or not known
        if is_refused:
            findings.refuse(*_refusal(table, columns, what, names, known, namer))
            continue
        description = (
            "readings of an unknown quantity" if what == "quantity" else f"{what}s that the feeder lacks"
        )
        advice = _why_unknown(names[0], namer) if what == "channel" else ""
        for name in names:
            findings.count(f"{table.label}: {description} are left out", name, advice=advice)


def _refusal(
    table: Table, columns: Columns, what: str, names: list[str], known: int, namer: Namer
) -> tuple[str, list[str], str]:
    first = names[0]
    feeder = namer.feeder
    if what == "quantity":
        examples = " or ".join(option("--as", first, quantity) for quantity in ("p", "kwh"))
        return f"{table.label} does not say what it measures", names, f"name the quantity, as in {examples}"
    subject = table.label
    if len(names) >= 3:
        subject = f"{table.label} seems to be for another feeder, or to need a sensors file: it"
    problem = f"{subject} has {len(names):,} of {known + len(names):,} {what}s that are not on {feeder.name}"
    if what == "channel":
        return (
            problem,
            names,
            f"{_why_unknown(first, namer)}; to leave it out, give {option('--as', first, 'ignore')}",
        )
    example = option("--meter", first, next(iter(feeder.devices), "LOAD"))
    advice = f"map them in a --sensors file with the columns meter,load or meter,channel, or as in {example}"
    if not columns.key and not columns.meter:
        advice += f", or leave one out with {option('--as', first, 'ignore')}"
    if first in namer.listed.strangers:
        advice = f"the sensors file puts {first} on {namer.listed.strangers[first]!r}, which the feeder lacks"
    return problem, names, advice + nearest(first, [*namer.meters, *feeder.devices])


def _why_unknown(channel: str, namer: Namer) -> str:
    name, _, rest = channel.partition(" ")
    try:
        parse_channels(namer.feeder, [name])
    except InputError as error:
        return str(error)
    return f"{rest} is not a unit; use one of {some_of(headings.UNITS, len(headings.UNITS))}"
