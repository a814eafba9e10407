"""Learns a classical estimator's prior from meter history. No true voltage is needed."""

import warnings
from dataclasses import replace

import numpy as np

from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.controls import Travel, known_controls
from pydsse.estimator.history import History
from pydsse.estimator.loads import learn_loads
from pydsse.estimator.network_errors import learn_network
from pydsse.estimator.prior import Prior, nominal_prior
from pydsse.metering.measure import base_case, measure
from pydsse.metering.quantities import ANGLES
from pydsse.metering.readings import Readings
from pydsse.progress import Progress, silent

MIN_STEPS = 24
# The ranks to try, and the most steps to learn the loads and the network from.
EFFORT = {
    "wls": ((0, 1, 2, 3), 4000, 1500),
    "bayes": ((0, 1, 2, 4, 8, 12, 16, 24), 4000, 1500),
    "nominal": ((4,), 480, 240),
}
DIRTY = 0.002  # the share of suspect readings above which the history is cleaned and learned again


def fit_prior(
    kind: str, readings: Readings, progress: Progress = silent, live: bool = True
) -> ClassicalEstimator:
    """`kind` is wls, bayes or nominal. `live=False` says that unreported controls stay where the model has them."""
    channels = readings.sensors.channels
    metered = ~np.isnan(readings.values).all(axis=0)
    has_voltages, has_angles = (
        (channels.of(*kinds) & metered).any() for kinds in (("v", "vre", "vim"), (*ANGLES, "vre", "vim"))
    )
    if not has_voltages:
        warnings.warn(
            "no voltage is metered, so the source is taken at the script's value, and the error bars trust it",
            PydsseWarning,
            stacklevel=2,
        )
    prior = nominal_prior(channels.feeder, bool(has_voltages), bool(has_angles), live)
    prior = replace(prior, turn=_turn(readings), drift=_drift(readings, prior))
    steps = np.flatnonzero(~np.isnan(readings.values).all(axis=1))
    if len(steps) < MIN_STEPS or not len(prior.mean):
        if kind != "nominal":
            raise InputError(
                f"{kind} needs at least {MIN_STEPS} steps of history, not {len(steps)}; estimate from the feeder itself instead"
            )
        return ClassicalEstimator(kind, readings.sensors, prior)

    ranks, for_loads, for_network = EFFORT[kind]
    history, start = History(readings, prior, steps, for_loads, for_network, live), prior
    for attempt in range(3):
        progress("learning the prior", attempt, 3)
        prior, hidden = learn_loads(history, start, ranks, with_clock=kind == "bayes")
        prior = learn_network(history, prior, hidden)
        if attempt == 2 or history.clean(prior, DIRTY) < DIRTY:
            break
    progress("learning the prior", 3, 3)
    return ClassicalEstimator(kind, readings.sensors, replace(prior, independent=kind == "wls"))


def _turn(readings: Readings) -> float:
    """Phasor meters keep their own reference, which can be far from the script's."""
    angles = readings.sensors.channels.of("vang")
    if not angles.any():
        return 0.0
    channels = readings.sensors.channels[angles]
    ahead = np.exp(
        1j * np.radians(readings.values[:, angles] - measure(channels, base_case(channels.feeder)))
    )
    ahead = ahead[~np.isnan(ahead)]
    turn = float(np.arctan2(np.median(ahead.imag), np.median(ahead.real))) if len(ahead) else 0.0
    return turn if abs(turn) > np.radians(5) else 0.0


def _drift(readings: Readings, prior: Prior) -> np.ndarray:
    """How fast each reported control moves."""
    channels, drift = readings.sensors.channels, prior.drift.copy()
    reported = channels.index[channels.place == "control"]
    if len(reported) and len(readings) >= MIN_STEPS:
        state = known_controls(readings, prior, Travel.of(channels.feeder)).state[:, reported]
        hours = (readings.time[-1] - readings.time[0]).total_seconds() / 3600
        drift[reported] = (np.diff(state[len(state) // 10 :], axis=0) ** 2).sum(axis=0) / (0.9 * hours)
    return drift
