"""Reads a user's table, as people really save it, into named columns of cells."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from pydsse import limits
from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.metering.numbers import NotANumberError, to_floats

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
IsHeading = Callable[[str], bool]
_BLANKS = pa.array(["", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "\\n"])
_SAMPLE_LINES = 50


@dataclass(frozen=True)
class Cells:
    label: str  # for messages
    stem: str
    columns: dict[str, pa.ChunkedArray]  # by normalised name; text is trimmed, and a blank cell is null
    decimal: str | None = None
    comma_is_likely: bool = False

    def text(self, name: str) -> pa.ChunkedArray:
        return self.columns[name].cast(pa.string())

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """(rows, names), stored column by column, with NaN for a blank cell."""
        return self._floats({name: self.columns[name] for name in names})

    def percentages(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, with 1% as 0.01, and which of them had a percent sign."""
        text = self.text(name)
        signed = pc.ends_with(text, "%").fill_null(False).to_numpy()
        return self._floats({name: pc.utf8_rtrim(text, "% \xa0")})[:, 0] / np.where(signed, 100, 1), signed

    def _floats(self, columns: dict[str, pa.ChunkedArray]) -> np.ndarray:
        try:
            return to_floats(columns, self.decimal, self.comma_is_likely)
        except NotANumberError as error:
            raise InputError(f"{self.label}: {error}") from None


def read_cells(source: Source, what: str, is_heading: IsHeading, decimal: str | None = None) -> Cells:
    """`is_heading` recognises a column's name, which tells the header from a title above it."""
    if isinstance(source, pd.DataFrame):
        return _cells(f"the {what} table", what, *_from_frame(source), decimal)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{what} must be a path or a DataFrame, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"there is no {what} file {path}")
    limits.require(path.stat().st_size, limits.FILE_BYTES, f"bytes in {path}")
    stem = re.sub(r"(\.(csv|tsv|txt|parquet|pq|xlsx|gz|bz2|xz|zip))+$", "", path.name.lower())
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            table = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True).read()
            return _cells(str(path), stem, table.column_names, table.columns, decimal)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _cells(str(path), stem, *_from_workbook(path, is_heading), decimal)
        names, columns, delimiter = _from_text(path, is_heading)
        return _cells(str(path), stem, names, columns, decimal, delimiter == ";")
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        csv.Error,
        lzma.LZMAError,
        zipfile.BadZipFile,
        pa.ArrowException,
    ) as error:
        hint = "; save it as UTF-8" if "UTF" in str(error).upper() else ""
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())[:200]}{hint}") from None


def _cells(
    label: str,
    stem: str,
    names: Sequence[Any],
    columns: Sequence[Any],
    decimal: str | None,
    comma_is_likely: bool = False,
) -> Cells:
    limits.require(len(names), limits.CHANNELS, f"columns in {label}")
    kept: dict[str, pa.ChunkedArray] = {}
    for position, (written, column) in enumerate(zip(names, columns, strict=True), 1):
        name, column = normalised(written), _tidied(column)
        if not name and column.null_count == len(column):
            continue
        name = name or ("index" if position == 1 else f"column {position}")
        if name in kept:
            raise InputError(f"{label} has two columns named {name}")
        kept[name] = column
    if not kept:
        raise InputError(f"{label} is empty")
    if all(column.null_count for column in kept.values()):
        filled = pa.array(np.logical_or.reduce([column.is_valid().to_numpy() for column in kept.values()]))
        kept = {name: column.filter(filled) for name, column in kept.items()}
    return Cells(label, stem, kept, decimal, comma_is_likely)


def _tidied(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    column = pc.utf8_trim_whitespace(column)
    if not len(column) or (pc.min(pc.binary_length(column)).as_py() or 0) > 4:
        return column
    return pc.if_else(pc.is_in(pc.ascii_lower(column), _BLANKS), None, column)


def _from_frame(frame: pd.DataFrame) -> tuple[list[Any], list[pa.ChunkedArray]]:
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


def _from_workbook(path: Path, is_heading: IsHeading) -> tuple[list[Any], list[pa.ChunkedArray]]:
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
    if len(filled) != 1:
        raise InputError(
            f"{path} has {len(filled)} sheets with data ({', '.join(filled)}); save the table alone"
        )
    (rows,) = filled.values()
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


def _from_text(path: Path, is_heading: IsHeading) -> tuple[list[str], list[pa.ChunkedArray], str]:
    with _open(path) as file:
        data = (
            file.read(limits.FILE_BYTES + 1)
            if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip")
            else file.read()
        )
    limits.require(len(data), limits.FILE_BYTES, f"bytes in {path}, unpacked")
    lines = list(
        itertools.islice(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace"), _SAMPLE_LINES)
    )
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

    ragged = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f' \t\x1a"{delimiter}'):
            ragged.append(row)
        return "skip"

    numbered = [str(k) for k in range(width)]
    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(column_names=numbered, skip_rows=header + 1, block_size=16 << 20),
        pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_ragged),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
    )
    if ragged:
        row = ragged[0]
        raise InputError(
            f"{path}: the row {row.text[:60]!r} has {row.actual_columns} cells, but the table has {width} columns"
        )
    return names, table.columns, delimiter


def _header_row(rows: Sequence[Sequence[str]], is_heading: IsHeading) -> int:
    """The first of the fullest rows that name a column. Failing that, the first row that is about full."""
    filled = [[normalised(cell) for cell in row if cell.strip()] for row in rows]
    named = [k for k, row in enumerate(filled) if any(map(is_heading, row))]
    width = max(map(len, filled))
    if named and len(filled[best := max(named, key=lambda k: len(filled[k]))]) >= width - 1:
        return next(k for k in named if len(filled[k]) >= min(len(filled[best]), max(2, width - 1)))
    return next(k for k, row in enumerate(filled) if len(row) >= max(min(width, 2), width - 1))
