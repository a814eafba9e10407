"""Reads the rows of a table of readings, a batch at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pydsse.errors import InputError
from pydsse.tables.by_meter import ByMeter, Sorting, sorting
from pydsse.tables.cells import Cells, Table, distinct
from pydsse.tables.findings import MOST_LISTED, Findings
from pydsse.tables.flags import Flags
from pydsse.tables.layout import Layout
from pydsse.tables.names.columns import Columns
from pydsse.tables.numbers import Numbers, proven_mark

_SAMPLED_COLUMNS = 20


class Gathered(NamedTuple):
    rows: ByMeter
    stamps: Cells  # the distinct cells of time, which the rows refer to by number
    has_states: bool  # some cells were words such as "closed"


class _Batch(NamedTuple):
    cells: Cells
    stamps: np.ndarray
    first_of_stamp: np.ndarray
    by_key: Sorting | None


def gather(table: Table, columns: Columns, layout: Layout, findings: Findings) -> Gathered:
    """Raises InputError for a table with no rows. Other problems go to `findings`."""
    decimal = layout.decimal or table.sheet.decimal
    if not decimal and table.sheet.delimiter:
        decimal = proven_mark(
            cell for name in columns.readings[:_SAMPLED_COLUMNS] for cell in table.sample(name)
        )
    numbers = Numbers(decimal, table.sheet.delimiter, findings)
    flags = Flags(columns.flags, layout, findings)
    keys = [columns.key] * bool(columns.key) + columns.details
    times = columns.time.names

    def batches() -> Iterator[_Batch]:
        for cells in table.batches(
            [*times, *keys, *columns.readings, *columns.flags], columns.readings, decimal
        ):
            stamps, first = distinct([cells.columns[name] for name in times])
            yield _Batch(
                cells, stamps, first, sorting([cells.columns[name] for name in keys]) if keys else None
            )

    rows = ByMeter()
    stamps: list[Cells] = []
    count = 0
    for cells, codes, first, by_key in _ahead(batches()) if keys else batches():
        values = dict(zip(columns.readings, numbers.columns(cells, columns.readings), strict=True))
        flags.drop(cells, values)
        if columns.key and cells.columns[columns.key].null_count:
            is_read = ~np.all([np.isnan(column) for column in values.values()], axis=0)
            nameless = cells.rows[cells.columns[columns.key].is_null().to_numpy() & is_read]
            for row in nameless[:MOST_LISTED]:
                findings.refuse(f"{table.label} has readings but no {columns.key}", [f"row {row}"])
        rows.add(by_key, codes, count, list(values.values()))
        stamps.append(
            Cells(table.label, {name: cells.columns[name].take(first) for name in times}, cells.rows[first])
        )
        count += len(first)
    if not stamps:
        raise InputError(f"{table.label} has no rows of readings")
    joined = {name: _joined([part.columns[name] for part in stamps]) for name in times}
    return Gathered(
        rows, Cells(table.label, joined, np.concatenate([part.rows for part in stamps])), numbers.has_states
    )


def _ahead(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    """Reads the next batch while this one is being stored."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _joined(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    plain = [part.cast(part.type.value_type) if pa.types.is_dictionary(part.type) else part for part in parts]
    return pa.chunked_array([chunk for part in plain for chunk in part.chunks], plain[0].type)
