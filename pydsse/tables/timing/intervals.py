"""Works out which interval each reading is the mean of, and turns energy into mean power."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pydsse.errors import InputError
from pydsse.tables.blocks import Block
from pydsse.tables.findings import Findings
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

_Group = tuple[list[int], list[int]]  # columns that show their intervals, and others that follow those


@dataclass(frozen=True)
class Track:
    """Streams with the same stamps, and one interval. One without streams only marks rows that were blank."""

    streams: list[Stream]
    time: np.ndarray  # rising, in microseconds; the end of a mean's interval
    values: np.ndarray  # (rows, streams)
    scale: np.ndarray  # to each channel's unit, with energy as kW
    interval: int  # 0 for snapshots
    spacing: int  # the interval, or the snapshots' usual spacing; 0 where they are scattered

    def columns(self, which: list[int]) -> "Track":
        if len(which) == len(self.streams):
            return self
        streams = [self.streams[k] for k in which]
        return replace(self, streams=streams, values=_taken(self.values, which), scale=self.scale[which])


def tracks_of(block: Block, findings: Findings) -> list[Track]:
    """The block's rows must be in order. Energy whose interval is unknown is reported to `findings`."""
    blank = np.isnan(block.values)
    snapshots = [k for k, stream in enumerate(block.streams) if not stream.is_mean]
    tracks: list[Track] = []
    for leaders, followers in _meters(block, blank) if len(snapshots) < len(block.streams) else []:
        try:
            tracks += _means(block, blank, leaders, followers, findings)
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


def _meters(block: Block, blank: np.ndarray) -> list[_Group]:
    """The columns of means, in groups that share their intervals. A meter's volts follow its energy."""
    # Where no reading is missing, no meter's intervals can differ from its neighbour's.
    is_whole = np.full(len(block.streams), len(block.time) == 1)
    if len({stream.place for stream in block.streams}) > 1 and _even_spacing(block.time):
        is_whole[:] = ~blank.any(axis=0)
    groups: dict[object, _Group] = defaultdict(lambda: ([], []))
    energy_of: dict[tuple[str, str], tuple[Stream, _Group]] = {}
    for k, stream in sorted(enumerate(block.streams), key=lambda each: not each[1].is_energy):
        meter = stream.place, stream.meter
        timing = stream.is_energy, stream.energy, stream.mean_over, stream.remembered
        if stream.is_energy:
            group = groups[timing, is_whole[k] or meter]
            group[0].append(k)
            energy_of.setdefault(meter, (stream, group))
        elif (
            stream.says_mean
            and meter in energy_of
            and stream.mean_over in (None, energy_of[meter][0].mean_over)
        ):
            energy_of[meter][1][1].append(k)
        elif stream.is_mean:
            groups[timing, is_whole[k] or (k,)][0].append(k)
    return list(groups.values())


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
    scale = np.array([stream.scale for stream in streams])
    yield Track(streams, time, _taken(block.values, columns, rows), scale, 0, spacing)


def _means(
    block: Block, blank: np.ndarray, leaders: list[int], followers: list[int], findings: Findings
) -> Iterator[Track]:
    def tracks(columns: list[int], rows: np.ndarray | slice, intervals: Intervals) -> Iterator[Track]:
        streams = [block.streams[k] for k in columns]
        return _regular_tracks(streams, _taken(block.values, columns, rows), intervals)

    leader = block.streams[leaders[0]]
    is_total = leader.energy == "total"
    rows = _present(blank, leaders)
    time = block.time[rows]
    if is_total and len(time) == 1:
        findings.count(f"{block.label}: lone readings of running totals are left out", leader.channel)
    if len(time) <= is_total:
        if followers:
            yield from _means(block, blank, followers, [], findings)
        return
    found = _intervals(block, rows, leaders, is_alone=len(leaders + followers) == len(block.streams))
    _tell_of(found, leader, block.label, findings)
    if len(time) == len(block.time) and found.covered is None and not is_total:
        yield from tracks(sorted(leaders + followers), rows, found)
        return
    if followers:
        own = np.arange(len(block.time))[_present(blank, followers)]
        if is_total:  # a register's first reading ends no interval
            own = own[block.time[own] > time[0]]
        if len(own):
            yield from tracks(
                followers, own, found.at(time, block.time[own], block.says_start and not is_total)
            )
    if not is_total:
        yield from tracks(leaders, rows, found)
        return
    usual = np.broadcast_to(found.usual, time.shape)[1:]
    streams = [block.streams[k] for k in leaders]
    energy = np.column_stack([differences(time, block.values[rows, k], usual) for k in leaders])
    for stream, unknown in zip(streams, np.isnan(energy).sum(axis=0), strict=True):
        what = f"{block.label}: intervals in which a running total jumps or is blank are gaps"
        findings.count(what, stream.channel, unknown)
    yield from _regular_tracks(streams, energy, Intervals(time[1:], usual, np.diff(time)))


def _intervals(block: Block, rows: np.ndarray | slice, columns: list[int], is_alone: bool) -> Intervals:
    """Of the rows in which `columns` have readings. `is_alone` says that the block has no other meter."""
    stream = block.streams[columns[0]]
    time = block.time[rows]
    # A cell that is blank or flagged still has its row, unless the rows are a faster meter's.
    if (
        not stream.remembered
        and len(time) < len(block.time)
        and (is_alone or len(time) > 0.6 * len(block.time))
    ):
        stream = stream._replace(remembered=_even_spacing(block.time))
    if stream.energy == "total":
        return own_intervals(time, None, stream)
    if block.lengths is not None:
        return stated_intervals(time, block.lengths[rows])
    energy = _taken(block.values, columns, rows) if stream.is_energy else None
    if not block.says_start:
        return own_intervals(time, energy, stream)
    # Stamps that begin their intervals are the same problem, with time running backwards.
    back = own_intervals(-time[::-1], None if energy is None else energy[::-1], stream)
    usual = np.flip(back.usual) if np.ndim(back.usual) else back.usual
    if back.covered is not None:
        return Intervals(time + back.covered[::-1], usual, back.covered[::-1], back.doubts)
    if energy is None or np.ndim(usual):
        return replace(back, ends=time + usual, usual=usual)
    # The row after a gap may catch up as well.
    return own_intervals(time + usual, energy, stream._replace(mean_over=int(usual)))


def _tell_of(found: Intervals, stream: Stream, label: str, findings: Findings) -> None:
    if stream.mean_over and np.min(found.usual) < stream.mean_over:
        what = (
            f"means that come more often than their stated {in_words(stream.mean_over)} follow their stamps"
        )
        findings.count(f"{label}: {what}", stream.channel)
    if found.covered is not None and stream.energy != "total":
        what = f"{label}: readings that catch up after a gap are spread over it"
        findings.count(what, stream.channel, found.is_long().sum())
    if found.doubts:
        what = f"{label}: high readings after a gap are kept as one interval's"
        advice = "if they hold the whole gap's energy, give --energy since-last"
        findings.count(what, stream.channel, found.doubts, advice)


def _regular_tracks(streams: list[Stream], values: np.ndarray, found: Intervals) -> Iterator[Track]:
    """One for each usual interval. Readings that cover a longer or an odd time are spread over regular intervals."""
    if found.covered is None and np.ndim(found.usual) == 0:
        interval = int(found.usual)
        scale = np.array([stream.scale * stream.per_hour(interval) for stream in streams])
        yield Track(streams, found.ends, values, scale, interval, interval)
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
            yield Track(streams, time, table, np.array([each.scale for each in streams]), interval, interval)
