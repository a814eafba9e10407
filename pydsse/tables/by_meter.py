"""Sorts the rows of a long table by meter as its batches come, and holds each reading once."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from pydsse import limits
from pydsse.metering.channels import normalised
from pydsse.tables.cells import distinct

METERS_TOGETHER = 64  # that share their arrays, and so free them together
_RELEASE_BYTES = 1 << 27


def pooled(shape: tuple[int, ...], kind: type) -> np.ndarray:
    """An empty array in Arrow's memory. Unlike NumPy's, that can go back to the system in any order."""
    size = int(np.prod(shape))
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


class ByMeter:
    def __init__(self) -> None:
        self.keys: dict[
            tuple[str, ...], int
        ] = {}  # the normalised cells of the key columns, as they first occur
        self._written: dict[tuple[str | None, ...], int] = {}
        self._pieces: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._bytes = 0

    def add(self, keys: Sequence[pa.ChunkedArray], stamps: np.ndarray, values: Sequence[np.ndarray]) -> None:
        """Rows with their keys, if the table has any, the codes of their stamps, and columns of readings."""
        self._bytes += len(stamps) * 8 * (1 + len(values))
        limits.require_memory(self._bytes, "keeping these readings", "split them by time")
        if not keys:
            table = pooled((len(values), len(stamps)), np.float64)
            self._pieces[self._number(())].append((stamps, np.stack(values, out=table)))
            return
        codes, first = distinct(keys)
        met = np.argsort(first)
        written = zip(
            *(column.take(first[met]).cast(pa.string()).to_pylist() for column in keys), strict=True
        )
        numbers = np.empty(len(first), np.int64)
        numbers[met] = [self._number(cells) for cells in written]
        # NumPy sorts 16-bit numbers by their digits, in linear time.
        meters = numbers.astype(np.min_scalar_type(len(self.keys))).take(codes)
        order = np.argsort(meters, kind="stable")
        bounds = np.searchsorted(
            meters, np.arange(len(self.keys) + 1, dtype=meters.dtype), sorter=order
        ).tolist()
        for low in range(0, len(self.keys), METERS_TOGETHER):
            self._add_sorted(low, bounds[low : low + METERS_TOGETHER + 1], order, stamps, values)

    def _add_sorted(
        self, low: int, bounds: list[int], order: np.ndarray, stamps: np.ndarray, values: Sequence[np.ndarray]
    ) -> None:
        rows = order[bounds[0] : bounds[-1]]
        if not len(rows):
            return
        own_stamps = stamps.take(rows, out=pooled(rows.shape, np.int32), mode="clip")
        own_values = pooled((len(values), len(rows)), np.float64)
        for column, own in zip(values, own_values, strict=True):
            column.take(rows, out=own, mode="clip")
        for meter, (first, stop) in enumerate(itertools.pairwise(bounds), low):
            if stop > first:
                part = slice(first - bounds[0], stop - bounds[0])
                self._pieces[meter].append((own_stamps[part], own_values[:, part]))

    def _number(self, written: tuple[str | None, ...]) -> int:
        if written not in self._written:
            key = tuple(normalised(cell or "") for cell in written)
            self._written[written] = self.keys.setdefault(key, len(self.keys))
            limits.require(len(self.keys), limits.CHANNELS, "meters")
        return self._written[written]

    def drained(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each key, the codes of its stamps and its (rows, columns) readings, in the file's order."""
        releaser = Releaser()
        for meter in range(len(self.keys)):
            stamps, pieces = zip(*self._pieces.pop(meter), strict=True)
            codes, values = np.concatenate(stamps), pieces[0]
            if len(pieces) > 1:
                values = np.concatenate(pieces, axis=1, out=pooled((len(values), len(codes)), np.float64))
            del stamps, pieces
            releaser.freed(values.nbytes)
            yield codes, values.T
