"""A table through time as a folder of Parquet files, which others read while it grows and is revised.

Each file holds the rows from the time in its name up to the next file's, within one day. A file is only ever
replaced whole, under its own name, so no reader sees a row twice or a file in part.
"""

import bisect
import itertools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from pydsse.models.rows import microseconds
from pydsse.storage.manifests import refusing_damage

PART_ROWS = 250_000  # beyond which a day goes on in another file, so that an update writes little
_MOST_GROUPS = 64  # of rows in a file, which are then merged
_DAY = 86_400_000_000
_NAME = re.compile(r"\d{4}-\d\d-\d\d(T\d{6}(\.\d{6})?)?\.parquet")
Replacing = Callable[[Path], AbstractContextManager[Path]]


class Parts:
    """`replacing` gives a path to write to, and then puts that file in the place of its argument."""

    def __init__(self, folder: Path, replacing: Replacing) -> None:
        self._folder = folder
        self._replacing = replacing
        self.writes = 0

    def whole(self) -> pa.Table:
        return pa.concat_tables([self._read(self._path(start)) for start in self._starts()])

    def put(self, start: pd.Timestamp, end: pd.Timestamp, table: pa.Table | None) -> None:
        """In place of the rows from `start` to `end`. The table is in order of time, and may be empty."""
        self._folder.mkdir(exist_ok=True)
        first, last = microseconds(start), microseconds(end)
        table = None if table is None else _plain(table)
        time = np.zeros(0, int) if table is None else _times(table)
        existing = self._starts()
        starts = sorted({*existing, *self._further(existing, time)})
        if not starts and table is not None:  # so that the folder can be read
            starts = [first // _DAY * _DAY]
        for k in range(max(bisect.bisect(starts, first) - 1, 0), bisect.bisect(starts, last)):
            low, high = np.searchsorted(time, [*starts, last + 1][k : k + 2])
            new = None if table is None else table.slice(low, high - low)
            self._put_part(self._path(starts[k]), first, last, new)

    def _further(self, starts: list[int], time: np.ndarray) -> list[int]:
        """The starts of the files that rows at these times need: a day's first, and one after each that is full."""
        further = []
        for day in (np.unique(time // _DAY) * _DAY).tolist():
            own = time[slice(*np.searchsorted(time, [day, day + _DAY]))]
            further.append(day)
            rows = 0
            if of_day := starts[bisect.bisect_left(starts, day) : bisect.bisect_left(starts, day + _DAY)]:
                held = _times(self._read(self._path(of_day[-1]), ["time"]))
                rows = len(held)
                own = own[own > held.max(initial=of_day[-1])]
                if any(start <= time[time >= day][0] for start in of_day):
                    further.pop()
            for step, count in zip(
                *(each.tolist() for each in np.unique(own, return_counts=True)), strict=True
            ):
                if rows >= PART_ROWS:
                    further.append(step)
                    rows = 0
                rows += count
        return further

    def _put_part(self, path: Path, first: int, last: int, new: pa.Table | None) -> None:
        pieces = [] if new is None else [new]
        if path.exists():
            old = self._read(path)
            low, high = np.searchsorted(_times(old), [first, last + 1])
            if low == high and not new:
                return
            pieces = [old.slice(0, low), *(each.cast(old.schema) for each in pieces), old.slice(high)]
        table = pa.concat_tables(pieces).combine_chunks()
        self.writes += 1
        with self._replacing(path) as partial:
            _write(table, _group_starts(path, len(table)), partial)

    def _read(self, path: Path, columns: list[str] | None = None) -> pa.Table:
        with path.open("rb") as file, refusing_damage(path):
            return pyarrow.parquet.ParquetFile(file).read(columns, use_threads=False)

    def _starts(self) -> list[int]:
        stems = [path.stem for path in self._folder.glob("*.parquet") if _NAME.fullmatch(path.name)]
        stamps = [re.sub(r"T(\d\d)(\d\d)", r"T\1:\2:", stem) for stem in stems]
        return sorted(np.array(stamps, "M8[us]").astype(np.int64).tolist())

    def _path(self, start: int) -> Path:
        stamp = (
            str(np.datetime64(start, "us")).replace(":", "").removesuffix(".000000").removesuffix("T000000")
        )
        return self._folder / f"{stamp}.parquet"


def _group_starts(path: Path, rows: int) -> list[int]:
    """The file's row groups, and one for further rows.

    DuckDB opens a file once for its footer and again for its rows, so those should stay where they were.
    """
    footer = pyarrow.parquet.read_metadata(path) if path.exists() else None
    if footer is None or footer.num_row_groups >= _MOST_GROUPS:
        return [0]
    ends = itertools.accumulate(footer.row_group(k).num_rows for k in range(footer.num_row_groups))
    return [0, *(end for end in ends if 0 < end < rows)]


def _write(table: pa.Table, group_starts: list[int], path: Path) -> None:
    """Measured doubles hardly compress, and without that a revision keeps their places too."""
    figures = {field.name for field in table.schema if pa.types.is_floating(field.type)}
    options = {
        "use_dictionary": [name for name in table.column_names if name not in figures],
        "compression": {name: "none" if name in figures else "snappy" for name in table.column_names},
        "write_statistics": ["time"],
    }
    with pyarrow.parquet.ParquetWriter(path, table.schema, **options) as writer:
        for first, stop in itertools.pairwise([*group_starts, len(table)]):
            writer.write_table(table.slice(first, stop - first))


def _times(table: pa.Table) -> np.ndarray:
    return table["time"].cast(pa.timestamp("us", table["time"].type.tz)).cast(pa.int64()).to_numpy()


def _plain(table: pa.Table) -> pa.Table:
    """Names as text, so that every file has one schema."""
    fields = [
        each.with_type(pa.string()) if pa.types.is_dictionary(each.type) else each for each in table.schema
    ]
    return table.cast(pa.schema(fields))
