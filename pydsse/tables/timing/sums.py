"""One series for each channel that has several: the meters of one load, and delivered less received energy."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from pydsse.tables.findings import Findings
from pydsse.tables.memory import drained
from pydsse.tables.names.naming import Namer
from pydsse.tables.names.streams import Stream
from pydsse.tables.timing.intervals import Track
from pydsse.tables.timing.spacing import JITTER, means_over, runs_of, usual_spacing


class _Part(NamedTuple):
    """The readings that are present, in the channel's unit."""

    time: np.ndarray
    lengths: np.ndarray
    values: np.ndarray


def summed(tracks: list[Track], namer: Namer, findings: Findings) -> list[Track]:
    """May empty `tracks`. A sum is a gap wherever one of its terms is, since it would be too low."""
    every = [stream for track in tracks for stream in track.streams]
    if not any(stream.meter or stream.direction or stream.element for stream in every):
        return tracks
    counts = Counter(identity[0] for identity in {stream.identity for stream in every})
    several = {
        each.channel
        for each in every
        if counts[each.channel] > 1 or each.meter or each.direction == "received"
    }
    only_volts = {each.meter for each in every} - {each.meter for each in every if each.of == "power"}
    kept: list[Track] = []
    pieces: dict[str, dict[Stream, list[tuple[Track, int]]]] = defaultdict(lambda: defaultdict(list))
    for track in drained(tracks):
        plain = []
        for k, stream in enumerate(track.streams):
            if stream.channel in several:
                pieces[stream.channel][Stream(*stream.identity)].append((track, k))
            else:
                plain.append(k)
        if plain or not track.streams:
            kept.append(track.columns(plain))
    for channel in list(pieces):
        parts = {
            stream: _in_order([_part(*each) for each in own]) for stream, own in pieces.pop(channel).items()
        }
        parts = {stream: part for stream, part in parts.items() if len(part.time)}
        stream = Stream(channel)
        heard = {each.meter for each in parts}
        expected = [*namer.meters_of(channel), *namer.meters_of(stream.place)] if any(heard) else []
        silent = [meter for meter in expected if meter not in heard and meter not in only_volts]
        if silent and stream.of == "power":
            what = "sums that lack the readings of one of their meters are left out"
            advice = "take a meter that is gone out of the map, or leave it out with --as METER=ignore"
            findings.count(what, f"{channel} lacks {silent[0]}", advice=advice)
        elif parts:
            kept += _as_tracks(stream, _sum(parts) if stream.of == "power" else _mean(parts))
    return kept


def _part(track: Track, column: int) -> _Part:
    present = ~np.isnan(track.values[:, column])
    values = track.values[present, column]
    if track.streams[column].direction == "received":  # exports differ on whether it has a minus sign
        values = -np.abs(values)
    return _Part(track.time[present], np.full(len(values), track.interval), values * track.scale[column])


def _in_order(parts: list[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    whole = [np.concatenate(each) for each in zip(*parts, strict=True)]
    order = np.argsort(whole[0], kind="stable")
    return _Part(*(each[order] for each in whole))


def _mean(parts: dict[Stream, _Part]) -> _Part:
    """Two meters on one service read the same volts."""
    whole = _in_order(list(parts.values()))
    means = pd.DataFrame(whole._asdict()).groupby("time").agg({"lengths": "max", "values": "mean"})
    return _Part(means.index.to_numpy(), means["lengths"].to_numpy(), means["values"].to_numpy())


def _sum(parts: dict[Stream, _Part]) -> _Part:
    terms = _terms({stream: part for stream, part in parts.items() if not _is_in_a_net(stream, parts)})
    coarsest = max((term for _, term in terms), key=lambda term: term.lengths.max())
    total = np.zeros(len(coarsest.time))
    for is_received, term in terms:
        values = _at(term, coarsest)
        # A meter starts to count received energy when the customer gets PV.
        total += np.where(is_received & (coarsest.time < term.time[0] - term.lengths[0]), 0, values)
    return coarsest._replace(values=total)


def _is_in_a_net(stream: Stream, parts: dict[Stream, _Part]) -> bool:
    """An export that has the net beside both directions would count them twice."""
    own = {
        other.direction
        for other, part in parts.items()
        if (other.meter, other.element) == (stream.meter, stream.element)
        and max(part.time[0], parts[stream].time[0]) <= min(part.time[-1], parts[stream].time[-1])
    }
    if "net" in own:
        return stream.direction != "net"
    return {"", "delivered"} <= own and stream.direction != ""


def _terms(parts: dict[Stream, _Part]) -> list[tuple[bool, _Part]]:
    """A meter that starts after another has stopped replaces it, so the two make one term."""
    chains: list[tuple[bool, list[_Part]]] = []
    for stream, part in sorted(parts.items(), key=lambda pair: pair[1].time[0]):
        is_received = stream.direction == "received"
        earlier = (
            chain
            for kind, chain in chains
            if kind == is_received and chain[-1].time[-1] < part.time[0] - part.lengths[0] / 2
        )
        chain = next(earlier, None) if len(part.time) > 1 or part.lengths[0] else None
        if chain is None:
            chains.append((is_received, [part]))
        else:
            chain.append(part)
    return [(is_received, _in_order(chain)) for is_received, chain in chains]


def _at(term: _Part, clock: _Part) -> np.ndarray:
    if np.array_equal(term.time, clock.time) and np.array_equal(term.lengths, clock.lengths):
        return term.values
    if term.lengths.all() and clock.lengths.all():
        return means_over(term.time, term.lengths, term.values[:, None], clock.time, clock.lengths)[:, 0]
    near = JITTER * (usual_spacing(runs_of(term.time)) or 60e6)
    own = pd.Series(term.values, term.time)
    return own.reindex(clock.time, method="nearest", tolerance=int(near)).to_numpy()


def _as_tracks(stream: Stream, whole: _Part) -> Iterator[Track]:
    for interval in np.unique(whole.lengths).tolist():
        rows = whole.lengths == interval
        time = whole.time[rows]
        spacing = interval or usual_spacing(runs_of(time))
        yield Track([stream], time, whole.values[rows, None], np.ones(1), interval, spacing)
