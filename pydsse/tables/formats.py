"""The names and columns of a DataFrame, or of a Parquet, xlsx or delimited file."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from pydsse import limits
from pydsse.errors import InputError
from pydsse.metering.channels import normalised

NameTest = Callable[[str], bool]
_REPEATED_TEXT = pa.dictionary(pa.int32(), pa.string())
_SAMPLE_LINES = 50
_LINE_CHARACTERS = 1 << 26


def _require_room(size_bytes: int, path: Path) -> None:
    limits.require(size_bytes, limits.FILE_BYTES, f"bytes in {path}, unpacked")
    limits.require_memory(2 * size_bytes, f"reading {path}", "split it by time")


def from_parquet(path: Path) -> tuple[list[str], list[pa.ChunkedArray]]:
    file = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
    _require_room(8 * file.metadata.num_rows * file.metadata.num_columns, path)
    table = file.read()
    return table.column_names, table.columns


def from_frame(frame: pd.DataFrame) -> tuple[list[Any], list[pa.ChunkedArray]]:
    series = [column for _, column in frame.items()]
    names = list(frame.columns)
    for level in range(frame.index.nlevels):
        index = frame.index.get_level_values(level)
        if index.name is not None or not pd.api.types.is_integer_dtype(index):
            names.insert(0, index.name or "index")
            series.insert(0, index.to_series())
    return names, [
        pa.chunked_array(pa.array(each.astype("string") if each.dtype == object else each)) for each in series
    ]


def from_workbook(path: Path, is_heading: NameTest) -> tuple[list[Any], list[pa.ChunkedArray]]:
    import openpyxl

    def text(cell: Any) -> str:
        if isinstance(cell.value, int | float) and "%" in cell.number_format:  # Excel keeps 1% as 0.01
            return f"{100 * cell.value:.12g}%"
        return "" if cell.value is None else str(cell.value)

    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    sheets = {
        sheet.title: [[text(cell) for cell in row] for row in sheet.iter_rows()] for sheet in book.worksheets
    }
    filled = {title: rows for title, rows in sheets.items() if any(map(any, rows))}
    tables = [
        rows
        for rows in filled.values()
        if any(
            sum(map(bool, row)) > 1 and any(map(is_heading, map(normalised, row)))
            for row in rows[:_SAMPLE_LINES]
        )
    ] or list(filled.values())
    if len(tables) != 1:
        raise InputError(
            f"{path} has {len(tables)} tables on its sheets ({', '.join(sheets)}); save each in its own file"
        )
    (rows,) = tables
    columns = list(
        itertools.zip_longest(*rows[_header_row(rows[:_SAMPLE_LINES], is_heading) :], fillvalue="")
    )
    return [column[0] for column in columns], [
        pa.chunked_array([column[1:]], pa.string()) for column in columns
    ]


def _open(path: Path) -> BinaryIO:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [
                name
                for name in archive.namelist()
                if not name.startswith("__MACOSX") and not name.endswith("/")
            ]
            if len(members) != 1:
                raise InputError(f"{path} holds {len(members)} files; unpack it")
            return archive.open(members[0])  # type: ignore[return-value]
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(suffix, open)
    return opener(path, "rb")


def from_text(
    path: Path, is_heading: NameTest, is_number: NameTest | None
) -> tuple[list[str], list[pa.ChunkedArray], str]:
    with io.TextIOWrapper(_open(path), "utf-8-sig") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(_LINE_CHARACTERS), ""), _SAMPLE_LINES))
    if any("\0" in line for line in lines):
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8, Parquet or xlsx")
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty")

    def reading(delimiter: str) -> tuple[tuple[int, int], str, list[list[str]], int]:
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        header = _header_row(rows, is_heading)
        names = [normalised(cell) for cell in rows[header] if cell.strip()]
        return (any(map(is_heading, names)) and len(names) > 1, len(names)), delimiter, rows, header

    _, delimiter, rows, header = max(map(reading, ",;\t|"), key=lambda each: each[0])
    filled = [row for row in rows[header + 1 :] if any(cell.strip() for cell in row)]
    names = rows[header]
    while names and not names[-1].strip():
        names.pop()
    width = max(len(names), len(filled[0]) if filled else 0)
    names += [""] * (width - len(names))
    if not filled:
        return names, [pa.chunked_array([], pa.string())] * width, delimiter

    skipped, text = header + 1, [pa.string()] * width
    block_bytes = max(1 << 22, 256 * max(map(len, lines)))
    if is_number:
        kinds = [pa.float64() if is_number(normalised(name)) else _REPEATED_TEXT for name in names]
        with contextlib.suppress(pa.ArrowInvalid):
            return names, _body(path, skipped, delimiter, kinds, block_bytes), delimiter
    return names, _body(path, skipped, delimiter, text, block_bytes), delimiter


def _body(
    path: Path, skipped: int, delimiter: str, kinds: list[pa.DataType], block_bytes: int
) -> list[pa.ChunkedArray]:
    ragged = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{delimiter}'):
            ragged.append(row)
        return "skip"

    numbered, batches, size = {str(k): kind for k, kind in enumerate(kinds)}, [], 0
    with (
        _open(path) as file,
        pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(
                column_names=list(numbered),
                skip_rows=skipped,
                block_size=min(block_bytes, 1 << 28),
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_ragged),
            pyarrow.csv.ConvertOptions(column_types=numbered, null_values=["", "NA", "NULL", "NaN"]),
        ) as reader,
    ):
        for batch in reader:
            batches.append(batch)
            size += batch.get_total_buffer_size()
            _require_room(size, path)
            if ragged:
                break
    if ragged:
        row = ragged[0]
        raise InputError(
            f"{path}: the row {row.text[:60]!r} has {row.actual_columns} cells, but the table has {len(kinds)} columns"
        )
    return pa.Table.from_batches(batches, reader.schema).columns


def _header_row(rows: Sequence[Sequence[str]], is_heading: NameTest) -> int:
    """The first of the fullest rows that name a column. Failing that, the first row that is about full."""
    filled = [[normalised(cell) for cell in row if cell.strip()] for row in rows]
    named = [k for k, row in enumerate(filled) if any(map(is_heading, row))]
    width = max(map(len, filled))
    if named and len(filled[best := max(named, key=lambda k: len(filled[k]))]) >= width - 1:
        return next(k for k in named if len(filled[k]) >= min(len(filled[best]), max(2, width - 1)))
    return next(k for k, row in enumerate(filled) if len(row) >= max(min(width, 2), width - 1))
