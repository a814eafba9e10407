"""Arrays whose memory goes back to the system, so that a large table and its next form are never both whole."""

import math
import mmap
import sys
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

_Item = TypeVar("_Item")
_SMALL_BYTES = 1 << 16
# Linux lends many pages at once faster than one by one.
_FLAGS = {"flags": mmap.MAP_PRIVATE | mmap.MAP_POPULATE} if sys.platform == "linux" else {}


def mapped(shape: tuple[int, ...], kind: type) -> np.ndarray:
    """An empty array in pages of its own. The allocator would keep those of many middling arrays once they are freed."""
    size_bytes = math.prod(shape) * np.dtype(kind).itemsize
    if size_bytes < _SMALL_BYTES:
        return np.empty(shape, kind)
    return np.frombuffer(mmap.mmap(-1, size_bytes, **_FLAGS), kind).reshape(shape)


def drained(items: list[_Item]) -> Iterator[_Item]:
    """Empties the list from its start, so that each item is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()
