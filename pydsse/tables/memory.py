"""Arrays whose memory goes back to the system, so that a large table and its next form are never both whole."""

import math
import threading
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

_Item = TypeVar("_Item")
_SMALL_BYTES = 1 << 16
_SLAB_BYTES = 1 << 25  # the allocator returns arrays of this size to the system, and keeps smaller ones


class Arena(threading.local):
    """Cuts arrays that will be freed at about the same time from large ones, which cost only the pages written."""

    _free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], kind: type) -> np.ndarray:
        size_bytes = math.prod(shape) * np.dtype(kind).itemsize
        if not _SMALL_BYTES <= size_bytes < _SLAB_BYTES:
            return np.empty(shape, kind)
        if size_bytes > len(self._free):
            self._free = np.empty(_SLAB_BYTES, np.uint8)
        array = self._free[:size_bytes]
        self._free = self._free[size_bytes + -size_bytes % 8 :]
        return array.view(kind).reshape(shape)


IN_TURN = Arena()  # for arrays that are freed in the order that they are made


def drained(items: list[_Item]) -> Iterator[_Item]:
    """Empties the list from its start, so that each item is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()
