"""Fills a patch's gaps, and finds its outliers, by what its other meters imply."""

import numpy as np

from pydsse.calibration import bands, beliefs
from pydsse.calibration.regression import Noise, inverse

_MEDIAN_DEVIATION = 0.6745  # of a standard normal
_MOST_OUTLIERS = 0.2  # of a block
_GAP_CELLS = 2_000_000


class Gaps:
    """From residuals (meters, intervals): those `filled`, a mask of the readings `present`, and one of outlying kW, `spikes`.

    The devices have `directions`, and a gap's guess has that `variance` in the intervals where their kW is `unknown`.
    """

    def __init__(
        self,
        residual: np.ndarray,
        noise: Noise,
        directions: np.ndarray,
        variance: np.ndarray,
        unknown: np.ndarray,
    ) -> None:
        meters, sizes = len(residual), bands.sizes(unknown.shape[1])[1:]
        self._weight = inverse(np.tensordot(sizes / sizes.sum(), noise.covariances[1:], 1))
        felt = np.flatnonzero(variance * ((directions @ self._weight) * directions).sum(axis=1) > 1)
        self._directions = np.vstack([np.eye(meters), directions[felt]])
        self._precision = np.append(np.zeros(meters), 1 / variance[felt])
        self._weighted = self._directions @ self._weight
        self._information = (self._weighted * self._directions).sum(axis=1)

        free = np.vstack([np.isnan(residual), unknown[felt]])
        mean = np.nansum(residual, axis=1, keepdims=True) / np.maximum(
            (~free[:meters]).sum(axis=1, keepdims=True), 1
        )
        rough = self._about(mean, residual, self._weight, free)
        outlying = self._outlying(rough, ~free)
        if outlying.any():
            free |= outlying
            rough = self._about(mean, residual, self._weight, free)
        self.spikes = np.zeros(unknown.shape, bool)
        self.spikes[felt] = outlying[meters:]
        self.present, self._guessed = ~free[:meters], free[meters:].astype(np.float32)

        # A meter's own slow error is in its neighbouring intervals, and in no other meter.
        within_blocks = inverse(np.tensordot(sizes[1:] / sizes[1:].sum(), noise.covariances[2:], 1))
        self.filled = self._about(bands.block_means(rough), rough, within_blocks, free)

    def heard(self, directions: np.ndarray) -> np.ndarray:
        """(directions, intervals): about how much of an effect is left in what is `filled`."""
        meters = len(self.present)
        shown = (directions**2 * self._information[:meters]).astype(np.float32)
        read = shown / (shown.sum(axis=1, keepdims=True) + 1e-30) @ self.present.astype(np.float32)
        own = ((directions @ self._weight) * directions).sum(axis=1, keepdims=True) + 1e-30
        taken = (
            (directions @ self._weighted[meters:].T) ** 2
            / own
            / (self._information + self._precision)[meters:]
        )
        return read * np.exp(np.log1p(-taken.clip(max=0.99)).astype(np.float32) @ self._guessed)

    def _about(
        self, level: np.ndarray, values: np.ndarray, weight: np.ndarray, free: np.ndarray
    ) -> np.ndarray:
        return level + _without(
            np.nan_to_num(values - level), weight, self._directions, self._precision, free
        )

    def _outlying(self, values: np.ndarray, known: np.ndarray) -> np.ndarray:
        """By direction. What lasts is no outlier: it may be the change that we look for."""
        blocks = (self._weighted @ values).reshape(len(known), -1, bands.BLOCK)
        centre = np.sort(blocks, axis=2)[:, :, bands.BLOCK // 2, None]
        surprise = np.abs(blocks - centre).reshape(known.shape) * known
        middle = known.shape[1] - 1 - known.sum(axis=1, keepdims=True) // 2
        usual = np.take_along_axis(np.sort(surprise, axis=1), middle, axis=1) / _MEDIAN_DEVIATION
        outlying = surprise > beliefs.OUTLIER * np.maximum(usual, np.sqrt(self._information)[:, None])
        return outlying & (bands.block_means(outlying) <= _MOST_OUTLIERS)


def _without(
    values: np.ndarray, weight: np.ndarray, directions: np.ndarray, precision: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """Each column of values, less its posterior mean along the directions that are free in it."""
    weighted = directions @ weight
    normal = weighted @ directions.T + np.diag(precision)
    counts, values = free.sum(axis=0), values.copy()
    for count in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == count)
        for columns in np.array_split(alike, 1 + len(alike) * count * len(values) // _GAP_CELLS):
            rows = np.nonzero(free[:, columns].T)[1].reshape(len(columns), count)
            score = weighted[rows] @ values[:, columns].T[..., None]
            amount = np.linalg.solve(normal[rows[:, :, None], rows[:, None, :]], score)
            values[:, columns] -= (amount.transpose(0, 2, 1) @ directions[rows])[:, 0].T
    return values
