"""CSV and its kin, plain or compressed, read a piece at a time."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import mmap
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pydsse import limits
from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.tables.findings import Findings
from pydsse.tables.formats.sheets import SAMPLE_ROWS, Batch, NameTest, Sheet, header_row

_REPEATED_TEXT = pa.dictionary(pa.int32(), pa.string())
_NULLS = ["", "NA", "NULL", "NaN"]
_LINE_CHARACTERS = 1 << 26
_LINE_END = re.compile(rb"\r\n?|\n")
PIECE_BYTES = 1 << 26


def open_bytes(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not re.search("^__MACOSX|/$", name)]
            if len(members) != 1:
                raise InputError(f"{path} holds {len(members)} files; unpack it")
            return archive.open(members[0])
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(suffix, open)
    return opener(path, "rb")


def _open_utf8(path: Path, encoding: str) -> Any:
    file = open_bytes(path)
    if encoding == "utf-8":
        return file
    return pa.transcoding_input_stream(pa.input_stream(file), encoding, "utf-8")


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(_open_utf8(path, encoding), "utf-8-sig")


def first_lines(path: Path, encoding: str) -> list[str]:
    with open_text(path, encoding) as file:
        lines = list(itertools.islice(iter(lambda: file.readline(_LINE_CHARACTERS), ""), SAMPLE_ROWS))
    if any("\0" in line for line in lines):
        raise UnicodeError(f"it is not {encoding.upper()} text")
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty")
    return lines


def from_text(path: Path, encoding: str, lines: list[str], is_heading: NameTest, findings: Findings) -> Sheet:
    """`lines` are the file's first. Rows of the wrong length are reported to `findings`, and left out."""

    def split(delimiter: str) -> list[list[str]]:
        return [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]

    def merit(delimiter: str) -> tuple[bool, int]:
        rows = splits[delimiter]
        names = [cell for cell in rows[header_row(rows, is_heading)] if cell.strip()]
        return len(names) > 1 and any(is_heading(normalised(name)) for name in names), len(names)

    splits = {mark: split(mark) for mark in ",;\t|" if mark == "," or any(mark in line for line in lines)}
    delimiter = max(splits, key=merit)
    rows = splits[delimiter]
    header = header_row(rows, is_heading)
    headings = rows[header]
    while headings and not headings[-1].strip():
        headings.pop()
    body = [row for row in rows[header + 1 :] if any(cell.strip() for cell in row)]
    headings += [""] * (len(body[0]) - len(headings) if body else 0)
    block_bytes = min(max(1 << 22, 256 * max(map(len, lines))), 1 << 25)

    read = partial(_parsed, width=len(headings), delimiter=delimiter, block_bytes=block_bytes)

    def batches(wanted: Sequence[int], numeric: set[int], decimal: str | None) -> Iterator[Batch]:
        number = pa.float64() if decimal else pa.int64()
        kinds = {k: number if k in numeric else _REPEATED_TEXT for k in wanted}
        first_row = header + 2
        for piece in _pieces(path, encoding, header + 1, PIECE_BYTES):
            ragged: list[Any] = []
            table = None
            with contextlib.suppress(pa.ArrowInvalid):
                table = read(piece, kinds, decimal) if numeric else None
            if table is None:  # only a piece that is not plain is read as text
                table = read(piece, dict.fromkeys(wanted, pa.string()), None, ragged)
            for row in ragged:
                _report(path, row, first_row + row.number - 1, delimiter, findings)
            numbers = first_row + np.arange(len(table) + len(ragged))
            yield table.columns, np.delete(numbers, [row.number - 1 for row in ragged])
            first_row += len(numbers)

    def sample(k: int) -> list[str]:
        return [row[k] if k < len(row) else "" for row in body]

    return Sheet(headings, sample, batches, rows[:header], delimiter)


def _pieces(path: Path, encoding: str, skipped_lines: int, size: int) -> Iterator[pa.Buffer]:
    """Whole lines, up to `size` bytes at a time. Each piece takes the memory of the last."""
    memory = mmap.mmap(-1, size + 1)  # unlike a bytearray, it costs only the part that is used
    kept = total = 0
    with _open_utf8(path, encoding) as file:
        while count := file.readinto(memoryview(memory)[kept:size]):
            total += count
            limits.require(total, limits.FILE_BYTES, f"bytes in {path}, unpacked")
            start = 0
            end = kept + count
            for line_end in itertools.islice(_LINE_END.finditer(memory, 0, end), skipped_lines):
                start = line_end.end()
                skipped_lines -= 1
            stop = max(start, (memory.rfind(b"\n", 0, end) + 1) or (memory.rfind(b"\r", 0, end) + 1))
            if stop > start:
                yield pa.py_buffer(memory)[start:stop]
            kept = end - stop
            limits.require(kept, size - 1, f"bytes in a line of {path}")
            memory.move(0, stop, kept)
    if kept and not skipped_lines:
        memory[kept] = ord("\n")
        yield pa.py_buffer(memory)[: kept + 1]


def _parsed(
    piece: pa.Buffer,
    kinds: dict[int, pa.DataType],
    decimal: str | None,
    ragged: list[Any] | None = None,
    *,
    width: int,
    delimiter: str,
    block_bytes: int,
) -> pa.Table:
    """The columns that `kinds` has. Rows of another length go to `ragged`, or without that raise ArrowInvalid."""

    def skip(row: Any) -> str:
        assert ragged is not None
        ragged.append(row)
        return "skip"

    handler = None if ragged is None else skip
    types = {str(k): kind for k, kind in kinds.items()}
    names = list(map(str, range(width)))
    return pyarrow.csv.read_csv(
        pa.BufferReader(piece),
        # Threads would not know the number of a ragged row.
        pyarrow.csv.ReadOptions(column_names=names, block_size=block_bytes, use_threads=ragged is None),
        pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False, invalid_row_handler=handler),
        pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=_NULLS, decimal_point=decimal or "."
        ),
    )


def _report(path: Path, row: Any, number: int, delimiter: str, findings: Findings) -> None:
    text = row.text.strip(f' \t\x1a"{delimiter}')
    if text and not text[0].isdigit() and row.actual_columns == 1 and findings.allows_remarks:
        findings.count(f"{path}: lines of text are left out", repr(text[:40]))
    elif text:
        place = f"row {number} has {row.actual_columns} cells ({text[:40]!r})"
        findings.refuse(f"{path} has {row.expected_columns} columns, but not in every row", [place])
