"""The native estimator against dense least squares over the power flow."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize

import pydsse
from pydsse.estimator.equations import Wiring
from pydsse.estimator.prior import nominal_prior
from pydsse.estimator.problem import Problem
from pydsse.metering.channels import parse_channels
from pydsse.metering.measure import Snapshots, base_case, measure
from pydsse.metering.sensors import Sensors
from pydsse.physics.posterior import Observations
from pydsse.physics.solver import Solver

SOURCE_SPREAD = 0.01
CHANNELS = {
    "ieee13": """p:load.671 q:load.671 p:load.646 p:load.611 q:load.611 p:load.652 p:675.1 q:675.2 p:671.1 q:671.3
        p:sourcebus.1 q:sourcebus.2 v:675.1 v:634.2 v:692.1.2 vang:680.1 vang:632.3 vre:633.1 vim:633.2
        p:line.650632.1 q:line.650632.2 i:line.632645.2 iang:line.632645.2
        p:line.671692.1 q:line.671692.3 i:line.671692.2 p:680.1""",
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

    def __init__(self, name, rank=2):
        self.feeder = feeder = pydsse.load_feeder(name)
        channels, random = parse_channels(feeder, CHANNELS[name].split()), np.random.default_rng(0)
        size = np.abs(measure(channels, base_case(feeder))[0])
        sigma = np.select(
            [channels.of("v", "vre", "vim"), channels.of("vang", "iang")],
            [0.002 * size + 1, 0.05],
            0.02 * size + 1,
        )
        self.sensors = Sensors(channels, sigma, np.zeros(len(channels)))
        prior = nominal_prior(feeder, has_voltages=False, has_angles=False, live=False)
        prior.free_variance[0, 0] = SOURCE_SPREAD**2
        factors = 0.05 * feeder.nominal_power[:, None] * random.standard_normal((len(feeder.devices), rank))
        self.prior = replace(prior, mean=0.6 * prior.mean, factors=factors, own=0.04 * prior.own)
        own = np.linalg.cholesky(self.prior.own[:, [[0, 1], [1, 2]]])
        self.loadings = np.hstack([factors, scipy.linalg.block_diag(*([1, 1j] @ own)[:, None])])
        self.size = self.loadings.shape[1] + 1

    def states(self, z, state):
        return solved(
            self.feeder, self.prior.mean + z[:, :-1] @ self.loadings.T, 1 + SOURCE_SPREAD * z[:, -1], state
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
        problem = Problem(self.prior, self.sensors, Wiring(self.sensors.channels, np.zeros(0, int)))
        problem.tolerance = 1e-6
        more = np.full((len(values), problem.wiring.more_channels), np.nan)
        return problem.posterior(Observations(values, more, np.tile(state, (len(values), 1))))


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
        assert (np.abs(found.voltages[step] - best.voltages[0]) < 0.06 * v_sigma).all()
        assert (np.abs(found.drawn[step] - best.drawn[0]) < 0.06 * p_sigma).all()
        np.testing.assert_allclose(found.misfit[step], misfit, rtol=0.01, atol=1e-6)
        np.testing.assert_allclose(found.v_sigma[step], v_sigma, rtol=0.02)
        np.testing.assert_allclose(found.vang_sigma[step], vang_sigma, rtol=0.05, atol=1e-4)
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
        np.testing.assert_allclose(alone.v_sigma[0], together.v_sigma[step], rtol=1e-7)
    best, _, (v_sigma, _, _) = dense.posterior(values[18], dense.feeder.state)
    assert (np.abs(together.voltages[18] - best.voltages[0]) < 0.06 * v_sigma).all()


@pytest.mark.filterwarnings("ignore:no voltage is metered")
@pytest.mark.parametrize("name", ["ieee13", "ieee34", "ieee37", "ieee123"])
def test_exact_readings_at_every_node_give_the_power_flow(name):
    feeder, random = pydsse.load_feeder(name), np.random.default_rng(0)
    power = feeder.nominal_power * random.uniform(0.8, 1.2, (5, len(feeder.devices)))
    truth = solved(feeder, power, np.ones(5), feeder.state)
    names = [*(f"{part}:{node}" for part in "pq" for node in feeder.nodes), *feeder.controls]
    frame = pd.DataFrame(
        measure(parse_channels(feeder, names), truth), pd.date_range("2024-01-01", periods=5), names
    )
    result = pydsse.estimate(feeder, frame, pd.DataFrame({"channel": names, "sigma": 0}))
    assert (
        np.abs(result.voltages - truth.voltages) / feeder.base_volts
    ).max() < 1e-5  # round-off, where there is no ground
    assert result.suspects.empty and (result.status == "ok").all()
