"""Reads a user's table, as people really save it, into named columns of cells."""

import csv
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pydsse import limits
from pydsse.errors import InputError
from pydsse.metering.channels import normalised
from pydsse.tables.formats import NameTest, from_frame, from_parquet, from_text, from_workbook
from pydsse.tables.numbers import NotANumberError, to_floats

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
_BLANKS = pa.array(["", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "\\n"])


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


def distinct(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """For a column without blanks: each row's index into the texts that occur, and those texts."""
    coded = column.dictionary_encode().combine_chunks()
    index, used = pd.factorize(coded.indices.to_numpy())
    return index, coded.dictionary.take(used).cast(pa.string()).to_pylist()


def existing_file(source: Source, what: str) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{what} must be a path or a DataFrame, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"there is no {what} file {path}")
    limits.require(path.stat().st_size, limits.FILE_BYTES, f"bytes in {path}")
    return path


def read_cells(
    source: Source,
    what: str,
    is_heading: NameTest,
    decimal: str | None = None,
    is_number: NameTest = lambda name: False,
) -> Cells:
    """`is_heading` recognises a column's name, which tells the header from a title above it.

    `is_number` marks the columns whose text is not needed if all of it is plain numbers.
    """
    if isinstance(source, pd.DataFrame):
        try:
            return _cells(f"the {what} table", what, *from_frame(source), decimal)
        except pa.ArrowException as error:
            raise InputError(f"the {what} table cannot be read: {error}") from None
    path = existing_file(source, what)
    stem = re.sub(r"(\.(csv|tsv|txt|parquet|pq|xlsx|gz|bz2|xz|zip))+$", "", path.name.lower())
    if path.suffix.lower() in (".xls", ".ods"):
        raise InputError(f"{path} is in a format that pydsse does not read; save it as xlsx or CSV")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _cells(str(path), stem, *from_parquet(path), decimal)
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _cells(str(path), stem, *from_workbook(path, is_heading), decimal)
        names, columns, delimiter = from_text(path, is_heading, is_number if decimal != "," else None)
        return _cells(str(path), stem, names, columns, decimal, delimiter == ";")
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        csv.Error,
        zlib.error,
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
        whole = column.combine_chunks()
        return pa.chunked_array(
            _tidied(pa.chunked_array(whole.dictionary))
            .combine_chunks()
            .dictionary_encode()
            .take(whole.indices)
        )
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    column = pc.utf8_trim_whitespace(column)
    if not len(column) or (pc.min(pc.binary_length(column)).as_py() or 0) > 4:
        return column
    return pc.if_else(pc.is_in(pc.ascii_lower(column), _BLANKS), None, column)
