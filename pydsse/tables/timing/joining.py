"""Brings each stream's rows together from all tables, in order of time and without repeats."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from pydsse.errors import some_of
from pydsse.tables.blocks import Block
from pydsse.tables.findings import MOST_LISTED, Findings
from pydsse.tables.memory import IN_TURN, drained
from pydsse.tables.timing.zones import as_index

_SAME = 1e-9  # relative; two files may give one reading in two units


def joined(blocks: list[Block], duplicates: str, findings: Findings) -> list[Block]:
    """Empties `blocks`. A stream is then in one block, unless its tables mark their intervals in different ways."""
    channels = [stream.channel for block in blocks for stream in block.streams]
    if len(set(channels)) == len(channels):
        return [_in_order(block, duplicates, findings) for block in drained(blocks)]
    found_in = defaultdict(list)
    for number, block in enumerate(blocks):
        for column, stream in enumerate(block.streams):
            found_in[stream.identity, block.says_start, block.lengths is None].append((number, column))
    groups = defaultdict(list)  # of the streams that are in the same blocks
    for places in found_in.values():
        numbers, columns = zip(*places, strict=True)
        groups[numbers].append(columns)
    waiting = [([blocks[number] for number in numbers], columns) for numbers, columns in groups.items()]
    blocks.clear()
    whole = []
    for own, columns_by_stream in drained(waiting):
        parts = [_columns(*pair) for pair in zip(own, zip(*columns_by_stream, strict=True), strict=True)]
        whole.append(_in_order(_stacked(parts) if len(parts) > 1 else parts[0], duplicates, findings))
    _refuse_overlaps(whole, findings)
    return whole


def _columns(block: Block, columns: tuple[int, ...]) -> Block:
    if columns == tuple(range(len(block.streams))):
        return block
    return replace(block, streams=[block.streams[k] for k in columns], values=block.values[:, columns])


def _stacked(parts: list[Block]) -> Block:
    """In the first part's units."""
    first = parts[0]
    rows = sum(len(part.time) for part in parts)
    scales = [np.array([stream.scale for stream in part.streams]) for part in parts]
    values = [(part.values * (scale / scales[0])).T for part, scale in zip(parts, scales, strict=True)]
    return replace(
        first,
        label=some_of(dict.fromkeys(part.label for part in parts)),
        time=np.concatenate([part.time for part in parts], out=IN_TURN.empty((rows,), np.int64)),
        values=np.concatenate(values, axis=1, out=IN_TURN.empty((len(first.streams), rows), np.float64)).T,
        lengths=None if first.lengths is None else np.concatenate([part.lengths for part in parts]),
    )


def _in_order(block: Block, duplicates: str, findings: Findings) -> Block:
    if (block.time[1:] > block.time[:-1]).all():
        return block
    order = np.argsort(block.time, kind="stable")
    time = block.time.take(order, out=IN_TURN.empty(order.shape, np.int64), mode="clip")
    values = block.values.T.take(
        order, axis=1, out=IN_TURN.empty(block.values.T.shape, np.float64), mode="clip"
    ).T
    is_first = np.append(True, time[1:] > time[:-1])
    if not is_first.all():
        values = _one_a_stamp(block, time, values, np.flatnonzero(is_first), duplicates, findings)
        time, order = time[is_first], order[is_first]
    return replace(
        block, time=time, values=values, lengths=None if block.lengths is None else block.lengths[order]
    )


def _one_a_stamp(
    block: Block, time: np.ndarray, values: np.ndarray, first: np.ndarray, duplicates: str, findings: Findings
) -> np.ndarray:
    if duplicates != "refuse":
        return pd.DataFrame(values).groupby(time).agg(duplicates).to_numpy()
    low, high = np.fmin.reduceat(values, first), np.fmax.reduceat(values, first)
    for row, column in np.argwhere(high - low > _SAME * np.abs(high))[:MOST_LISTED]:
        when = as_index(time[first[row : row + 1]], block.zone)[0]
        findings.refuse(
            f"{block.label} has two different readings for one time",
            [f"{block.streams[column].channel} at {when} ({low[row, column]:g} and {high[row, column]:g})"],
            "if the clocks went back, give --timezone; if two columns hold it, leave one out with --as NAME=ignore; "
            "otherwise choose with --duplicates first, last or mean",
        )
    return low


def _refuse_overlaps(blocks: list[Block], findings: Findings) -> None:
    seen: dict[object, Block] = {}
    for block in blocks:
        for stream in block.streams:
            other = seen.setdefault(stream.identity, block)
            if other is not block and max(block.time[0], other.time[0]) < min(block.time[-1], other.time[-1]):
                problem = f"{other.label} and {block.label} cover the same time, and mark their intervals differently"
                findings.refuse(problem, [stream.channel], "leave one of them out")
