"""Estimates a window of steps from a belief and the readings, and gives the belief after it.

A survey solves every row under the stationary prior, in parallel lanes. What it finds of the controls, of z, of each
device and of each meter then goes through their chains in time. The final solve gives each row the prior that all the
other rows imply. On nested clocks both run from the longest intervals down: a shorter row is its parent's mean plus a
deviation, which the parent's readings say nothing of.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator import controls, faults
from pydsse.estimator.clocks import Table, hours_of, rows_under
from pydsse.estimator.controls import CERTAIN, Decisions, Evidence, Reports
from pydsse.estimator.equations import Equations
from pydsse.estimator.faults import Faults
from pydsse.estimator.malfunctions import malfunctions
from pydsse.estimator.prior import Meters, Prior, combined
from pydsse.estimator.problem import Problem
from pydsse.metering.sensors import Sensors
from pydsse.physics.chains import DeviceChain, filter_latent, smooth_discrete
from pydsse.physics.posterior import SOURCE_VARIABLES, Observations, Posterior

_FOR_CHILDREN = ("power", "free", "expected", "noise_variance")
_INFORMATION = ("information", "information_vector", "latent")
_FOR_DEVICES = ("own_information", "own_vector")
_FOR_RELAYS = ("probe", "probe_response")


@dataclass(frozen=True)
class Belief:
    """All that the earlier steps say of the later ones. What is absent is as the prior has it."""

    hours: dict[float, float] = field(default_factory=dict)  # by clock: of its last row, since 1970
    latent: tuple[np.ndarray, np.ndarray] | None = None
    devices: np.ndarray | None = None
    positions: dict[int, np.ndarray] = field(default_factory=dict)  # by control
    reported: np.ndarray | None = None  # each control's latest report
    broken: dict[tuple[float, str], float] = field(default_factory=dict)  # by clock and channel
    stopped: dict[int, float] = field(default_factory=dict)  # by control: that it does not work
    switching: dict[str, Any] = field(default_factory=dict)  # the record of a switching.course.Memory

    def as_record(self) -> dict[str, Any]:
        return vars(self) | {
            "hours": list(self.hours.items()),
            "latent": self.latent and dict(enumerate(self.latent)),
            "broken": [(*key, probability) for key, probability in self.broken.items()],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Belief":
        return cls(
            hours=dict(record["hours"]),
            latent=record["latent"] and tuple(record["latent"].values()),
            devices=record["devices"],
            positions={int(control): belief for control, belief in record["positions"].items()},
            reported=record["reported"],
            broken={(hours, key): probability for hours, key, probability in record["broken"]},
            stopped={int(control): belief for control, belief in record["stopped"].items()},
            switching=record["switching"],
        )


class Problems:
    """The solvers for one prior and one set of sensors, each made on first use. `equations` can outlast a prior.

    On a switched network, `usual` are the problems of the script's own.
    """

    def __init__(
        self,
        prior: Prior,
        sensors: Sensors,
        meters: Meters,
        equations: dict[bytes, Equations] | None = None,
        usual: "Problems | None" = None,
    ) -> None:
        self.prior, self.sensors, self.meters, self._usual = prior, sensors, meters, usual
        self.doubtful = controls.doubtful_controls(prior.controls, sensors.channels)
        self.equations = {} if equations is None else equations
        self._made: dict[tuple[object, ...], Problem] = {}

    def of(self, table: Table, parent: Table | None = None) -> Problem:
        within, samples_within = None, np.full(len(table.columns), np.inf)
        if parent is not None:
            within = parent.hours
            samples_within[np.isin(table.columns, parent.columns)] = parent.samples[
                np.isin(parent.columns, table.columns)
            ]
        key = (
            table.hours,
            within,
            table.columns.tobytes(),
            table.samples.tobytes(),
            samples_within.tobytes(),
        )
        if key not in self._made:
            whole = len(table.columns) == len(self.sensors.channels)
            sensors = self.sensors if whole else self.sensors[table.columns]
            wiring = table.columns.tobytes() + b"|" + self.doubtful.tobytes()
            if wiring not in self.equations:
                self.equations[wiring] = Equations(
                    sensors.channels, self.doubtful, self.prior.source.angle_offset
                )
            meters = self.meters.at(table.columns)
            self._made[key] = Problem(
                self.prior,
                sensors,
                meters,
                self.equations[wiring],
                table.hours,
                within,
                table.samples,
                samples_within,
                self._usual.of(table, parent) if self._usual else None,
            )
        return self._made[key]


@dataclass(frozen=True)
class Solved:
    """The rows of one clock."""

    table: Table
    problem: Problem
    given: Observations
    found: Posterior
    faults: Faults


@dataclass(frozen=True)
class Result:
    levels: list[Solved]  # the longest intervals first
    decisions: Decisions
    belief: Belief
    means: list[Solved]  # the mean voltages that a causal estimate took in
    malfunctions: dict[int, np.ndarray]  # by control: the probability at each step


@dataclass(frozen=True)
class _Survey:
    solved: Solved
    mean: np.ndarray  # of z
    covariance: np.ndarray
    control_variance: np.ndarray  # of the prior that it assumed


class Window:
    """`tables` are nested clocks, of which the first `kept` top rows are wanted; the rest only inform them.

    `causal` uses no later row, and takes the `means` of arrivals.causal_tables. While a prior is being fitted,
    `learning` leaves out the chains of z and of the devices, and the search for faults.
    """

    def __init__(
        self,
        problems: Problems,
        tables: list[Table],
        belief: Belief,
        kept: int | None = None,
        *,
        causal: bool = False,
        means: Sequence[Table] = (),
        learning: bool = False,
    ) -> None:
        self._problems, self._tables, self._belief, self._means = problems, tables, belief, means
        self._prior, self._causal, self._learning = problems.prior, causal, learning
        self._levels = [
            problems.of(table, parent) for table, parent in zip(tables, [None, *tables], strict=False)
        ]
        self._kept = [len(tables[0]) if kept is None else kept]
        for table in tables[1:]:
            self._kept.append(int(np.searchsorted(np.asarray(table.parent), self._kept[-1])))
        self._doubtful = problems.doubtful
        self._steps = self._levels[0].channels.feeder.control_table.step[self._doubtful]
        before, channels = self._prior.controls.usual.copy(), problems.sensors.channels
        if belief.reported is not None:
            reported = channels.index[(channels.place == "control") & (channels.index < len(belief.reported))]
            before[reported] = belief.reported[reported]
        self._reports = Reports.of(tables[-1], self._levels[-1].channels, before)

    def solve(self, wanted: Sequence[str], learns_controls: bool = False) -> Result:
        top, belief = self._tables[0], self._belief
        in_time = not (self._prior.independent or self._learning) and (len(top) > 1 or self._causal)
        surveys = self._survey(len(self._tables) if len(self._doubtful) else int(in_time), in_time)
        means = [self._surveyed(table, self._problems.of(table), None, _INFORMATION) for table in self._means]
        message = self._message_of(means)
        decisions = self._decide(surveys, message, learns_controls)
        belief = replace(
            belief,
            hours={
                table.hours: hours_of(table.time)[kept - 1]
                for table, kept in zip(self._tables, self._kept, strict=True)
            },
            positions=decisions.beliefs,
            reported=self._reports.latest[self._kept[-1] - 1],
            broken=dict(belief.broken),
            stopped=dict(belief.stopped),
        )

        levels: list[Solved] = []
        watches = "voltages" in wanted and not self._learning
        tables = (
            self._tables if self._kept[0] == len(top) else rows_under(self._tables, np.arange(self._kept[0]))
        )
        for level, (table, problem) in enumerate(zip(tables, self._levels, strict=True)):
            kept, is_last = len(table), level == len(tables) - 1
            state, change, variance = self._mean_controls(decisions, level)
            given = _observations(problem, table, levels[-1] if levels else None, state[:kept])
            shared = None
            if level == 0 and in_time:
                shared, latent, belief = self._latent_in_time(
                    surveys[0], message, state, change, variance, belief
                )
                given, belief = self._devices_in_time(surveys[0].solved, latent, given, belief)
            doubt = decisions.covariance[:kept] if is_last else CERTAIN * np.eye(len(self._doubtful))
            given = _with_latent_prior(_with_changes(given, problem, change[:kept]), problem, shared, doubt)
            earlier, broken = None, None
            if level < len(surveys):
                earlier = surveys[level].solved.faults
                broken = self._health(surveys[level].solved, kept, belief.broken) if in_time else None
                earlier = earlier[earlier.steps < kept]
            asked = (*wanted, *(() if is_last else _FOR_CHILDREN))
            asked += ("probe",) if is_last and watches and problem.equations.relays else ()
            levels.append(self._solved(table, problem, given, asked, True, earlier, broken))
        decisions = replace(decisions, state=decisions.state[: self._kept[-1]])
        last, stopped = levels[-1], {}
        if watches:
            hours = self._elapsed(last.table)
            stopped = malfunctions(
                last.problem, last.found, decisions, hours, belief.stopped, not self._causal
            )
        return Result(levels, decisions, belief, [survey.solved for survey in means], stopped)

    def _solved(
        self,
        table: Table,
        problem: Problem,
        given: Observations,
        wanted: Sequence[str],
        decided: bool,
        earlier: Faults | None = None,
        broken: np.ndarray | None = None,
    ) -> Solved:
        wanted = tuple(dict.fromkeys(wanted))
        if self._learning:
            return Solved(table, problem, given, problem.judge(given, wanted, decided), Faults.none(problem))
        found, judged = faults.solve_robustly(
            problem, given, wanted, decided=decided, earlier=earlier, broken=broken, screens=not self._causal
        )
        return Solved(table, problem, given, found, judged)

    def _survey(self, levels: int, in_time: bool) -> list[_Survey]:
        surveys: list[_Survey] = []
        for level in range(levels):
            problem = self._levels[level]
            wanted = [*_INFORMATION, *(_FOR_DEVICES if in_time and level == 0 else ())]
            wanted += _FOR_CHILDREN if level < levels - 1 else ()
            if problem.equations.relays:
                wanted += (*_FOR_RELAYS, "probe_own_variance") if self._causal else _FOR_RELAYS
            surveys.append(
                self._surveyed(self._tables[level], problem, surveys[-1] if surveys else None, wanted)
            )
        return surveys

    def _rows_of(self, table: Table) -> np.ndarray:
        """The step that ends each row, among the window's."""
        return np.searchsorted(self._tables[-1].last_step, table.last_step)

    def _surveyed(
        self, table: Table, problem: Problem, parent: _Survey | None, wanted: Sequence[str]
    ) -> _Survey:
        rows, shared = self._rows_of(table), problem.shared
        origin = self._reports.latest[rows]
        given = _observations(problem, table, parent.solved if parent else None, origin)
        rank, own = shared + len(self._doubtful), np.arange(shared, shared + len(self._doubtful))
        mean, covariance = np.zeros((len(table), rank)), np.tile(np.eye(rank), (len(table), 1, 1))
        if parent is None:
            variance = controls.survey_variance(problem, ~np.isnan(self._reports.state[rows]))
            covariance[:, own, own] = variance
        else:
            moved = (self._reports.latest[self._rows_of(parent.solved.table)][table.parent] - origin)[
                :, self._doubtful
            ]
            change = parent.mean[table.parent, shared:]
            # A mean between two positions has spent some time at each. A report that changed shows the move itself.
            between = np.abs(change - change.round())
            inside = between * (1 - between) + assumed.POSITION_TOLERANCE**2 + (moved / self._steps) ** 2
            mean[:, shared:] = change + moved / self._steps
            covariance[:, own, own] = inside
            units = np.append(parent.solved.problem.latent_units / problem.latent_units, np.ones(len(own)))
            covariance += parent.covariance[table.parent] * np.outer(units, units)
            variance = parent.control_variance[table.parent] + inside
        precision = (
            np.linalg.inv(covariance) if parent else np.eye(rank) / np.diagonal(covariance, 0, 1, 2)[:, None]
        )
        if len(own):
            given = replace(given, latent_precision=precision, latent_vector=_times(precision, mean))
            given = _with_linear_controls(given, problem)
        solved = self._solved(table, problem, given, wanted, False)
        found = solved.found
        for array in (found.information, found.information_vector, found.latent):
            array[~found.converged] = 0
        if "probe" in wanted and not self._causal:  # it needs the selected inverse, and hardly differs by row
            above = parent.solved.found.probe_own_variance if parent else 0
            found.probe_own_variance = problem.usual_probe_variance + above
        covariance = np.linalg.inv(precision + found.information) if len(own) else covariance
        return _Survey(solved, found.latent, covariance, variance)

    def _message_of(self, means: list[_Survey]) -> tuple[np.ndarray, np.ndarray] | None:
        """What mean voltages say of the source and the controls at their last step, in information form over z."""
        if not means:
            return None
        problem = self._levels[-1]
        rank, loads = problem.shared + len(self._doubtful), self._prior.devices.factors.shape[1]
        information, vector = (
            np.zeros((len(self._tables[-1]), rank, rank)),
            np.zeros((len(self._tables[-1]), rank)),
        )
        for survey in means:
            found, rows = survey.solved.found, self._rows_of(survey.solved.table)
            nothing = np.zeros((len(rows), loads))
            matrix, part = _marginal(
                found.information, found.information_vector, slice(loads), nothing, np.eye(loads)
            )
            units = (problem.latent_units / survey.solved.problem.latent_units)[loads:]
            strays = np.append(np.maximum(1 - units**-2.0, 0), np.full(len(self._doubtful), 0.25))
            units = np.append(units, np.ones(len(self._doubtful)))
            matrix, part = matrix * np.outer(units, units), part * units
            diluted = np.linalg.inv(np.eye(rank - loads) + matrix * strays)
            information[rows, loads:, loads:] += diluted @ matrix
            vector[rows, loads:] += _times(diluted, part)
        return information, vector

    def _decide(
        self, surveys: list[_Survey], message: tuple[np.ndarray, np.ndarray] | None, learns: bool
    ) -> Decisions:
        table, problem = self._tables[-1], self._levels[-1]
        if not len(self._doubtful):
            return Decisions(self._reports.latest, np.zeros((len(table), 0, 0)), {}, self._prior.controls)
        survey = surveys[-1]
        mean, covariance, found = survey.mean, survey.covariance, survey.solved.found
        if message:
            precision = np.linalg.inv(covariance)
            covariance = np.linalg.inv(precision + message[0])
            mean = _times(covariance, _times(precision, mean) + message[1])
        evidence = Evidence(self._reports.latest, mean, covariance, survey.control_variance, found)
        return controls.decide(
            problem,
            evidence,
            self._reports,
            self._elapsed(table),
            self._belief.positions,
            smooths=not self._causal,
            kept=self._kept[-1],
            learns=learns,
        )

    def _elapsed(self, table: Table) -> np.ndarray:
        return table.elapsed(self._belief.hours.get(table.hours, -np.inf))

    def _mean_controls(self, decisions: Decisions, level: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of a clock: the state at its end, how many steps its mean is from that, and that mean's variance."""
        last = self._rows_of(self._tables[level])
        state, doubtful = decisions.state[last], self._doubtful
        if not len(doubtful):
            return state, state[:, :0], state[:, :0]
        first = np.append(0, last[:-1] + 1)
        count = (last + 1 - first)[:, None]
        mean = np.add.reduceat(decisions.state[:, doubtful], first) / count
        variance = np.add.reduceat(np.diagonal(decisions.covariance, axis1=1, axis2=2), first) / count
        return state, (mean - state[:, doubtful]) / self._steps, variance

    def _latent_in_time(
        self,
        survey: _Survey,
        message: tuple[np.ndarray, np.ndarray] | None,
        state: np.ndarray,
        change: np.ndarray,
        variance: np.ndarray,
        belief: Belief,
    ) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, Belief]:
        """The shared part of z: each row's prior from the others in information form, its mean given all, and the belief."""
        table, found, kept = survey.solved.table, survey.solved.found, self._kept[0]
        held = slice(survey.solved.problem.shared, None)
        change = (
            change + (state - self._reports.latest[self._rows_of(table)])[:, self._doubtful] / self._steps
        )
        certainty = np.eye(len(self._doubtful)) / variance[:, None]
        information, vector = _marginal(found.information, found.information_vector, held, change, certainty)
        more = _marginal(*message, held, change, certainty) if message else (0, 0)
        information, vector = information + more[0], vector + more[1]

        memory = np.append(self._prior.devices.factor_process.memory, self._prior.source.process.memory)
        correlation = np.exp(-self._elapsed(table)[:, None] / memory)
        jumps = assumed.FORGETTING_PROBABILITY
        first = filter_latent(correlation[:kept], information[:kept], vector[:kept], jumps, belief.latent)
        rest = filter_latent(correlation[kept:], information[kept:], vector[kept:], jumps, first.belief)
        precision, prior_vector = (
            np.concatenate([first.precision, rest.precision]),
            np.concatenate([first.vector, rest.vector]),
        )
        if not self._causal:
            backwards = np.vstack([0 * memory, correlation[:0:-1]])
            later = filter_latent(backwards, information[::-1], vector[::-1], jumps)
            precision += later.precision[::-1] - np.eye(len(memory))
            prior_vector += later.vector[::-1]
        latent = np.linalg.solve(precision + information, (prior_vector + vector)[..., None])[..., 0]
        prior = (precision + more[0])[:kept], (prior_vector + more[1])[:kept]
        return prior, latent, replace(belief, latent=first.belief)

    def _devices_in_time(
        self, survey: Solved, latent: np.ndarray, given: Observations, belief: Belief
    ) -> tuple[Observations, Belief]:
        """Each device's own deviation, from its own readings in the other rows."""
        problem, process = survey.problem, self._prior.devices.own_process
        if belief.devices is None and not (problem.equations.device >= 0).any():
            return given, belief
        chain = DeviceChain(
            problem.gaussian.own, process.white, process.memory, assumed.FORGETTING_PROBABILITY
        )
        evidence = own_evidence(survey.found, combined(latent[:, :-1], problem.gaussian.factors.T))
        start = chain.stationary() if belief.devices is None else belief.devices
        others, end = chain.given_the_others(
            self._elapsed(survey.table), evidence, start, not self._causal, len(given)
        )
        others = others[: len(given)]
        shift = others[:, 0] + 1j * others[:, 1]
        shift += 0 if given.shift is None else given.shift
        return replace(given, shift=shift, own_by_step=others[:, 2:].transpose(0, 2, 1)), replace(
            belief, devices=end
        )

    def _health(
        self, survey: Solved, kept: int, beliefs: dict[tuple[float, str], float]
    ) -> np.ndarray | None:
        """(rows, channels): the probability that a meter is broken, from its other rows. It updates `beliefs`."""
        table, keys = survey.table, [(survey.table.hours, key) for key in survey.problem.channels.keys]
        often = survey.faults.rejected.sum(axis=0) > (0 if self._causal else 1)
        columns = [k for k, key in enumerate(keys) if often[k] or key in beliefs]
        if not columns:
            return None
        rejected, broken = survey.faults.mask(len(table)), np.zeros(table.values.shape)
        renewal = -np.expm1(-self._elapsed(table) / assumed.BROKEN_HOURS)
        usual = np.array([1 - assumed.BROKEN_SHARE, assumed.BROKEN_SHARE])
        found_out = np.array(assumed.REJECTION_PROBABILITIES)
        for k in columns:
            present = ~np.isnan(table.values[:, k, None])
            likelihood = np.where(rejected[:, k, None], found_out, np.where(present, 1 - found_out, 1))
            start = beliefs.get(keys[k], usual[1])
            earlier, later, _ = smooth_discrete(
                likelihood, renewal, usual, np.array([1 - start, start]), smooths=not self._causal
            )
            others, last = earlier * later, earlier[kept - 1] * likelihood[kept - 1]
            broken[:, k] = np.where(present[:, 0], found_out[1] * others[:, 1] / others.sum(axis=1), 0)
            beliefs[keys[k]] = last[1] / last.sum()
        return np.where(broken > assumed.BROKEN_NOTICE, broken, 0)[:kept]


def own_evidence(found: Posterior, shared: np.ndarray) -> np.ndarray:
    """For a DeviceChain: what its own readings say of each device, less the (rows, devices) part that z explains."""
    information, vector = found.own_information, found.own_vector
    evidence = np.empty((len(shared), 4, shared.shape[1]))
    evidence[:, 0], evidence[:, 1] = information.real, information.imag
    evidence[:, 2] = vector.real - information.real * shared.real
    evidence[:, 3] = vector.imag - information.imag * shared.imag
    evidence[~found.converged] = 0
    return evidence


def survey_observations(problem: Problem, table: Table, reports: Reports) -> Observations:
    """Of the longest clock's rows, under the stationary prior. `reports` has a row for each."""
    given = _observations(problem, table, None, reports.latest)
    return with_survey_prior(given, problem, ~np.isnan(reports.state))


def with_survey_prior(given: Observations, problem: Problem, reported: np.ndarray) -> Observations:
    """`reported` is a mask (rows, controls)."""
    if not len(problem.equations.doubtful):
        return given
    variance = controls.survey_variance(problem, reported)
    given = _with_latent_prior(given, problem, None, variance[:, None] * np.eye(variance.shape[1]))
    return _with_linear_controls(given, problem)


def _with_linear_controls(given: Observations, problem: Problem) -> Observations:
    if not problem.is_exact.any():
        return given
    noise = np.zeros(given.values.shape) if given.added_noise is None else given.added_noise
    error = problem.is_exact * assumed.LINEAR_CONTROL_ERROR * problem.channel_size
    return replace(given, added_noise=noise + error**2)


def _observations(problem: Problem, table: Table, parent: Solved | None, state: np.ndarray) -> Observations:
    devices = problem.prior.devices
    given = Observations(table.values, shift=None if parent else devices.shift(table.time))
    if len(problem.equations.doubtful) or (state != problem.channels.feeder.state).any():
        given.state = state
    noise = [each.weight * problem.variance_between(each.shorter, each.longer) for each in table.mismatches]
    if parent is None:
        noise += problem.service_noise(table.values)
    else:
        rows, found = table.parent, parent.found
        # A report of a state has no mean, so it takes any column and ignores it.
        above = np.searchsorted(parent.table.columns, table.columns).clip(max=len(parent.table.columns) - 1)
        residual = parent.problem.residual(parent.table.values, found.expected)[:, above]
        unusable = (
            parent.faults.mask(len(parent.table))[:, above]
            | np.isnan(residual)
            | ~found.converged[:, None]
            | problem.is_report
        )
        given.values = table.values - np.where(unusable, 0, residual * problem.meters.gain)[rows]
        if (unusable[rows] & ~np.isnan(table.values) & ~problem.is_report).any():
            alone = np.nan_to_num(found.noise_variance[:, above]) + parent.problem.usual_variance[above]
            noise.append(np.where(unusable, alone, 0)[rows])

        power = np.where(found.converged[:, None], found.power, devices.mean)
        given.shift = (power - devices.mean)[rows]
        if not problem.prior.independent:
            given.shift += _course(power, parent.table, table)
        # A device varies inside an interval as much as it draws there.
        loading = (np.abs(power) / problem.size) ** 2 + assumed.IDLE_VARIANCE
        given.own_by_step = (loading[..., None] * problem.gaussian.own / (1 + assumed.IDLE_VARIANCE))[rows]
        free = np.where(found.converged[:, None], found.free - problem.gaussian.free_mean, 0)
        free[:, SOURCE_VARIABLES:] = 0
        given.free_shift = free[rows]
    given.added_noise = sum(noise[1:], noise[0]) if noise else None
    return given


def _course(means: np.ndarray, parent: Table, table: Table) -> np.ndarray:
    """For each row, the part of its deviation that the slope between its parent's two neighbours implies."""
    rows, slope = np.asarray(table.parent), np.zeros_like(means)
    adjacent = np.diff(hours_of(parent.time)) < 1.5 * parent.hours
    slope[1:-1] = (means[2:] - means[:-2]) * (adjacent[1:] & adjacent[:-1])[:, None] / (2 * parent.hours)
    hours = hours_of(table.time)
    middle = np.bincount(rows, hours) / np.bincount(rows)
    return slope[rows] * (hours - middle[rows])[:, None]


def _with_changes(given: Observations, problem: Problem, change: np.ndarray) -> Observations:
    """Moves the doubtful controls off the state by so many steps, as their mean over an interval may be."""
    if not change.any():
        return given
    shift = np.pad(change * problem.equations.control_steps, ((0, 0), (SOURCE_VARIABLES, 0))) + 0j
    return replace(given, free_shift=shift if given.free_shift is None else given.free_shift + shift)


def _with_latent_prior(
    given: Observations, problem: Problem, shared: tuple[np.ndarray, np.ndarray] | None, doubt: np.ndarray
) -> Observations:
    """`shared` is in information form, and `doubt` is the controls' covariance."""
    size, rank = problem.shared, problem.shared + doubt.shape[-1]
    if shared is None and rank == size:
        return given
    precision, vector = np.zeros((len(given), rank, rank)), np.zeros((len(given), rank))
    precision[:, :size, :size], vector[:, :size] = shared or (np.eye(size), 0)
    precision[:, size:, size:] = np.linalg.inv(doubt)
    return replace(given, latent_precision=precision, latent_vector=vector)


def _marginal(
    information: np.ndarray, vector: np.ndarray, dropped: slice, mean: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evidence on the rest of z, once the `dropped` part has a prior with this mean and precision."""
    if not mean.shape[1]:
        return information, vector
    rest = np.delete(np.arange(vector.shape[1]), dropped)
    across = information[:, rest, dropped]
    gain = across @ np.linalg.inv(information[:, dropped, dropped] + precision)
    about_mean = vector - _times(information[:, :, dropped], mean)
    matrix = information[:, rest[:, None], rest] - gain @ across.transpose(0, 2, 1)
    return matrix, about_mean[:, rest] - _times(gain, about_mean[:, dropped])


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("tij,tj->ti", matrices, vectors)
