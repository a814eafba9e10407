"""How far apart a meter's stamps are meant to be, and means over other intervals than the meter's own.

Times and durations are in microseconds.
"""

from typing import NamedTuple

import numpy as np

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
JITTER = 0.15  # of a spacing: how far a stamp strays when a meter is polled, or its clock drifts
_ROUND = np.array(
    [SECOND * k for k in (1, 2, 3, 4, 5, 10, 15, 20, 30)]
    + [MINUTE * k for k in (1, 2, 3, 5, 10, 15, 20, 30)]
    + [HOUR * k for k in (1, 2, 3, 4, 6, 8, 12, 24)]
)
_BETWEEN_ROUND = np.sqrt(_ROUND[1:] * 1.0 * _ROUND[:-1])
_COVERED = 1 - JITTER


class Runs(NamedTuple):
    """Stretches of stamps that are equally far apart."""

    spacing: np.ndarray
    repeats: np.ndarray

    def by_row(self, by_run: np.ndarray) -> np.ndarray:
        """The first row goes with the second."""
        counts = self.repeats.copy()
        counts[0] += 1
        return np.repeat(by_run, counts)


def nearest_round(duration: np.ndarray | float) -> np.ndarray:
    return _ROUND[np.searchsorted(_BETWEEN_ROUND, duration)]


def rounded(durations: np.ndarray) -> np.ndarray:
    """Those that are a round duration but for jitter become it."""
    nearest = nearest_round(durations)
    return np.where(np.abs(durations - nearest) <= JITTER * nearest, nearest, durations)


def runs_of(time: np.ndarray) -> Runs:
    exact = _merged(np.diff(time), None)
    # An odd number of whole minutes, such as 14, is meant if it keeps coming.
    is_meant = (exact.spacing % MINUTE == 0) & ((exact.repeats >= 3) | (len(exact.repeats) == 1))
    return _merged(np.where(is_meant, exact.spacing, rounded(exact.spacing)), exact.repeats)


def _merged(spacing: np.ndarray, count: np.ndarray | None) -> Runs:
    if not len(spacing):
        return Runs(spacing, spacing)
    first = np.concatenate([[0], np.flatnonzero(spacing[1:] != spacing[:-1]) + 1])
    if count is None:
        return Runs(spacing[first], np.append(first[1:], len(spacing)) - first)
    return Runs(spacing[first], np.add.reduceat(count, first))


def usual_spacing(runs: Runs) -> int:
    """The shortest that keeps coming, if most others are its multiples. 0 for scattered stamps."""
    if len(runs.repeats) < 2:
        return int(runs.spacing.sum())
    spacings, which = np.unique(runs.spacing, return_inverse=True)
    counts = np.bincount(which, runs.repeats)
    common = spacings[counts >= max(2, counts.sum() / 10)]
    if len(common) and counts[is_multiple(spacings, common[0])].sum() >= 0.75 * counts.sum():
        return int(common[0])
    return 0


def is_multiple(durations: np.ndarray, unit: np.ndarray | int) -> np.ndarray:
    multiple = durations / unit
    return np.abs(multiple - np.maximum(np.round(multiple), 1)) <= JITTER


def ends_within(ends: np.ndarray, lengths: np.ndarray, interval: int, origin: int) -> np.ndarray:
    """The ends of the regular intervals, counted from `origin`, that the given ones overlap."""
    first = (ends - lengths - origin) // interval + 1
    counts = -((origin - ends) // interval) - first + 1
    numbers = np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    return origin + interval * np.unique(numbers)


def means_over(
    ends: np.ndarray,
    lengths: np.ndarray,
    values: np.ndarray,
    new_ends: np.ndarray,
    new_lengths: np.ndarray | int,
) -> np.ndarray:
    """From (intervals, columns) means to those over other intervals. NaN where readings do not cover one."""
    starts = ends - lengths
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    knots = np.column_stack([starts, ends]).ravel() - ends[0]

    def gained(amounts: np.ndarray) -> np.ndarray:
        totals = np.repeat(np.append(0, np.cumsum(amounts)), 2)[1:-1]
        after, before = (np.interp(at - ends[0], knots, totals) for at in (new_ends, new_ends - new_lengths))
        return after - before

    means = np.full((values.shape[1], len(new_ends)), np.nan)
    for column, found in zip(values.T, means, strict=True):
        weights = np.where(np.isnan(column), 0, (ends - starts) / HOUR)
        covered = gained(weights)
        np.divide(
            gained(weights * np.nan_to_num(column)),
            covered,
            out=found,
            where=covered * HOUR >= _COVERED * new_lengths,
        )
    return means.T


def in_words(duration: int) -> str:
    """As --every takes it."""
    units = {"h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1000, "us": 1}
    return next(f"{duration // size}{name}" for name, size in units.items() if duration % size == 0)
