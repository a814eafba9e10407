"""Puts every meter's readings on the steps, as the series of Readings."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pydsse import limits
from pydsse.metering.measure import wrapped
from pydsse.metering.quantities import ANGLES
from pydsse.metering.readings import Series
from pydsse.tables.by_meter import Releaser
from pydsse.tables.timing.intervals import Track
from pydsse.tables.timing.spacing import SECOND, in_words
from pydsse.tables.timing.steps import Steps, is_faster


class _Sheet:
    """A series as it fills. The system lends memory only to the columns that have been written."""

    def __init__(self, span: int, start: int, steps: int, most_columns: int) -> None:
        self.span = span
        self.start = start
        self._values = np.empty((most_columns, -((start - steps) // span)))
        self._position: dict[int, int] = {}

    def column(self, channel: int, position: int | None) -> np.ndarray:
        if channel not in self._position:
            self._position[channel] = len(self._position) if position is None else position
            self._values[self._position[channel]] = np.nan
        return self._values[self._position[channel]]

    def series(self) -> Series:
        channels = np.array(sorted(self._position))
        positions = [self._position[channel] for channel in channels.tolist()]
        values = self._values[: len(channels)] if positions == sorted(positions) else self._values[positions]
        return Series(channels, values.T, self.span, self.start)


class Placer:
    def __init__(self, steps: Steps, channels: Mapping[str, int]) -> None:
        """`channels` gives each name's index."""
        self._steps = steps
        self._channels = channels
        self._sheets: dict[tuple[int, int], _Sheet] = {}
        self._by_span: dict[int, dict[int, int]] = {}  # each channel's position among those of that span
        self._is_stamped = np.zeros(len(steps.time), bool)
        self._farthest = 0
        self._averaged: set[str] = set()

    def place(self, tracks: list[Track]) -> tuple[Series, ...]:
        """Empties `tracks`, so that their memory can go as that of the series comes."""
        steps = self._steps
        if len(tracks) == 1 and self._is_ready(tracks[0]):
            self._is_stamped[:] = True
            track = tracks.pop()
            values = track.values if (track.scale == 1).all() else track.values * track.scale
            return (Series(np.arange(len(self._channels)), values),)
        by_span = defaultdict(set)
        for track in tracks:
            by_span[steps.span(track)].update(self._columns(track))
        by_span[1] |= set(self._channels.values()).difference(*by_span.values())
        self._by_span = {span: {k: at for at, k in enumerate(sorted(own))} for span, own in by_span.items()}
        size = sum(8.0 * len(steps.time) * len(own) / span for span, own in by_span.items())
        limits.require_memory(size, "a table of these readings", "choose longer steps with --every")
        releaser = Releaser()
        tracks.sort(key=lambda track: -min(self._columns(track), default=0))
        while tracks:
            releaser.freed(tracks[-1].values.nbytes)
            self._place(tracks.pop())
        for channel, position in self._by_span[1].items():
            self._sheet(1, 0).column(channel, position)
        return tuple(self._sheets[key].series() for key in sorted(self._sheets))

    def departures(self) -> list[str]:
        """How the steps differ from the stamps that were placed."""
        empty = np.count_nonzero(~self._is_stamped)
        seconds = -(-self._farthest // SECOND) * SECOND
        told = {
            f"stamps moved by up to {in_words(seconds or SECOND)}": self._farthest,
            f"{empty:,} steps have no rows": empty,
            f"{len(self._averaged):,} channels are averaged within a step": self._averaged,
            f"{self._steps.skipped:,} more steps, in the longest gaps, are left out": self._steps.skipped,
        }
        return [clause for clause, applies in told.items() if applies]

    def _columns(self, track: Track) -> list[int]:
        return [self._channels[stream.channel] for stream in track.streams]

    def _is_ready(self, track: Track) -> bool:
        in_order = self._columns(track) == list(range(len(self._channels)))
        return in_order and self._steps.span(track) == 1 and np.array_equal(track.time, self._steps.time)

    def _sheet(self, span: int, start: int) -> _Sheet:
        if (span, start) not in self._sheets:
            self._sheets[span, start] = _Sheet(span, start, len(self._steps.time), len(self._by_span[span]))
        return self._sheets[span, start]

    def _place(self, track: Track) -> None:
        steps = self._steps
        at = steps.of(track)
        self._is_stamped[at] = True
        if not track.streams:
            return
        if not is_faster(track, steps.length):
            shift = steps.time.take(at) - track.time
            self._farthest = max(self._farthest, shift.max(), -shift.min())
        if (at[1:] == at[:-1]).any():
            self._averaged.update(stream.channel for stream in track.streams)
            at, track = _averaged(at, track)
        span = steps.span(track)
        rows = at if span == 1 else at // span
        phases = None if span == 1 else at - rows * span
        for phase in [0] if phases is None else np.flatnonzero(np.bincount(phases)).tolist():
            own = slice(None) if phases is None or (phases == phase).all() else phases == phase
            sheet = self._sheet(span, phase + 1 - span)
            for k, channel in enumerate(self._columns(track)):
                column = sheet.column(channel, self._by_span[1][channel] if span == 1 else None)
                _write(column, rows[own], track.values[own, k], track.scale[k])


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
