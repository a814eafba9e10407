"""Running totals of energy: telling them from the energy of intervals, and taking their differences."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydsse.metering.channels import Channels
from pydsse.metering.measure import base_case, measure
from pydsse.tables.blocks import Block
from pydsse.tables.findings import Findings
from pydsse.tables.timing.spacing import HOUR

_SAMPLE_ROWS = 400
_LONGEST_CLIMB_HOURS = 16  # that a load or the sun keeps up
_NOMINAL_ERROR = 3  # times that a load may well exceed the script's
_MOST_RATE = 50  # times a meter's high rate; a larger jump is a new meter or a bad reading
_DIALS = np.array(sorted([2.0**16, 2.0**32, *10.0 ** np.arange(3, 13)]))  # at which a register starts again


class _Look(NamedTuple):
    """Of a stream's first readings, or of several streams'. Powers are multiples of the load's nominal one."""

    only_rises: float  # apart from resets; of several streams, the share that do
    rises: float
    hours: float
    lowest: float  # the power, if each reading is the energy of an interval
    highest: float
    change: float  # the usual power, if they are a running total

    @property
    def is_high(self) -> bool:
        """Beside its changes, as a net register is although it also falls."""
        return self.lowest > 20 * self.change

    @property
    def is_total(self) -> bool:
        if self.only_rises < 0.75:
            return False
        if self.rises >= 24 and self.hours > _LONGEST_CLIMB_HOURS:
            creeps_up = self.highest < min(_NOMINAL_ERROR**2, 4 * self.lowest)  # as a load of that size may
            return not creeps_up
        is_nearer = 1 / self.highest < self.change < _NOMINAL_ERROR
        return is_nearer and self.highest > (_NOMINAL_ERROR if self.rises >= 3 else _NOMINAL_ERROR**3)

    def is_total_among(self, together: "_Look") -> bool:
        """Some of thousands of loads rise for a few rows by chance, and some registers stand still or fall."""
        if not together.is_total:
            return self.is_total and self.rises >= 8
        if not self.change:
            return self.lowest > _NOMINAL_ERROR
        return bool(self.only_rises or self.is_high)


def mark_running_totals(blocks: Sequence[Block], channels: Channels, findings: Findings) -> None:
    """Replaces the blocks' streams that are registers, and checks those that say so. Each table's meters are judged together."""
    if not channels.is_energy.any():
        return
    nominal_kva = _nominal_kva(channels[channels.is_energy])
    tables = defaultdict(list)
    for block in blocks:
        for k, stream in enumerate(block.streams):
            if stream.is_energy and len(block.time) > 1:
                per_kw = abs(stream.scale) / max(nominal_kva[stream.channel], 1e-9)
                look = _look(block.time, block.values[:, k], per_kw)
                tables[block.label, stream.quantity, stream.energy].append((block.streams, k, look))
    for (label, _, said), energies in tables.items():
        moving = np.array([look for _, _, look in energies if look.change])
        if not len(moving):
            continue
        together = _Look(moving[:, 0].mean(), moving[:, 1].sum(), *np.median(moving[:, 2:], axis=0))
        if said and together.only_rises < 0.5 and not together.is_high:
            problem = f"{label} has running totals that rise and fall like the energies of intervals"
            advice = "give --energy interval or --energy total"
            findings.refuse(problem, [streams[k].channel for streams, k, _ in energies], advice)
        for streams, k, look in [] if said else energies:
            if look.is_total_among(together):
                streams[k] = streams[k]._replace(energy="total")
                what = f"{label}: energies that only rise are read as running totals"
                findings.count(what, streams[k].channel, advice="if they are not, give --energy interval")


def _nominal_kva(channels: Channels) -> dict[str, float]:
    kva = np.abs(measure(channels, base_case(channels.feeder))[0])
    at_device = channels.place == "device"
    kva[at_device] = np.abs(channels.feeder.nominal_power[channels.index[at_device]])
    return dict(zip(channels.names, kva.tolist(), strict=True))


def _look(time: np.ndarray, column: np.ndarray, per_kw: float) -> _Look:
    rows = np.flatnonzero(~np.isnan(column))[:_SAMPLE_ROWS]
    if len(rows) < 2:  # it can only follow the others, and then gives no reading
        return _Look(0, 0, 0, np.inf, np.inf, 0)
    hours = (time[rows[-1]] - time[rows[0]]) / HOUR
    power = np.abs(column[rows]) * per_kw * (len(rows) - 1) / hours
    change = np.diff(power)
    moves = np.sort(np.abs(change[change != 0]))
    rises = int((change > 0).sum())
    resets = int((power[1:] < power[:-1] / 2).sum())
    other_falls = len(moves) - rises - resets
    only_rises = rises > 0 and other_falls <= len(change) // 50 and resets <= max(rises / 4, rises > 1)
    usual_change = moves[(len(moves) - 1) // 2] if len(moves) else 0
    return _Look(only_rises, rises, hours, power.min(), power.max(), usual_change)


def differences(time: np.ndarray, totals: np.ndarray, interval: np.ndarray) -> np.ndarray:
    """The energy between each two readings of a register, or NaN where it is unknown.

    `interval` is the meter's usual one at each difference.
    """
    apart = np.diff(time)
    before, after = totals[:-1], totals[1:]
    energy = after - before
    is_fall = (after < before / 2) & (after >= 0)
    rates = np.abs(energy / apart)[~is_fall & (np.abs(energy) > 0)]
    high = apart * (np.quantile(rates, 0.95, method="lower") if len(rates) else 0)

    falls = np.flatnonzero(is_fall)
    dial = _DIALS[np.searchsorted(_DIALS, before[falls], "right").clip(max=len(_DIALS) - 1)]
    rolled = dial - before[falls] + after[falls]
    # After a reset it shows what has been used since, which is all of it only if no reading was missed.
    is_whole = (after[falls] > 0) & (apart[falls] < 1.5 * interval[falls])
    is_rolled = (before[falls] > 0.9 * dial) & (rolled <= 2 * high[falls])
    is_rolled &= 2 * is_rolled.sum() >= np.count_nonzero(
        after[falls]
    )  # a daily reset may come near the top by chance
    energy[falls] = np.where(is_rolled, rolled, np.where(is_whole, after[falls], np.nan))

    nonzero = np.flatnonzero(after > 0)
    for fall in falls[(after[falls] == 0) & ~is_rolled].tolist():
        # Zeros that are followed by a total as high as before were no reset.
        for back in nonzero[np.searchsorted(nonzero, fall) :][:1].tolist():
            if after[back] >= before[fall]:
                energy[fall : back + 1] = np.nan
    return np.where(np.abs(energy) <= _MOST_RATE * high, energy, np.nan)
