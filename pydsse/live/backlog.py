"""Takes many files in the order of their readings, and no more at once than memory should hold."""

from collections.abc import Sequence

import numpy as np

from pydsse.estimator.tracking import KEPT_STEPS
from pydsse.live.inbox import Arrival
from pydsse.tables.blocks import Block

BATCH_BYTES = 1 << 26
_STREAM_BYTES = 256  # of its description
# Files that overlap by more stamps go together, since the later could not reach back so far.
_OVERLAP_STAMPS = KEPT_STEPS // 2


def stamps_of(blocks: Sequence[Block]) -> np.ndarray:
    return np.unique(np.concatenate([block.time for block in blocks]))


def bytes_of(blocks: Sequence[Block]) -> int:
    return sum(block.values.nbytes + _STREAM_BYTES * len(block.streams) for block in blocks)


def first_batch(arrivals: Sequence[Arrival]) -> list[Arrival]:
    """The earliest of files whose stamps are known."""
    batch: list[Arrival] = []
    size = 0
    for arrival in sorted(arrivals, key=lambda each: each.stamps[0]):
        if size >= BATCH_BYTES:
            start = arrival.stamps[0]
            later = [each.stamps[each.stamps >= start] for each in batch if each.stamps[-1] >= start]
            if not later or len(np.unique(np.concatenate(later))) < _OVERLAP_STAMPS:
                break
        batch.append(arrival)
        size += arrival.size
    return batch
