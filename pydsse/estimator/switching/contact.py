"""Which meters show that they have supply, and what it says that some stop together."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.switching.changes import Changes, State, physical
from pydsse.estimator.switching.sections import ALL
from pydsse.metering.readings import Readings, Series
from pydsse.metering.sensors import Sensors

# What a meter shows at a step. Among its channels, the highest counts. A gap is one of a whole export.
NOT_DUE, GAP, SILENT, IDLE, DRAWING, UNCLEAR, ZERO, SUPPLIED = range(8)
_IS_DARK = np.isin(np.arange(8), (SILENT, IDLE, ZERO))
_IS_HEARD = np.isin(np.arange(8), (DRAWING, SUPPLIED))
_BY_LEVEL = np.array([SILENT, IDLE, ZERO, UNCLEAR, SUPPLIED], np.int8)
_WRONG_PHASE, _WRONG_SECTION = np.log([assumed.WRONG_PHASE_PROBABILITY, assumed.HEARD_WITHOUT_SUPPLY])

Count = np.ndarray | np.integer | int


class Meters:
    """The voltage channels and the devices' own powers, grouped by their place and their interval."""

    def __init__(self, sensors: Sensors, changes: Changes) -> None:
        channels = sensors.channels
        feeder, places, self.changes = channels.feeder, changes.channel_places, changes
        self._device = np.where(channels.place == "device", channels.index, -1)
        self._is_voltage = channels.of("v")
        at_node = (channels.place == "node") & ~np.isin(channels.node, feeder.source_nodes)
        is_power = channels.of("p") & (at_node | (channels.place == "device"))
        volts = np.append(feeder.voltages, 0)
        self._usual_volts = np.abs(volts[channels.node] - volts[channels.other])
        self._used = (places >= 0) & (is_power | self._is_voltage)
        keys = places + 2 * changes.tree.size * sensors.mean_over.astype("m8[s]").astype(np.int64)
        self.keys = np.unique(keys[self._used])
        seconds, self.places = np.divmod(self.keys, 2 * changes.tree.size)
        belongs = (places >= 0) & np.isin(keys, self.keys) & ~np.isin(channels.place, ("terminal", "element"))
        self.of_channel = np.where(belongs, np.searchsorted(self.keys, keys), -1)
        self._export = 2 * seconds + np.isin(
            self.places, changes.branch_places
        )  # equal where they come together
        tap = changes.tree.tap[self.places % changes.tree.size]
        self.share_of_tap = 1 / np.bincount(tap)[tap]
        self.inside: Callable[[State], np.ndarray] = lru_cache(1024)(
            lambda state: changes.cut_off(state, self.places)
        )

    def cut_off(self, state: State) -> np.ndarray:
        """A mask of the channels that lack supply, and of the powers of devices that lack a phase."""
        changes = self.changes
        lacking = changes.feeder.branches.device[changes.cut_off(state, changes.branch_places)]
        return np.append(self.inside(state), False)[self.of_channel] | np.isin(self._device, lacking)

    def shown(self, series: Series) -> tuple[np.ndarray, np.ndarray]:
        """The meters of a series, and (rows, those) what they show."""
        columns = np.flatnonzero(self._used[series.columns])
        columns = columns[np.argsort(self.of_channel[series.columns[columns]], kind="stable")]
        channel, values = series.columns[columns], np.abs(series.values.T[columns])
        meters, first = np.unique(self.of_channel[channel], return_index=True)
        found = np.int8(SILENT) + (values >= 0) + (values > 0)
        volts = self._is_voltage[channel]
        level = values[volts] / self._usual_volts[channel[volts], None]
        shown = (level >= assumed.SUPPLIED_VOLTAGE).view(np.int8) + (level >= assumed.SUPPLIED_VOLTAGE / 2)
        found[volts] = _BY_LEVEL[shown + (level > 0) + (level >= 0)]
        found = np.maximum.reduceat(found, first) if len(first) else found
        # Exactly 0 V beside some power is a dead channel. Beside none, it is no supply.
        row, step = np.nonzero(level == 0)
        cells = np.searchsorted(meters, self.of_channel[channel[volts][row]]), step
        found[cells] = np.where(found[cells] == IDLE, ZERO, found[cells])
        if series.span > 1:  # some energy does not show supply all through the interval
            dark = np.pad(_IS_DARK[found], ((0, 0), (1, 1)))
            found[(found == DRAWING) & (dark[:, :-2] | dark[:, 2:])] = UNCLEAR
        for export in np.unique(self._export[meters])[:, None] == self._export[meters]:
            found[np.ix_(export, (found[export] == SILENT).all(axis=0))] = GAP
        return meters, found.T


class Contact:
    """Arrays are (steps, meters). `nearest` is the next word of each meter or, where `causal`, the last."""

    def __init__(
        self,
        meters: Meters,
        readings: Readings,
        before: np.ndarray,
        excused: Iterable[tuple[np.ndarray, np.ndarray]],
        causal: bool,
    ) -> None:
        """`before` is what the meters last showed. `excused` are steps and meters whose darkness is accounted for."""
        self._meters, self._causal = meters, causal
        self._status = status = np.zeros((len(readings), len(meters.places)), np.int8)
        for series in readings.series:
            columns, found = meters.shown(series)
            at = series.last_steps - series.span // 2
            inside = (at >= 0) & (at < len(readings))
            cells = np.ix_(at[inside], columns)
            status[cells] = np.maximum(status[cells], found[inside])
        has_spoken = np.logical_or.accumulate(status > SILENT) | (before != NOT_DUE)
        status *= has_spoken  # one that never has may not exist
        for steps, behind in excused:
            status[steps[:, None] & behind & _IS_DARK[status]] = UNCLEAR
        held = _carried(status * ((status != GAP) & (status != UNCLEAR)), before)
        self._before, self.last = held[:-1], held[-1].copy()
        if causal:
            self.nearest = np.where(status == UNCLEAR, status, held[1:])
        else:
            self.nearest = _carried(status[::-1], self.last)[:0:-1]

    def _falls(self, steps: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the meters that went dark, and of those that could have."""
        status, before = self._status[steps], self._before[steps]
        could = (status > GAP) & ~_IS_DARK[before] & ((before != NOT_DUE) | (status != IDLE))
        return could & _IS_DARK[status], could

    def of_sections(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps and the sections in which most meters go dark, and `of_state` for those outages."""
        meters, sections = self._meters, self._meters.changes.sections
        steps = np.flatnonzero((self._status != self._before).any(axis=1) & (self._status > GAP).any(axis=1))
        fell, could = self._falls(steps)
        status = self._status[steps]

        def totals(values: np.ndarray) -> np.ndarray:
            return sections.runs.totals(meters.places, values.T)

        inside, heard = totals(fell), totals(_IS_HEARD[status])
        cells = section, row = np.nonzero(inside > totals(could & ~fell))
        counted = inside[cells] - (totals(fell & (status == IDLE))[cells] > 0)
        gain = _log_coincidence(counted, fell.sum(axis=1)[row], could.sum(axis=1)[row])
        if (misplaced := heard[cells]).any():
            is_one_conductor = sections.openings.conductor[sections.likeliest[section]] != ALL
            taps = totals(_IS_HEARD[status] * meters.share_of_tap)[cells]
            gain += np.where(is_one_conductor, taps * _WRONG_PHASE, misplaced * _WRONG_SECTION)
        if (status == ZERO).any():
            gain -= np.log(assumed.FILLED_SHARE) * (totals(fell & (status == ZERO))[cells] > 0)
        return steps[row], section, gain

    def unheard(self, steps: np.ndarray) -> np.ndarray:
        """A mask (steps, sections) of those in which no meter shows supply."""
        heard = _IS_HEARD[(self._status if self._causal else self.nearest)[steps]]
        return self._meters.changes.sections.runs.totals(self._meters.places, heard.T).T == 0

    def of_state(self, step: int, state: State) -> float:
        """The log-likelihood ratio of the meters that stop at this step, and of those that go on.

        A few may go on, since a script can have them on the wrong phase or transformer. That counts once, as the others stop.
        """
        meters, status = self._meters, self._status[step]
        if not state or not status.any():
            return 0.0
        inside = meters.inside(state)
        heard, (fell, could) = _IS_HEARD[status] & inside, self._falls(step)
        came_back = np.count_nonzero(heard & _IS_DARK[self._before[step]])
        found = max(came_back, heard.sum() - (_IS_DARK[status] & inside).sum()) * _WRONG_SECTION
        if not (fell & inside).any() or (_IS_DARK[status] & inside).sum() <= (could & ~fell & inside).sum():
            return float(found)
        # It is no coincidence that one load is idle, only that others go dark with it.
        counted = (fell & inside).sum() - int((status[fell & inside] == IDLE).any())
        found += _log_coincidence(counted, fell.sum(), could.sum())
        on_any_phase = meters.inside(frozenset(change for change in state if change.conductor == ALL))
        found += np.where(on_any_phase, _WRONG_SECTION, meters.share_of_tap * _WRONG_PHASE)[heard].sum()
        # An export seldom writes zeros for what it lacks, and a meter with supply seldom reads 0 V.
        cut_off = meters.inside(physical(state))
        filled, no_volts = (
            (status[fell & inside & ~cut_off] == IDLE).any(),
            (status[fell & cut_off] == ZERO).any(),
        )
        return float(found + np.log(assumed.FILLED_SHARE) * (int(filled) - int(no_volts)))

    def of_transition(self, step: int, old: State, new: State) -> float:
        """Likewise of the meters that stay dark: against a section that is back, and for a part of it that is not."""
        meters, found = self._meters, 0.0
        if old == new or not old:
            return found
        dark, free = _IS_DARK[self.nearest[step]], ~meters.inside(new)
        lit = ~dark & (self.nearest[step] > GAP)
        for change in sorted(old):
            back = meters.inside(frozenset([change])) & meters.inside(old) & free
            if (still := np.count_nonzero(dark & back) - np.count_nonzero(lit & back)) > 0:
                found -= _log_coincidence(still, np.count_nonzero(dark & free), np.count_nonzero(free))
        left = meters.inside(new - old) & meters.inside(old - new) & _IS_DARK[self._before[step]]
        if left.any() and self.comes_back(step, old - new):
            found += _log_coincidence(np.count_nonzero(dark & left), np.count_nonzero(dark), len(dark))
        return float(found)

    def stop_together(self, step: int, state: State) -> bool:
        """Most of a state's meters go dark at this step."""
        inside = self._meters.inside(state)
        return bool(2 * np.count_nonzero(self._falls(step)[0] & inside) > np.count_nonzero(inside))

    def turn_off(self, steps: slice, old: State, new: State) -> bool:
        """What goes off is a load or two that read zero, and so may have turned themselves off."""
        status = self.nearest[steps, self._meters.inside(new) & ~self._meters.inside(old)]
        return bool(np.count_nonzero(status.any(axis=0)) <= 2 and (status == IDLE).any())

    def comes_back(self, step: int, state: State) -> bool:
        """Some meters that were dark in this state are no longer so."""
        inside = self._meters.inside(state)
        return bool(
            (
                (self.nearest[step, inside] > GAP)
                & ~_IS_DARK[self.nearest[step, inside]]
                & _IS_DARK[self._before[step, inside]]
            ).any()
        )

    def still_dark(self, step: int, state: State) -> Iterable[int]:
        """The largest sections of a state's outages in which all meters are dark."""
        meters, runs, status = self._meters, self._meters.changes.sections.runs, self.nearest[step]
        dark = _IS_DARK[status] & meters.inside(state)
        totals = runs.totals(meters.places, np.column_stack([dark, ~dark & (status > GAP)]))
        count = np.where(totals[:, 1] == 0, totals[:, 0], 0)
        for section in np.argsort(-count, kind="stable")[: np.count_nonzero(count)].tolist():
            if dark[own := runs.holds(section, meters.places)].any():
                dark &= ~own
                yield section

    def contradicting(self, step: int, state: State) -> np.ndarray:
        """A mask of the meters that are heard in a dead section, or dark on another phase of it."""
        inside, status = self._meters.inside(state), self.nearest[step]
        around = self._meters.inside(frozenset(change._replace(conductor=ALL) for change in state))
        return np.where(inside, _IS_HEARD[status], around & _IS_DARK[status])


def _carried(status: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Each meter's latest status, with `before` in a first row."""
    held = np.vstack([before, status])
    for step in np.flatnonzero(~status.all(axis=1)).tolist():
        np.copyto(held[step + 1], held[step], where=status[step] == NOT_DUE)
    return held


def _log_coincidence(inside: Count, dark: Count, due: Count) -> np.ndarray:
    """How much likelier it is that so many meters `inside` a section are dark if they must be, than by chance.

    By chance, all the meters that are `due` go dark with one probability, which differs from step to step.
    So it says little that a section is dark while many others are too.
    """
    a, b = assumed.DROPOUT_SHARE
    lit = b + due - dark
    return scipy.special.betaln(a + dark - inside, lit) - scipy.special.betaln(a + dark, lit)
