"""What a window of readings says of each state of the network."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.ndimage

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Table, hours_of
from pydsse.estimator.controls import Reports
from pydsse.estimator.switching.changes import Change, State, physical
from pydsse.estimator.switching.contact import NOT_DUE, Contact
from pydsse.estimator.switching.flows import Flows, Recent
from pydsse.estimator.switching.likelihoods import Rows
from pydsse.estimator.switching.model import Model
from pydsse.metering.readings import Readings

RIVALRY = 5.0  # log-odds behind, from which a network is not solved
DECISIVE = 1e3  # log-odds, which a solve that fails gets too


@dataclass(frozen=True)
class Earlier:
    """What the last step leaves for the next."""

    hours: float = -np.inf  # since 1970
    meters: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # their keys
    status: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))
    flows: Recent = field(default_factory=dict)
    volatility: float = 0.0
    reported: np.ndarray = field(default_factory=lambda: np.zeros(0))  # by control, or NaN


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
        self._span = max((series.span for series in readings.series), default=1)
        self.reach = 2 * self._span if self._span > 1 else 1  # steps from a change to the mean that shows it

        is_switch = model.changes.feeder.control_table.kind == "switch"
        reported = np.append(earlier.reported, np.full(len(is_switch) - len(earlier.reported), np.nan))
        self._reports = _reports(readings, reported)
        statuses = np.vstack([reported[is_switch], self._reports.latest[:, is_switch]])
        self.is_reported = np.logical_or.reduce(np.abs(np.diff(statuses, axis=0)) >= 1, axis=1)

        meters = model.meters.keys
        before = np.full(len(meters), NOT_DUE, np.int8)
        before[np.isin(meters, earlier.meters)] = earlier.status[np.isin(earlier.meters, meters)]
        self.contact = Contact(model.meters, readings, before, self._behind_reports(), causal)
        self.flows = flows = Flows(
            model.flow_steps,
            readings,
            self.hours,
            earlier.flows,
            earlier.volatility,
            self.is_reported,
            causal,
        )
        self.last = Earlier(
            self.time[-1], meters, self.contact.last, flows.recent, flows.volatility, self._reports.latest[-1]
        )

    def _behind_reports(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each switch that is reported open: masks of the steps whose means may show it, and of the meters behind it."""
        changes, table = self._model.changes, self._model.changes.feeder.control_table
        is_open = (self._reports.latest == 0) & (table.kind == "switch")
        for control in np.flatnonzero(is_open.any(axis=0)):
            near = scipy.ndimage.maximum_filter1d(is_open[:, control], 2 * self._span - 1)
            outage = Change("outage", int(table.element[control]))
            yield near, changes.behind(outage, self._model.meters.places)

    @cached_property
    def clocks(self) -> list[Rows]:
        found = []
        for table in self._tables():
            steps = self._readings.time.searchsorted(table.time)
            reports = Reports(self._reports.state[steps], self._reports.latest[steps])
            found.append(Rows(self._model, table, steps, reports, self.contact.nearest[steps]))
        return found

    def of_transitions(self, step: int, pairs: list[tuple[State, State]]) -> np.ndarray:
        """The log-likelihood ratio of the step in the flows, and of meters that stay dark."""
        found = np.array([self.contact.of_transition(step, old, new) for old, new in pairs])
        networks = [(physical(old), physical(new)) for old, new in pairs]
        stepping = [
            k
            for k, (old, new) in enumerate(networks)
            if old != new and not self.contact.turn_off(slice(step, step + self.reach), old, new)
        ]
        if stepping:
            pairs = [networks[k] for k in stepping]
            found_dark = np.array(
                [old < new and self.contact.stop_together(step, new - old) for old, new in pairs]
            )
            found[stepping] += self.flows.of_transitions(step, pairs, found_dark)
        return found

    def of_networks(
        self, step: int, states: list[State], odds: np.ndarray, proposed: Collection[Change]
    ) -> np.ndarray:
        """What the step's rows say of each state, against the best.

        A model's errors last, so rows are not independent looks. Among kin, a row counts as its share of the loads' memory.
        Outages are kin, and so is the usual network to them, since loads can have their effect too; but not at the
        step at which their meters stop. Otherwise what lies beyond the reach of such errors counts at each row. Its own
        error goes with its square root, so it counts by its sigmas.
        """
        networks, found = list(map(self._model.visible, states)), np.zeros(len(states))
        others = [frozenset(change for change in network if change.kind != "outage") for network in networks]
        has_outage = np.array([network != rest for network, rest in zip(networks, others, strict=True)])
        same_otherwise = np.array([[one == other for other in others] for one in others])
        networks = _worth_solving(networks, others, same_otherwise, odds, proposed)
        if len(set(networks)) == 1 or self._is_split(step):
            return found

        is_kin = same_otherwise & (has_outage[:, None] == has_outage)
        if not any(self.contact.stop_together(step, network) for network in set(networks)):
            is_kin |= same_otherwise & has_outage
        for clock in self.clocks:
            if (row := clock.row_of(step)) is None:
                continue
            own = np.array([clock.log_likelihood(network, row) for network in networks])
            best = np.where(is_kin, own, -np.inf).max(axis=1)
            behind, lasting = (own.max() - best).clip(max=DECISIVE), assumed.LASTING_EVIDENCE
            novelty = np.tanh(max(clock.hours, self.hours[step]) / (2 * assumed.MEMORY_HOURS))
            found -= novelty * ((best - own).clip(max=DECISIVE) + behind.clip(max=lasting))
            found -= 2 * (np.sqrt(lasting * behind.clip(lasting)) - lasting)
        return found

    def _is_split(self, step: int) -> bool:
        """A mean of the flows on both sides of a step fits neither network."""
        first = max(step + 1 - (self._span - 1) // 2, 0)
        return bool(self.flows.notable[first : step + 1 + self._span // 2].any())


def _worth_solving(
    networks: list[State],
    others: list[State],
    same_otherwise: np.ndarray,
    odds: np.ndarray,
    proposed: Collection[Change],
) -> list[State]:
    """One that is far behind on other grounds shares the lot of what it trails, unless the screen has just picked it."""
    leaders = np.where(same_otherwise, odds, -np.inf).argmax(axis=1)
    first, solved = int(odds.argmax()), []
    for k, leader in enumerate(leaders):
        if odds[k] < odds[first] - RIVALRY and others[k] - others[first] and others[k].isdisjoint(proposed):
            solved.append(networks[first])
        elif odds[k] < odds[leader] - RIVALRY and networks[k] != others[k]:
            solved.append(networks[leader])
        else:
            solved.append(networks[k])
    return solved


def _reports(readings: Readings, before: np.ndarray) -> Reports:
    """NaN for a control that has had none."""
    channels = readings.sensors.channels
    is_report = channels.place == "control"
    if not is_report.any():
        return Reports(*np.broadcast_to(np.nan, (2, len(readings), len(before))))
    reports = readings.columns(is_report)
    table = Table.of_all_channels(reports.time, np.arange(len(reports)), reports.values)
    return Reports.of(table, reports.sensors.channels, before)
