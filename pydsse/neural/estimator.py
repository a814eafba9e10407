"""A trained network as an estimator."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pydsse.errors import InputError, PydsseWarning, some_of
from pydsse.estimator.interface import FAILED, NO_READINGS, OK, Estimate, Estimator
from pydsse.metering.last_reports import last_known_state
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.neural.network import Network
from pydsse.neural.scaling import Outputs
from pydsse.neural.settings import Settings
from pydsse.physics.tensors import choose_device, share_busy_cores

_WINDOWS_AT_ONCE = 128


class NeuralEstimator(Estimator):
    """`used` marks the sensors that feed the network: those that varied in training."""

    def __init__(self, kind: str, sensors: Sensors, used: np.ndarray, network: Network) -> None:
        super().__init__(kind, sensors)
        self.used = used
        self.network = network

    def use_device(self, device: str | None) -> None:
        self.network.to(choose_device(device))

    def chunks(self, readings: Readings, size: int, uncertainty: bool = True) -> Iterator[Estimate]:
        share_busy_cores()
        network = self.network.eval()
        columns = self._columns(readings)
        horizon = network.settings.horizon
        past = network.settings.window - 1
        usual = network.usual_state.cpu().numpy()
        sensors = readings.sensors[columns]
        states = np.vstack([np.broadcast_to(usual, (horizon, len(usual))), last_known_state(readings, usual)])
        for first in range(0, len(readings), size):
            last = min(first + size, len(readings))
            seen = np.arange(first - past, last) - horizon
            values = readings.values[np.ix_(seen.clip(0), columns)]
            values[seen < 0] = values[:, columns < 0] = np.nan
            coefficients, filled = self._predict(values, np.nan_to_num(sensors.sigma(values)))
            state = states[first:last].copy()
            if network.path is not None:
                self._infer_state(state, values[past:], filled)
            voltages = network.voltages(coefficients, torch.from_numpy(state)).cpu().numpy()
            voltages[:, ~self.feeder.energised] = 0
            code = np.where(np.isnan(values[past:]).all(axis=1), NO_READINGS, OK)
            code[np.isnan(voltages.sum(axis=1))] = FAILED
            yield Estimate(self.feeder, readings.time[first:last], voltages, code, state)

    @torch.no_grad()
    def _predict(self, values: np.ndarray, sigma: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The coefficients and the filled readings at the end of each full window."""
        network = self.network
        readings = network.inputs.standardised(torch.from_numpy(values).to(network.device))
        series = [readings, network.inputs.scaled(torch.from_numpy(sigma).to(network.device))]
        if (path := network.path) is not None and not readings[:, path.controls].isnan().any():
            # With no tap to carry forward, a step is completed alike in every window that holds it.
            steps = zip(*(each[:, None].split(4 * _WINDOWS_AT_ONCE) for each in series), strict=True)
            series.append(torch.cat([path.completed(*some)[:, 0] for some in steps]))
        windows = (each.unfold(0, network.settings.window, 1).mT.split(_WINDOWS_AT_ONCE) for each in series)
        results = [[part[:, -1] for part in network(*batch)] for batch in zip(*windows, strict=True)]
        coefficients, filled = map(torch.cat, zip(*results, strict=True))
        return coefficients, network.inputs.physical(filled).cpu().numpy()

    def _infer_state(self, state: np.ndarray, values: np.ndarray, filled: np.ndarray) -> None:
        """A tap that was not reported takes the position nearest to the linear path's value for it."""
        channels = self.sensors.channels[self.used]
        table = self.feeder.control_table
        for control in np.flatnonzero(table.moved_by == "regcontrol"):
            base = self.feeder.state[control]
            step = table.step[control]
            for k in np.flatnonzero((channels.place == "control") & (channels.index == control)):
                gaps = np.isnan(values[:, k])
                nearest = base + step * np.round((filled[gaps, k] - base) / step)
                state[gaps, control] = nearest.clip(table.lowest[control], table.highest[control])

    def _columns(self, readings: Readings) -> np.ndarray:
        """Where each of the network's channels is in the readings; −1 if it is absent, and so missing."""
        given = {key: k for k, key in enumerate(readings.sensors.channels.keys)}
        known = self.sensors.channels.keys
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
