"""The loss: standardised voltage error, plus the weighted current loss on the native kernel."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from pydsse.grid.feeder import Feeder
from pydsse.metering.measure import Snapshots
from pydsse.neural.batches import Batch, rows
from pydsse.neural.network import Network
from pydsse.neural.scaling import CLIP, Outputs
from pydsse.physics.admittance import Admittance
from pydsse.physics.current import current_loss
from pydsse.physics.native import Product


def targets_of(truth: Snapshots, physics: str) -> Tensor:
    if physics == "layer":
        return torch.tensor(
            np.column_stack([np.ascontiguousarray(truth.power).view(np.float64), truth.source])
        )
    return torch.tensor(np.ascontiguousarray(truth.voltages).view(np.float64))


class Objective:
    def __init__(self, network: Network, history: Snapshots, fit: slice) -> None:
        self._network = network
        settings = network.settings
        feeder = network.feeder
        device = network.device
        self.coefficients = network.outputs.encode(targets_of(history, settings.physics).to(device)).float()
        if not settings.refined:
            self.coefficients.clamp_(-CLIP, CLIP)
        self._state = torch.tensor(history.state, device=device)
        self._moves = bool((history.state != feeder.state).any())
        if settings.physics == "layer":
            voltages = targets_of(history, "none")
            self._voltage_scale = Outputs.fitted(voltages[fit], confined=False).to(device)
            self._voltages = self._voltage_scale.encode(voltages.to(device)).float()
        weights = _row_weights(feeder, history[fit]) if settings.refined else np.ones(len(feeder.nodes))
        self._y = Admittance(_with_rows_scaled(feeder, weights)).to(device)
        self._currents = torch.from_numpy(history.injections(feeder) * weights).to(device)
        self.weight = 0.0 if settings.physics == "none" else settings.physics_weight

    def __call__(self, batch: Batch, weight: float) -> tuple[Tensor, Tensor]:
        """The voltage term, and `weight` times the current error. The physics takes each window's last step."""
        network = self._network
        layered = self._network.settings.physics == "layer"
        predicted, _ = network(batch.readings, batch.sigma)
        steps = batch.steps[:, -predicted.shape[1] :].clamp_min(0)
        # The axes are orthonormal, so this is the mean square error of the standardised targets themselves.
        errors = (predicted - rows(self.coefficients, steps)).square().sum(-1) / len(network.outputs.mean)
        if not (weight or layered):
            return errors.mean(), errors.new_zeros(())
        last = steps[:, -1]
        state = rows(self._state, last) if self._moves else None
        voltages = network.voltages(predicted[:, -1], state)
        if layered:
            errors, voltages = self._through_the_layer(voltages, last, errors[:, -1])
        return errors.mean(), current_loss(self._y, voltages, rows(self._currents, last), weight, state=state)

    def _through_the_layer(
        self, voltages: Tensor, steps: Tensor, power_errors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A snapshot with no solution counts as the mean voltage, and its powers are drawn back to the true ones."""
        scale = self._voltage_scale
        failed = voltages[:, 0].isnan()
        parts = torch.where(failed[:, None], scale.mean, torch.view_as_real(voltages).flatten(1))
        errors = (scale.encode(parts) - rows(self._voltages, steps)).square().mean(-1)
        return errors + failed * power_errors, torch.view_as_complex(parts.unflatten(-1, (-1, 2)))


def _row_weights(feeder: Feeder, truth: Snapshots) -> np.ndarray:
    """A regulator turns a misjudged tap into kiloamperes. Such rows are scaled down to what the loads vary by."""
    truth = truth[:: max(1, len(truth) // 256)]
    deviation = truth.voltages - truth.voltages.mean(axis=0)
    current_error = np.abs(Product(feeder.network, feeder.state)(deviation, truth.state)).mean(axis=0)
    usual = 2 * np.abs(truth.currents - truth.currents.mean(axis=0)).mean(axis=0).max()
    return np.minimum(1, usual / np.maximum(current_error, 1e-12))


def _with_rows_scaled(feeder: Feeder, weights: np.ndarray) -> Feeder:
    y = feeder.network
    scaled = dataclasses.replace(
        y, value=y.value * weights[y.row], term_value=y.term_value * weights[y.term_row]
    )
    return dataclasses.replace(feeder, network=scaled)
