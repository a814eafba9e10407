"""The hour that comes twice when clocks go back, where it is spread over several files.

Within a file the order of the rows tells the two apart. A file that has the hour only once is read as the first.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pydsse.models.rows import Rows
from pydsse.tables.blocks import Block
from pydsse.tables.timing.zones import as_index


def in_their_hour(files: Sequence[Sequence[Block]], rows: Rows) -> list[Block]:
    """The blocks of files with local stamps, in order. One that contradicts only the first hour is of the second."""
    placed: list[Block] = []
    for blocks in files:
        later = [_second(block) for block in blocks]
        if any(moved is not block for moved, block in zip(later, blocks, strict=True)):
            if rows.news_in(blocks).replaced and not rows.news_in(later).replaced:
                blocks = later
            rows = rows.added(blocks)
        placed += blocks
    return placed


def _second(block: Block) -> Block:
    """The block itself, unless it has stamps of the first hour and none of the second."""
    stamps = as_index(block.time, block.zone)
    wall = stamps.tz_localize(None)
    first, second = (
        wall.tz_localize(stamps.tz, ambiguous=np.full(len(wall), is_summer)).asi8
        for is_summer in (True, False)
    )
    is_once = (first != second).any() and (first == block.time).all()
    return replace(block, time=second) if is_once else block
