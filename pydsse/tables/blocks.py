"""A table of any layout, as blocks of readings."""

import datetime
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.tables.cells import Table
from pydsse.tables.findings import Findings
from pydsse.tables.gathering import Gathered
from pydsse.tables.layout import Layout
from pydsse.tables.names import headings
from pydsse.tables.names.columns import find_columns
from pydsse.tables.names.naming import Namer
from pydsse.tables.names.streams import Stream
from pydsse.tables.names.unknowns import named_streams
from pydsse.tables.timing.stamps import Stamps

_FEW_ROWS = 1024  # meters with no more than these share a block, if they share their stamps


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
    local: datetime.tzinfo | None = None  # the stamps' own offset, where the zone is UTC


def is_heading(name: str, layout: Layout) -> bool:
    if layout.time_column and name == normalised(layout.time_column):
        return True
    return bool(headings.CHANNEL.match(name) or headings.TIME.fullmatch(name))


def read_blocks(table: Table, namer: Namer, findings: Findings) -> list[Block]:
    """Problems go to `findings` or, where the table cannot be read further, are raised as InputError."""
    layout = namer.layout
    columns = find_columns(table, namer)
    rows = Gathered(table, columns, layout, findings)
    named = named_streams(table, columns, list(rows.keys), namer, findings)
    stamps = Stamps(rows.stamps, columns.time, layout, findings)
    if findings.is_refused:
        return []
    blocks = []
    short = defaultdict(list)

    def add(streams: list[Stream], codes: np.ndarray, values: np.ndarray) -> None:
        try:
            time, lengths = stamps.of(codes)
        except InputError as error:
            raise InputError(f"{table.label}: {error}") from None
        says_start = stamps.says_start and lengths is None
        if lengths is not None or (says_start and (layout.stamps or any(each.is_energy for each in streams))):
            streams = [stream._replace(says_mean=stream.of != "state") for stream in streams]
        blocks.append(
            Block(table.label, streams, time, values, stamps.zone, lengths, says_start, stamps.local)
        )

    for streams, (codes, values) in zip(named, rows.by_key(), strict=True):
        if not streams:
            continue
        values = values if len(streams) == values.shape[1] else values[:, list(streams)]
        if rows.has_states:
            _read_states(list(streams.values()), values, table.label, findings)
        marked = with_mean_volts(list(streams.values()), values)
        if len(codes) <= _FEW_ROWS:
            short[codes.tobytes()].append((marked, values))
        else:
            add(marked, codes, values)
    for key, parts in short.items():
        streams_of_all = [stream for marked, _ in parts for stream in marked]
        add(streams_of_all, np.frombuffer(key, np.int32), np.hstack([values for _, values in parts]))
    return blocks


def _read_states(streams: list[Stream], values: np.ndarray, label: str, findings: Findings) -> None:
    """Words such as "closed" and "off" are a switch's readings, and any other meter's gaps."""
    for stream, column in zip(streams, values.T, strict=True):
        is_word = np.isinf(column)
        if stream.quantity == "status":
            column[is_word] = column[is_word] > 0
        else:
            findings.count(
                f"{label}: cells that hold a switch's words are gaps", stream.channel, is_word.sum()
            )
            column[is_word] = np.nan


def with_mean_volts(streams: list[Stream], values: np.ndarray) -> list[Stream]:
    """A voltage that stands in the same rows as an energy is a mean, like that energy."""
    energies = [k for k, stream in enumerate(streams) if stream.is_energy]
    if not energies:
        return list(streams)
    volts = [k for k, stream in enumerate(streams) if stream.quantity == "v"]
    has_energy = np.zeros(len(values), bool)
    for k in energies if volts else []:
        has_energy |= ~np.isnan(values[:, k])
    streams = list(streams)
    for k in volts:
        present = ~np.isnan(values[:, k])
        if 2 * np.count_nonzero(present & has_energy) > np.count_nonzero(present):
            streams[k] = streams[k]._replace(says_mean=True)
    return streams
