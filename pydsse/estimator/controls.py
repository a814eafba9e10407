"""Taps and statuses through time, each as a Markov chain over its positions.

The readings say what they can of all controls at once, as if those were continuous. The controls are then decided one
after another, each given the earlier ones, while a later one's relay and report stand in for its decision.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Table
from pydsse.estimator.prior import Controls
from pydsse.estimator.problem import Problem
from pydsse.estimator.relays import Relay
from pydsse.metering.channels import Channels
from pydsse.metering.last_reports import latest_report
from pydsse.physics.chains import smooth_discrete
from pydsse.physics.posterior import Posterior

CERTAIN = 1e-8  # the variance of a position that is not in doubt, in steps squared
_TOLERANCE = assumed.POSITION_TOLERANCE**2


@dataclass(frozen=True)
class Reports:
    """(steps, controls) arrays."""

    state: np.ndarray  # NaN where nothing possible was reported
    latest: np.ndarray  # the last such report, or the usual state before the first

    @classmethod
    def of(cls, table: Table, channels: Channels, before: np.ndarray) -> "Reports":
        """`channels` are the table's own."""
        shape, travel = (len(table), len(before)), channels.feeder.control_table
        columns = np.flatnonzero(channels.place == "control")
        if not len(columns):
            return cls(np.broadcast_to(np.nan, shape), np.broadcast_to(before, shape))
        values, control = table.values[:, columns], channels.index[columns]
        is_tap = travel.kind[control] == "tap"
        status = values.round().clip(0, travel.highest[control])
        lowest, highest = assumed.TAP_RANGE
        possible = np.where(is_tap, (values > lowest) & (values < highest), np.abs(values - status) < 0.25)
        state = np.full(shape, np.nan)
        state[:, control] = np.where(possible, np.where(is_tap, values, status), np.nan)
        latest = latest_report(~np.isnan(state))
        return cls(state, np.where(latest < 0, before, np.take_along_axis(state, latest, axis=0)))


def doubtful_controls(controls: Controls, channels: Channels) -> np.ndarray:
    """Those that can move, or whose report can be wrong. Opening a line is too large a change to treat as doubt."""
    reported = np.isin(np.arange(len(controls.usual)), channels.index[channels.place == "control"])
    return np.flatnonzero(
        ((controls.spread > 0) | reported) & (channels.feeder.control_table.kind != "switch")
    )


def survey_variance(problem: Problem, reported: np.ndarray) -> np.ndarray:
    """(steps, doubtful controls), in their own steps: wide enough for the readings to contradict a report."""
    which = problem.equations.doubtful
    is_tap = problem.channels.feeder.control_table.kind[which] == "tap"
    spread = problem.prior.controls.spread[which]
    unreported = np.where(is_tap, np.where(spread > 0, assumed.TAP_SPREAD**2, 1), np.maximum(spread, 0.05))
    return np.where(reported[:, which], np.where(is_tap, 1, 0.1), unreported)


@dataclass(frozen=True)
class Evidence:
    """What a survey found at each step: a Gaussian over z, in which the controls' changes count from `origin`."""

    origin: np.ndarray  # (steps, controls)
    mean: np.ndarray
    covariance: np.ndarray
    prior_variance: np.ndarray  # (steps, doubtful), which the survey assumed and the chains replace
    found: Posterior  # with the probes


@dataclass(frozen=True)
class Decisions:
    state: np.ndarray  # (steps, controls)
    covariance: np.ndarray  # (steps, doubtful, doubtful) of what is left in doubt, in their own steps
    beliefs: dict[int, np.ndarray]  # by control: over its positions, after the kept steps
    controls: Controls  # as given, or as learned


@dataclass(frozen=True)
class _Linear:
    """A quantity  constant + slope · z + noise  at each step, which is known to be about zero."""

    constant: np.ndarray
    slope: np.ndarray
    noise: np.ndarray  # a variance
    half_width: np.ndarray  # how far from zero it may be

    @property
    def variance(self) -> np.ndarray:
        return self.noise + self.half_width**2 / 3


class _Joint:
    """A Gaussian over z at each step."""

    def __init__(self, mean: np.ndarray, covariance: np.ndarray) -> None:
        self.mean, self.covariance = mean.copy(), covariance.copy()

    def moments(self, known: _Linear) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its mean, its variance without the noise, and its covariance with z."""
        with_z = np.einsum("tij,tj->ti", self.covariance, known.slope)
        return (
            known.constant + (known.slope * self.mean).sum(axis=1),
            (with_z * known.slope).sum(axis=1),
            with_z,
        )

    def update(self, known: _Linear, sign: float = 1.0) -> None:
        """A sign of −1 takes back an earlier update."""
        mean, variance, with_z = self.moments(known)
        gain = with_z / (variance + sign * known.variance)[:, None]
        self.mean -= gain * mean[:, None]
        self.covariance -= gain[:, :, None] * with_z[:, None]


def decide(
    problem: Problem,
    evidence: Evidence,
    reports: Reports,
    hours: np.ndarray,
    beliefs: dict[int, np.ndarray],
    *,
    smooths: bool,
    kept: int,
    learns: bool = False,
) -> Decisions:
    """`hours` is the time since the step before. `learns` also chooses how each control moves, by marginal likelihood."""
    equations, travel = problem.equations, problem.channels.feeder.control_table
    steps, count = len(hours), len(equations.doubtful)
    joint = _Joint(evidence.mean, evidence.covariance)
    controls = Controls(*(array.copy() for array in vars(problem.prior.controls).values()))

    def position_is(j: int, change: np.ndarray) -> _Linear:
        slope = np.broadcast_to(np.eye(joint.mean.shape[1])[problem.shared + j], joint.mean.shape)
        return _Linear(
            -np.nan_to_num(change), slope, np.where(np.isnan(change), np.inf, _TOLERANCE), np.zeros(steps)
        )

    bands, stand_ins = {}, {}
    for j, control in enumerate(equations.doubtful.tolist()):
        step, origin = travel.step[control], evidence.origin[:, control]
        stand_ins[j] = [position_is(j, (reports.state[:, control] - origin) / step)]
        if control in equations.relays and (controls.regulated[control] or learns):
            bands[j] = _band(equations.relays[control], evidence, problem.shared + j, origin, step)
            if controls.regulated[control]:
                stand_ins[j].append(bands[j])
        for each in stand_ins[j]:
            joint.update(each)

    state, root, beliefs = reports.latest.copy(), np.zeros((steps, count, count)), dict(beliefs)
    undecided = np.ones(count, bool)
    # A bank shows only against the loads' own Q, whose errors last. So each step adds only so much of a new look.
    novelty = np.tanh(hours / (2 * assumed.MEMORY_HOURS))
    for j in equations.deciding_order.tolist():
        control, column = int(equations.doubtful[j]), problem.shared + j
        for each in stand_ins[j]:
            joint.update(each, -1.0)
        step, is_tap = travel.step[control], travel.kind[control] == "tap"
        base = problem.channels.feeder.state[control]
        below, above = (
            np.floor(abs(end[control] - base) / step + 1e-6) for end in (travel.lowest, travel.highest)
        )
        positions = base + step * np.arange(-below, above + 1)
        changes = (positions - evidence.origin[:, control, None]) / step
        chain = _Chain(
            positions / step,
            hours,
            _likelihood(joint, column, changes, evidence.prior_variance[:, j], 1.0 if is_tap else novelty),
            (reports.state[:, control] / step).clip(positions[0] / step, positions[-1] / step),
            _relay_moves(joint, bands[j], column, changes) if j in bands else None,
        )
        if learns:
            # With no meter beyond it, a tap shows only in the loads' laws, whose errors add up over the steps.
            is_shown = joint.covariance[:, column, column].min() < assumed.SHOWN_TAP_SPREAD**2
            chain.learn(controls, control, step, is_tap, is_shown)
        belief = chain.posterior(controls, control, step, beliefs, problem.prior.independent, smooths, kept)
        chosen = (belief.cumsum(axis=1) < 0.5).sum(axis=1)
        is_reported = (
            np.abs(reports.latest[:, control].clip(positions[0], positions[-1]) - positions[chosen])
            < step / 2
        )
        state[:, control] = np.where(is_reported, reports.latest[:, control], positions[chosen])

        left = (belief * (np.arange(len(positions)) - chosen[:, None]) ** 2).sum(axis=1) + CERTAIN
        follows = joint.covariance[:, problem.shared :, column] / joint.covariance[:, column, column, None]
        root[:, :, j] = undecided * follows * np.sqrt(left)[:, None]
        undecided[j] = False
        joint.update(position_is(j, (state[:, control] - evidence.origin[:, control]) / step))
    return Decisions(state, root @ root.transpose(0, 2, 1), beliefs, controls)


def _band(relay: Relay, evidence: Evidence, column: int, origin: np.ndarray, step: float) -> _Linear:
    """The tap's distance from the middle of its band, linear in z about the survey's own estimate."""
    found, small = evidence.found, 1e-3
    tap = origin + step * found.latent[:, column]
    offset, half_width = relay.offset(found.probe, tap, step)
    moved = found.probe[:, None] + small * found.probe_response.transpose(0, 2, 1)
    moved_tap = tap[:, None] + small * step * (np.arange(found.latent.shape[1]) == column)
    slope = (relay.offset(moved, moved_tap, step)[0] - offset[:, None]) / small

    direction = np.exp(1j * np.angle(found.probe)) * np.sqrt(found.probe_own_variance)
    noise = _TOLERANCE
    for part in (relay.voltages, relay.currents, relay.remote_voltages):
        nudged = found.probe.copy()
        nudged[:, part] += small * direction[:, part]
        noise += ((relay.offset(nudged, tap, step)[0] - offset) / small) ** 2
    usable = found.converged & np.isfinite(offset + noise + slope.sum(axis=1))
    slope = np.where(usable[:, None], slope, 0)
    constant = np.where(usable, offset - (slope * found.latent).sum(axis=1), 0)
    return _Linear(constant, slope, np.where(usable, noise, _TOLERANCE), np.where(usable, half_width, 1e3))


def _likelihood(
    joint: _Joint, column: int, changes: np.ndarray, prior_variance: np.ndarray, weight: np.ndarray | float
) -> np.ndarray:
    """(steps, positions): what the readings say of one control, with the survey's prior divided out."""
    variance = joint.covariance[:, column, column]
    information = np.maximum(1 / variance - 1 / prior_variance, 0)
    vector = joint.mean[:, column] / variance
    softened = weight / (1 + weight * information * _TOLERANCE)
    log = softened[:, None] * changes * (vector[:, None] - information[:, None] * changes / 2)
    return np.exp(log - log.max(axis=1, keepdims=True)) + 1e-30


def _relay_moves(joint: _Joint, band: _Linear, column: int, changes: np.ndarray) -> np.ndarray:
    """A tap stays while its relay is in band, and otherwise goes to the nearest position that is."""
    mean, variance, with_z = joint.moments(band)
    slope = with_z[:, column] / joint.covariance[:, column, column]
    sigma = np.sqrt(np.maximum(variance - slope * with_z[:, column], 0) + band.noise)[:, None]
    offset = mean[:, None] + np.maximum(slope, 0)[:, None] * (changes - joint.mean[:, column, None])
    by_step = np.maximum(
        band.slope[:, column, None], 0
    )  # with all else as it is, which the readings may not allow

    def share_above(edge: np.ndarray) -> np.ndarray:
        return scipy.special.ndtr((offset - edge) / sigma)

    top = band.half_width[:, None]
    not_low, too_high = share_above(-top), share_above(top)
    low_before, high_before = 1 - share_above(by_step - top), share_above(top - by_step)
    not_low[:, -1], too_high[:, 0] = 1, 0  # it can go no further
    return np.maximum([not_low - too_high, not_low + low_before - 1, high_before - too_high], 0)


class _Chain:
    """One control. Positions and reports are in its own steps."""

    def __init__(
        self,
        positions: np.ndarray,
        hours: np.ndarray,
        readings: np.ndarray,
        reported: np.ndarray,
        moves: np.ndarray | None,
    ) -> None:
        self._positions, self._hours, self._readings, self._moves = positions, hours, readings, moves
        self._is_reported = ~np.isnan(reported)
        if moves is not None:  # it may stay where it is reported, whatever its relay asks
            is_there = np.abs(reported[:, None] - positions) <= 0.5
            moves[0] = np.maximum(moves[0], assumed.BY_HAND_PROBABILITY * is_there)
        wrong = assumed.WRONG_STATE_PROBABILITY / len(positions)
        self._reports = np.where(
            np.abs(reported[:, None] - positions) > 0.5, wrong, 1
        )  # all 1 with no report

    def _usual(self, usual: float, spread: float) -> np.ndarray:
        """Geometric tails with about that mean distance."""
        spread = max(spread, assumed.OTHER_STATUS_PROBABILITY[""] / 5)
        ratio = spread / (1 + spread) if len(self._positions) > 2 else min(spread / max(1 - spread, 0.5), 1)
        weights = ratio ** np.abs(self._positions - usual) + 1e-3
        return weights / weights.sum()

    def _smoothed(
        self,
        likelihood: np.ndarray,
        usual: np.ndarray,
        change_hours: float,
        regulated: bool,
        start: np.ndarray,
        smooths: bool,
    ) -> tuple[np.ndarray, np.ndarray, float]:
        renewal = np.maximum(-np.expm1(-self._hours / change_hours), 1e-9)
        moves = self._moves if regulated else None
        if regulated:
            renewal = np.where(np.isinf(self._hours), 1e-9, renewal)  # the relay also acts on the first step
            renewal[np.isinf(self._hours) & self._is_reported] = assumed.BY_HAND_PROBABILITY
        return smooth_discrete(likelihood, renewal, usual, start, moves, smooths)

    def posterior(
        self,
        controls: Controls,
        control: int,
        step: float,
        beliefs: dict[int, np.ndarray],
        independent: bool,
        smooths: bool,
        kept: int,
    ) -> np.ndarray:
        """(steps, positions). It replaces the control's entry in `beliefs`. Independent steps share only their reports."""
        usual = self._usual(controls.usual[control] / step, controls.spread[control])
        regulated = bool(controls.regulated[control]) and self._moves is not None
        shared = self._reports if independent else self._reports * self._readings
        change_hours = controls.change_hours[control]
        if independent and regulated:
            change_hours = min(change_hours, assumed.CHANGE_HOURS[-1])
        start = beliefs.get(control, usual)
        earlier, later, _ = self._smoothed(
            shared, usual, change_hours, regulated and not independent, start, smooths and not independent
        )
        belief = earlier * shared
        beliefs[control] = belief[kept - 1] / belief[kept - 1].sum()
        belief *= later
        if independent:
            belief *= self._readings
            if regulated and self._moves is not None:
                belief *= self._moves[0] + assumed.UNREGULATED_PROBABILITY
        return belief / belief.sum(axis=1, keepdims=True)

    def learn(self, controls: Controls, control: int, step: float, is_tap: bool, is_shown: bool) -> None:
        """Whether it follows its relay, how often else it changes, and where it usually is.

        Unless some reading or report shows its position, a tap is taken to follow its relay.
        """
        likelihood = self._reports * self._readings
        usual = self._usual(
            controls.usual[control] / step, assumed.TAP_SPREAD if is_tap else controls.spread[control]
        )
        has_relay = self._moves is not None
        options = list(itertools.product(assumed.CHANGE_HOURS, {has_relay and not is_shown, has_relay}))

        def log_probability(option: tuple[float, bool]) -> float:
            against = (
                np.log(assumed.UNREGULATED_PROBABILITY) if self._moves is not None and not option[1] else 0
            )
            as_assumed = option[0] == controls.change_hours[control]
            return self._smoothed(likelihood, usual, *option, usual, False)[2] + against + 2 * as_assumed

        change_hours, regulated = max(options, key=log_probability)
        earlier, later, _ = self._smoothed(likelihood, usual, change_hours, regulated, usual, True)
        belief = earlier * likelihood * later
        occupancy = (belief / belief.sum(axis=1, keepdims=True)).mean(axis=0)
        middle = self._positions[(occupancy.cumsum() < 0.5).sum()]
        controls.usual[control] = middle * step
        controls.spread[control] = max(occupancy @ np.abs(self._positions - middle), CERTAIN)
        controls.change_hours[control] = change_hours
        controls.regulated[control] = regulated


def settled(controls: Controls, moved_by: np.ndarray) -> Controls:
    """A control that never moved in the history, and that no working relay moves, is no longer in doubt."""
    still = (
        (controls.spread < assumed.OTHER_STATUS_PROBABILITY[""] * 2)
        & ~controls.regulated
        & (moved_by != "capcontrol")
    )
    return replace(controls, spread=np.where(still, 0, controls.spread))
