"""The headings and columns of a DataFrame or a Parquet file, and what all formats have in common."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from pydsse import limits
from pydsse.metering.channels import normalised

NameTest: TypeAlias = Callable[[str], bool]
Batch: TypeAlias = tuple[Sequence[pa.ChunkedArray], np.ndarray]  # columns, and the number of each row
FLOAT = pa.float64()
SAMPLE_ROWS = 50
BATCH_ROWS = 1 << 21


@dataclass(frozen=True)
class Sheet:
    """A table as its format gives it."""

    headings: Sequence[Any]
    sample: Callable[[int], Sequence[str]]  # a column's first cells
    # Takes the columns to read, those of them that may be parsed as numbers, and the decimal mark for that.
    batches: Callable[[Sequence[int], set[int], str | None], Iterator[Batch]]
    title: Sequence[Sequence[str]] = field(default_factory=list)  # the rows above the header
    delimiter: str = ""
    decimal: str | None = None  # where the format settles it
    kinds: Sequence[pa.DataType] = ()  # of the columns, where the format has types


def in_memory(
    headings: Sequence[Any], columns: Sequence[pa.ChunkedArray], first_row: int = 1, **rest: Any
) -> Sheet:
    def batches(wanted: Sequence[int], numeric: set[int], decimal: str | None) -> Iterator[Batch]:
        rows = len(columns[0])
        for first in range(0, rows, BATCH_ROWS):
            numbers = first_row + np.arange(first, min(first + BATCH_ROWS, rows))
            yield [columns[k].slice(first, BATCH_ROWS) for k in wanted], numbers

    return Sheet(
        headings,
        lambda k: _first_cells(columns[k]),
        batches,
        kinds=[column.type for column in columns],
        **rest,
    )


def _first_cells(column: pa.ChunkedArray | pa.Array) -> list[str]:
    return ["" if cell is None else str(cell) for cell in column.slice(0, SAMPLE_ROWS).to_pylist()]


def from_frame(frame: pd.DataFrame) -> Sheet:
    series = [column for _, column in frame.items()]
    names = list(frame.columns)
    for level in range(frame.index.nlevels):
        index = frame.index.get_level_values(level)
        if index.name is not None or not pd.api.types.is_integer_dtype(index):
            names.insert(0, index.name or "index")
            series.insert(0, index.to_series())
    for k, column in enumerate(series):
        if isinstance(column.dtype, pd.PeriodDtype):
            names[k] = "start time"
            series[k] = column.dt.start_time
        elif column.dtype == object or column.dtype.kind == "m":
            series[k] = column.astype("string")
    return in_memory(names, [pa.chunked_array(pa.array(column)) for column in series])


def from_parquet(path: Path) -> Sheet:
    opened = partial(pyarrow.parquet.ParquetFile, path, page_checksum_verification=True, pre_buffer=False)
    file = opened()
    schema = file.schema_arrow
    metadata = file.metadata
    limits.require(8 * metadata.num_rows * len(schema), limits.FILE_BYTES, f"bytes in {path}, unpacked")
    pandas_types = (schema.metadata or {}).get(b"pandas", b"")
    if b'"period[' in pandas_types:  # they are stored as integers that only pandas understands
        return from_frame(pd.read_parquet(path))
    names = schema.names
    kinds = schema.types
    if texts := [name for name, kind in zip(names, kinds, strict=True) if kind != FLOAT and is_text(kind)]:
        file = opened(metadata=metadata, read_dictionary=texts)

    @cache
    def sample(k: int) -> list[str]:
        first = next(file.iter_batches(SAMPLE_ROWS, columns=[names[k]], use_threads=False), None)
        return _first_cells(first.column(0)) if first else []

    def batches(wanted: Sequence[int], numeric: set[int], decimal: str | None) -> Iterator[Batch]:
        chosen = [names[k] for k in wanted]
        if metadata.num_rows <= BATCH_ROWS:  # Arrow reads a whole file faster than a batch of it
            table = file.read(None if len(chosen) == len(names) else chosen)
            yield table.select(chosen).columns, np.arange(1, len(table) + 1)
            return
        done = 0
        for parts in _filled(file.iter_batches(BATCH_ROWS, columns=chosen)):
            table = pa.Table.from_batches(parts)
            yield table.select(chosen).columns, np.arange(done + 1, done + 1 + len(table))
            done += len(table)

    return Sheet(names, sample, batches, kinds=kinds)


def _filled(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Arrow ends a batch of coded text with its row group, however small that is."""
    parts: list[pa.RecordBatch] = []
    rows = 0
    for batch in batches:
        parts.append(batch)
        rows += len(batch)
        if rows >= BATCH_ROWS // 4:
            yield parts
            parts = []
            rows = 0
    if parts:
        yield parts


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def header_row(rows: Sequence[Sequence[str]], is_heading: NameTest) -> int:
    """The first row that is about full and names a column. Failing that, the first that is about full."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    width = max(map(len, filled))
    full = [k for k, row in enumerate(filled) if len(row) >= max(min(width, 2), width - 1)]
    for k in full:
        # A title such as "Start date,2024-01-01" names a column too.
        is_title = len(filled[k]) == 2 and re.match(r"\d+[-/.]\w+[-/.]\d", filled[k][1])
        if not is_title and any(is_heading(normalised(cell)) for cell in filled[k]):
            return k
    return full[0]
