"""Chooses the steps at which the feeder is estimated, from the clocks of all its meters."""

import datetime
import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pydsse import limits
from pydsse.tables.timing.intervals import Track
from pydsse.tables.timing.spacing import HOUR, JITTER, MINUTE, SECOND, ends_within, means_over, nearest_round
from pydsse.tables.timing.zones import as_index, wall_clock

_SAMPLE_STAMPS = 16
_MOST_STEPS_A_STAMP = 10  # beyond which, and beyond _FEW_STEPS, the longest gaps get no steps
_FEW_STEPS = 1000
_POLLING_ROUND = 30 * SECOND  # within which lone readings of different meters make one snapshot


@dataclass(frozen=True)
class Steps:
    time: np.ndarray  # rising, in microseconds
    length: int  # 0 where the steps are scattered snapshots
    is_even: bool
    skipped: int = 0  # the steps of long gaps that were left out
    is_wall_clock: bool = False  # the times, and the tracks', are local although there is a zone

    def of(self, track: Track) -> np.ndarray:
        """The step of each of a track's rows."""
        time = track.time + _delay(track, self.length)
        if self.is_even:
            time += self.length // 2 - self.time[0]
            time //= self.length
            return time
        return np.searchsorted(self.time[:-1] + np.diff(self.time) // 2, time)

    def span(self, track: Track) -> int:
        return max(1, round(track.interval / self.length)) if self.length else 1


def is_faster(track: Track, length: int) -> bool:
    """Whether a step holds several of the track's readings."""
    spacing = track.spacing or (track.time[-1] - track.time[0]) / max(len(track.time) - 1, 1)
    return 0 < spacing < (1 - JITTER) * length


def _delay(track: Track, length: int) -> int:
    """A stamp goes to the nearest step. Faster readings go to the step that ends their interval, as energy does."""
    if not is_faster(track, length):
        return 0
    lateness = track.spacing // 2 or int(
        JITTER * min(length, MINUTE)
    )  # up to which a stamp counts as on time
    return length // 2 - lateness - 1


def choose_steps(tracks: list[Track], zone: datetime.tzinfo | None, every: int) -> Steps:
    """`every` is the user's length of a step, or 0. Replaces the tracks whose intervals do not fit the steps."""
    if not every and (own := _own_steps(tracks)):
        return own
    length = every or _common_length(tracks)
    if not length:
        clusters = _snapshot_times(tracks)
        longest = max(tracks, key=lambda track: len(track.time))
        if len(clusters) <= max(3 * len(longest.time), 100):
            return Steps(clusters, 0, is_even=False)
        spacings = [np.median(np.diff(track.time)) for track in tracks if len(track.time) > 1]
        length = int(nearest_round(float(np.median(spacings)))) if spacings else MINUTE
    stamps = _sample(tracks)
    if not every:
        length = _refined(length, stamps, tracks)
    is_exact = not every and not ((stamps - stamps[0]) % length).any()
    # Steps of several hours keep their place in the local day when the clocks change.
    is_wall_clock = zone is not None and length > HOUR and not is_exact
    if is_wall_clock:
        tracks[:] = [
            replace(each, time=np.maximum.accumulate(wall_clock(each.time, zone))) for each in tracks
        ]
        stamps = _sample(tracks)
    midnight = 0 if is_wall_clock else int(stamps[0] - wall_clock(stamps[:1], zone)[0])
    origin = int(stamps[0]) if is_exact else midnight if every else _usual_phase(stamps, length, midnight)
    tracks[:] = [fitted for track in tracks if len((fitted := _fitted(track, length, origin)).time)]
    return replace(_grid(tracks, length, origin), is_wall_clock=is_wall_clock)


def _own_steps(tracks: list[Track]) -> Steps | None:
    """Meters on one unbroken clock keep its stamps, whatever those are."""
    time = tracks[0].time
    if not all(track.time is time or np.array_equal(track.time, time) for track in tracks):
        return None
    apart = np.diff(time)
    if not len(apart):
        return Steps(time, 0, is_even=False)
    if apart.max() > (1 + 2 * JITTER) * apart.min():
        return None
    if len(apart) < 3 and any(0 < track.interval < (1 - JITTER) * apart.min() for track in tracks):
        return None  # a few means, with a gap between them
    return Steps(time, 0, is_even=False)


def _common_length(tracks: list[Track]) -> int:
    """One that divides every meter's spacing, apart from a short burst's. 0 if no meter is regular."""
    regular = [track for track in tracks if track.spacing]
    if not regular:
        return 0
    covered = [len(track.time) * track.spacing for track in regular]
    least = max(covered) / 100
    spacings = {track.spacing for track, time in zip(regular, covered, strict=True) if time >= least}
    divisor = math.gcd(*spacings)
    return divisor if 3 * divisor >= min(spacings) else min(spacings)


def _snapshot_times(tracks: list[Track]) -> np.ndarray:
    stamps = np.unique(np.concatenate([track.time for track in tracks]))
    own = [np.diff(track.time).min() for track in tracks if track.streams and len(track.time) > 1]
    together = (
        min([_POLLING_ROUND, *(spacing // 2 for spacing in own)]) if any(t.streams for t in tracks) else 0
    )
    return stamps[np.append(True, np.diff(stamps) > together)]


def _sample(tracks: list[Track]) -> np.ndarray:
    """Stamps of the regular meters, and of lone readings."""
    chosen = [
        track for track in tracks if track.streams and (track.spacing or len(track.time) == 1)
    ] or tracks
    return np.concatenate([track.time[:: max(1, len(track.time) // _SAMPLE_STAMPS)] for track in chosen])


def _refined(length: int, stamps: np.ndarray, tracks: list[Track]) -> int:
    """Meters that are whole minutes out of step get shorter steps, if their stamps fill many of those."""
    finer = int(np.gcd.reduce(np.append(stamps - stamps[0], length)))
    if finer == length or finer % MINUTE:
        return length
    every_stamp = np.unique(np.concatenate([track.time for track in tracks]))
    count = (every_stamp[-1] - every_stamp[0]) // finer + 1
    return finer if count <= max(2 * len(every_stamp), 100) else length


def _usual_phase(stamps: np.ndarray, length: int, midnight: int) -> int:
    """The clock's round times, unless the stamps gather somewhere else."""
    mean = np.exp(2j * np.pi * ((stamps - midnight) % length / length)).mean()
    turn = np.angle(mean) / (2 * np.pi)
    if abs(turn) <= 0.25 or abs(mean) < 0.5:
        return midnight
    tick = MINUTE if length > 2 * MINUTE else SECOND if length > 2 * SECOND else 1
    return midnight + round(turn * length / tick) * tick


def _fitted(track: Track, length: int, origin: int) -> Track:
    """Means that straddle the steps are averaged anew, over intervals that do not."""
    if not track.interval:
        return track
    unit = min(length, track.interval)
    stamps = track.time[:: max(1, len(track.time) // _SAMPLE_STAMPS)]
    offsets = np.abs((stamps - origin + unit // 2) % unit - unit // 2)
    if max(length, track.interval) % unit == 0 and 2 * np.count_nonzero(offsets > unit / 4) <= len(offsets):
        return track
    interval = -(-track.interval // length) * length
    lengths = np.full(len(track.time), track.interval)
    ends = ends_within(track.time, lengths, interval, origin)
    values = means_over(track.time, lengths, track.values, ends, interval)
    kept = ~np.isnan(values).all(axis=1)
    if not kept.any():  # too few to cover any, so they go to their nearest steps
        return track
    return replace(track, time=ends[kept], values=values[kept], interval=interval, spacing=interval)


def _grid(tracks: list[Track], length: int, origin: int) -> Steps:
    def numbers(track: Track, rows: list[int] | slice) -> np.ndarray:
        return (track.time[rows] + (_delay(track, length) + length // 2 - origin)) // length

    bounds = np.array([numbers(track, [0, -1]) for track in tracks])
    first, count = int(bounds.min()), int(bounds.max() - bounds.min()) + 1
    spans = [max(1, round(track.spacing / length)) for track in tracks]
    filled = max(len(track.time) * span for track, span in zip(tracks, spans, strict=True))
    if count <= _FEW_STEPS + _MOST_STEPS_A_STAMP * filled:
        limits.require(count, limits.STEPS, "steps")
        return Steps(origin + length * np.arange(first, first + count), length, is_even=True)
    used = np.unique(np.concatenate([np.unique(numbers(track, slice(None))) for track in tracks]))
    span = max(max(1, round(track.interval / length)) for track in tracks)
    # Each used step brings those of the gap before it, or after a long gap only those of its own interval.
    brought = np.append(1, np.diff(used))
    by_size = np.argsort(brought, kind="stable")
    is_long = np.cumsum(brought[by_size]) > _FEW_STEPS + _MOST_STEPS_A_STAMP * max(filled, len(used))
    brought[by_size[is_long]] = np.minimum(brought[by_size[is_long]], span)
    limits.require(int(brought.sum()), limits.STEPS, "steps")
    kept = np.repeat(used - np.cumsum(brought) + 1, brought) + np.arange(brought.sum())
    return Steps(origin + length * kept, length, is_even=len(kept) == count, skipped=count - len(kept))


def step_times(steps: Steps, zone: datetime.tzinfo | None, local: datetime.tzinfo | None) -> pd.DatetimeIndex:
    """In `zone`, of steps that were chosen on the `local` clock."""
    if not steps.is_wall_clock:
        return as_index(steps.time, zone)
    is_summer = np.ones(len(steps.time), bool)
    wall = as_index(steps.time, None)
    return wall.tz_localize(local, ambiguous=is_summer, nonexistent="shift_forward").tz_convert(zone)
