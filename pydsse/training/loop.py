"""Trains any network on a dataset's history. The test split is never read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pydsse import limits
from pydsse.data.dataset import Dataset
from pydsse.errors import InputError
from pydsse.estimators.networks.network import Network
from pydsse.estimators.networks.scaling import Outputs
from pydsse.estimators.networks.settings import Settings
from pydsse.estimators.neural import NeuralEstimator
from pydsse.physics.solver import Solver
from pydsse.progress import Progress
from pydsse.training.batches import Batches
from pydsse.training.objective import Objective, targets_of

PATIENCE = 50  # epochs without a better validation loss before a plateau halves the rate


@dataclass
class Record:
    """How a run has gone so far. Epoch 0 is the network before any update."""

    voltage_loss: list[float] = field(default_factory=list)
    current_loss: list[float] = field(default_factory=list)
    validation_voltage_loss: list[float] = field(default_factory=list)
    validation_current_loss: list[float] = field(default_factory=list)

    @property
    def validation(self) -> np.ndarray:
        return np.add(self.validation_voltage_loss, self.validation_current_loss)

    @property
    def best_epoch(self) -> int:
        return int(np.argmin(self.validation))


class Run:
    """Each epoch draws from its own seed, so a run that is restored from `checkpoint` continues exactly."""

    def __init__(
        self, dataset: Dataset, kind: str, settings: Settings, device: torch.device, seed: int
    ) -> None:
        self._dataset, self._settings, self._seed = dataset, settings, seed
        self.model = _untrained(dataset, kind, settings, seed)
        self._network = self.model.network.to(device)
        self._batches = Batches(dataset, self.model.used, self._network)
        self._objective = Objective(self._network, dataset.truth[dataset.history], dataset.fit)
        if settings.refined:
            self._fit_linear_path()
        self._optimiser = torch.optim.Adam(self._network.parameters(), settings.learning_rate, fused=True)
        self._updates_an_epoch = math.ceil(dataset.fit.stop / settings.batch_size)
        self.epochs = settings.epochs or min(300, math.ceil(settings.updates / self._updates_an_epoch))
        self.record, self.diverged = Record(), False
        self._close_epoch(None)

    def _fit_linear_path(self) -> None:
        """Ridge regression on degraded readings, with the penalty that does best on the validation steps."""
        network, data, random = self._network, self._dataset, np.random.default_rng([self._seed, 0, 1])

        def samples(part: slice, count: int) -> tuple[torch.Tensor, torch.Tensor]:
            batch = self._batches(
                np.resize(random.permutation(np.arange(part.start, part.stop)), count), random, window=1
            )
            return batch.features[:, 0].double(), self._objective.coefficients[batch.steps[:, 0]].double()

        count = min(20_000, int(3e7 / len(network.linear)))
        (x, y), (held_x, held_y) = samples(data.fit, count), samples(data.validation, count // 8)
        strength, basis = torch.linalg.eigh(x.T @ x / count)
        pull = basis.T @ (x.T @ y / count)
        fits = [basis @ (pull / (strength.clamp_min(0) + 10.0**power)[:, None]) for power in range(-9, 2)]
        best = min(fits, key=lambda fit: float((held_x @ fit - held_y).square().mean()))
        network.linear, network.reach = best.float(), (held_x @ best - held_y).square().mean(0).sqrt().float()
        for parameter in network.core.get_submodule("last").parameters():
            parameter.detach().zero_()

    def train(self, progress: Progress, after_epoch: Callable[[], None] = lambda: None) -> None:
        """Leaves the best validation checkpoint in the model, also when the run diverges."""
        while (epoch := len(self.record.validation)) <= self.epochs and not self.diverged:
            progress("training", epoch - 1, self.epochs)
            random, totals = np.random.default_rng([self._seed, epoch]), []
            self._network.train()
            for k, ends in enumerate(
                np.array_split(random.permutation(self._dataset.fit.stop), self._updates_an_epoch)
            ):
                self._optimiser.param_groups[0]["lr"] = self._rate(
                    epoch - 1 + (k + 0.5) / self._updates_an_epoch
                )
                terms = self._objective(self._batches(ends, random))
                self._optimiser.zero_grad()
                (terms[0] + terms[1]).backward()
                if self._settings.clip:
                    torch.nn.utils.clip_grad_norm_(
                        self._network.parameters(), self._settings.clip, foreach=True
                    )
                self._optimiser.step()
                totals.append(torch.stack([term.detach().float() for term in terms]))
            self._close_epoch(torch.stack(totals).mean(0).tolist())
            after_epoch()
        progress("training", self.epochs, self.epochs)
        self._network.load_state_dict(self._best)

    def _rate(self, epochs_done: float) -> float:
        rate, share = self._settings.learning_rate, epochs_done / self.epochs
        if self._settings.schedule == "cosine":
            return rate * min(1, 30 * share) * (1 + math.cos(math.pi * share)) / 2
        return rate * 0.5**self._halvings if self._settings.schedule == "plateau" else rate

    def _close_epoch(self, training: list[float] | None) -> None:
        steps, random = (
            np.arange(self._dataset.validation.start, self._dataset.validation.stop),
            np.random.default_rng([self._seed, 0]),
        )
        self._network.eval()
        with torch.no_grad():
            parts = np.array_split(steps, math.ceil(len(steps) / 512))
            held = np.mean(
                [[float(term) for term in self._objective(self._batches(ends, random))] for ends in parts],
                axis=0,
            ).tolist()
        record, terms = self.record, [*(training or held), *held]
        if training and not sum(terms) < 1e6 * (record.validation[0] + 1):
            self.diverged = True
            return
        for series, value in zip(vars(record).values(), terms, strict=True):
            series.append(value)
        self._halvings = _halvings(record.validation)
        if record.best_epoch == len(record.validation) - 1:
            self._best = {name: tensor.clone() for name, tensor in self._network.state_dict().items()}

    def checkpoint(self) -> dict[str, Any]:
        def arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
            return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

        moments = {str(k): arrays(state) for k, state in self._optimiser.state_dict()["state"].items()}
        return {
            "now": arrays(self._network.state_dict()),
            "best": arrays(self._best),
            "moments": moments,
            "record": vars(self.record),
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        def tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}

        self._network.load_state_dict(tensors(checkpoint["now"]))
        moments = {int(k): tensors(state) for k, state in checkpoint["moments"].items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        self._best, self.record = (
            tensors(checkpoint["best"]),
            Record(**{k: list(v) for k, v in checkpoint["record"].items()}),
        )
        self._halvings = _halvings(self.record.validation)


def _halvings(losses: np.ndarray) -> int:
    improved = np.flatnonzero(losses <= np.minimum.accumulate(losses))
    return int(((np.diff(improved, append=len(losses)) - 1) // PATIENCE).sum())


def _untrained(dataset: Dataset, kind: str, settings: Settings, seed: int) -> NeuralEstimator:
    feeder, readings = dataset.feeder, dataset.readings[dataset.fit]
    limits.require_memory(
        dataset.history.stop * (100.0 * len(feeder.nodes) + 60 * readings.values.shape[1])
        + 200.0 * settings.blocks * settings.width * (settings.width + settings.feedforward),
        "training this network",
        "use fewer steps or a smaller network",
    )
    if settings.physics == "layer":
        Solver.of(feeder)
    used = (
        np.fmax.reduce(readings.values) > np.fmin.reduce(readings.values)
        if settings.refined
        else np.ones(readings.values.shape[1], bool)
    )
    if not used.any():
        raise InputError(f"no reading of {dataset.path} ever changes, so there is nothing to learn from")
    truth = dataset.truth[dataset.fit]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        outputs = Outputs.fitted(targets_of(truth, settings.physics), confined=settings.refined)
        network = Network(kind, settings, readings.sensors.channels[used], outputs)
    network.inputs.fit(torch.tensor(readings.values[:, used]))
    network.usual_state = torch.tensor(
        np.quantile(truth.state, 0.5, axis=0, method="nearest") if feeder.controls else feeder.state
    )
    return NeuralEstimator(kind, readings.sensors, used, network)
