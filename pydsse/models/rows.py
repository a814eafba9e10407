"""The recent rows of all files, as they were written.

Much of what a row means shows only beside other rows: its interval, a register's difference, the sum of a load's
meters, the step that it falls in. So the rows are kept, and read together as `estimate` would read their files.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pydsse.estimator.prior import zone_name, zone_named
from pydsse.metering.readings import Readings
from pydsse.tables.blocks import Block, with_mean_volts
from pydsse.tables.cells import stem_of
from pydsse.tables.findings import Findings
from pydsse.tables.names.naming import Namer
from pydsse.tables.names.streams import Stream
from pydsse.tables.reader import common_zone, on_steps
from pydsse.tables.timing.joining import joined
from pydsse.tables.timing.zones import as_index

SAME = 1e-9  # relative; two files may give one reading in two units


@dataclass(frozen=True)
class News:
    start: int | None = None  # the first stamp with a new or another reading, in microseconds
    replaced: int = 0  # readings that had another value


@dataclass(frozen=True)
class Rows:
    blocks: Sequence[Block] = ()

    def news_in(self, blocks: Sequence[Block]) -> News:
        """Raises InputError if only some stamps have a time zone."""
        common_zone([*self.blocks, *blocks])
        places = {each.identity: (block, k) for block in self.blocks for k, each in enumerate(block.streams)}
        starts = []
        replaced = 0
        for block in blocks:
            for stream, column in zip(block.streams, block.values.T, strict=True):
                known = np.full(len(column), np.nan)
                if stream.identity in places:
                    old, k = places[stream.identity]
                    rows = np.searchsorted(old.time, block.time).clip(max=len(old.time) - 1)
                    values = old.values[rows, k] * old.streams[k].scale / stream.scale
                    known = np.where(old.time[rows] == block.time, values, np.nan)
                differs = ~np.isnan(column) & ~(np.abs(known - column) <= SAME * np.abs(column))
                starts += block.time[differs][:1].tolist()
                replaced += int((differs & ~np.isnan(known)).sum())
        return News(min(starts, default=None), replaced)

    def added(self, blocks: Sequence[Block]) -> "Rows":
        """A later block's reading replaces an earlier one's. Raises InputError if they cannot go with these."""
        every = [*self.blocks, *blocks]
        findings = Findings()
        whole = joined(
            [replace(block, label=_family(block.label)) for block in reversed(every)], "first", findings
        )
        findings.raise_problems()
        clock: dict[str, Any] = {"zone": every[0].zone, "local": every[0].local}
        return Rows([_own(replace(block, label=block.label.split(", ")[0], **clock)) for block in whole])

    def after(self, time: pd.Timestamp) -> "Rows":
        cuts = [int(np.searchsorted(block.time, microseconds(time), "right")) for block in self.blocks]
        kept = [
            _own(block, cut) for block, cut in zip(self.blocks, cuts, strict=True) if cut < len(block.time)
        ]
        return Rows(kept)

    def around(self, blocks: Sequence[Block], before: int) -> "Rows":
        """Those that share a place with these blocks, from `before` rows ahead of their first stamp."""
        places = {stream.place for block in blocks for stream in block.streams}
        start = min(block.time[0] for block in blocks)
        return Rows(
            [
                _own(block, max(int(np.searchsorted(block.time, start)) - before, 0))
                for block in self.blocks
                if any(stream.place in places for stream in block.streams)
            ]
        )

    def readings(self, namer: Namer) -> Readings | None:
        """None while there are only rows whose meaning the next will show. Raises and warns as read_readings does."""
        blocks = [_without_lone_energies(block) for block in self.blocks]
        blocks = [block for block in blocks if block.streams]
        return on_steps(blocks, namer, Findings()) if blocks else None

    def as_record(self) -> dict[str, Any]:
        return {
            str(k): vars(block) | {side: _name_of(block, side) for side in ("zone", "local")}
            for k, block in enumerate(self.blocks)
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Rows":
        blocks = []
        for each in record.values():
            stored: list[Any] = [Stream(*fields) for fields in each["streams"]]  # with lists for tuples
            streams = [stream._replace(sigma=stream.sigma and tuple(stream.sigma)) for stream in stored]
            zones = {side: zone_named(each[side]) if each[side] else None for side in ("zone", "local")}
            blocks.append(Block(**each | zones | {"streams": streams}))
        return cls(blocks)


def microseconds(time: pd.Timestamp) -> int:
    return time.value // 1000


def _name_of(block: Block, side: str) -> str:
    return zone_name(as_index(block.time[:1], getattr(block, side)))


def _family(label: str) -> str:
    """The same for the files of one export, which the reader judges together."""
    return re.sub(r"\d[\d\W_t]*|,", "*", stem_of(Path(label), "readings"))


def _own(block: Block, first: int = 0) -> Block:
    """From a row on, in arrays that hold on to no larger ones."""
    return replace(
        block,
        time=block.time[first:].copy(),
        values=np.array(block.values[first:], order="F"),
        lengths=None if block.lengths is None else block.lengths[first:].copy(),
    )


def _without_lone_energies(block: Block) -> Block:
    """A meter's first energy waits for its second, which shows the interval or the register's difference."""
    streams = with_mean_volts(block.streams, block.values)
    counts = np.count_nonzero(~np.isnan(block.values), axis=0).tolist()
    lone = {
        (stream.place, stream.meter)
        for stream, count in zip(streams, counts, strict=True)
        if stream.is_energy and count == 1
        if stream.energy == "total" or not (stream.known_interval or block.lengths is not None)
    }
    if not lone:
        return replace(block, streams=streams)
    kept = [
        k for k, stream in enumerate(streams) if counts[k] > 1 or (stream.place, stream.meter) not in lone
    ]
    return replace(block, streams=[streams[k] for k in kept], values=block.values[:, kept])
