"""Reads a user's table, as people really save it, into named columns of cells."""

import csv
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, reduce
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pydsse import limits
from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.tables.findings import Findings, option
from pydsse.tables.formats import delimited, green_button, nem12
from pydsse.tables.formats.sheets import FLOAT, NameTest, Sheet, from_frame, from_parquet, is_text
from pydsse.tables.formats.workbooks import from_workbook
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout
from pydsse.tables.names.headings import meaning
from pydsse.tables.names.places import KEPT

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
_BLANKS = ["", "-", "--", "---", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "\\n"]
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    csv.Error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    ParseError,
    pa.ArrowException,
)


@dataclass(frozen=True)
class Cells:
    """Some rows of a table."""

    label: str  # for messages
    columns: dict[str, pa.ChunkedArray]  # by normalised name; text is trimmed, and a blank cell is null
    rows: np.ndarray  # their numbers in the file

    def text(self, name: str) -> pa.ChunkedArray:
        return self.columns[name].cast(pa.string())

    def taken(self, rows: np.ndarray, names: Sequence[str] = ()) -> "Cells":
        """Some rows, by position, of the named columns or else of all."""
        columns = {name: self.columns[name].take(rows) for name in names or self.columns}
        return Cells(self.label, columns, self.rows[rows])

    @staticmethod
    def joined(parts: Sequence["Cells"]) -> "Cells":
        columns = {name: _joined([part.columns[name] for part in parts]) for name in parts[0].columns}
        return Cells(parts[0].label, columns, np.concatenate([part.rows for part in parts]))


def _joined(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    plain = [part.cast(part.type.value_type) if pa.types.is_dictionary(part.type) else part for part in parts]
    return pa.chunked_array([chunk for part in plain for chunk in part.chunks], plain[0].type)


class Table:
    """A table that is open for reading. Its names are normalised."""

    def __init__(self, label: str, stem: str, sheet: Sheet) -> None:
        limits.require(len(sheet.headings), limits.CHANNELS, f"columns in {label}")
        self.label = label
        self.stem = stem
        self.sheet = sheet
        self._position: dict[str, int] = {}
        for k, name in enumerate(_names(tuple(map(str, sheet.headings)))):
            if not name and not any(cell.strip() for cell in sheet.sample(k)):
                continue
            name = name or ("index" if k == 0 else f"column {k + 1}")
            if self._position.setdefault(name, k) != k:
                raise InputError(f"{label} has two columns named {name}")
        self.names = list(self._position)
        if not self.names:
            raise InputError(f"{label} is empty")
        self._second_header: dict[str, str] = {}

    def sample(self, name: str) -> list[str]:
        """The column's first cells that are not blank, normalised."""
        cells = self.sheet.sample(self._position[name])[bool(self._second_header) :]
        return [cell for cell in map(normalised, cells) if cell not in _BLANKS and cell != name]

    def holds_timestamps(self, name: str) -> bool:
        return bool(self.sheet.kinds) and pa.types.is_timestamp(self.sheet.kinds[self._position[name]])

    def take_units(self, times: Sequence[str]) -> dict[str, str]:
        """The cells of a row of units under the header, which is then no longer part of the table."""

        def first(name: str) -> str:
            return normalised(next(iter(self.sheet.sample(self._position[name])), ""))

        if not any(re.search(r"\d", first(name)) for name in times):
            row = {name: first(name) for name in self.names}
            if any(meaning(cell).unit for cell in row.values()):
                self._second_header = row
        return self._second_header

    def batches(
        self, names: Sequence[str], numeric: Sequence[str] = (), decimal: str | None = "."
    ) -> Iterator[Cells]:
        """Without empty rows and repeated headers. `numeric` columns may come as numbers, or else as text.

        With no `decimal` mark, only whole numbers do.
        """
        positions = [self._position[name] for name in names]
        with _refusing_damage(self.label, self.stem):
            for columns, rows in self.sheet.batches(positions, {self._position[n] for n in numeric}, decimal):
                tidy = {name: _tidied(column) for name, column in zip(names, columns, strict=True)}
                cells = self._without_headers(Cells(self.label, tidy, rows))
                if all(column.null_count for column in cells.columns.values()):
                    filled = reduce(pc.or_, (column.is_valid() for column in cells.columns.values()))
                    cells = cells.taken(np.flatnonzero(filled))
                if len(cells.rows):
                    yield cells

    def _without_headers(self, cells: Cells) -> Cells:
        """Files that were joined end to end repeat theirs. One with other columns stays, and is refused."""
        kinds = (column.type for column in cells.columns.values())
        if not all(is_text(kind) or pa.types.is_dictionary(kind) for kind in kinds):
            return cells
        for header in filter(None, ({name: name for name in self.names}, self._second_header)):
            named = max(cells.columns, key=lambda name: header[name] not in _BLANKS)
            codes, first = distinct([cells.columns[named]])
            texts = cells.columns[named].take(first).to_pylist()
            is_header = np.array([_is_same(text, header[named]) for text in texts], bool)[codes]
            for row in np.flatnonzero(is_header):
                is_header[row] = all(
                    _is_same(each[row].as_py(), header[n]) for n, each in cells.columns.items()
                )
            if is_header.any():
                cells = cells.taken(np.flatnonzero(~is_header))
        return cells


@lru_cache(KEPT)
def _names(headings: tuple[str, ...]) -> list[str]:
    return list(map(normalised, headings))


def _is_same(cell: str | None, heading: str) -> bool:
    return heading in _BLANKS if cell is None else normalised(cell).lstrip("\ufeff") == heading


def coded(columns: Sequence[pa.ChunkedArray]) -> tuple[np.ndarray, int]:
    """A code for each row, equal where all the columns are, and a bound on the codes."""
    codes, count = _codes(columns[0])
    for column in columns[1:]:
        more, kinds = _codes(column)
        codes, count = _codes(pa.chunked_array([codes.astype(np.int64) * kinds + more]))
    return codes, count


def distinct(columns: Sequence[pa.ChunkedArray]) -> tuple[np.ndarray, np.ndarray]:
    """As `coded`, with no code unused, and the first row that has each."""
    codes, count = coded(columns)
    first = np.full(count, -1, np.int32)
    first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1, dtype=np.int32)
    if (used := first >= 0).all():
        return codes, first
    return (np.cumsum(used, dtype=np.int32) - 1).take(codes), first[used]


def _codes(column: pa.ChunkedArray) -> tuple[np.ndarray, int]:
    whole = column.dictionary_encode().combine_chunks()
    count = len(whole.dictionary)
    indices = whole.indices.cast(pa.int32())
    if indices.null_count:
        return indices.fill_null(count).to_numpy(), count + 1
    return indices.to_numpy(), count


def existing_file(source: Source, what: str) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{what} must be a path or a DataFrame, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"there is no {what} file {path}")
    limits.require(path.stat().st_size, limits.FILE_BYTES, f"bytes in {path}")
    return path


def stem_of(source: Source, what: str) -> str:
    """The name by which options and the sensors file refer to a table."""
    if not isinstance(source, str | os.PathLike):
        return what
    return re.sub(
        r"(\.(csv|tsv|txt|xml|parquet|pq|xlsx|xlsm|gz|bz2|xz|zip))+$", "", normalised(Path(source).name)
    )


def open_table(source: Source, what: str, is_heading: NameTest, layout: Layout, findings: Findings) -> Table:
    """`is_heading` recognises a column's name, which tells the header from a title above it."""
    stem = stem_of(source, what)
    if isinstance(source, pd.DataFrame):
        with _refusing_damage(f"the {what} table", stem):
            return Table(f"the {what} table", stem, from_frame(source))
    path = existing_file(source, what)
    encodings = layout.by_name["encoding"]
    encoding = encodings.get(stem) or (encodings.get("") if what == "readings" else None) or "utf-8"
    with _refusing_damage(str(path), stem):
        return Table(str(path), stem, _sheet(path, encoding, is_heading, layout, findings))


def _sheet(path: Path, encoding: str, is_heading: NameTest, layout: Layout, findings: Findings) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise InputError(f"{path} is in a format that pydsse does not read; save it as xlsx or CSV")
    if suffix in (".parquet", ".pq"):
        return from_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return from_workbook(path, is_heading, layout.decimal)
    if green_button.is_xml(path):
        return green_button.from_xml(path, findings)
    lines = delimited.first_lines(path, encoding)
    if nem12.is_nem12(lines):
        return nem12.from_nem12(path, encoding, findings)
    return delimited.from_text(path, encoding, lines, is_heading, findings)


def read_cells(source: Source, what: str, is_heading: NameTest, layout: Layout = DEFAULT_LAYOUT) -> Cells:
    """The whole of a small table. Raises InputError if it cannot be read."""
    findings = Findings(allows_remarks=False)
    table = open_table(source, what, is_heading, layout, findings)
    parts = list(table.batches(table.names))
    findings.raise_problems()
    findings.give_notes()
    if not parts:
        return Cells(
            table.label, dict.fromkeys(table.names, pa.chunked_array([], pa.string())), np.zeros(0, int)
        )
    cells = Cells.joined(parts)
    return Cells(table.label, {name: cells.text(name) for name in table.names}, cells.rows)


@contextmanager
def _refusing_damage(label: str, stem: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        message = f"{label} cannot be read: {' '.join(str(error).split())[:200]}"
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            examples = " or ".join(option("--encoding", stem, name) for name in ("cp1252", "utf-16"))
            message += f"; save it as UTF-8, or name its encoding, as in {examples}"
        raise InputError(message) from None


def _tidied(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type == FLOAT:
        return column
    if pa.types.is_dictionary(column.type):
        whole = column.combine_chunks()
        entries = _tidied(pa.chunked_array([whole.dictionary])).combine_chunks()
        if entries.equals(whole.dictionary):
            return pa.chunked_array([whole])
        return pa.chunked_array([entries.dictionary_encode().take(whole.indices)])
    if not is_text(column.type):
        return column
    column = pc.utf8_trim_whitespace(
        column.cast(pa.string()) if pa.types.is_string_view(column.type) else column
    )
    if not len(column) or (pc.min(pc.binary_length(column)).as_py() or 0) > max(map(len, _BLANKS)):
        return column
    return pc.if_else(pc.is_in(pc.ascii_lower(column), pa.array(_BLANKS)), None, column)
