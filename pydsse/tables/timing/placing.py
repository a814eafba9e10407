"""Puts every meter's readings on the steps, as the series of Readings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pydsse import limits
from pydsse.metering.measure import wrapped
from pydsse.metering.quantities import ANGLES
from pydsse.metering.readings import Series
from pydsse.tables.findings import note
from pydsse.tables.memory import drained
from pydsse.tables.timing.intervals import Track
from pydsse.tables.timing.spacing import SECOND, in_words
from pydsse.tables.timing.steps import Steps, is_faster


class _Filling:
    """A series as it fills. The system lends memory only to the columns that have been written."""

    def __init__(self, span: int, start: int, steps: int, channels: set[int]) -> None:
        """`channels` are all that it may get."""
        self._span = span
        self._start = start
        self._position = {channel: k for k, channel in enumerate(sorted(channels))}
        self._values = np.empty((len(channels), -((start - steps) // span)))
        self._written: set[int] = set()

    def column(self, channel: int) -> np.ndarray:
        column = self._values[self._position[channel]]
        if channel not in self._written:
            self._written.add(channel)
            column[:] = np.nan
        return column

    def series(self) -> Series:
        channels = sorted(self._written)
        values = self._values
        if len(channels) < len(values):
            values = values[[self._position[channel] for channel in channels]]
        return Series(np.array(channels), values.T, self._span, self._start)


def placed(tracks: list[Track], steps: Steps, names: Sequence[str], are_chosen: bool) -> tuple[Series, ...]:
    """Empties `tracks`. Warns where the steps are not the stamps, unless they `are_chosen` by the user."""
    index = {name: k for k, name in enumerate(names)}

    def columns(track: Track) -> list[int]:
        return [index[stream.channel] for stream in track.streams]

    is_whole = len(tracks) == 1 and columns(tracks[0]) == list(index.values()) and not steps.skipped
    if is_whole and steps.span(tracks[0]) == 1 and np.array_equal(tracks[0].time, steps.time):
        track = tracks.pop()
        values = track.values if (track.scale == 1).all() else track.values * track.scale
        return (Series(np.arange(len(names)), values),)

    by_span = defaultdict(set)
    for track in tracks:
        by_span[steps.span(track)].update(columns(track))
    unread = set(index.values()).difference(*by_span.values())
    by_span[1] |= unread
    size = sum(8.0 * len(steps.time) * len(own) / span for span, own in by_span.items())
    limits.require_memory(size, "a table of these readings", "choose longer steps with --every")
    fillings: dict[tuple[int, int], _Filling] = {}

    def filling(span: int, start: int) -> _Filling:
        if (span, start) not in fillings:
            fillings[span, start] = _Filling(span, start, len(steps.time), by_span[span])
        return fillings[span, start]

    for channel in unread:
        filling(1, 0).column(channel)
    is_stamped = np.zeros(len(steps.time), bool)
    farthest = 0
    averaged: set[int] = set()
    tracks.sort(key=lambda track: min(columns(track), default=0))
    for track in drained(tracks):
        at = steps.of(track)
        is_stamped[at] = True
        if not track.streams:
            continue
        if not is_faster(track, steps.length):
            shift = steps.time.take(at) - track.time
            farthest = max(farthest, shift.max(), -shift.min())
        if (at[1:] == at[:-1]).any():
            averaged.update(columns(track))
            at, track = _averaged(at, track)
        span = steps.span(track)
        rows = at if span == 1 else at // span
        phases = None if span == 1 else at - rows * span
        for phase in [0] if phases is None else np.flatnonzero(np.bincount(phases)).tolist():
            own = slice(None) if phases is None or (phases == phase).all() else phases == phase
            series = filling(span, phase + 1 - span)
            for k, channel in enumerate(columns(track)):
                _write(series.column(channel), rows[own], track.values[own, k], track.scale[k])
    if steps.skipped or not are_chosen:
        _note_departures(steps, farthest, int((~is_stamped).sum()), len(averaged))
    return tuple(fillings[key].series() for key in sorted(fillings))


def _note_departures(steps: Steps, farthest: int, empty: int, averaged: int) -> None:
    seconds = -(-farthest // SECOND) * SECOND
    departures = {
        f"stamps moved by up to {in_words(seconds or SECOND)}": farthest,
        f"{empty:,} steps have no rows": empty,
        f"{averaged:,} channels are averaged within a step": averaged,
        f"{steps.skipped:,} more steps, in the longest gaps, are left out": steps.skipped,
    }
    if told := "; ".join(clause for clause, applies in departures.items() if applies):
        apart = f", {in_words(steps.length)} apart" if steps.length else ""
        note(f"the readings make {len(steps.time):,} steps{apart}: {told}. --every chooses others")


def _write(column: np.ndarray, rows: np.ndarray, values: np.ndarray, scale: float) -> None:
    if rows[-1] - rows[0] + 1 == len(rows):
        np.multiply(values, scale, out=column[rows[0] : rows[-1] + 1], where=~np.isnan(values))
    else:
        column[rows] = values * scale


def _averaged(at: np.ndarray, track: Track) -> tuple[np.ndarray, Track]:
    """One row a step: the mean, or of a tap or a switch its last state."""
    first = np.flatnonzero(np.append(True, at[1:] > at[:-1]))
    means = np.empty((len(track.streams), len(first)))
    for stream, column, scale, mean in zip(track.streams, track.values.T, track.scale, means, strict=True):
        present = ~np.isnan(column)
        values = np.where(present, column * scale, 0)
        counts = np.add.reduceat(present, first, dtype=np.int64)
        if stream.of == "state":
            mean[:] = values[np.maximum.reduceat(np.arange(len(at)) * present, first)]
        elif stream.quantity in ANGLES:
            mean[:] = wrapped(
                np.angle(np.add.reduceat(present * np.exp(1j * np.radians(values)), first), deg=True)
            )
        else:
            mean[:] = np.add.reduceat(values, first) / np.maximum(counts, 1)
        mean[counts == 0] = np.nan
    return at[first], replace(track, values=means.T, scale=np.ones(len(means)))
