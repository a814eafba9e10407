"""The estimator against dense least squares over the power flow: one step, and several steps jointly."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats

import pydsse
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.equations import Equations
from pydsse.estimator.prior import (
    Lasting,
    Meters,
    Prior,
    Process,
    nominal_controls,
    nominal_devices,
    nominal_source,
)
from pydsse.estimator.problem import Problem
from pydsse.metering.channels import parse_channels
from pydsse.metering.measure import Snapshots, base_case, measure
from pydsse.metering.readings import Readings, Series
from pydsse.metering.sensors import Sensors
from pydsse.physics.posterior import Observations
from pydsse.physics.solver import Solver

SOURCE_SPREAD = 0.01
CHANNELS = {
    "ieee13": """p:load.671 q:load.671 p:load.646 p:load.611 q:load.611 p:load.652 p:675.1 q:675.2 p:671.1 q:671.3
        p:sourcebus.1 q:sourcebus.2 v:675.1 v:634.2 v:692.1.2 vang:680.1 vang:632.3 vre:633.1 vim:633.2
        p:line.650632.1 q:line.650632.2 i:line.632645.2 iang:line.632645.2
        p:line.671692.1 q:line.671692.3 i:line.671692.2 p:680.1 p:line.632633 q:transformer.xfm1 v:load.646""",
    "ieee37": "p:load.s701a q:load.s701a p:load.s728 v:701.1.2 v:740.2.3 vang:741.3.1 p:line.l35.1 q:line.l35.2",
}


def solved(feeder, power, source, state):
    found = Solver.of(feeder).solve(power, source, state, tolerance=1e-9, with_currents=True)
    assert found.converged.all()
    return Snapshots(
        found.voltages, found.currents, power, found.drawn, np.tile(state, (len(power), 1)), source
    )


class Dense:
    """The unknowns are standard normal: the shared factors, each device's own P and Q, and the source."""

    def __init__(self, name, rank=2, channels=None):
        self.feeder = feeder = pydsse.load_feeder(name)
        channels, random = (
            parse_channels(feeder, (channels or CHANNELS[name]).split()),
            np.random.default_rng(0),
        )
        size = np.abs(measure(channels, base_case(feeder))[0])
        sigma = np.select(
            [channels.of("v", "vre", "vim"), channels.of("vang", "iang")],
            [0.002 * size + 1, 0.05],
            0.02 * size + 1,
        )
        self.sensors = Sensors(channels, sigma, np.zeros(len(channels)))
        devices, source = nominal_devices(feeder), nominal_source(False, False, 0.0)
        source.variance[0, 0] = SOURCE_SPREAD**2
        factors = 0.05 * feeder.nominal_power[:, None] * random.standard_normal((len(feeder.devices), rank))
        devices = replace(
            devices,
            mean=0.6 * devices.mean,
            factors=factors,
            own=0.04 * devices.own,
            factor_process=Process.assumed(rank, 0),
        )
        nothing = np.zeros(len(feeder.nodes))
        lasting = Lasting(nothing, nothing, np.zeros((len(feeder.devices), 2)))
        self.prior = Prior(
            devices, source, nominal_controls(feeder, False), lasting, Meters.as_declared(len(channels))
        )
        own = np.linalg.cholesky(devices.own[:, [[0, 1], [1, 2]]])
        self.loadings = np.hstack([factors, scipy.linalg.block_diag(*([1, 1j] @ own)[:, None])])
        self.size = self.loadings.shape[1] + 1

    def states(self, z, state):
        return solved(
            self.feeder,
            self.prior.devices.mean + z[:, :-1] @ self.loadings.T,
            1 + SOURCE_SPREAD * z[:, -1],
            state,
        )

    def draw(self, steps, state, missing=0.3):
        random = np.random.default_rng(1)
        values = measure(
            self.sensors.channels, self.states(random.standard_normal((steps, self.size)), state)
        )
        values += self.sensors.absolute * random.standard_normal(values.shape)
        return np.where(random.random(values.shape) < missing, np.nan, values)

    def posterior(self, values, state):
        """The most probable state, and the standard deviations of |V|, of its angle and of the set points' P."""
        seen = ~np.isnan(values)

        def residuals(z):
            read = measure(self.sensors.channels, self.states(z, state))
            return np.hstack([z, ((read - values) / self.sensors.absolute)[:, seen]])

        def slopes(function, z):
            steps = 0.05 * np.eye(self.size)
            return (function(z + steps) - function(z - steps)).T / 0.1

        fit = scipy.optimize.least_squares(
            lambda z: residuals(z[None])[0], np.zeros(self.size), lambda z: slopes(residuals, z)
        )
        covariance = np.linalg.inv(fit.jac.T @ fit.jac)
        parts = (
            lambda s: np.abs(s.voltages),
            lambda s: np.angle(s.voltages, deg=True),
            lambda s: s.power.real,
        )
        by_z = [slopes(lambda z, part=part: part(self.states(z, state)), fit.x) for part in parts]
        return (
            self.states(fit.x[None], state),
            2 * fit.cost,
            [np.sqrt((g @ covariance * g).sum(axis=1)) for g in by_z],
        )

    def native(self, values, state):
        problem = Problem(
            self.prior, self.sensors, self.prior.meters, Equations(self.sensors.channels, np.zeros(0, int))
        )
        given = Observations(values, state=np.tile(state, (len(values), 1)))
        wanted = (
            "voltages",
            "drawn",
            "count",
            "log_determinant",
            "v_variance",
            "angle_variance",
            "power_variance",
        )
        return problem.equations.conditioner.solve(replace(problem.gaussian, tolerance=1e-6), given, wanted)

    def linearised(self):
        """The readings and |V| at the prior's mean, and their slopes by the unknowns."""
        nudges = np.vstack([np.zeros(self.size), 0.05 * np.eye(self.size), -0.05 * np.eye(self.size)])
        states = self.states(nudges, self.feeder.state)
        both = measure(self.sensors.channels, states), np.abs(states.voltages)
        return [(each[0], (each[1 : 1 + self.size] - each[1 + self.size :]).T / 0.1) for each in both]

    def jointly(self, correlation, averaging):
        """Draws steps whose unknowns have this (unknowns, steps, steps) correlation, and solves them as one linear problem.

        Each of `averaging` is a reading's channel and its weights by step. Returns the readings, and |V|'s mean and sigma.
        """
        random, steps = np.random.default_rng(2), correlation.shape[1]
        (usual, by_unknown), (_, volts_by_unknown) = self.linearised()
        covariance = scipy.linalg.block_diag(*correlation)
        unknowns = 0.5 * random.multivariate_normal(np.zeros(len(covariance)), covariance)
        channel = np.array([k for k, _ in averaging])
        design = np.array([np.kron(by_unknown[k], weights) for k, weights in averaging])
        true = measure(self.sensors.channels, self.states(unknowns.reshape(-1, steps).T, self.feeder.state))
        sigma = self.sensors.absolute[channel]
        values = np.array(
            [weights @ true[:, k] for k, weights in averaging]
        ) + 0.5 * sigma * random.standard_normal(len(sigma))
        gain = np.linalg.solve(design @ covariance @ design.T + np.diag(sigma**2), design @ covariance).T
        mean, left = gain @ (values - usual[channel]), covariance - gain @ design @ covariance
        to_volts = np.kron(volts_by_unknown, np.eye(steps))
        spread = np.sqrt(((to_volts @ left) * to_volts).sum(axis=1)).reshape(-1, steps).T
        return values, np.abs(self.states(mean.reshape(-1, steps).T, self.feeder.state).voltages), spread

    def model(self, own, factors, source):
        devices = replace(self.prior.devices, own_process=own, factor_process=factors)
        prior = replace(self.prior, devices=devices, source=replace(self.prior.source, process=source))
        return ClassicalEstimator("bayes", self.sensors, prior)


def process(count, hours, white):
    return Process(np.full(count, hours), np.full(count, white), np.ones(count), step_hours=1 / 12)


def correlation_of(steps, *processes):
    """By unknown, in the order of Dense: the factors, the devices' P and Q, and the source."""
    hours = np.abs(np.subtract.outer(range(steps), range(steps))) / 12
    memory, white = (
        np.concatenate([getattr(each, name) for each in processes])[:, None, None]
        for name in ("memory", "white")
    )
    return (1 - white) * np.exp(-hours / memory) + white * np.eye(steps)


def assert_agrees(found, volts, sigma, offset, width):
    assert np.sqrt(np.mean(((np.abs(found.voltages) - volts) / sigma) ** 2)) < offset
    np.testing.assert_allclose(found.v_sigma, sigma, rtol=width)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("rank", "white", "channels"),
    [(2, 0.999, None), (0, 0.2, "p:load.671 q:load.671 p:load.675a p:load.634a q:load.675c v:sourcebus.1")],
    ids=["shared factors", "each device's own memory"],
)
def test_steps_in_time_equal_a_dense_joint_solution(rank, white, channels, causal):
    dense, steps = Dense("ieee13", rank, channels), 6
    devices, count = len(dense.feeder.devices), len(dense.sensors.channels)
    factors, source = process(rank, 1.0, 0), process(1, 3.0, 0)
    correlation = correlation_of(steps, factors, process(2 * devices, 2.0, white), source)
    present = np.random.default_rng(0).random((steps, count)) < 0.5
    present[3] = False
    step, channel = np.nonzero(present)
    values, volts, sigma = dense.jointly(
        correlation, [(k, np.eye(steps)[t]) for t, k in zip(step, channel, strict=True)]
    )
    table = np.full(present.shape, np.nan)
    table[step, channel] = values
    frame = pd.DataFrame(
        table, pd.date_range("2024-01-01", periods=steps, freq="5min"), dense.sensors.channels.names
    )
    model = dense.model(process(devices, 2.0, white), factors, source)
    found = pydsse.estimate(model, frame, causal=causal, layout=pydsse.Layout(unit_check=False))
    compared = np.s_[-1:] if causal else np.s_[:]  # only at its last step has a filter seen everything
    assert_agrees(found[compared], volts[compared], sigma[compared], offset=0.05, width=0.03)


def test_interval_means_beside_snapshots_equal_a_dense_joint_solution():
    fast = "p:line.650632.1 q:line.650632.1 p:line.650632.2 v:650.1"
    dense, steps = (
        Dense("ieee13", 1, f"{fast} p:load.671 p:load.675a p:load.611 v:load.675a v:load.611 v:load.634b"),
        6,
    )
    devices = len(dense.feeder.devices)
    snapshots = [(k, weights) for weights in np.eye(steps) for k in range(4)]
    means = [(k, weights) for weights in np.eye(2).repeat(3, axis=1) / 3 for k in range(4, 10)]
    values, volts, sigma = dense.jointly(
        correlation_of(steps, process(dense.size, 1e-3, 1)), snapshots + means
    )
    series = (
        Series(np.arange(4), values[:24].reshape(6, 4)),
        Series(np.arange(4, 10), values[24:].reshape(2, 6), span=3),
    )
    readings = Readings(
        pd.date_range("2024-01-01", periods=steps, freq="5min", unit="us"), dense.sensors, series
    )
    model = dense.model(process(devices, 1e-3, 0.999), process(1, 1e-3, 1), process(1, 1e-3, 1))
    assert_agrees(next(model.chunks(readings, steps)), volts, sigma, offset=0.08, width=0.08)


def test_the_evidence_is_the_readings_marginal_likelihood():
    dense = Dense(
        "ieee13", 2, "p:load.671 q:load.671 p:line.650632.1 q:line.650632.2 v:675.1 v:634.2 i:line.632645.2"
    )
    (usual, slopes), _ = dense.linearised()
    covariance = slopes @ slopes.T + np.diag(dense.sensors.absolute**2)
    values = np.vstack([usual * np.nan, usual + 0.4 * (dense.draw(5, dense.feeder.state) - usual)])
    evidence = dense.native(values, dense.feeder.state).log_evidence
    for row, found in zip(values[1:], evidence[1:] - evidence[0], strict=True):
        seen = ~np.isnan(row)
        expected = scipy.stats.multivariate_normal(usual[seen], covariance[np.ix_(seen, seen)]).logpdf(
            row[seen]
        )
        assert found == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("name", "rank", "tap"), [("ieee13", 2, 0), ("ieee13", 0, -0.025), ("ieee37", 3, -0.0125)]
)
def test_estimates_and_sigmas_equal_dense_least_squares(name, rank, tap):
    dense = Dense(name, rank)
    state = dense.feeder.state + tap * (np.arange(len(dense.feeder.state)) == 0)
    values = dense.draw(3, state)
    values[0] = np.nan
    found = dense.native(values, state)
    for step, row in enumerate(values):
        best, misfit, (v_sigma, vang_sigma, p_sigma) = dense.posterior(row, state)
        assert (np.abs(found.voltages[step] - best.voltages[0]) < 0.1 * v_sigma).all()
        assert (np.abs(found.drawn[step] - best.drawn[0]) < 0.1 * p_sigma).all()
        np.testing.assert_allclose(found.misfit[step], misfit, rtol=0.01, atol=1e-6)
        np.testing.assert_allclose(np.sqrt(found.v_variance[step]), v_sigma, rtol=0.02)
        np.testing.assert_allclose(
            np.degrees(np.sqrt(found.angle_variance[step])), vang_sigma, rtol=0.05, atol=1e-4
        )
        np.testing.assert_allclose(np.sqrt(found.power_variance[step].real), p_sigma, rtol=0.06)


def test_a_step_is_the_same_alone_or_in_a_batch_on_every_instruction_set(variant):
    if variant.type == "cuda":
        pytest.skip("the estimator runs on the CPU")
    dense = Dense("ieee13")
    values = dense.draw(19, dense.feeder.state)
    together = dense.native(values, dense.feeder.state)
    for step in (0, 9, 18):
        alone = dense.native(values[step : step + 1], dense.feeder.state)
        np.testing.assert_allclose(alone.voltages[0], together.voltages[step], rtol=1e-10)
        np.testing.assert_allclose(alone.v_variance[0], together.v_variance[step], rtol=1e-6)
    best, _, (v_sigma, _, _) = dense.posterior(values[18], dense.feeder.state)
    assert (np.abs(together.voltages[18] - best.voltages[0]) < 0.06 * v_sigma).all()


@pytest.mark.filterwarnings("ignore:no voltage is metered")
@pytest.mark.parametrize("name", ["ieee13", "ieee34", "ieee37", "ieee123"])
def test_exact_readings_at_every_node_give_the_power_flow(name):
    feeder, random = pydsse.load_feeder(name), np.random.default_rng(0)
    power = feeder.nominal_power * random.uniform(0.8, 1.2, (20, len(feeder.devices)))
    truth = solved(feeder, power, np.ones(20), feeder.state)
    names = [*(f"{part}:{node}" for part in "pq" for node in feeder.nodes), *feeder.controls]
    frame = pd.DataFrame(
        measure(parse_channels(feeder, names), truth), pd.date_range("2024-01-01", periods=20), names
    )
    result = pydsse.estimate(feeder, frame, pd.DataFrame({"channel": names, "sigma": 0}))
    error = np.abs(result.voltages - truth.voltages) / feeder.base_volts
    assert error.max() < 5e-5  # round-off, where there is no ground
    assert result.suspects.empty and (result.status == "ok").all()


def test_a_misspelt_array_is_refused():
    dense = Dense("ieee13")
    problem = Problem(
        dense.prior, dense.sensors, dense.prior.meters, Equations(dense.sensors.channels, np.zeros(0, int))
    )
    given = Observations(dense.draw(2, dense.feeder.state))
    given.shifts = np.zeros((2, len(dense.feeder.devices)), complex)
    with pytest.raises(KeyError, match="shifts"):
        problem.equations.conditioner.solve(problem.gaussian, given, ())
