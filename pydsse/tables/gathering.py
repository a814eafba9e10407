"""Reads the rows of a table of readings a batch at a time, sorts them by meter, and holds each reading once."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pydsse import limits
from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.tables.cells import Cells, Table, coded, distinct
from pydsse.tables.findings import MOST_LISTED, Findings
from pydsse.tables.flags import flagged
from pydsse.tables.layout import Layout
from pydsse.tables.memory import IN_TURN, Arena, drained
from pydsse.tables.names.columns import Columns
from pydsse.tables.numbers import Numbers, proven_mark

METERS_TOGETHER = 64  # that share their arrays, and so free them together
_ARROW_COUNTS = 4096  # up to this many different numbers, Arrow sorts by counting
_SAMPLED_COLUMNS = 20


class _Batch(NamedTuple):
    cells: Cells
    stamps: np.ndarray  # by row, its number among the batch's distinct stamps
    first_of_stamp: np.ndarray
    rows_by_key: dict[tuple[str | None, ...], np.ndarray]


class Gathered:
    """Raises InputError for a table with no rows. Other problems go to `findings`."""

    def __init__(self, table: Table, columns: Columns, layout: Layout, findings: Findings) -> None:
        self.keys: dict[tuple[str, ...], int] = {}  # the normalised key cells, as they first occur
        self._written: dict[tuple[str | None, ...], int] = {}
        self._pieces: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._arenas: dict[int, Arena] = defaultdict(Arena)
        decimal = layout.decimal or table.sheet.decimal
        if not decimal and table.sheet.delimiter:
            sample = [cell for name in columns.readings[:_SAMPLED_COLUMNS] for cell in table.sample(name)]
            decimal = proven_mark(pa.array(sample, pa.string()))
        numbers = Numbers(decimal, table.sheet.delimiter, findings)
        stamps: list[Cells] = []
        stamp_count = size_bytes = 0
        batches = _batches(table, columns, decimal)
        for batch in _ahead(batches) if columns.keys else batches:
            cells = batch.cells
            size_bytes += len(cells.rows) * 8 * (1 + len(columns.readings))
            limits.require_memory(size_bytes, "keeping these readings", "split them by time")
            values = numbers.columns(cells, columns.readings)
            for name, about in columns.flags.items():
                if (is_bad := flagged(cells, name, layout.drop_flags, findings)).any():
                    values[np.ix_(about, is_bad)] = np.nan
            if columns.key and cells.columns[columns.key].null_count:
                _refuse_nameless(cells, columns.key, values, findings)
            self._add(batch, stamp_count, values)
            stamps.append(cells.taken(batch.first_of_stamp, columns.time.names))
            stamp_count += len(batch.first_of_stamp)
        if not stamps:
            raise InputError(f"{table.label} has no rows of readings")
        self.stamps = Cells.joined(stamps)  # the rows refer to these by number
        self.has_states = numbers.has_states  # some cells were words such as "closed"

    def _add(self, batch: _Batch, first_stamp: int, values: np.ndarray) -> None:
        if not batch.rows_by_key:
            self._pieces[self._number(())].append((batch.stamps + first_stamp, values))
        together: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        for cells, rows in batch.rows_by_key.items():
            meter = self._number(cells)
            group = together[meter // METERS_TOGETHER]
            group[meter] = np.union1d(group[meter], rows) if meter in group else rows  # spelt in two ways
        for number, group in together.items():
            arena = self._arenas[number]
            rows = np.concatenate([*group.values()])
            stamps = batch.stamps.take(rows, out=arena.empty(rows.shape, np.int32), mode="clip")
            stamps += first_stamp
            table = values.take(
                rows, axis=1, out=arena.empty((len(values), len(rows)), np.float64), mode="clip"
            )
            bounds = itertools.accumulate(map(len, group.values()), initial=0)
            for meter, (first, stop) in zip(group, itertools.pairwise(bounds), strict=True):
                self._pieces[meter].append((stamps[first:stop], table[:, first:stop]))

    def _number(self, written: tuple[str | None, ...]) -> int:
        if written not in self._written:
            key = tuple(normalised(cell or "") for cell in written)
            self._written[written] = self.keys.setdefault(key, len(self.keys))
            limits.require(len(self.keys), limits.CHANNELS, "meters")
        return self._written[written]

    def by_key(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each key, once, the numbers of its stamps and its (rows, columns) readings, in the file's order."""
        self._arenas.clear()
        for pieces in drained([self._pieces.pop(meter) for meter in range(len(self.keys))]):
            stamps, tables = zip(*pieces, strict=True)
            codes = np.concatenate(stamps)
            values = tables[0]
            if len(tables) > 1:
                values = np.concatenate(
                    tables, axis=1, out=IN_TURN.empty((len(values), len(codes)), np.float64)
                )
            yield codes, values.T


def _batches(table: Table, columns: Columns, decimal: str | None) -> Iterator[_Batch]:
    times = columns.time.names
    names = [*times, *columns.keys, *columns.readings, *columns.flags]
    for cells in table.batches(names, columns.readings, decimal):
        stamps, first = distinct([cells.columns[name] for name in times])
        keys = [cells.columns[name] for name in columns.keys]
        yield _Batch(cells, stamps, first, _rows_by_key(keys) if keys else {})


def _ahead(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    """Reads the next batch while this one is being stored."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _rows_by_key(keys: Sequence[pa.ChunkedArray]) -> dict[tuple[str | None, ...], np.ndarray]:
    """In the order that the keys first occur."""
    codes, count = coded(keys)
    # Both sort such codes in linear time, and Arrow is the faster where it does.
    if count <= _ARROW_COUNTS:
        order = pc.array_sort_indices(pa.array(codes)).to_numpy().view(np.int64)
    else:
        order = np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")
    bounds = np.unique(np.searchsorted(codes, np.arange(count + 1, dtype=codes.dtype), sorter=order))
    first = order[bounds[:-1]]
    by_first = np.argsort(first)
    starts = bounds.tolist()
    rows = (order[starts[k] : starts[k + 1]] for k in by_first.tolist())
    cells = zip(*(column.take(first[by_first]).cast(pa.string()).to_pylist() for column in keys), strict=True)
    return dict(zip(cells, rows, strict=True))


def _refuse_nameless(cells: Cells, key: str, values: np.ndarray, findings: Findings) -> None:
    is_nameless = cells.columns[key].is_null().to_numpy() & ~np.isnan(values).all(axis=0)
    for row in cells.rows[is_nameless][:MOST_LISTED]:
        findings.refuse(f"{cells.label} has readings but no {key}", [f"row {row}"])
