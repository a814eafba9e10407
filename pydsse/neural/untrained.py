"""A new network for a dataset: its channels, its scaling and its first weights."""

from dataclasses import replace

import numpy as np
import torch

from pydsse import limits
from pydsse.errors import InputError
from pydsse.neural.estimator import NeuralEstimator
from pydsse.neural.linear_path import affordable_rank
from pydsse.neural.network import Network
from pydsse.neural.objective import targets_of
from pydsse.neural.scaling import Outputs
from pydsse.neural.settings import Settings
from pydsse.physics.solver import Solver
from pydsse.simulation.dataset import Dataset


def untrained(dataset: Dataset, kind: str, settings: Settings, seed: int) -> NeuralEstimator:
    feeder = dataset.feeder
    readings = dataset.readings[dataset.fit]
    truth = dataset.truth[dataset.fit]
    if settings.window + settings.horizon > len(readings):
        raise InputError(
            f"a window of {settings.window} and a horizon of {settings.horizon} do not fit in the {len(readings)} training steps"
        )
    if settings.physics == "layer":
        Solver.of(feeder)  # refuses a feeder that it cannot solve
    if settings.refined:
        used = np.fmax.reduce(readings.values) > np.fmin.reduce(readings.values)
        readings = readings.columns(used)
    else:
        used = np.ones(len(readings.sensors.channels), bool)
    if not used.any():
        raise InputError(f"no reading of {dataset.path} ever changes, so there is nothing to learn from")
    sensors = readings.sensors
    if settings.rank is None:
        degraded = (
            settings.missing,
            np.isnan(readings.values).any(),
            sensors.absolute.any(),
            sensors.share.any(),
        )
        settings = replace(settings, rank=affordable_rank(len(sensors.channels), any(degraded)))
    needed = _bytes_needed(dataset, settings, len(sensors.channels))
    limits.require_memory(needed, "training this network", "use fewer steps or a smaller network")

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        outputs = Outputs.fitted(targets_of(truth, settings.physics), confined=settings.refined)
        network = Network(kind, settings, sensors.channels, outputs)
    network.inputs.fit(torch.tensor(readings.values))
    if feeder.controls:
        network.usual_state = torch.tensor(np.quantile(truth.state, 0.5, axis=0, method="nearest"))
    return NeuralEstimator(kind, dataset.readings.sensors, used, network)


def _bytes_needed(dataset: Dataset, s: Settings, channels: int) -> float:
    positions = min(s.batch_size, dataset.fit.stop) * s.window
    rank = min(s.rank or 0, channels)
    history = dataset.history.stop * (100.0 * len(dataset.feeder.nodes) + 60 * channels)
    network = 200.0 * s.blocks * (s.width + s.feedforward) * (s.width + positions / 4)
    linear_path = 32.0 * channels**2 + 8.0 * rank**2 * (channels + 3 * positions) if rank else 0
    return history + network + linear_path
