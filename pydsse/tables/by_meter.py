"""Sorts the rows of a long table by meter as its batches come, and holds each reading once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pydsse import limits
from pydsse.metering.channels import normalised
from pydsse.tables.cells import coded

METERS_TOGETHER = 64  # that share their arrays, and so free them together
_ARROW_COUNTS = 4096  # up to this many different numbers, Arrow sorts by counting
_SLAB_BYTES = 1 << 22
_RELEASE_BYTES = 1 << 27


def pooled(shape: tuple[int, ...], kind: type) -> np.ndarray:
    """An empty array in Arrow's memory. Unlike NumPy's, that can go back to the system in any order."""
    size = math.prod(shape)
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(kind).itemsize), kind, size).reshape(shape)


class Releaser:
    """Hands freed memory back now and then, so that a table and its next form are never both whole."""

    def __init__(self) -> None:
        self._freed = 0

    def freed(self, size_bytes: int) -> None:
        self._freed += size_bytes
        if self._freed > _RELEASE_BYTES:
            self._freed = 0
            pa.default_memory_pool().release_unused()


class _Slabs:
    """Gives out arrays from a few large ones. Many small ones would share their pages with other meters'."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._given = 0

    def empty(self, shape: tuple[int, ...], kind: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(kind).itemsize
        aligned = -(-size // 8) * 8
        if aligned > len(self._free):
            self._free = pooled((max(aligned, min(8 * self._given, _SLAB_BYTES)),), np.uint8)
        array, self._free = self._free[:size], self._free[aligned:]
        self._given += aligned
        return array.view(kind).reshape(shape)


class Sorting(NamedTuple):
    """A batch's rows by their keys."""

    cells: list[tuple[str | None, ...]]  # of each key, in the order that they first occur
    rows: list[np.ndarray]


def sorting(keys: Sequence[pa.ChunkedArray]) -> Sorting:
    codes, count = coded(keys)
    # Both sort such codes in linear time, and Arrow is the faster where it does.
    if count <= _ARROW_COUNTS:
        order = pc.array_sort_indices(pa.array(codes)).to_numpy().view(np.int64)
    else:
        order = np.argsort(codes.astype(np.min_scalar_type(count)), kind="stable")
    bounds = np.searchsorted(codes, np.arange(count + 1, dtype=codes.dtype), sorter=order).tolist()
    rows = [order[first:stop] for first, stop in itertools.pairwise(bounds) if stop > first]
    rows.sort(key=lambda own: own[0])
    first = np.array([own[0] for own in rows])
    cells = zip(*(column.take(first).cast(pa.string()).to_pylist() for column in keys), strict=True)
    return Sorting(list(cells), rows)


class ByMeter:
    def __init__(self) -> None:
        self.keys: dict[
            tuple[str, ...], int
        ] = {}  # the normalised cells of the key columns, as they first occur
        self._written: dict[tuple[str | None, ...], int] = {}
        self._pieces: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._slabs: dict[int, _Slabs] = defaultdict(_Slabs)
        self._bytes = 0

    def add(
        self, by_key: Sorting | None, stamps: np.ndarray, first_stamp: int, values: Sequence[np.ndarray]
    ) -> None:
        """A batch's columns of readings. Its stamps are numbered from `first_stamp` among the table's."""
        self._bytes += len(stamps) * 8 * (1 + len(values))
        limits.require_memory(self._bytes, "keeping these readings", "split them by time")
        if by_key is None:
            table = np.stack(values, out=pooled((len(values), len(stamps)), np.float64))
            self._pieces[self._number(())].append((stamps + first_stamp, table))
            return
        together: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
        for cells, rows in zip(by_key.cells, by_key.rows, strict=True):
            meter = self._number(cells)
            group = together[meter // METERS_TOGETHER]
            group[meter] = np.union1d(group[meter], rows) if meter in group else rows  # spelt in two ways
        for number, group in together.items():
            slabs = self._slabs[number]
            rows = np.concatenate([*group.values()])
            own_stamps = stamps.take(rows, out=slabs.empty(rows.shape, np.int32), mode="clip")
            own_stamps += first_stamp
            own_values = slabs.empty((len(values), len(rows)), np.float64)
            for column, own in zip(values, own_values, strict=True):
                column.take(rows, out=own, mode="clip")
            bounds = itertools.accumulate(map(len, group.values()), initial=0)
            for meter, (first, stop) in zip(group, itertools.pairwise(bounds), strict=True):
                self._pieces[meter].append((own_stamps[first:stop], own_values[:, first:stop]))

    def _number(self, written: tuple[str | None, ...]) -> int:
        if written not in self._written:
            key = tuple(normalised(cell or "") for cell in written)
            self._written[written] = self.keys.setdefault(key, len(self.keys))
            limits.require(len(self.keys), limits.CHANNELS, "meters")
        return self._written[written]

    def drained(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each key, the codes of its stamps and its (rows, columns) readings, in the file's order."""
        self._slabs.clear()
        releaser = Releaser()
        for meter in range(len(self.keys)):
            stamps, pieces = zip(*self._pieces.pop(meter), strict=True)
            codes, values = np.concatenate(stamps), pieces[0]
            if len(pieces) > 1:
                values = np.concatenate(pieces, axis=1, out=pooled((len(values), len(codes)), np.float64))
            releaser.freed(values.nbytes)
            yield codes, values.T
