"""Trains any network on a dataset's history. The test split is never read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydsse.neural.batches import Batch, Batches, rows
from pydsse.neural.linear_path import LinearPath
from pydsse.neural.objective import Objective
from pydsse.neural.settings import Settings
from pydsse.neural.untrained import untrained
from pydsse.physics.tensors import share_busy_cores
from pydsse.progress import Progress
from pydsse.simulation.dataset import Dataset

PATIENCE = 50  # epochs without a better validation loss before a plateau halves the rate
PATH_SAMPLES = 20_000  # the most snapshots that fit the linear path
PATH_VALUES = 30_000_000  # and the most readings
PATH_PASSES = 16  # the most degraded copies of a step among them
WARM_UP = 1 / 30  # of a cosine schedule
DIVERGED = 1e6  # times the loss before any update
MAX_EPOCHS = 300  # unless more are asked for


@dataclass
class Record:
    """How a run has gone so far. Epoch 0 is the network before any update."""

    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_current_error: list[float] = field(default_factory=list)  # amperes, in the loss or not

    @property
    def best_epoch(self) -> int:
        return int(np.argmin(self.validation_loss))

    @property
    def halvings(self) -> int:
        """One for each full PATIENCE of epochs that brought no better validation loss."""
        losses = np.array(self.validation_loss)
        improved = np.flatnonzero(losses <= np.minimum.accumulate(losses))
        return int(((np.diff(improved, append=len(losses)) - 1) // PATIENCE).sum())


class Run:
    """Each epoch draws from its own seed, so a run that is restored from `checkpoint` continues exactly."""

    def __init__(
        self, dataset: Dataset, kind: str, settings: Settings, device: torch.device, seed: int
    ) -> None:
        share_busy_cores()
        self._dataset = dataset
        self._settings = settings
        self._seed = seed
        self.model = untrained(dataset, kind, settings, seed)
        self._network = self.model.network.to(device)
        self.batches = Batches(dataset, self.model.used, self._network)
        self.objective = Objective(self._network, dataset.truth[dataset.history], dataset.fit)
        if self._network.path is not None:
            self._fit_linear_path(self._network.path)
        self._optimiser = torch.optim.Adam(self._network.parameters(), settings.learning_rate, fused=True)
        self.updates_an_epoch = math.ceil(dataset.fit.stop / settings.batch_size)
        self.epochs = settings.epochs or min(MAX_EPOCHS, math.ceil(settings.updates / self.updates_an_epoch))
        self.record = Record()
        self.diverged = False
        self._close_epoch(None)

    def _fit_linear_path(self, path: LinearPath) -> None:
        """The network starts from the path's answer, and learns what that leaves."""
        network = self._network
        data = self._dataset
        random = np.random.default_rng([self._seed, 0, 1])
        path.fit_readings(self.batches.readings[data.fit], self.batches.sigma[data.fit])

        def samples(part: slice, count: int) -> tuple[Tensor, Tensor]:
            windows = math.ceil(count / network.settings.window)
            ends = np.resize(random.permutation(np.arange(part.start, part.stop)), windows)
            x = []
            y = []
            for batch in self._in_batches(ends, random):
                real = batch.steps >= network.settings.horizon
                x.append(path.completed(batch.readings, batch.sigma)[real])
                y.append(rows(self.objective.coefficients, batch.steps[real]))
            return torch.cat(x), torch.cat(y)

        count = min(PATH_SAMPLES, PATH_VALUES // len(path.own), PATH_PASSES * data.fit.stop)
        path.fit_weights(samples(data.fit, count), samples(data.validation, count // 8))
        for parameter in network.core.get_submodule("last").parameters():
            parameter.detach().zero_()

    def _in_batches(self, ends: np.ndarray, random: np.random.Generator) -> Iterator[Batch]:
        for some in np.array_split(ends, math.ceil(len(ends) / self._settings.batch_size)):
            yield self.batches(some, random)

    def train(self, progress: Progress, after_epoch: Callable[[], None] = lambda: None) -> None:
        """Leaves the best validation checkpoint in the model, also when the run diverges."""
        while (epoch := len(self.record.validation_loss)) <= self.epochs and not self.diverged:
            progress("training", epoch - 1, self.epochs)
            self._close_epoch(self._train_epoch(epoch))
            after_epoch()
        progress("training", self.epochs, self.epochs)
        self._network.load_state_dict(self._best)

    def _train_epoch(self, epoch: int) -> float:
        random = np.random.default_rng([self._seed, epoch])
        halvings = self.record.halvings
        losses = []
        self._network.train()
        for k, batch in enumerate(self._in_batches(random.permutation(self._dataset.fit.stop), random)):
            share = (epoch - 1 + (k + 0.5) / self.updates_an_epoch) / self.epochs
            self._optimiser.param_groups[0]["lr"] = learning_rate(self._settings, share, halvings)
            losses.append(self.update(batch))
        return float(torch.stack(losses).mean())

    def update(self, batch: Batch) -> Tensor:
        voltage_term, current_term = self.objective(batch, self.objective.weight)
        loss = voltage_term + current_term
        self._optimiser.zero_grad()
        loss.backward()
        if self._settings.clip:
            torch.nn.utils.clip_grad_norm_(self._network.parameters(), self._settings.clip, foreach=True)
        self._optimiser.step()
        return loss.detach()

    def _close_epoch(self, training_loss: float | None) -> None:
        steps = np.arange(self._dataset.validation.start, self._dataset.validation.stop)
        batches = self._in_batches(steps, np.random.default_rng([self._seed, 0]))
        self._network.eval()
        with torch.no_grad():
            terms = [[float(term) for term in self.objective(batch, 1.0)] for batch in batches]
        voltage, current = np.mean(terms, axis=0).tolist()
        record = self.record
        loss = voltage + self.objective.weight * current
        if training_loss is None:
            training_loss = loss
        elif not training_loss + loss < DIVERGED * (record.validation_loss[0] + 1):
            self.diverged = True
            return
        record.training_loss.append(training_loss)
        record.validation_loss.append(loss)
        record.validation_current_error.append(current)
        if record.best_epoch == len(record.validation_loss) - 1:
            self._best = {name: tensor.clone() for name, tensor in self._network.state_dict().items()}

    def checkpoint(self) -> dict[str, Any]:
        def arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
            return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

        moments = {str(k): arrays(state) for k, state in self._optimiser.state_dict()["state"].items()}
        return {
            "now": arrays(self._network.state_dict()),
            "best": arrays(self._best),
            "moments": moments,
            "record": vars(self.record),
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        def tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}

        self._network.load_state_dict(tensors(checkpoint["now"]))
        # The output axes may have been found on another device, and the targets follow them.
        self.objective = Objective(
            self._network, self._dataset.truth[self._dataset.history], self._dataset.fit
        )
        moments = {int(k): tensors(state) for k, state in checkpoint["moments"].items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        self._best = tensors(checkpoint["best"])
        self.record = Record(**{name: list(series) for name, series in checkpoint["record"].items()})


def learning_rate(settings: Settings, share_done: float, halvings: int) -> float:
    factors = {
        "cosine": min(1, share_done / WARM_UP) * (1 + math.cos(math.pi * share_done)) / 2,
        "plateau": 0.5**halvings,
        "constant": 1,
    }
    return settings.learning_rate * factors[settings.schedule]
