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
    return (
        file if encoding == "utf-8" else pa.transcoding_input_stream(pa.input_stream(file), encoding, "utf-8")
    )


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

    def batches(wanted: Sequence[int], numeric: set[int], decimal: str | None) -> Iterator[Batch]:
        parser = _Parser(path, len(headings), delimiter, block_bytes, wanted, findings)
        row = header + 2
        for piece in _pieces(path, encoding, header + 1, PIECE_BYTES):
            table, skipped = parser.parse(piece, numeric, decimal, row)
            count = len(table) + len(skipped)
            yield table.columns, np.delete(np.arange(row, row + count), skipped)
            row += count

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


class _Parser:
    def __init__(
        self,
        path: Path,
        width: int,
        delimiter: str,
        block_bytes: int,
        wanted: Sequence[int],
        findings: Findings,
    ) -> None:
        self._path = path
        self._names = [str(k) for k in range(width)]
        self._delimiter = delimiter
        self._block_bytes = block_bytes
        self._wanted = wanted
        self._findings = findings

    def parse(
        self, piece: pa.Buffer, numeric: set[int], decimal: str | None, first_row: int
    ) -> tuple[pa.Table, list[int]]:
        """The table, and which of the piece's lines are not in it. Only a piece that is not plain is read as text."""
        number = pa.float64() if decimal else pa.int64()
        kinds = [number if k in numeric else _REPEATED_TEXT for k in self._wanted]
        if numeric:
            with contextlib.suppress(pa.ArrowInvalid):
                return self._read(piece, kinds, decimal or "."), []
        ragged: list[Any] = []

        def skip(row: Any) -> str:
            ragged.append(row)
            return "skip"

        table = self._read(piece, [pa.string()] * len(kinds), ".", skip)
        for row in ragged:
            text = row.text.strip(f' \t\x1a"{self._delimiter}')
            if text and not text[0].isdigit() and row.actual_columns == 1 and self._findings.allows_remarks:
                self._findings.count(f"{self._path}: lines of text are left out", repr(text[:40]))
            elif text:
                self._findings.refuse(
                    f"{self._path} has {len(self._names)} columns, but not in every row",
                    [f"row {first_row + row.number - 1} has {row.actual_columns} cells ({text[:40]!r})"],
                )
        return table, [row.number - 1 for row in ragged]

    def _read(
        self, piece: pa.Buffer, kinds: list[pa.DataType], decimal: str, on_ragged: Any = None
    ) -> pa.Table:
        wanted = [self._names[k] for k in self._wanted]
        return pyarrow.csv.read_csv(
            pa.BufferReader(piece),
            # Threads would not know the number of a ragged row.
            pyarrow.csv.ReadOptions(
                column_names=self._names, block_size=self._block_bytes, use_threads=not on_ragged
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter, ignore_empty_lines=False, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(wanted, kinds, strict=True)),
                include_columns=wanted,
                null_values=["", "NA", "NULL", "NaN"],
                decimal_point=decimal,
            ),
        )
