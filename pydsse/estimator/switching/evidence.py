"""What a window of readings says of each state of the network, and which changes are worth a look."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.ndimage

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Table, hours_of
from pydsse.estimator.controls import Reports
from pydsse.estimator.switching.changes import HOURS_A_YEAR, NORMAL, Change, State, physical
from pydsse.estimator.switching.contact import SILENT, Contact
from pydsse.estimator.switching.flow_steps import Step
from pydsse.estimator.switching.likelihoods import Rows
from pydsse.estimator.switching.model import Model
from pydsse.metering.readings import Readings

WORTH_A_LOOK = -8.0  # log-odds, before any solve
MOST_PROPOSALS = 6  # of outages at one step, and of other changes
KEPT_STEPS = 13
RIVALRY = 5.0  # log-odds
DECISIVE = 1e3  # log-odds, which a solve that fails gets too

Proposals = dict[Change, float]  # with the log-odds that later evidence promises each


@dataclass(frozen=True)
class Earlier:
    """What the last step leaves for the next."""

    hours: float = -np.inf  # since 1970
    meters: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # their keys
    status: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))
    flows: dict[str, Sequence[float]] = field(default_factory=dict)  # by channel, of the last KEPT_STEPS
    volatility: float = 0.0  # see FlowSteps.volatility
    reported: np.ndarray = field(default_factory=lambda: np.zeros(0))  # by control, or NaN

    def of_controls(self, count: int) -> np.ndarray:
        return np.append(self.reported, np.full(count - len(self.reported), np.nan))


class Evidence:
    """A mean speaks for the middle step of its interval, or, where `causal`, for the step at which it arrives.

    `tables` gives the rows to solve, and is called only if there is a need.
    """

    def __init__(
        self,
        model: Model,
        readings: Readings,
        tables: Callable[[], Sequence[Table]],
        earlier: Earlier,
        causal: bool,
    ) -> None:
        self._model, self._readings, self._tables = model, readings, tables
        self.time = hours_of(readings.time)
        self.hours = np.diff(self.time, prepend=earlier.hours)
        self._causal, self._longest_mean = (
            causal,
            readings.sensors.mean_over.max(initial=0) / np.timedelta64(1, "h"),
        )
        self._span = span = max((series.span for series in readings.series), default=1)
        self._reach = 2 * span if span > 1 else 1  # steps from a change to the mean that shows it

        meters = model.meters.keys
        before = np.full(len(meters), SILENT, np.int8)
        before[np.isin(meters, earlier.meters)] = earlier.status[np.isin(earlier.meters, meters)]
        reported = earlier.of_controls(len(model.changes.feeder.controls))
        self._reports = _reports(readings, reported)
        self.contact = Contact(model.meters, readings, before, self._behind_reports(), causal)
        keys = [readings.sensors.channels.keys[k] for k in model.flow_steps.columns]
        recent = np.array([earlier.flows.get(key, [np.nan] * KEPT_STEPS) for key in keys]).reshape(
            -1, KEPT_STEPS
        )
        self._flows = np.vstack([recent.T, _snapshots(readings, model.flow_steps.columns)])
        # A step that a report accounts for says nothing more.
        statuses = np.vstack([reported, self._reports.latest])[
            :, model.changes.feeder.control_table.kind == "switch"
        ]
        self.is_reported = np.logical_or.reduce(np.abs(np.diff(statuses, axis=0)) >= 1, axis=1)
        self._notable, self._volatility = model.flow_steps.volatility(
            self._flows[KEPT_STEPS - 1 :], self.hours, earlier.volatility
        )
        flows = dict(zip(keys, self._flows[-KEPT_STEPS:].T.tolist(), strict=True))
        self.last = Earlier(
            self.time[-1], meters, self.contact.last, flows, self._volatility[-1], self._reports.latest[-1]
        )

        self.promise: dict[int, Proposals] = defaultdict(dict)
        self._outages: dict[int, list[Change]] = defaultdict(list)
        self._others: dict[int, list[Change]] = defaultdict(list)
        self._is_outage = np.zeros(len(readings), bool)  # likelier than not, before any solve
        self._propose_outages()
        if model.changes.reconfigurations:
            self._propose_others()
        self.stirring = self._outages.keys() | self._others.keys()

    def _behind_reports(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each switch that is reported open: masks of the steps at which a mean may show it, and of the meters behind it."""
        changes, table = self._model.changes, self._model.changes.feeder.control_table
        for control in np.flatnonzero((self._reports.latest == 0).any(axis=0) & (table.kind == "switch")):
            near = scipy.ndimage.maximum_filter1d(self._reports.latest[:, control] == 0, 2 * self._span - 1)
            yield (
                near,
                changes.behind(Change("outage", int(table.element[control])), self._model.meters.places),
            )

    @cached_property
    def _clocks(self) -> list[Rows]:
        found = []
        for table in self._tables():
            steps = self._readings.time.searchsorted(table.time)
            reports = Reports(self._reports.state[steps], self._reports.latest[steps])
            found.append(Rows(self._model, table, steps, reports, self.contact.nearest[steps]))
        return found

    def _flow_steps(self, step: int, looks_back: bool) -> list[Step]:
        """Meters that are found dark as their means arrive went off at some step of the last two intervals."""
        count, last = 1, step + KEPT_STEPS
        if looks_back and self._causal:
            count = int(np.clip(round(2 * self._longest_mean / self.hours[step]), 1, KEPT_STEPS - 1))
        unreported = np.nan if self.is_reported[step] else 0.0
        return [
            Step(
                self._flows[row - 1], self._flows[row] + unreported, self.hours[step], self._volatility[step]
            )
            for row in range(last, last - count, -1)
        ]

    def _promised(self, step: int, change: Change, log_odds: float) -> range:
        """The steps at which a change that shows at this one may have begun."""
        steps = range(max(step + 1 - self._reach, 0), step + 1)
        for each in steps:
            self.promise[each][change] = max(self.promise[each].get(change, 0), log_odds)
        return steps

    def _log_start(self, step: np.ndarray | int, yearly: np.ndarray) -> np.ndarray:
        return np.log(yearly / HOURS_A_YEAR * np.minimum(self.hours[step], assumed.OUTAGE_HOURS))

    def _propose_outages(self) -> None:
        changes, flow_steps = self._model.changes, self._model.flow_steps
        step, section, gain = self.contact.of_sections()
        odds = self._log_start(step, changes.sections.rate[section]) + gain
        notable = self._notable
        after_notable = np.convolve(notable, np.ones(self._reach))[: len(notable)] > 0
        silences: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(changes.sections)))
        for k in np.flatnonzero((odds > WORTH_A_LOOK) | after_notable[step] & (gain > 0)).tolist():
            for each in self._promised(int(step[k]), changes.at(section[k], "outage"), gain[k]):
                silences[each][section[k]] = max(silences[each][section[k]], gain[k])
            self._promised(int(step[k]), changes.at(section[k], "silence"), gain[k])
        self._is_outage[step[odds > -WORTH_A_LOOK]] = True

        steps = np.union1d(np.flatnonzero(notable), list(silences)).astype(int)
        for at, unheard in zip(steps.tolist(), self.contact.unheard(steps), strict=True):
            candidates = np.flatnonzero(unheard | (silences[at] > 0))
            silence = silences.pop(at)[candidates]
            odds = self._log_start(at, changes.sections.rate[candidates]) + silence
            shown = [flow_steps.of_sections(each, candidates) for each in self._flow_steps(at, silence.any())]
            odds += np.where(silence > 0, np.logaddexp.reduce(shown), shown[0])
            for k in _best(odds):
                kinds = ("outage", "silence") if silence[k] else ("outage",)
                self._outages[at] += [changes.at(candidates[k], kind) for kind in kinds]

    def _propose_others(self) -> None:
        for clock in self._clocks:
            if clock.screen.changes:
                gains = clock.gains(NORMAL, slice(None))
                for row in np.flatnonzero(gains.max(axis=1) > 0).tolist():
                    step = int(clock.steps[row])
                    for change, gain in self._screened(clock, step, gains[row]):
                        for each in self._promised(step, change, gain):
                            self._others[each].append(change)

    def _screened(self, clock: Rows, step: int, gains: np.ndarray) -> list[tuple[Change, float]]:
        yearly = np.array([self._model.changes.reconfigurations[change] for change in clock.screen.changes])
        return [(clock.screen.changes[k], gains[k]) for k in _best(self._log_start(step, yearly) + gains)]

    def proposals(self, step: int, leader: State) -> list[Change]:
        """The changes that may begin at a step. An outage would pass for all kinds of others on the usual network."""
        changes, found = self._model.changes, self._outages.get(step, [])
        outages = frozenset(change for change in self._visible(leader) if change.kind == "outage")
        if self.contact.comes_back(step, physical(leader)):
            sections = itertools.islice(self.contact.still_dark(step, physical(leader)), MOST_PROPOSALS)
            found = [
                *(changes.at(section, "outage") for section in sections),
                *found,
                *self._others.get(step, []),
            ]
        elif outages and changes.reconfigurations:
            for clock in self._clocks:
                if clock.screen.changes and (row := clock.row_of(step)) is not None:
                    screened = dict(self._screened(clock, step, clock.gains_at(outages, row)))
                    self.promise[step] |= screened
                    found = [*found, *screened]
        elif not self._is_outage[step : step + self._reach].any():
            found = [*found, *self._others.get(step, [])]
        return list(dict.fromkeys(found))

    def of_transitions(self, step: int, pairs: list[tuple[State, State]]) -> np.ndarray:
        """The log-likelihood ratio of the step in the flows, and of meters that stay dark."""
        found = np.array([self.contact.of_transition(step, old, new) for old, new in pairs])
        networks = [(physical(old), physical(new)) for old, new in pairs]
        stepping = [
            k
            for k, (old, new) in enumerate(networks)
            if old != new and not self.contact.turn_off(slice(step, step + self._reach), old, new)
        ]
        if stepping:
            pairs = [networks[k] for k in stepping]
            late = [old < new and self.contact.stop_together(step, new - old) for old, new in pairs]
            shown = [
                self._model.flow_steps.of_transitions(each, pairs)
                for each in self._flow_steps(step, any(late))
            ]
            found[stepping] += np.where(late, np.logaddexp.reduce(shown), shown[0])
        return found

    def _visible(self, state: State) -> State:
        """Without what is too small for any flow meter, if there are such meters."""
        changes, visible = self._model.changes, self._model.flow_steps.is_visible
        return frozenset(
            change
            for change in physical(state)
            if change.kind != "outage" or visible[changes.section_of(change)] or not visible.any()
        )

    def _is_split(self, step: int) -> bool:
        """A mean of the flows on both sides of a step fits neither network."""
        return bool(
            self._notable[max(step + 1 - (self._span - 1) // 2, 0) : step + 1 + self._span // 2].any()
        )

    def of_networks(self, step: int, states: list[State], odds: np.ndarray) -> np.ndarray:
        """What the step's rows say of each state, against the best.

        A model's errors last, so rows are not independent looks: each counts as its share of the loads' memory. That
        is all that speaks for an outage, whose effect loads can have too, but for the look at which its meters stop.
        Otherwise what lies beyond the reach of such errors counts at each row. Its own error goes with its square
        root, so it counts by its sigmas.
        """
        networks, found = list(map(self._visible, states)), np.zeros(len(states))
        others = [frozenset(change for change in network if change.kind != "outage") for network in networks]
        has_outage = np.array([network != rest for network, rest in zip(networks, others, strict=True)])
        same_otherwise = np.array([[one == other for other in others] for one in others])
        # An outage that is far behind on other grounds is not solved, and shares the lot of what it trails.
        leader = np.where(same_otherwise, odds, -np.inf).argmax(axis=1)
        networks = [
            networks[first if has_outage[k] and odds[k] < odds[first] - RIVALRY else k]
            for k, first in enumerate(leader)
        ]
        # So does any other change that is, unless the screen has just picked it.
        first, picked = int(odds.argmax()), self.promise.get(step, {})
        for k, rest in enumerate(others):
            if odds[k] < odds[first] - RIVALRY and rest - others[first] and not rest & picked.keys():
                networks[k] = networks[first]
        is_kin = same_otherwise & (has_outage[:, None] == has_outage)
        if not any(self.contact.stop_together(step, network) for network in set(networks)):
            is_kin |= same_otherwise & has_outage
        for clock in self._clocks if len(set(networks)) > 1 else ():
            if (row := clock.row_of(step)) is None or self._is_split(step):
                continue
            own = np.array([clock.log_likelihood(network, row) for network in networks])
            best = np.where(is_kin, own, -np.inf).max(axis=1)
            behind, lasting = (own.max() - best).clip(max=DECISIVE), assumed.LASTING_EVIDENCE
            novelty = np.tanh(max(clock.hours, self.hours[step]) / (2 * assumed.MEMORY_HOURS))
            found -= novelty * ((best - own).clip(max=DECISIVE) + behind.clip(max=lasting))
            found -= 2 * (np.sqrt(lasting * behind.clip(lasting)) - lasting)
        return found


def _best(log_odds: np.ndarray) -> list[int]:
    order = np.argsort(-log_odds, kind="stable")[:MOST_PROPOSALS]
    return order[log_odds[order] > WORTH_A_LOOK].tolist()


def _snapshots(readings: Readings, columns: np.ndarray) -> np.ndarray:
    values = np.full((len(readings), len(columns)), np.nan)
    for series in readings.series:
        if series.span == 1:
            _, mine, theirs = np.intersect1d(columns, series.columns, return_indices=True)
            cells = np.ix_(series.last_steps, mine)
            values[cells] = np.fmax(values[cells], series.values[:, theirs])
    return values


def _reports(readings: Readings, before: np.ndarray) -> Reports:
    """NaN for a control that has had none."""
    channels = readings.sensors.channels
    is_report = channels.place == "control"
    if not is_report.any():
        return Reports(*np.broadcast_to(np.nan, (2, len(readings), len(before))))
    reports = readings.columns(is_report)
    table = Table.of_all_channels(reports.time, np.arange(len(reports)), reports.values)
    return Reports.of(table, reports.sensors.channels, before)
