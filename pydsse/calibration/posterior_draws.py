"""Draws of what an estimate gets wrong. Their covariance is the posterior's.

A series of states is drawn from the prior, read by the meters, and estimated, all in one batch. Each step's error is
then a draw from the posterior about its mean, with the taps' steps and the smoothing through time as they really are.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pydsse.calibration.allocation import ROUNDS, solved, taps_in_band
from pydsse.errors import InputError
from pydsse.estimator.clocks import Table
from pydsse.estimator.prior import Devices, Meters, Prior, Process, combined, zone_named
from pydsse.estimator.results import POINT
from pydsse.estimator.smoother import Belief, Problems, Window
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import Channels, parse_channels
from pydsse.metering.last_reports import latest_report
from pydsse.metering.measure import Snapshots, measure, wrapped
from pydsse.metering.sensors import Sensors, default_sensors
from pydsse.physics.solver import Solver

DRAWS = (1024, 8192)  # the fewest and the most
MOST_VALUES = 3_500_000  # of draws × nodes, between those
LEAST_HOURS = 28 * 24  # that they span. Loads and taps change slowly, so close draws would repeat each other


@dataclass(frozen=True)
class Draws:
    truth: Snapshots
    estimate: Snapshots

    def errors(self, channels: Channels) -> np.ndarray:
        """(draws, channels): what each would read, less what the estimate expects of it."""
        errors = measure(channels, self.truth) - measure(channels, self.estimate)
        angles = channels.of("vang")
        errors[:, angles] = wrapped(errors[:, angles])
        return errors


def posterior_draws(
    prior: Prior, sensors: Sensors, present: np.ndarray, random: np.random.Generator
) -> Draws:
    """`sensors` have their true noise and no gain, and each reports in its share `present` of the steps."""
    feeder = sensors.channels.feeder
    if not len(sensors.channels):  # the solver needs a channel, though it may never report
        sensors = default_sensors(parse_channels(feeder, [f"v:{feeder.nodes[feeder.source_nodes[0]]}"]))
        present = np.zeros(1)
    channels = sensors.channels
    count = int(np.clip(MOST_VALUES // len(feeder.nodes), *DRAWS))
    hours = max(prior.source.process.step_hours, np.ceil(60 * LEAST_HOURS / count) / 60)
    time = pd.date_range(
        "2024-01-01",
        periods=count,
        freq=pd.Timedelta(seconds=round(3600 * hours)),
        tz=zone_named(prior.devices.timezone) if prior.devices.timezone else None,
    )
    truth = _drawn_states(prior, feeder, time, hours, random)
    values = measure(channels, truth)
    values += sensors.sigma(values) * random.standard_normal(values.shape)
    values[random.random(values.shape) > present] = np.nan

    # The power flow's source has no unbalance and no angle of its own.
    source = replace(prior.source, mean=prior.source.mean.real * [1, 0, 0] + 0j, angle_offset=0.0)
    meters = replace(Meters.as_declared(len(channels)), learned=np.ones(len(channels), bool))
    problems = Problems(replace(prior, source=source, meters=meters), sensors, meters)
    result = Window(problems, [Table.of_all_channels(time, np.arange(count), values)], Belief()).solve(POINT)
    found = result.levels[-1].found
    estimate = replace(truth, voltages=found.voltages, drawn=found.drawn, state=result.decisions.state)
    usable = found.converged & np.isfinite(truth.voltages.sum(axis=1))
    if usable.mean() < 0.5:
        raise InputError(
            f"{feeder.name} has no power flow solution at most of the loads that it is thought to have"
        )
    return Draws(truth, estimate) if usable.all() else Draws(truth[usable], estimate[usable])


def _drawn_states(
    prior: Prior, feeder: Feeder, time: pd.DatetimeIndex, hours: float, random: np.random.Generator
) -> Snapshots:
    power = _drawn_power(prior.devices, time, hours, random)
    spread = np.sqrt(prior.source.variance[0, 0] + prior.lasting.source)
    source = (
        1 + prior.source.mean[0].real + spread * _series(prior.source.process, len(time), hours, random)[:, 0]
    )
    state = _drawn_positions(prior, feeder, len(time), hours, random)
    regulators = [
        each for each in feeder.regulators if each.control >= 0 and prior.controls.regulated[each.control]
    ]

    solver = Solver(feeder)
    found = solved(solver, power, source, state)
    for _ in range(ROUNDS):
        state = found.state.copy()
        for regulator in regulators:
            tap = prior.controls.usual[regulator.control]
            bands = zip(
                *(each.tolist() for each in taps_in_band(feeder, regulator, found.voltages, found.state)),
                strict=True,
            )
            state[:, regulator.control] = [tap := min(max(tap, lowest), highest) for lowest, highest in bands]
        if np.allclose(state, found.state):
            break
        found = solved(solver, power, source, state)
    return found


def _series(process: Process, steps: int, hours: float, random: np.random.Generator) -> np.ndarray:
    """(steps, variables), each with its variance at a single step."""
    slow, white = random.standard_normal((2, steps, len(process.memory)))
    kept = np.exp(-hours / process.memory)
    slow[1:] *= np.sqrt(1 - kept**2)
    for step in range(1, steps):
        slow[step] += kept * slow[step - 1]
    return np.sqrt(process.variance(0.0)) * (
        np.sqrt(1 - process.white) * slow + np.sqrt(process.white) * white
    )


def _drawn_power(
    devices: Devices, time: pd.DatetimeIndex, hours: float, random: np.random.Generator
) -> np.ndarray:
    first, second = (_series(devices.own_process, len(time), hours, random) for _ in range(2))
    pp, pq, qq = devices.own.T
    slope = pq / np.maximum(pp, 1e-300)
    power = np.sqrt(pp) * (1 + 1j * slope) * first + 1j * np.sqrt(np.maximum(qq - slope * pq, 0)) * second
    power += devices.mean + combined(
        _series(devices.factor_process, len(time), hours, random), devices.factors.T
    )
    by_clock = devices.shift(time)
    return power if by_clock is None else power + by_clock


def _drawn_positions(
    prior: Prior, feeder: Feeder, steps: int, hours: float, random: np.random.Generator
) -> np.ndarray:
    """(steps, controls). What no regulator moves is drawn anew now and then, about its usual position."""
    controls, travel = prior.controls, feeder.control_table
    shape = (steps, len(controls.usual))
    spread = controls.spread * ~controls.regulated * (travel.kind != "switch")
    taps = controls.usual + travel.step * random.laplace(0, spread, shape).round()
    other_status = np.where(controls.usual > 0, 0, travel.highest)
    drawn = np.where(
        travel.kind == "tap",
        np.where(spread > 0, taps.clip(travel.lowest, travel.highest), controls.usual),
        np.where(random.random(shape) < spread, other_status, controls.usual),
    )
    renewed = random.random(shape) < -np.expm1(-hours / controls.change_hours)
    return np.take_along_axis(drawn, latest_report(renewed).clip(0), axis=0)
