"""What a run of estimates comes to, gathered chunk by chunk in memory that does not grow with the steps."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pydsse.estimator.interface import FAILED, STATUSES, Estimate
from pydsse.estimator.prior import zone_name, zone_named
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels
from pydsse.metering.readings import Readings
from pydsse.outputs.energy import Balance, BalanceMeters, Kilowatts
from pydsse.outputs.event_log import EventLog
from pydsse.outputs.excursions import Excursions, Record, Series, Steps, any_by_owner
from pydsse.outputs.loading import Loading
from pydsse.outputs.standards import Ansi, En50160
from pydsse.outputs.voltage_limits import Customers, Limits, Points, supplied_voltages

LISTED = 100  # things or steps in a summary's lists
SUPPLY_IN_DOUBT = 0.1  # per unit: so wide a sigma means that the node may be dead, not that it may be low
_RECENT_STEPS = 5  # whose median length tells a gap from a step


class Judged(NamedTuple):
    """What the tally worked out for some steps. A network gives no flows."""

    nodes: Series  # per unit, by Tally.points
    customers: Series  # per unit, by Tally.customers.points
    gauges: Series | None  # see Loading.by_asset
    kilowatts: Kilowatts | None


@dataclass
class Calendar:
    """Times are microseconds since 1970."""

    statuses: np.ndarray = field(default_factory=lambda: np.zeros(len(STATUSES), int))
    first: int = 0
    recent: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    failed: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    zone: str = ""

    def add(self, estimate: Estimate) -> Steps:
        """A step stands for the time since the one before, unless that is twice the usual: then steps are missing."""
        time = estimate.time.as_unit("us").asi8
        if not len(self.recent):
            self.first = int(time[0])
        known = np.append(self.recent, time)
        elapsed = np.diff(known) / 3.6e9 if len(known) > 1 else np.zeros(1)
        padded = np.pad(elapsed, (_RECENT_STEPS + len(time) - len(elapsed), 0), "edge")
        hours = padded[_RECENT_STEPS:]
        if elapsed.max() >= 2 * elapsed.min():
            usual = np.median(np.lib.stride_tricks.sliding_window_view(padded[:-1], _RECENT_STEPS), axis=1)
            hours = np.where(hours < 2 * usual, hours, usual)
        self.recent, self.zone = known[-1 - _RECENT_STEPS :], zone_name(estimate.time)
        self.statuses += np.bincount(estimate.code, minlength=len(STATUSES))
        self.failed = np.append(self.failed, time[estimate.code == FAILED])[:LISTED]
        return Steps(time, hours * (estimate.code != FAILED))


@dataclass
class Meters:
    """By channel, in the order in which they first came."""

    names: tuple[str, ...] = ()
    present: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # steps that have a reading
    flagged: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    worst_sigmas: np.ndarray = field(default_factory=lambda: np.zeros(0))
    are_checked: bool = False
    has_voltages: bool = False

    def add(self, estimate: Estimate, readings: Readings) -> None:
        channels, columns = readings.sensors.channels, np.arange(len(self.names))
        if channels.names != self.names:
            self.names = tuple(dict.fromkeys((*self.names, *channels.names)))
            self.present, self.flagged, self.worst_sigmas = (
                np.pad(each, (0, len(self.names) - len(each)))
                for each in (self.present, self.flagged, self.worst_sigmas)
            )
            columns = pd.Index(self.names).get_indexer(channels.names)
        present = len(readings) - np.isnan(readings.values).sum(axis=0)
        self.present[columns] += present
        self.has_voltages |= bool(present[channels.of("v", "vre", "vim")].any())
        self.are_checked |= estimate.suspects is not None
        if estimate.suspects is not None and len(estimate.suspects):
            channel = pd.Index(self.names).get_indexer(estimate.suspects["channel"])
            sigmas = np.abs(estimate.suspects["sigmas"].to_numpy(float))
            np.add.at(self.flagged, channel[channel >= 0], 1)
            np.fmax.at(self.worst_sigmas, channel[channel >= 0], sigmas[channel >= 0])


@dataclass
class State:
    """All that a tally has gathered. It can be copied, and stored as a record."""

    nodes: Excursions
    customers: Excursions
    hours_without_supply: np.ndarray  # by customer
    unbalance: Record
    gauges: Excursions
    balance: Balance
    ansi: Ansi
    en50160: En50160
    has_flows: bool = False
    calendar: Calendar = field(default_factory=Calendar)
    meters: Meters = field(default_factory=Meters)
    events: EventLog = field(default_factory=EventLog)


class Tally:
    """With a `state`, it goes on from where a tally of the same feeder, limits and standard stood."""

    def __init__(
        self,
        feeder: Feeder,
        limits: Limits | None = None,
        standard: str | None = None,
        state: State | None = None,
    ) -> None:
        self.feeder, self.limits, self.standard = feeder, limits or Limits(), standard
        self.points, self.customers, self.loading = Points(feeder), Customers(feeder), Loading(feeder)
        is_phase = np.append(feeder.phase_nodes, False)
        three_phase = is_phase[feeder.bus_phases].all(axis=1)
        self.three_phase_buses = [feeder.buses.names[bus] for bus in np.flatnonzero(three_phase)]
        self._phases = feeder.bus_phases[three_phase].T
        self._meters: tuple[Channels, BalanceMeters] | None = None
        nodes, customers = len(self.points.names), len(self.customers.names)
        self.state = state or State(
            nodes=Excursions.none(nodes, nodes),
            customers=Excursions.none(len(self.customers.owner), customers),
            hours_without_supply=np.zeros(customers),
            unbalance=Record.none(len(self.three_phase_buses)),
            gauges=Excursions.none(len(self.loading.owner), len(self.loading.names)),
            balance=Balance.none(len(feeder.elements), len(feeder.devices)),
            ansi=Ansi.none(self.customers),
            en50160=En50160.none(self.customers),
        )
        self._zone = zone_named(self.state.calendar.zone) if self.state.calendar.zone else None

    def add(self, estimate: Estimate, readings: Readings) -> Judged:
        """Takes in the next steps, and the readings of just those."""
        state, low, high = self.state, self.limits.low, self.limits.high
        steps, self._zone = state.calendar.add(estimate), estimate.time.tz
        state.meters.add(estimate, readings)
        state.events.add(estimate)

        voltages = supplied_voltages(estimate)
        nodes, customers = (
            Series(points.per_unit(voltages), points.sigma(estimate))
            for points in (self.points, self.customers.points)
        )
        state.nodes.add(nodes, steps, np.arange(len(self.points.names)), low, high, SUPPLY_IN_DOUBT)
        state.customers.add(customers, steps, self.customers.owner, low, high, SUPPLY_IN_DOUBT)
        if (no_voltage := np.isnan(customers.values)).any():
            owners, dead = any_by_owner(no_voltage, self.customers.owner)
            state.hours_without_supply[owners] += np.einsum("t,tk->k", steps.hours, dead)
        if verdicts := self.verdicts:
            verdicts.add(self.customers, customers.values, steps)
        state.unbalance.add(np.fmax, Series(self._unbalance(voltages)), steps.time)
        if estimate.power is None:
            return Judged(nodes, customers, None, None)

        if estimate.feeder is not self.feeder:  # it may have further controls, and their terminals
            self.feeder, self.loading = estimate.feeder, Loading(estimate.feeder)
        if len(state.gauges.probability) < len(self.loading.owner):
            state.gauges = state.gauges.widened(len(self.loading.owner))
        gauges, state.has_flows = self.loading.by_gauge(estimate), True
        state.gauges.add(gauges, steps, self.loading.owner, -np.inf, 1)
        channels = readings.sensors.channels
        if self._meters is None or self._meters[0].names != channels.names:
            self._meters = channels, BalanceMeters(channels)
        kilowatts = state.balance.add(estimate, estimate.power, steps, self._meters[1], readings)
        return Judged(nodes, customers, gauges, kilowatts)

    def _unbalance(self, voltages: np.ndarray) -> np.ndarray:
        """Negative over positive sequence. A bus that has lost a phase has none: that is an outage."""
        a, b, c = (voltages.take(nodes, axis=1) for nodes in self._phases)
        common, turning = a - (b + c) / 2, (b - c) * (0.5j * 3**0.5)
        positive, negative = np.abs(common + turning), np.abs(common - turning)
        # A bus that is wired in the other rotation has them swapped.
        ratio = np.minimum(positive, negative) / np.maximum(np.maximum(positive, negative), 1e-9)
        if not (a.all() and b.all() and c.all()):
            ratio[a * b * c == 0] = np.nan
        return ratio

    @property
    def verdicts(self) -> Ansi | En50160 | None:
        return (
            None
            if self.standard is None
            else self.state.ansi
            if self.standard == "ansi"
            else self.state.en50160
        )

    @property
    def lowest(self) -> np.ndarray:
        """By point, and infinite for one that never had a voltage."""
        return np.nan_to_num(self.state.nodes.lowest.value, nan=np.inf)

    @property
    def highest(self) -> np.ndarray:
        return np.nan_to_num(self.state.nodes.highest.value, nan=-np.inf)

    @property
    def worst(self) -> np.ndarray:
        """Each point's voltage when it was farthest outside the limits, or nearest to one."""
        return np.where(self.is_low, self.lowest, self.highest)

    @property
    def is_low(self) -> np.ndarray:
        return self.lowest - self.limits.low <= self.limits.high - self.highest

    def stamps(self, microseconds: Any) -> pd.DatetimeIndex:
        """In the readings' zone."""
        time = pd.DatetimeIndex(np.array(microseconds, np.int64).view("M8[us]"))
        return time if self._zone is None else time.tz_localize("UTC").tz_convert(self._zone)
