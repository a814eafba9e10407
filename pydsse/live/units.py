"""Refuses readings in a wrong unit, but never a real event, whose few steps can look like one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.models.rows import Rows
from pydsse.tables.blocks import Block
from pydsse.tables.names.naming import Namer
from pydsse.tables.names.streams import Stream
from pydsse.tables.plausibility import MOST, check_plausible

_REMEDY = "A sensors file can rename and scale them"
_VOLTS_APART = 1.35  # times, by which a live voltage can differ from its usual one
_POWERS_APART = 10


def check_new_channels(readings: Readings, known: Sensors | None, namer: Namer) -> None:
    is_new = ~np.isin(readings.sensors.channels.keys, known.channels.keys if known else ()) & (
        readings.counts > 0
    )
    if is_new.any():
        check_plausible(readings if is_new.all() else readings.columns(is_new), namer.layout, _REMEDY)


def check_files(files: Sequence[Sequence[Block]], rows: Rows, namer: Namer) -> None:
    """Only those in which most readings of a quantity are a thousand times off the usual ones of `rows`.

    Powers that are so small may be an outage.
    """
    usual = {stream.identity: size for stream, size in _sizes(rows.blocks)}
    for blocks in files:
        is_off = defaultdict(list)
        for stream, size in _sizes(blocks):
            if size and usual.get(stream.identity):
                ratio = size / usual[stream.identity]
                if stream.quantity == "v":
                    is_off["v"].append(1 / _VOLTS_APART < max(ratio, 1 / ratio) / 1000 < _VOLTS_APART)
                else:
                    is_off[stream.quantity].append(ratio > 1000 / _POWERS_APART)
        if any(np.mean(each) >= MOST for each in is_off.values()) and (alone := Rows(blocks).readings(namer)):
            check_plausible(alone, namer.layout, _REMEDY)


def _sizes(blocks: Sequence[Block]) -> Iterator[tuple[Stream, float]]:
    """The median modulus of each stream's readings, in its channel's unit. 0 if it has none."""
    for block in blocks:
        ordered = np.sort(np.abs(block.values), axis=0)
        middle = np.count_nonzero(~np.isnan(ordered), axis=0, keepdims=True) // 2
        medians = np.nan_to_num(np.take_along_axis(ordered, middle, axis=0)[0]).tolist()
        yield from (
            (stream, size * abs(stream.scale)) for stream, size in zip(block.streams, medians, strict=True)
        )
