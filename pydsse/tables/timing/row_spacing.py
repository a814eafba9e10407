"""The interval of each row of a meter, from the spacing of its stamps and the size of its energy.

A long wait before a row has three explanations. Rows are missing, the meter now records longer intervals,
or the row catches up on all the energy since the last. Only the first leaves the energy at its usual size.
"""

from dataclasses import dataclass

import numpy as np

from pydsse.errors import InputError
from pydsse.tables.names.streams import Stream
from pydsse.tables.timing.catch_ups import catch_ups
from pydsse.tables.timing.spacing import (
    DAY,
    MINUTE,
    Runs,
    is_multiple,
    nearest_round,
    rounded,
    runs_of,
    usual_spacing,
)

_SETTLED = 12  # equal spacings in a row, which missing rows do not make by chance
_LONG = 1.5  # times the usual interval


@dataclass(frozen=True)
class Intervals:
    """In microseconds, by row."""

    ends: np.ndarray
    usual: np.ndarray | int  # the meter's interval at the time
    covered: np.ndarray | None = None  # what each reading really covers, unless that is always the usual
    doubts: int = 0  # rows that are kept as one interval, but might catch up

    def is_long(self) -> np.ndarray:
        return np.zeros(len(self.ends), bool) if self.covered is None else self.covered >= _LONG * self.usual

    def is_regular(self) -> np.ndarray:
        if self.covered is None:
            return np.ones(len(self.ends), bool)
        is_whole = is_multiple(self.covered, self.usual)
        # Among stamps that keep no clock, a row is one interval long only by chance.
        return is_whole & ~self.is_long() & (is_whole.mean() > 0.6)

    def origin(self, interval: int) -> int:
        """For regular intervals, where no row has one: the rows' own phase if they share it, or else the clock's."""
        return int(self.ends[0]) if is_multiple(np.diff(self.ends), interval).all() else 0

    def at(self, time: np.ndarray, other: np.ndarray, says_start: bool) -> "Intervals":
        """For the meter's volts, stamped `other` where these rows are stamped `time`. They never catch up."""
        row = np.searchsorted(time, other).clip(max=len(time) - 1)
        usual = np.broadcast_to(self.usual, time.shape)[row]
        ends = other + usual if says_start else other
        if self.covered is None:
            return Intervals(ends, self.usual if np.ndim(self.usual) == 0 else usual)
        covered = self.covered[row]
        return Intervals(
            ends, usual, np.where((time[row] == other) & (covered < _LONG * usual), covered, usual)
        )


def stated_intervals(ends: np.ndarray, lengths: np.ndarray) -> Intervals:
    """A length that is rare among a meter's rows is a catch-up or a fragment, and not an interval of its own."""
    if (lengths == lengths[0]).all() and lengths[0]:
        return Intervals(ends, int(rounded(lengths[:1])[0]) if lengths[0] % MINUTE else int(lengths[0]))
    meant = rounded(lengths)
    kinds, counts = np.unique(meant[meant > 0], return_counts=True)
    if not len(kinds):
        raise InputError("its intervals end where they start")
    commonest = kinds[counts.argmax()]
    is_repeated = np.append(meant[1:] == meant[:-1], False)
    is_own = np.isin(meant, meant[is_repeated & (meant > 0)])
    return Intervals(ends, np.where(is_own, meant, commonest), np.where(lengths > 0, lengths, commonest))


def own_intervals(time: np.ndarray, energy: np.ndarray | None, stream: Stream) -> Intervals:
    """Of stamps that end their intervals. `energy` is (rows, columns), or None for other means.

    Raises InputError for a lone row of unknown interval.
    """
    stated = stream.mean_over or 0
    runs = runs_of(time)
    base = _base_interval(runs, stated, stream.remembered)
    if not base:
        if not len(runs.repeats):
            raise InputError("one stamp does not show the interval of its energy")
        apart = np.diff(time)
        return Intervals(time, int(nearest_round(float(np.median(apart)))), np.append(0, apart))
    if (runs.spacing == base).all() and base < DAY:
        return Intervals(time, base)
    usual = _regimes(runs, base, stated)
    is_long = runs.spacing >= _LONG * usual
    holds_all = is_long & (stream.energy == "since-last")
    doubts = 0
    if energy is not None and stream.energy != "since-last" and is_long.any():
        # Where the user says that no row catches up, the meter's interval may still change.
        is_open = is_long & (runs.repeats > (stream.energy == "interval"))
        holds_all, is_doubtful = catch_ups(runs, usual, is_open, energy)
        doubts = int(runs.repeats[is_doubtful].sum())
    usual = np.where(holds_all & (runs.repeats > 1), runs.spacing, usual)
    # A day has 23 or 25 hours when the clocks change.
    is_own = (holds_all | ~is_long) & ((runs.spacing != usual) | (usual >= DAY))
    if not is_own.any() and (usual == usual[0]).all():
        return Intervals(time, int(usual[0]), None, doubts)
    by_row = runs.by_row(usual)
    if not is_own.any():
        return Intervals(time, by_row, None, doubts)
    covered = np.where(runs.by_row(is_own), np.append(by_row[0], np.diff(time)), by_row)
    return Intervals(time, by_row, covered, doubts)


def _base_interval(runs: Runs, stated: int, likely: int) -> int:
    """0 where the stamps are irregular."""
    usual = usual_spacing(runs)
    if not usual and len(runs.repeats) and is_multiple(runs.spacing, runs.spacing.min()).all():
        usual = int(runs.spacing.min())
    if stated:
        return min(stated, usual or stated)
    # A few rows of a stream may be any of the meter's intervals apart.
    if likely and (not usual or (usual > likely and runs.repeats[runs.spacing == usual].max() < 3)):
        return likely
    return likely if likely and likely in runs.spacing and likely < usual else usual


def _regimes(runs: Runs, base: int, stated: int) -> np.ndarray:
    """The meter's interval during each run, from the runs around it that are beyond doubt."""
    spacing = runs.spacing
    is_sure = (spacing == base) | (spacing == stated) | ((spacing < base) & (runs.repeats >= 3))
    if not stated or (spacing == stated).any():
        is_sure |= runs.repeats >= _SETTLED
    sure = np.flatnonzero(is_sure)
    if not len(sure):
        return np.full(len(spacing), base)
    following = np.searchsorted(sure, np.arange(len(spacing)))
    after = spacing[sure[following.clip(max=len(sure) - 1)]]
    before = spacing[sure[(following - 1).clip(min=0)]]
    keeps_on = ~is_sure & ((spacing == before) | ((spacing < after) & (before < after)))
    return np.where(keeps_on, before, after)
