"""The loss: standardised voltage error, plus the weighted current loss on the native kernel."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from pydsse.estimators.networks.network import Network
from pydsse.estimators.networks.scaling import Outputs
from pydsse.grid.feeder import Feeder
from pydsse.metering.measure import Snapshots
from pydsse.physics.admittance import Admittance
from pydsse.physics.current import current_loss
from pydsse.physics.native import Product
from pydsse.training.batches import Batch


def targets_of(truth: Snapshots, physics: str) -> Tensor:
    if physics == "layer":
        return torch.tensor(
            np.column_stack([np.ascontiguousarray(truth.power).view(np.float64), truth.source])
        )
    return torch.tensor(np.ascontiguousarray(truth.voltages).view(np.float64))


class Objective:
    def __init__(self, network: Network, history: Snapshots, fit: slice) -> None:
        self._network, settings, feeder, device = (
            network,
            network.settings,
            network.feeder,
            network.reach.device,
        )
        self.coefficients = network.outputs.encode(targets_of(history, settings.physics).to(device)).float()
        self._state = torch.tensor(history.state, device=device)
        self._moves = bool((history.state != feeder.state).any())
        if settings.physics == "layer":
            self._voltages = torch.tensor(history.voltages, device=device)
            self._spread = (
                Outputs.fitted(targets_of(history[fit], "none"), confined=False).spread.view(-1, 2).to(device)
            )
        if settings.physics != "none":
            weights = _row_weights(feeder, history[fit]) if settings.refined else np.ones(len(feeder.nodes))
            self._y = Admittance(_with_rows_scaled(feeder, weights)).to(device)
            self._currents = torch.from_numpy(history.injections(feeder) * weights).to(device)

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The voltage term and the weighted current term. The latter takes each window's last step."""
        network, settings = self._network, self._network.settings
        predicted = network(batch.features)
        steps = batch.steps[:, -predicted.shape[1] :].clamp_min(0)
        last = steps[:, -1]
        if settings.physics == "layer":
            voltages = network.voltages(predicted, self._state[steps])
            voltages = torch.where(voltages.isnan(), self._voltages[steps], voltages)
            voltage_term = (
                (torch.view_as_real(voltages - self._voltages[steps]) / self._spread).square().mean()
            )
            voltages = voltages[:, -1]
        else:  # the axes are orthonormal, so this is the error of the voltages themselves
            voltage_term = (predicted - self.coefficients[steps]).square().mean() * (
                network.outputs.count / len(network.outputs.mean)
            )
            if settings.physics == "none":
                return voltage_term, voltage_term.new_zeros(())
            voltages = network.voltages(predicted[:, -1], self._state[last])
        state = self._state[last] if self._moves else None
        return voltage_term, current_loss(
            self._y, voltages, self._currents[last], settings.physics_weight, state=state
        )


def _row_weights(feeder: Feeder, truth: Snapshots) -> np.ndarray:
    """A regulator turns a misjudged tap into kiloamperes. Such rows are scaled down to what the loads vary by."""
    truth = truth[:: max(1, len(truth) // 256)]
    miss = np.abs(
        Product(feeder.network, feeder.state)(truth.voltages - truth.voltages.mean(axis=0), truth.state)
    ).mean(axis=0)
    usual = 2 * np.abs(truth.currents - truth.currents.mean(axis=0)).mean(axis=0).max()
    return np.minimum(1, usual / np.maximum(miss, 1e-12))


def _with_rows_scaled(feeder: Feeder, weights: np.ndarray) -> Feeder:
    y = feeder.network
    scaled = dataclasses.replace(
        y, value=y.value * weights[y.row], term_value=y.term_value * weights[y.term_row]
    )
    return dataclasses.replace(feeder, network=scaled)
