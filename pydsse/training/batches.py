"""Windows of a dataset's history, with fresh noise and gaps, built without a loop over samples."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pydsse.data.dataset import Dataset
from pydsse.estimators.networks.network import Network
from pydsse.metering.degrade import GAP_KINDS, draw_gaps
from pydsse.metering.measure import measure


@dataclass(frozen=True)
class Batch:
    features: Tensor  # (batch, window, features)
    steps: (
        Tensor  # (batch, window): the step that each position estimates, or a negative one before the series
    )


class Batches:
    def __init__(self, dataset: Dataset, used: np.ndarray, network: Network) -> None:
        self._network, self._device = network, network.reach.device
        readings = dataset.readings[dataset.history].columns(used)
        self._channels, self._fitted = readings.sensors.channels, dataset.fit.stop
        values, sigma = np.array(readings.values), np.zeros(readings.values.shape)
        if network.settings.refined:  # the same states under other noise are as good as new data
            clean = measure(self._channels, dataset.truth[dataset.fit])
            values[dataset.fit] = np.where(np.isnan(values[dataset.fit]), np.nan, clean)
            sigma[dataset.fit] = readings.sensors.sigma(clean)
        self._noisy = bool(sigma.any())
        self._values = network.inputs.standardised(torch.tensor(values, device=self._device))
        self._sigma = (torch.tensor(sigma, device=self._device) / network.inputs.spread).float()

    def __call__(self, ends: np.ndarray, random: np.random.Generator, window: int | None = None) -> Batch:
        settings = self._network.settings
        steps = torch.from_numpy(ends[:, None] + np.arange(1 - (window or settings.window), 1)).to(
            self._device
        )
        seen = (steps - settings.horizon).clamp_min(0)
        values = self._values[seen]
        if self._noisy:
            noise = torch.from_numpy(random.standard_normal(values.shape, np.float32)).to(self._device)
            values.addcmul_(noise, self._sigma[seen])
        hidden = values.isnan() | (steps < settings.horizon)[..., None]
        if settings.missing:
            hidden |= torch.from_numpy(self._gaps(len(steps), steps.shape[1], random)).to(self._device)
        return Batch(self._network.inputs.features(values, hidden), steps)

    def _gaps(self, count: int, window: int, random: np.random.Generator) -> np.ndarray:
        most = self._network.settings.missing
        if not self._network.settings.refined:
            return draw_gaps(self._channels, (count, window), most, "reading", random)
        # Every ratio up to the most, and every kind of gap. A few windows start cold, as a series does.
        ratios = np.minimum(random.uniform(-0.1, 1.4, (count, 1, 1)), 1).astype(np.float32) * most
        shares = np.split(random.permutation(count), [count // 2, 3 * count // 4])
        gaps = np.empty((count, window, len(self._channels)), bool)
        for kind, rows in zip(GAP_KINDS, shares, strict=True):
            gaps[rows] = draw_gaps(self._channels, (len(rows), window), ratios[rows], kind, random)
        gaps[
            np.arange(window) < (random.random((count, 1)) < 0.03) * random.integers(0, window, (count, 1))
        ] = True
        return gaps
