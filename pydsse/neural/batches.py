"""Windows of a dataset's history, with fresh noise and gaps, built without a loop over samples."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pydsse.metering.degrade import GAP_KINDS, draw_gaps
from pydsse.metering.measure import measure
from pydsse.neural.network import Network
from pydsse.simulation.dataset import Dataset

COLD_SHARE = 0.03


def rows(table: Tensor, steps: Tensor) -> Tensor:
    """table[steps], several times faster."""
    return table.index_select(0, steps.flatten()).unflatten(0, steps.shape)


@dataclass(frozen=True)
class Batch:
    readings: Tensor  # (batch, window, channels), standardised, with NaN for gaps
    sigma: Tensor
    steps: Tensor  # (batch, window): the step that each position estimates; negative before the series


class Batches:
    def __init__(self, dataset: Dataset, used: np.ndarray, network: Network) -> None:
        self._network = network
        self._device = network.device
        readings = dataset.readings[dataset.history].columns(used)
        self._channels = readings.sensors.channels
        values = np.array(readings.values, order="C")
        self._renewed = dataset.fit.stop if network.settings.refined else 0
        if self._renewed:  # the same states under other noise are as good as new data
            values[dataset.fit] = measure(self._channels, dataset.truth[dataset.fit])
        sigma = np.nan_to_num(readings.sensors.sigma(values))
        self._noisy = bool(sigma[: self._renewed].any())
        self._absent = torch.tensor(np.isnan(readings.values, order="C"), device=self._device)
        self.readings = network.inputs.standardised(torch.tensor(values, device=self._device))
        self.sigma = network.inputs.scaled(torch.tensor(sigma, device=self._device))

    def __call__(self, ends: np.ndarray, random: np.random.Generator) -> Batch:
        settings = self._network.settings
        steps = torch.from_numpy(ends[:, None] + np.arange(1 - settings.window, 1)).to(self._device)
        seen = (steps - settings.horizon).clamp_min(0)
        values = rows(self.readings, seen)
        sigma = rows(self.sigma, seen)
        if self._noisy:
            noise = torch.from_numpy(random.standard_normal(values.shape, np.float32)).to(self._device)
            values.addcmul_(noise.mul_((seen < self._renewed)[..., None]), sigma)
        hidden = rows(self._absent, seen) | (steps < settings.horizon)[..., None]
        if settings.missing:
            hidden |= torch.from_numpy(self._gaps(len(steps), steps.shape[1], random)).to(self._device)
        return Batch(values.masked_fill_(hidden, torch.nan), sigma, steps)

    def _gaps(self, count: int, window: int, random: np.random.Generator) -> np.ndarray:
        most = self._network.settings.missing
        if not self._network.settings.refined:
            return draw_gaps(self._channels, (count, window), most, "reading", random)
        # Every ratio up to the most, and every kind of gap. A few windows start cold, as a series does.
        ratios = np.minimum(random.uniform(-0.1, 1.4, (count, 1, 1)), 1).astype(np.float32) * most
        shares = np.split(random.permutation(count), [count // 2, 3 * count // 4])
        gaps = np.empty((count, window, len(self._channels)), bool)
        for kind, some in zip(GAP_KINDS, shares, strict=True):
            gaps[some] = draw_gaps(self._channels, (len(some), window), ratios[some], kind, random)
        is_cold = random.random((count, 1)) < COLD_SHARE
        unseen = np.where(is_cold, random.integers(0, window, (count, 1)), 0)
        gaps[np.arange(window) < unseen] = True
        return gaps
