"""A trained network as an estimator."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch

from pydsse.errors import InputError, PydsseWarning, some_of
from pydsse.estimators.base import FAILED, NO_READINGS, OK, Estimate, Estimator, last_known_state
from pydsse.estimators.networks.network import Network
from pydsse.estimators.networks.scaling import Outputs
from pydsse.estimators.networks.settings import Settings
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.physics.tensors import choose_device

_WINDOWS_AT_ONCE = 512


class NeuralEstimator(Estimator):
    """`used` marks the sensors that feed the network: those that varied in training."""

    def __init__(self, kind: str, sensors: Sensors, used: np.ndarray, network: Network) -> None:
        super().__init__(kind, sensors)
        self.used, self.network = used, network

    def use_device(self, device: str | None) -> None:
        self.network.to(choose_device(device))

    def chunks(self, readings: Readings, size: int, uncertainty: bool = True) -> Iterator[Estimate]:
        network, device = self.network.eval(), self.network.reach.device
        horizon, past = network.settings.horizon, network.settings.window - 1 + network.settings.horizon
        columns, usual = self._columns(readings), network.usual_state.cpu().numpy()
        states = np.vstack([np.broadcast_to(usual, (horizon, len(usual))), last_known_state(readings, usual)])
        for first in range(0, len(readings), size):
            last = min(first + size, len(readings))
            values = np.full(
                (past + last - first, len(columns)), np.nan
            )  # nothing is known before the first step
            values[max(past - first, 0) :, columns >= 0] = readings.values[
                max(first - past, 0) : last, columns[columns >= 0]
            ]
            with torch.no_grad():
                given = network.inputs.standardised(
                    torch.from_numpy(values[: len(values) - horizon]).to(device)
                )
                windows = (
                    network.inputs.features(given, given.isnan())
                    .unfold(0, network.settings.window, 1)
                    .transpose(1, 2)
                )
                coefficients = torch.cat([network(batch)[:, -1] for batch in windows.split(_WINDOWS_AT_ONCE)])
                voltages = network.voltages(coefficients, torch.from_numpy(states[first:last])).cpu().numpy()
            voltages[:, ~self.feeder.energised] = 0
            code = np.where(np.isnan(values[past:]).all(axis=1), NO_READINGS, OK)
            code[np.isnan(voltages.sum(axis=1))] = FAILED
            yield Estimate(self.feeder, readings.time[first:last], voltages, code, states[first:last])

    def _columns(self, readings: Readings) -> np.ndarray:
        """Where each of the network's channels is in the readings; −1 if it is absent, and so missing."""
        given, known = (
            {key: k for k, key in enumerate(readings.sensors.channels.keys)},
            self.sensors.channels.keys,
        )
        if not given.keys() & known:
            raise InputError(
                f"the readings have none of this {self.kind} model's channels, which are {some_of(known, 3)}"
            )
        if unknown := sorted(given.keys() - known):
            warnings.warn(
                f"the {self.kind} model was not trained on {some_of(unknown)}, and leaves them out",
                PydsseWarning,
                stacklevel=2,
            )
        return np.array([given.get(key, -1) for key in known])[self.used]

    def parameters(self) -> dict[str, Any]:
        weights = {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}
        return {"settings": dataclasses.asdict(self.network.settings), "used": self.used, "weights": weights}

    @classmethod
    def restored(cls, kind: str, sensors: Sensors, parameters: dict[str, Any]) -> Self:
        weights = {name: torch.from_numpy(array) for name, array in parameters["weights"].items()}
        axes, size = weights["outputs.axes"].shape
        with torch.random.fork_rng(devices=[]):
            network = Network(
                kind,
                Settings(**parameters["settings"]),
                sensors.channels[parameters["used"]],
                Outputs(size, axes),
            )
        network.load_state_dict(weights)
        return cls(kind, sensors, parameters["used"], network)
