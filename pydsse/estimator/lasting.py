"""What lasts through the whole history: the devices' and the source's means, and each meter's steady error.

The history is one long interval, whose mean readings obey the same equations as any other. Their errors are the
meters' gains and the script's faults, which no number of steps averages away.
"""

import itertools
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.special

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.controls import CERTAIN
from pydsse.estimator.loads import MIN_GUIDES, Unseen, pooled
from pydsse.estimator.prior import (
    Lasting,
    Meters,
    Prior,
    along_power_factor,
    covariance_of,
    kinds_of,
    nominal_size,
)
from pydsse.estimator.script_error import Discrepancy, ScriptError
from pydsse.estimator.smoother import Solved
from pydsse.grid.feeder import Feeder
from pydsse.physics.posterior import METER, SOURCE_VARIABLES, Gaussian, Observations, Posterior

CENTRING_ROUNDS = 20
_WANTED = (
    *("voltages", "power", "free", "expected", "expected_variance", "log_determinant", "count"),
    *("v_variance", "angle_variance", "power_variance", "modulus_variance"),
)


class Means:
    """`residual` is the history's, and `source_variance` (variables, 2) the doubt of the source's mean."""

    def __init__(
        self, solved: Solved, residual: np.ndarray, unseen: Unseen, source_variance: np.ndarray
    ) -> None:
        self._solved, self._problem, self._source_variance = solved, solved.problem, source_variance
        problem, found, good = solved.problem, solved.found, solved.found.converged
        self._feeder = problem.channels.feeder
        self._power = found.power[good].mean(axis=0)
        self._no_q = unseen.parts[:, 1] & ~unseen.parts[:, 0]

        travel, doubtful = self._feeder.control_table, problem.equations.doubtful
        states = (
            np.broadcast_to(self._feeder.state, (len(good), len(travel.step)))
            if solved.given.state is None
            else solved.given.state
        )
        self._state = np.quantile(states, 0.5, axis=0, method="nearest")
        changes = (states - self._state)[:, doubtful] / travel.step[doubtful] + found.free[
            :, SOURCE_VARIABLES:
        ].real / problem.equations.control_steps
        self._change = changes[good].mean(axis=0)
        self._control_variance = np.where(
            travel.kind[doubtful] == "tap", 0.25, assumed.OTHER_STATUS_PROBABILITY[""]
        )

        # What the meters would read at the mean state, had they strayed from it as they did from each step's.
        meters = problem.meters
        self.strays = (residual + found.expected) * meters.gain + meters.offset - found.expected
        self._count = (~np.isnan(self.strays)).sum(axis=0)
        self._noise = found.noise_variance[good].mean(axis=0)
        self._scatter = self._noise / np.maximum(self._count, 1)
        self._gaussian = self._prior_of_means(unseen)
        at_mean = replace(
            self._gaussian,
            mean=self._power,
            free_mean=np.append(found.free[good, :SOURCE_VARIABLES].mean(axis=0), 0 * self._change),
        )
        self._level = self._solve(
            at_mean, Observations(np.full((1, len(self._count)), np.nan)), ("expected",), False
        ).expected[0]
        stray = np.nansum(self.strays, axis=0) / np.maximum(self._count, 1)
        self._values = np.where(self._count > 0, self._level + stray, np.nan)

    def _prior_of_means(self, unseen: Unseen) -> Gaussian:
        mean, own, factors = _devices(self._feeder, self._power, unseen)
        controls = len(self._change)
        free_factors = np.zeros((SOURCE_VARIABLES + controls, factors.shape[1] + controls))
        free_factors[SOURCE_VARIABLES:, factors.shape[1] :] = np.diag(self._problem.equations.control_steps)
        free_covariance = np.zeros((len(free_factors), 3))
        free_covariance[:SOURCE_VARIABLES, 2] = self._source_variance[:, 1]
        meters = np.zeros(len(self._count), METER)
        meters["gain"], meters["floor"] = 1, (assumed.EXACT * self._problem.channel_size) ** 2
        return Gaussian(
            mean,
            factors,
            own,
            np.zeros(len(free_factors), complex),
            free_factors,
            free_covariance,
            meters,
            tolerance=1e-4,
        )

    def _solve(
        self, gaussian: Gaussian, given: Observations, wanted: tuple[str, ...], controls_move: bool
    ) -> Posterior:
        lanes, rank = len(given), gaussian.factors.shape[1]
        variance = np.append(
            np.ones(rank), self._control_variance if controls_move else np.full(len(self._change), CERTAIN)
        )
        given = replace(
            given,
            state=np.tile(self._state, (lanes, 1)),
            latent_precision=np.tile(np.diag(1 / variance), (lanes, 1, 1)),
            latent_vector=np.tile(np.append(np.zeros(rank), self._change) / variance, (lanes, 1)),
        )
        return self._problem.equations.conditioner.solve(gaussian, given, wanted)

    def _hypotheses(self, prior: Prior) -> tuple[np.ndarray, ...]:
        """For each: the steady share of the declared variance, the devices' and the source's variances, and the log-prior."""
        still = prior.source.variance[:, 0] == 0
        options = []
        for is_still in (still[0], still[1:].all()):
            scripted = assumed.SCRIPTED_PROBABILITY
            options.append([(1, 1 - scripted), (0, scripted)] if is_still else [(1, 1.0)])
        alike = assumed.POWER_FACTOR_SHARES if self._no_q.any() else [(1, 1.0)]
        rows = np.array(list(itertools.product(assumed.STEADY_SHARES, *options, alike)))
        source = rows[:, [1, 2, 2], 0] * self._source_variance[:, 0]
        own = np.tile(self._gaussian.own, (len(rows), 1, 1))
        own[:, self._no_q, 2] *= rows[:, 3, :1]
        return rows[:, 0, 0], own, source, np.log(rows[..., 1]).sum(axis=1)

    def fitted(
        self, prior: Prior, meters: Meters, script: ScriptError, error: Discrepancy, is_last: bool
    ) -> tuple[Prior, Meters, Discrepancy]:
        """`error` is the script's, as last found. Returns it anew, after the prior and the meters.

        Until the last round a control's mean may differ from that of its steps, which lets the next round correct them.
        """
        problem, channels, base_volts = self._problem, self._problem.channels, self._feeder.base_volts
        size, is_own = problem.channel_size, problem.equations.device >= 0
        shares, own, source, log_prior = self._hypotheses(prior)
        of_script = np.select(
            [problem.is_voltage, channels.of("vang"), ~is_own],
            [error.mean_square[channels.node], error.angle_variance[channels.node], assumed.FLOW_ERROR**2],
        )
        steady = shares[:, None] * problem.declared_variance + of_script * size**2
        given = Observations(np.tile(self._values, (len(shares), 1)), steady + self._scatter)
        given.own_by_step = own
        given.widening = np.hstack([np.zeros((len(shares), len(self._power))), source])
        for _ in range(2):  # Student's t, by reweighting
            found = self._solve(self._gaussian, given, _WANTED, controls_move=True)
            if not found.converged.any():
                return prior, meters, error
            weight = scipy.special.softmax(found.log_evidence + log_prior)
            likeliest = _averaged(found, weight)
            left = np.nan_to_num(self._values - likeliest.expected)
            squares = left**2 / (weight @ steady + self._scatter + 1e-300)
            tails = np.where(
                is_own, 1, np.maximum((assumed.TAIL_DEGREES + squares) / (assumed.TAIL_DEGREES + 1), 1)
            )
            given.added_noise = steady * tails + self._scatter
        worst = np.where(problem.is_voltage, assumed.WORST_VOLTAGE_ERROR, assumed.WORST_FLOW_ERROR) * size
        is_broken = np.abs(left) > worst
        error = self._script_error(script, left, ~is_broken)

        point = likeliest
        if is_last:
            # A wrong script cannot give the true voltages. What no meter shows is set to bring it as near as its prior allows.
            sound = channels.of("v") & ~is_broken & (self._count > 0)
            true_values = likeliest.expected * (1 + error.mean[channels.node])
            doubt = likeliest.expected_variance + error.variance[channels.node] * size**2
            nearest = replace(
                given,
                values=np.where(sound, true_values, given.values),
                added_noise=np.where(sound, doubt, steady * tails + self._scatter),
            )
            point = _averaged(self._solve(self._gaussian, nearest, _WANTED, controls_move=False), weight)
            self._centre_source(point, np.abs(likeliest.voltages) + error.mean * base_volts)
        lasting_share = 1 - self._scatter / (weight @ given.added_noise + 1e-300)
        bias = np.nan_to_num(self._values - point.expected) * lasting_share
        bias[problem.is_exact] = 0  # it would be less exact than the readings that it corrects
        missed = error.mean + (np.abs(likeliest.voltages) - np.abs(point.voltages)) / base_volts
        lasting = Lasting(
            voltage=missed**2 + error.variance + likeliest.v_variance / base_volts**2,
            angle=error.angle_variance + likeliest.angle_variance,
            power=(
                likeliest.power_variance.view(float) + (point.power - likeliest.power).view(float) ** 2
            ).reshape(-1, 2),
            source=prior.lasting.source,
            steady_share=error.steady_share,
            current=likeliest.modulus_variance[len(self._feeder.supply.pairs.ends) :]
            + self._wrong_phases(script, error, bias),
            skew=error.angle_variance + self._flow_error(bias) * script.drop.imag**2,
        )
        clock = prior.devices.shift(self._solved.table.time)
        shift = 0 if clock is None else clock[self._solved.found.converged].mean(axis=0)
        prior = replace(
            prior,
            devices=replace(prior.devices, mean=point.power - shift),
            source=replace(prior.source, mean=point.free[:SOURCE_VARIABLES]),
            lasting=lasting,
        )
        return prior, self._corrected(meters, bias, is_broken & is_last), error

    @cached_property
    def _phase_flows(self) -> np.ndarray:
        """The channels that have read one phase's P or current."""
        channels = self._problem.channels
        return np.flatnonzero((channels.place == "terminal") & channels.of("p", "i") & (self._count > 0))

    def _flow_error(self, bias: np.ndarray) -> float:
        """The mean square of the share by which the script's flows miss those."""
        meters = self._phase_flows
        return (
            float((bias[meters] ** 2).sum() / (self._problem.channel_size[meters] ** 2).sum())
            if len(meters)
            else 0.0
        )

    def _wrong_phases(self, script: ScriptError, error: Discrepancy, bias: np.ndarray) -> np.ndarray:
        """By gauge, the mean square of their error in its current, given what the largest meter of a phase's flow is off by.

        A current shares that error as far as the same customers make up both.
        """
        channels, usual, meters = self._problem.channels, script.current, self._phase_flows
        at_meters = usual[self._feeder.gauges.terminals][channels.index[meters]]
        if not at_meters.any():
            return error.current_variance
        per_ampere = np.where(channels.of("p"), self._feeder.base_volts[channels.node] / 1000, 1)
        seen = ((bias / per_ampere)[meters] ** 2)[at_meters > 0].sum() / at_meters.sum() * usual
        shared = np.minimum(usual, at_meters.max()) / np.maximum(usual, at_meters.max())
        return shared * seen + (1 - shared) * error.current_variance

    def _centre_source(self, point: Posterior, true_volts: np.ndarray) -> None:
        """Moves the source to where the script misses all nodes by least."""
        nodes, nudge = self._feeder.phase_nodes, 1e-3
        moves = np.flatnonzero(self._source_variance[:, 0])
        nothing = Observations(np.full((1 + len(moves), len(self._count)), np.nan))
        nothing.free_shift = np.zeros((len(nothing), len(point.free)), complex)
        nothing.free_shift[1 + np.arange(len(moves)), moves] = nudge
        found = self._solve(
            replace(self._gaussian, mean=point.power), nothing, ("voltages", "expected"), controls_move=False
        )
        volts, expected = ((each[1:] - each[0]) / nudge for each in (np.abs(found.voltages), found.expected))
        design = (volts / self._feeder.base_volts)[:, nodes].T
        missed = ((true_volts - np.abs(point.voltages)) / self._feeder.base_volts)[nodes]
        shift = np.zeros(len(moves))
        for _ in range(
            CENTRING_ROUNDS if found.converged.all() else 0
        ):  # least absolute deviations, by reweighting
            weight = 1 / np.sqrt(np.abs(missed - design @ shift) + assumed.EXACT)
            shift = np.linalg.lstsq(design * weight[:, None], missed * weight, rcond=1e-3)[0]
        if shift.any():
            point.free[moves] += shift
            point.expected += shift @ expected
            point.voltages = np.abs(point.voltages) + shift @ volts

    def _corrected(self, meters: Meters, bias: np.ndarray, is_broken: np.ndarray) -> Meters:
        """A bias is a gain, or an offset where the reading passes through zero. A broken meter is left to be found out."""
        columns, channels = self._solved.table.columns, self._problem.channels
        is_gain = channels.of("v", "p", "q", "i") & (
            np.abs(self._level) > self._problem.usual_spread + 2 * np.abs(bias)
        )
        meters = Meters(*(array.copy() for array in vars(meters).values()))
        meters.gain[columns] = 1 + np.divide(bias, self._level, out=np.zeros(len(bias)), where=is_gain)
        meters.offset[columns] = np.where(is_gain, 0, bias)
        unknown = columns[is_broken | (self._count == 0)]
        for array, plain in zip(vars(meters).values(), vars(Meters.as_declared(1)).values(), strict=True):
            array[unknown] = plain
        return meters

    def _script_error(self, script: ScriptError, left: np.ndarray, usable: np.ndarray) -> Discrepancy:
        channels = self._problem.channels
        meters = np.flatnonzero(
            channels.of("v") & usable & (self._count > 0) & self._feeder.phase_nodes[channels.node]
        )
        if len(meters) < 2:
            return script.assumed()
        square = self._level[meters] ** 2 + 1e-9
        declared = self._problem.declared_variance[meters] / square + assumed.EXACT**2
        noise = self._noise[meters] / square
        # Meters of one class are about as noisy as each other. What one shows beyond that comes and goes with the script's error.
        varying = np.maximum(noise - 2 * np.median(noise / declared) * declared, 0)
        found = np.array([left[meters] / np.sqrt(square), varying, declared, self._scatter[meters] / square])
        # A meter between two nodes sees the error of both.
        twice = np.flatnonzero(np.append(self._feeder.phase_nodes, False)[channels.other[meters]])
        each = np.append(np.arange(len(meters)), twice)
        nodes = np.append(channels.node[meters], channels.other[meters][twice])
        return script.given(nodes, *found[:, each])


def _averaged(found: Posterior, weight: np.ndarray) -> Posterior:
    """Over the hypotheses in its rows."""
    mean = Posterior()
    for name in _WANTED:
        setattr(mean, name, np.average(getattr(found, name)[weight > 0], axis=0, weights=weight[weight > 0]))
    between = np.abs(found.voltages[weight > 0]) - np.abs(mean.voltages)
    mean.v_variance += weight[weight > 0] @ between**2
    return mean


def _devices(feeder: Feeder, power: np.ndarray, unseen: Unseen) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The prior of the devices' means. What is metered is left to its meters, and the rest is like the metered of its kind."""
    nominal, size = feeder.nominal_power, nominal_size(feeder)
    unmetered, no_q = unseen.parts[:, 0], unseen.parts[:, 1] & ~unseen.parts[:, 0]
    mean, own, factors = power.copy(), np.outer(np.maximum(size, np.abs(power)) ** 2, [1.0, 0, 1]), []
    plain = along_power_factor(np.square([assumed.OWN_SPREAD, 0, assumed.POWER_FACTOR_SPREAD]), feeder)
    for kind in kinds_of(feeder):
        guides, rest = kind & ~unmetered & (nominal.real != 0), kind & unmetered
        level, spread, usual = 1.0, assumed.SHARED_SPREAD, plain
        if guides.sum() >= MIN_GUIDES:
            level, spread = power.real[guides].sum() / nominal.real[guides].sum(), assumed.UNMETERED_SPREAD
            scatter = pooled(
                covariance_of((power[guides] / nominal[guides] - level)[:, None]), guides, feeder
            )
            share = guides.sum() / (guides.sum() + assumed.PRIOR_WEIGHT)
            usual = share * scatter + (1 - share) * plain * level**2
        mean[rest], own[rest] = level * nominal[rest], usual[rest]
        reactive = assumed.POWER_FACTOR_SPREAD * np.maximum(abs(level) * np.abs(nominal), np.abs(power.real))
        mean.imag[kind & no_q] = level * nominal.imag[kind & no_q]
        own[kind & no_q, 2] = reactive[kind & no_q] ** 2
        factors += [spread * level * nominal * rest, 1j * reactive * (kind & unseen.parts[:, 1])]
    columns = np.array([each for each in factors if each.any()], complex).reshape(-1, len(power) or 1)[
        :, : len(power)
    ]
    return mean, own, np.ascontiguousarray(columns.T)
