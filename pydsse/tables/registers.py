"""Running totals of energy: telling them from the energy of intervals, and taking their differences."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pydsse.tables.blocks import Block
from pydsse.tables.findings import Findings
from pydsse.tables.spacing import HOUR
from pydsse.tables.streams import Stream

_SAMPLE_ROWS = 400
_LONGEST_CLIMB_HOURS = 16  # that a load or the sun keeps up
_NOMINAL_ERROR = 3  # times that a load may well exceed the script's
_MOST_RATE = 50  # times a meter's high rate; a larger jump is a new meter or a bad reading
_DIALS = np.array(sorted([2.0**16, 2.0**32, *10.0 ** np.arange(3, 13)]))  # at which a register starts again


class _Look(NamedTuple):
    """Of a stream's first readings. Powers are multiples of the load's nominal one."""

    only_rises: float  # 1 or 0, apart from resets
    rises: float
    hours: float
    lowest: float  # as the energy of an interval
    highest: float
    change: float  # as a running total

    @property
    def is_total(self) -> bool:
        if self.only_rises < 0.75:
            return False
        if self.rises >= 24 and self.hours > _LONGEST_CLIMB_HOURS:
            # A load of about the right size may also creep up.
            return not self.highest < min(_NOMINAL_ERROR**2, 4 * self.lowest)
        is_nearer = self.change * self.highest > 1 and self.change < _NOMINAL_ERROR
        return is_nearer and self.highest > (_NOMINAL_ERROR if self.rises >= 3 else _NOMINAL_ERROR**3)


def running_totals(
    blocks: Sequence[Block], nominal_kva: Mapping[str, float], findings: Findings
) -> set[Stream]:
    """Some of thousands of loads rise for a few rows by chance, so a table's meters are judged together."""
    looks: dict[tuple[str, str], dict[Stream, _Look | None]] = defaultdict(dict)
    totals = set()
    for block in blocks:
        for stream, column in zip(block.streams, block.values.T, strict=True):
            if stream.is_total:
                totals.add(stream)
            elif stream.is_energy and len(column) > 1:
                look = _look(block.time, column, abs(stream.scale), nominal_kva[stream.channel])
                looks[block.label, stream.quantity][stream] = look
    for (label, _), by_stream in looks.items():
        moving = np.array([look for look in by_stream.values() if look]).reshape(-1, len(_Look._fields))
        if not len(moving):
            continue
        together = _Look(moving[:, 0].mean(), moving[:, 1].sum(), *np.median(moving[:, 2:], axis=0))
        for stream, look in by_stream.items():
            if together.is_total:
                is_total = not look or look.only_rises or look.lowest > 20 * look.change
            else:
                is_total = look is not None and look.is_total and look.rises >= 8
            if is_total:
                totals.add(stream)
                what = f"{label}: energies that only rise are read as running totals"
                findings.count(what, stream.channel, advice="if they are not, give --energy interval")
    return totals


def _look(time: np.ndarray, column: np.ndarray, scale: float, nominal_kva: float) -> _Look | None:
    """None where the readings do not move."""
    rows = np.flatnonzero(~np.isnan(column[: 20 * _SAMPLE_ROWS]))[:_SAMPLE_ROWS]
    energy, time = np.abs(column[rows]), time[rows]
    change = energy[1:] - energy[:-1]
    rises, falls = int((change > 0).sum()), int((change < 0).sum())
    if not rises + falls:
        return None
    resets = int((energy[1:] < energy[:-1] / 2).sum())
    only_rises = falls - resets <= len(change) // 50 and resets <= max(rises / 4, rises > 1)
    hours = (time[-1] - time[0]) / HOUR
    per_nominal = scale * len(change) / hours / max(nominal_kva, 1e-9)
    typical = np.partition(np.abs(change[change != 0]), (rises + falls - 1) // 2)[(rises + falls - 1) // 2]
    return _Look(
        only_rises,
        rises,
        hours,
        energy.min() * per_nominal,
        energy.max() * per_nominal,
        typical * per_nominal,
    )


def differences(time: np.ndarray, totals: np.ndarray, interval: np.ndarray) -> np.ndarray:
    """The energy between each two readings of a register, or NaN where it is unknown.

    `interval` is the meter's usual one at each difference.
    """
    hours = np.diff(time) / HOUR
    before, after = totals[:-1], totals[1:]
    energy = after - before
    rates = np.abs(energy / hours)
    rates = rates[(energy > 0) if (energy > 0).any() else (energy < 0)]
    most = _MOST_RATE * hours * (np.quantile(rates[:_SAMPLE_ROWS], 0.75, method="lower") if len(rates) else 0)
    falls = np.flatnonzero((after < before / 2) & (after >= 0))
    dial = _DIALS[np.searchsorted(_DIALS, before[falls], "right").clip(max=len(_DIALS) - 1)]
    rolled = dial - before[falls] + after[falls]
    # A register rolls over only from near the top of its dial.
    is_rolled = (
        (rolled <= most[falls])
        & (before[falls] > 0.9 * dial)
        & (rolled < 5 * most[falls] / _MOST_RATE + 0.01 * dial)
    )
    # After a reset it shows what has been used since, which is all of it only if no reading was missed.
    is_whole = (after[falls] > 0) & (hours[falls] * HOUR < 1.5 * interval[falls])
    energy[falls] = np.where(is_rolled, rolled, np.where(is_whole, after[falls], np.nan))
    # A reading of zero, followed by a total as high as before, was no reset.
    zeroed = falls[(after[falls] == 0) & ~is_rolled]
    nonzero = np.flatnonzero(after > 0)
    recovered = (
        nonzero[np.searchsorted(nonzero, zeroed).clip(max=max(len(nonzero) - 1, 0))]
        if len(nonzero)
        else zeroed
    )
    for fall, back in zip(zeroed.tolist(), recovered.tolist(), strict=True):
        if back > fall and after[back] >= before[fall]:
            energy[fall : back + 1] = np.nan
    return np.where(np.abs(energy) <= most, energy, np.nan)
