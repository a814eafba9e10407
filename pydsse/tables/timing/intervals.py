"""Works out which interval each reading is the mean of, and turns energy into mean power."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pydsse.errors import InputError
from pydsse.metering.channels import Channels
from pydsse.metering.sensors import Sensors
from pydsse.tables.blocks import Block
from pydsse.tables.findings import Findings
from pydsse.tables.names.settings import Settings
from pydsse.tables.names.streams import Stream
from pydsse.tables.timing.registers import differences
from pydsse.tables.timing.row_spacing import Intervals, own_intervals, stated_intervals
from pydsse.tables.timing.spacing import (
    HOUR,
    MINUTE,
    ends_within,
    in_words,
    means_over,
    runs_of,
    usual_spacing,
)


@dataclass(frozen=True)
class Track:
    """Streams with the same stamps, and one interval. One without streams only marks rows that were blank."""

    streams: list[Stream]
    time: np.ndarray  # rising, in microseconds; the end of a mean's interval
    values: np.ndarray  # (rows, streams)
    scale: np.ndarray  # to each channel's unit, with energy as kW
    interval: int  # 0 for snapshots
    spacing: int  # the interval, or the snapshots' usual spacing; 0 where they are scattered


class _Kind(NamedTuple):
    stated: int  # by the user; 0 if not
    remembered: int  # by the model; 0 if not
    is_total: bool


@dataclass(frozen=True)
class Timing:
    """What is known of the streams' intervals, beyond their stamps."""

    stated: Mapping[str, int]  # by channel, with 0 for a snapshot
    remembered: Mapping[str, int]
    totals: set[Stream]

    @classmethod
    def of(
        cls, channels: Channels, settings: Settings, known: Sensors | None, totals: set[Stream]
    ) -> "Timing":
        stated = {}
        if settings.energy_interval:
            stated = dict.fromkeys(channels[channels.is_energy].names, settings.energy_interval)
        remembered = {}
        if known is not None:
            remembered = dict(
                zip(known.channels.names, known.mean_over.astype(np.int64).tolist(), strict=True)
            )
        return cls(stated | settings.mean_over, remembered, totals)

    def latest(self, channels: Sequence[str], tracks: Sequence[Track]) -> list[int]:
        """Each channel's interval at its last reading."""
        intervals = {name: self.stated.get(name, self.remembered.get(name, 0)) for name in channels}
        for track in sorted(tracks, key=lambda track: track.time[-1]):
            intervals.update((stream.channel, track.interval) for stream in track.streams)
        return list(intervals.values())

    def kind(self, stream: Stream) -> _Kind | None:
        """None for a snapshot."""
        stated, remembered = self.stated.get(stream.channel), self.remembered.get(stream.channel, 0)
        if stream.is_energy or stated or (stated is None and (remembered or stream.is_mean)):
            return _Kind(stated or 0, remembered, stream in self.totals)
        return None


def tracks_of(block: Block, timing: Timing, findings: Findings) -> list[Track]:
    """The block's rows must be in order. Energy whose interval is unknown is reported to `findings`."""
    kinds = [timing.kind(stream) for stream in block.streams]
    blank = np.isnan(block.values)
    snapshots = [k for k, kind in enumerate(kinds) if kind is None]
    tracks: list[Track] = []
    for leaders, followers in _meters(block, kinds, blank):
        kind = kinds[leaders[0]]
        assert kind is not None
        try:
            tracks += _means(block, blank, leaders, followers, kind, findings)
        except InputError as error:
            if energies := [block.streams[k].channel for k in leaders if block.streams[k].is_energy]:
                advice = "give it as in --energy-hours 0.25, or as mean_over in the sensors file"
                findings.refuse(f"{block.label}: {error}", energies, advice)
            snapshots += [k for k in (*leaders, *followers) if not block.streams[k].is_energy]
    if snapshots:
        tracks += _snapshots(block, blank, snapshots)
    if not block.says_start and blank[:, 0].any() and blank.all(axis=1).any():
        tracks.append(Track([], block.time, block.values[:, :0], np.ones(0), 0, _even_spacing(block.time)))
    return tracks


def _even_spacing(time: np.ndarray) -> int:
    runs = runs_of(time)
    return int(runs.spacing[0]) if len(runs.spacing) == 1 else 0


def _meters(
    block: Block, kinds: Sequence[_Kind | None], blank: np.ndarray
) -> list[tuple[list[int], list[int]]]:
    """The columns of means in groups that share their intervals: those that show them, and those that follow."""
    groups: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    of_meter: dict[tuple[str, str], _Kind] = {}
    for k, (stream, kind) in enumerate(zip(block.streams, kinds, strict=True)):
        if kind and stream.is_energy:
            groups[stream.place, stream.meter, kind][0].append(k)
            of_meter.setdefault((stream.place, stream.meter), kind)
    for k, (stream, kind) in enumerate(zip(block.streams, kinds, strict=True)):
        if kind and not stream.is_energy:
            own = of_meter.get((stream.place, stream.meter))
            if own and (kind.stated == own.stated or not kind.stated) and stream.is_mean:
                groups[stream.place, stream.meter, own][1].append(k)
            else:
                groups[k, kind][0].append(k)
    if len(groups) < 2 or not (len(block.time) == 1 or _even_spacing(block.time)):
        return list(groups.values())
    # Where no reading is missing, no meter's intervals can differ from its neighbour's.
    has_gaps = np.logical_and(blank.any(axis=0), len(block.time) > 1)
    merged: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for key, (leaders, followers) in groups.items():
        shared = key if has_gaps[leaders].any() else (kinds[leaders[0]], block.streams[leaders[0]].is_energy)
        merged[shared][0].extend(leaders)
        merged[shared][1].extend(followers)
    return list(merged.values())


def _taken(table: np.ndarray, columns: list[int], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """A view where that is possible."""
    is_run = columns == list(range(columns[0], columns[-1] + 1))
    return (table[:, columns[0] : columns[-1] + 1] if is_run else table[:, columns])[rows]


def _present(blank: np.ndarray, columns: list[int]) -> np.ndarray | slice:
    empty = _taken(blank, columns).all(axis=1)
    return np.flatnonzero(~empty) if empty.any() else slice(None)


def _snapshots(block: Block, blank: np.ndarray, columns: list[int]) -> Iterator[Track]:
    rows = _present(blank, columns)
    time = block.time[rows]
    if not len(time):
        return
    spacing = usual_spacing(runs_of(time))
    fullest = len(block.time) - _taken(blank, columns).sum(axis=0).min() if spacing < MINUTE else len(time)
    if fullest < 0.75 * len(time):  # the rows may be many meters' stamps, each a few seconds from the others'
        alike = defaultdict(list)
        for k in columns:
            alike[blank[:, k].tobytes()].append(k)
        for group in alike.values():
            yield from _snapshots(block, blank, group)
        return
    streams = [block.streams[k] for k in columns]
    yield Track(streams, time, _taken(block.values, columns, rows), _scales(streams, 0), 0, spacing)


def _scales(streams: list[Stream], interval: int) -> np.ndarray:
    """With an interval, energy becomes power."""
    return np.array(
        [each.scale * (HOUR / interval if interval and each.is_energy else 1) for each in streams]
    )


def _means(
    block: Block, blank: np.ndarray, leaders: list[int], followers: list[int], kind: _Kind, findings: Findings
) -> Iterator[Track]:
    def tracks(columns: list[int], rows: np.ndarray | slice, intervals: Intervals) -> Iterator[Track]:
        return _regular_tracks(
            [block.streams[k] for k in columns], _taken(block.values, columns, rows), intervals
        )

    rows = _present(blank, leaders)
    time = block.time[rows]
    if kind.is_total and len(time) == 1:
        findings.count(
            f"{block.label}: lone readings of running totals are left out", block.streams[leaders[0]].channel
        )
    if len(time) <= kind.is_total:
        if followers:
            yield from _means(block, blank, followers, [], kind._replace(is_total=False), findings)
        return
    is_alone = len(leaders + followers) == len(block.streams)
    found = _intervals(block, rows, leaders, kind, is_alone)
    if kind.stated and np.min(found.usual) < kind.stated:
        what = f"{block.label}: means that come more often than their stated {in_words(kind.stated)} follow their stamps"
        findings.count(what, block.streams[leaders[0]].channel)
    if found.covered is not None and not kind.is_total:
        what = f"{block.label}: readings that catch up after a gap are spread over it"
        findings.count(what, block.streams[leaders[0]].channel, found.is_long().sum())
    if len(time) == len(block.time) and found.covered is None and not kind.is_total:
        yield from tracks(sorted(leaders + followers), rows, found)
        return
    if followers:
        own = np.arange(len(block.time))[_present(blank, followers)]
        if kind.is_total:  # a register's first reading ends no interval
            own = own[block.time[own] > time[0]]
        if len(own):
            yield from tracks(
                followers, own, found.at(time, block.time[own], block.says_start and not kind.is_total)
            )
    if not kind.is_total:
        yield from tracks(leaders, rows, found)
        return
    usual = np.broadcast_to(found.usual, time.shape)[1:]
    energy = np.column_stack([differences(time, block.values[rows, k], usual) for k in leaders])
    for k, column in zip(leaders, energy.T, strict=True):
        what = f"{block.label}: intervals in which a running total jumps or is blank are gaps"
        findings.count(what, block.streams[k].channel, np.isnan(column).sum())
    yield from _regular_tracks(
        [block.streams[k] for k in leaders], energy, Intervals(time[1:], usual, np.diff(time))
    )


def _intervals(
    block: Block, rows: np.ndarray | slice, columns: list[int], kind: _Kind, is_alone: bool
) -> Intervals:
    """Of the rows in which `columns` have readings. `is_alone` says that the block has no other meter."""
    time = block.time[rows]
    likely = kind.remembered
    # A cell that is blank or flagged still has its row, unless the rows are a faster meter's.
    if not likely and len(time) < len(block.time) and (is_alone or len(time) > 0.6 * len(block.time)):
        likely = _even_spacing(block.time)
    if kind.is_total:
        return own_intervals(time, None, kind.stated, likely, says_start=False)
    if block.lengths is not None:
        return stated_intervals(time, block.lengths[rows])
    energy = _taken(block.values, columns, rows) if block.streams[columns[0]].is_energy else None
    return own_intervals(time, energy, kind.stated, likely, block.says_start)


def _regular_tracks(streams: list[Stream], values: np.ndarray, found: Intervals) -> Iterator[Track]:
    """One for each usual interval. Readings that cover a longer or an odd time are spread over regular intervals."""
    if found.covered is None and np.ndim(found.usual) == 0:
        interval = int(found.usual)
        yield Track(streams, found.ends, values, _scales(streams, interval), interval, interval)
        return
    usual = np.broadcast_to(found.usual, found.ends.shape)
    covered = usual if found.covered is None else found.covered
    is_energy = np.array([stream.is_energy for stream in streams])
    means = values * np.where(is_energy, HOUR / np.maximum(covered, 1)[:, None], 1)
    is_regular = found.is_regular()
    for interval in np.unique(usual).tolist():
        regular = np.flatnonzero((usual == interval) & is_regular)
        odd = np.flatnonzero((usual == interval) & ~is_regular & (covered > 0))
        time = found.ends[regular]
        table = means[regular]
        if len(odd):
            origin = int(time[0]) if len(time) else found.origin(interval)
            ends = ends_within(found.ends[odd], covered[odd], interval, origin)
            spread = means_over(found.ends[odd], covered[odd], means[odd], ends, interval)
            kept = ~np.isnan(spread).all(axis=1)
            time = np.concatenate([time, ends[kept]])
            order = np.argsort(time, kind="stable")
            time = time[order]
            table = np.concatenate([table, spread[kept]])[order]
        if len(time):
            yield Track(streams, time, table, _scales(streams, 0), interval, interval)
