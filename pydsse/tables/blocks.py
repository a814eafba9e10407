"""Reads a table of any layout into blocks of readings, a batch of rows at a time."""

import datetime
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pydsse.errors import InputError, nearest, some_of
from pydsse.metering.channels import normalised, parse_channels
from pydsse.tables import headings
from pydsse.tables.by_meter import ByMeter, pooled
from pydsse.tables.cells import Cells, Table, distinct
from pydsse.tables.columns import Columns, find_columns
from pydsse.tables.findings import Findings, option
from pydsse.tables.flags import Flags
from pydsse.tables.layout import Layout
from pydsse.tables.naming import Namer, Series, Stream, Unknown
from pydsse.tables.numbers import Numbers, proven_mark
from pydsse.tables.stamps import Stamps

_FEW_ROWS = 64  # meters with no more than these share a block, if they share their stamps
_SAMPLED_COLUMNS = 20
# The share of a table's names that may be unknown. A channel's name was typed for this feeder, and an export was not.
_TOLERATED = {"channel": 0.1, "meter": 0.5}
_Named = dict[int, Stream]  # by the position among the table's columns of readings


@dataclass(frozen=True)
class Block:
    """Streams that share their time stamps."""

    label: str
    streams: list[Stream]
    time: np.ndarray  # microseconds since 1970: instants if there is a zone, and else the wall clock's
    values: np.ndarray  # (rows, streams), before their scales
    zone: datetime.tzinfo | None
    lengths: np.ndarray | None = None  # of the intervals that end at the stamps, where the table states them
    says_start: bool = False  # the stamps begin their intervals


def is_heading(name: str, layout: Layout) -> bool:
    if layout.time_column and name == normalised(layout.time_column):
        return True
    return bool(headings.CHANNEL.match(name) or headings.TIME.fullmatch(name))


def read_blocks(table: Table, namer: Namer, layout: Layout, findings: Findings) -> list[Block]:
    """Problems go to `findings` or, where the table cannot be read further, are raised as InputError."""
    columns = find_columns(table, namer, layout)
    rows, stamp_cells = _gathered(table, columns, layout, findings)
    named = _named(table, columns, list(rows.keys), namer, findings)
    stamps = Stamps(stamp_cells, columns.time, layout, findings)
    if findings.is_refused:
        return []
    blocks, short = [], defaultdict(list)

    def add(streams: list[Stream], codes: np.ndarray, values: np.ndarray) -> None:
        try:
            time, lengths = stamps.of(codes)
        except InputError as error:
            raise InputError(f"{table.label}: {error}") from None
        says_start = stamps.says_start and lengths is None
        if lengths is not None or (says_start and (layout.stamps or any(each.is_energy for each in streams))):
            streams = [replace(stream, is_mean=stream.of != "state") for stream in streams]
        kept = pooled(time.shape, np.int64)
        kept[:] = time
        blocks.append(Block(table.label, streams, kept, values, stamps.zone, lengths, says_start))

    for streams, (codes, values) in zip(named, rows.drained(), strict=True):
        if not streams:
            continue
        values = values if len(streams) == values.shape[1] else values[:, list(streams)]
        marked = with_mean_volts(list(streams.values()), values)
        if len(codes) <= _FEW_ROWS:
            short[codes.tobytes()].append((marked, values))
        else:
            add(marked, codes, values)
    for key, parts in short.items():
        streams_of_all = [stream for marked, _ in parts for stream in marked]
        add(streams_of_all, np.frombuffer(key, np.int32), np.hstack([values for _, values in parts]))
    return blocks


def with_mean_volts(streams: list[Stream], values: np.ndarray) -> list[Stream]:
    """A voltage that stands in the same rows as an energy is a mean, like that energy."""
    energies = [k for k, stream in enumerate(streams) if stream.is_energy]
    volts = [k for k, stream in enumerate(streams) if stream.quantity == "v"]
    if not (energies and volts):
        return streams
    has_energy = np.zeros(len(values), bool)
    for k in energies:
        has_energy |= ~np.isnan(values[:, k])
    streams = list(streams)
    for k in volts:
        present = ~np.isnan(values[:, k])
        if 2 * np.count_nonzero(present & has_energy) > np.count_nonzero(present):
            streams[k] = replace(streams[k], is_mean=True)
    return streams


def _gathered(table: Table, columns: Columns, layout: Layout, findings: Findings) -> tuple[ByMeter, Cells]:
    """The rows by meter, and the distinct cells of time that they refer to."""
    sample = [cell for name in columns.readings[:_SAMPLED_COLUMNS] for cell in table.sample(name)]
    decimal = layout.decimal or table.sheet.decimal or proven_mark(sample)
    numbers = Numbers(decimal, table.sheet.delimiter, findings)
    # Where commas part the cells, a point groups thousands only in the rarest of files, which the sample then shows.
    is_plain = table.sheet.delimiter == "," and not (decimal or any("." in cell for cell in sample))
    is_plain = is_plain and not any(re.fullmatch(r"[1-9]\d\d", cell) for cell in sample)
    keys = [columns.key] * bool(columns.key) + columns.details
    names = [*columns.time.names, *keys, *columns.readings, *columns.flags]
    flags = Flags(columns.flags, layout, findings)
    rows, stamps, count = ByMeter(), [], 0

    def coded(batches: Iterator[Cells]) -> Iterator[tuple[Cells, np.ndarray, np.ndarray]]:
        for cells in batches:
            yield cells, *distinct([cells.columns[name] for name in columns.time.names])

    batches = table.batches(names, columns.readings if decimal or is_plain else (), decimal or ".")
    for cells, codes, first in _ahead(coded(batches)):
        values = dict(zip(columns.readings, numbers.columns(cells, columns.readings), strict=True))
        flags.drop(cells, values)
        stamps.append(
            ({name: cells.columns[name].take(first) for name in columns.time.names}, cells.rows[first])
        )
        if columns.key and cells.columns[columns.key].null_count:
            is_read = ~np.all([np.isnan(column) for column in values.values()], axis=0)
            for row in cells.rows[cells.columns[columns.key].is_null().to_numpy() & is_read][:1000]:
                findings.refuse(f"{table.label} has readings but no {columns.key}", [f"row {row}"])
        rows.add([cells.columns[name] for name in keys], codes + count, list(values.values()))
        count += len(first)
    if not stamps:
        raise InputError(f"{table.label} has no rows of readings")
    joined = {name: _joined([part[name] for part, _ in stamps]) for name in columns.time.names}
    return rows, Cells(table.label, joined, np.concatenate([numbers for _, numbers in stamps]))


def _ahead(batches: Iterator) -> Iterator:
    """Reads the next batch while this one is being sorted."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _joined(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    plain = [part.cast(part.type.value_type) if pa.types.is_dictionary(part.type) else part for part in parts]
    return pa.chunked_array([chunk for part in plain for chunk in part.chunks], plain[0].type)


def _named(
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
                found = namer.stream(Series(table.stem, name, meter, words, len(columns.readings) == 1))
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
    first, feeder = names[0], namer.feeder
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
