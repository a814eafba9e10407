"""Tells a reading that holds all the energy of a long wait from an ordinary one that follows a gap."""

from math import lgamma

import numpy as np

from pydsse.tables.timing.spacing import Runs

_SURE = np.log(100_000)  # the odds against an ordinary reading, at which it is taken for a catch-up


def catch_ups(
    runs: Runs, usual: np.ndarray, is_long: np.ndarray, energy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By run: whether its rows hold the energy of all the time since the row before, and whether they only might.

    `usual` is the meter's interval during each run, and `energy` is (rows, columns).
    """
    holds = np.zeros(len(usual), bool)
    might = holds.copy()
    if is_long.all():  # no row is known to be ordinary
        return holds, might
    size = np.abs(energy[:, 0]) if energy.shape[1] == 1 else np.nansum(np.abs(energy), axis=1)
    long = np.flatnonzero(is_long)
    mean, neighbour = _beside_neighbours(runs, usual, long, size)
    intervals = runs.spacing[long] / usual[long]
    halfway = np.sqrt(intervals) * neighbour  # between one interval's energy and the whole wait's
    if not (mean > halfway).any():
        return holds, might

    floor = 0.1 * size.min(initial=np.inf, where=size > 0)
    ordinary = (size.clip(floor) / runs.by_row(usual))[runs.by_row(~is_long)]  # as power
    jump = np.abs(np.diff(np.log(ordinary))).max(initial=1e-9)
    growth = mean / neighbour.clip(floor)
    fits = (mean - _resolution(energy) > halfway) & (growth < intervals**1.5 * np.exp(jump))
    excess = np.maximum(np.log(growth.clip(1)) / jump, mean / usual[long] / ordinary.max())
    odds = _log_odds_against(excess, len(ordinary) - 1)
    # Missing rows seldom make the same wait several times running.
    count = runs.repeats[long]
    odds += (count - 1) * np.log(len(size) / (count.sum() - count + 1))

    is_sure = fits & (odds > _SURE)
    is_habit = len(long) > 2 and fits.mean() > 0.75
    holds[long] = fits if is_habit and is_sure.any() else is_sure
    might[long] = fits & ((odds > np.log(len(ordinary))) | is_habit)
    return holds, might & ~holds


def _beside_neighbours(
    runs: Runs, usual: np.ndarray, long: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean reading of each long run, and the larger of its two neighbours over one usual interval."""
    first = np.cumsum(runs.repeats) - runs.repeats
    mean = np.add.reduceat(size[1:], first)[long] / runs.repeats[long]
    has_before = (first[long] > 0) | (runs.repeats[long] == 1)  # the very first row is part of its run
    before = has_before * size[first[long]] / usual[(long - 1).clip(min=0)]
    later = (long + 1).clip(max=len(usual) - 1)
    after = (later > long) * size[first[later] + 1] / usual[later]
    return mean, np.maximum(before, after) * usual[long]


def _resolution(energy: np.ndarray) -> float:
    """Of readings that are rounded to three decimals or fewer."""
    return next((10.0**-k for k in range(4) if not (np.abs(energy.round(k) - energy) > 0).any()), 0)


def _log_odds_against(excess: np.ndarray, count: int) -> np.ndarray:
    """A value c times the largest of n, where their tail is exponential: (n + c choose n) to one."""
    return np.array([lgamma(count + c + 1) - lgamma(count + 1) - lgamma(c + 1) for c in excess.tolist()])
