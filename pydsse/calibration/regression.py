"""Generalised least squares for effects that are each a direction among the meters times a series in time.

The residuals r of one band are Gaussian, with covariance  Σ = diag(noise) + A·diag(variance)·Aᵀ,  where the columns of A
are the directions of all that is unknown in each interval. For effects dₖ·sₖ(t), the normal matrix is then the
elementwise product of DᵀΣ⁻¹D and S·Sᵀ, summed over the bands.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse

from pydsse.calibration import bands
from pydsse.estimator.assumptions import PRIOR_WEIGHT

_QUADRATURE_SHARE = 0.01  # of a complex direction's square, below which its smaller part is left out


@dataclass(frozen=True)
class Terms:
    """Each effect is the sum, over the terms that it owns, of direction × series."""

    owner: np.ndarray
    direction: np.ndarray  # (terms, meters)
    series: np.ndarray  # (terms, intervals)

    @classmethod
    def of_phasors(cls, owner: np.ndarray, direction: np.ndarray, series: np.ndarray) -> "Terms":
        """For the real part of complex products. Turned to the direction's main axis, most need only one term."""
        turn = np.exp(0.5j * np.angle((direction**2).sum(axis=1, keepdims=True)))
        direction, series = direction / turn, series * turn
        second = (direction.imag**2).sum(axis=1) > _QUADRATURE_SHARE * (direction.real**2).sum(axis=1)
        return cls(
            np.append(owner, owner[second]),
            np.vstack([direction.real, -direction.imag[second]]),
            np.vstack([series.real, series.imag[second]]),
        )

    @classmethod
    def joined(cls, parts: Sequence["Terms"]) -> "Terms":
        return cls(
            np.concatenate([part.owner for part in parts]),
            np.vstack([part.direction for part in parts]),
            np.vstack([part.series for part in parts]),
        )

    def summing(self, effects: int) -> scipy.sparse.csr_matrix:
        """(effects, terms): adds up each effect's terms."""
        count = len(self.owner)
        return scipy.sparse.csr_matrix((np.ones(count), (self.owner, np.arange(count))), (effects, count))


class Noise:
    """Σ of each band. Variances are (rows, bands). Those of the rows `learned` of the unknowns are fitted."""

    def __init__(
        self, meters: np.ndarray, directions: np.ndarray, unknowns: np.ndarray, learned: np.ndarray
    ) -> None:
        self.meters, self.unknowns, self.directions = meters, unknowns[learned], directions[learned]
        others = np.delete(np.arange(len(unknowns)), learned)
        self._of_others = [_covariance(directions[others], each) for each in unknowns[others].T]
        self._invert()

    def _invert(self) -> None:
        self.covariances = [
            others + _covariance(self.directions, self.unknowns[:, band]) + np.diag(self.meters[:, band])
            for band, others in enumerate(self._of_others)
        ]
        self.weights = [inverse(each) for each in self.covariances]

    def weighted(self, parts: np.ndarray) -> np.ndarray:
        """Σ⁻¹ times each band of (meters, 1 + intervals)."""
        columns = bands.slices(parts.shape[1] - 1)
        return np.hstack(
            [weight @ parts[:, band] for weight, band in zip(self.weights, columns, strict=True)]
        )

    def learn(
        self, weighted: np.ndarray, present: np.ndarray, meters: np.ndarray, unknowns: np.ndarray
    ) -> None:
        """One of MacKay's updates, from the share of its readings that each meter has and the variances assumed.

        The whole mean is one value, and teaches nothing.
        """
        for k, band in list(enumerate(bands.slices(weighted.shape[1] - 1)))[1:]:
            weight, count = self.weights[k], band.stop - band.start
            scatter = weighted[:, band] @ weighted[:, band].T
            self.meters[:, k] = _updated(
                self.meters[:, k], np.diag(scatter), count * present * np.diag(weight), meters[:, k]
            )
            seen, expected = (
                ((self.directions @ each) * self.directions).sum(axis=1) for each in (scatter, weight)
            )
            self.unknowns[:, k] = _updated(self.unknowns[:, k], seen, count * expected, unknowns[:, k])
        self._invert()


def _updated(variance: np.ndarray, seen: np.ndarray, expected: np.ndarray, assumed: np.ndarray) -> np.ndarray:
    return (variance**2 * seen + PRIOR_WEIGHT * assumed) / (variance * expected + PRIOR_WEIGHT)


def _covariance(directions: np.ndarray, variance: np.ndarray) -> np.ndarray:
    scaled = directions[variance > 0] * np.sqrt(variance[variance > 0])[:, None]
    return scaled.T @ scaled


def damped(step: np.ndarray) -> np.ndarray:
    """A step in a logarithm, from a linear model. It never overshoots, and steps that cancel each other still do."""
    return np.sign(step) * np.log1p(np.abs(step))


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Of a positive definite matrix."""
    if not len(matrix):
        return matrix
    upper = scipy.linalg.lapack.dpotri(scipy.linalg.cholesky(matrix, check_finite=False))[0]
    return upper + np.triu(upper, 1).T


class Regression:
    """The posterior of some parameters, given the residuals (meters, intervals) at their present values.

    Whatever follows one of the `ignored` series is left out: it is `unused`. So are the bands after the `trusted` one.
    `heard` is that of Gaps.
    """

    def __init__(
        self,
        residual: np.ndarray,
        heard: Callable[[np.ndarray], np.ndarray],
        noise: Noise,
        terms: Terms,
        count: int,
        ignored: np.ndarray,
        trusted: int,
    ) -> None:
        self.noise, self.columns = noise, bands.slices(residual.shape[1])
        self.trusted = trusted
        self.heard = heard
        parts = bands.split(ignored)
        bases = [np.linalg.qr(parts[:, band].T)[0] for band in self.columns[1:]]
        self._ignored = scipy.linalg.block_diag(np.zeros((1, 0)), *bases)
        parts = bands.split(residual)
        self.unused = parts @ self._ignored @ self._ignored.T
        self._residual = parts - self.unused
        self.terms = self.in_bands(terms)
        self.summing = terms.summing(count)
        self._products = [self.terms.series[:, band] @ self.terms.series[:, band].T for band in self.columns]
        self.step, self.covariance, self.weighted = np.zeros(0), np.zeros((0, 0)), self._residual

    def in_bands(self, terms: Terms) -> Terms:
        """With each series split. While the meters that would show it are silent, it is filled as their gaps are."""
        heard = self.heard(terms.direction)
        mean = np.einsum("kt,kt->k", terms.series, heard) / (heard.sum(axis=1, dtype=float) + 1e-30)
        deviation = (terms.series - mean[:, None]) * heard
        parts = bands.split(deviation + (1 - heard) * bands.block_means(deviation))
        parts -= parts @ self._ignored @ self._ignored.T
        parts[:, 0] = mean
        parts[:, self.columns[self.trusted].stop :] = 0
        return Terms(terms.owner, terms.direction, parts)

    def solve(self, off_centre: np.ndarray, variance: np.ndarray) -> None:
        """Sets the `step` to the posterior mean, its `covariance`, and Σ⁻¹ times the residuals after it, `weighted`.

        The parameters are now `off_centre` from the mean of their prior.
        """
        direction, series = self.terms.direction, self.terms.series
        self.seen = [direction @ weight for weight in self.noise.weights]
        normal = sum(
            seen @ direction.T * product for seen, product in zip(self.seen, self._products, strict=True)
        )
        score = np.einsum("km,km->k", series @ self.noise.weighted(self._residual).T, direction)
        normal = self.summing @ (self.summing @ normal).T
        self.covariance = inverse(normal + np.diag(1 / variance))
        self.step = self.covariance @ (self.summing @ score - off_centre / variance)
        explained = (direction * self.step[self.terms.owner, None]).T @ series
        self.weighted = self.noise.weighted(self._residual - explained)


class Evidence:
    """For further effects: the log-likelihood of an amount a of each is  a·score − a²·information / 2.

    The regression's parameters are integrated out, so an effect gets no credit for what they could explain.
    """

    def __init__(self, fit: Regression, terms: Terms, count: int) -> None:
        self._fit, self._terms, self._summing = fit, fit.in_bands(terms), terms.summing(count)
        direction, series = self._terms.direction, self._terms.series
        self._seen = [direction @ weight for weight in fit.noise.weights]
        shared = sum(
            direction @ seen.T * (series[:, band] @ fit.terms.series[:, band].T)
            for seen, band in zip(fit.seen, fit.columns, strict=True)
        )
        self._shared = (fit.summing @ (self._summing @ shared).T).T
        self._absorbed = self._shared @ fit.covariance

        blocks = (series.shape[1] - 1) // bands.BLOCK
        scores = direction @ fit.weighted
        first, second = scipy.sparse.triu(self._summing.T @ self._summing).nonzero()
        overlap = np.array([np.einsum("km,km->k", seen[first], direction[second]) for seen in self._seen])
        overlap *= np.where(first == second, 1, 2)

        def by_block(band: int, part: np.ndarray) -> np.ndarray:
            """(2, effects, blocks): the score and the information, from one band of the series."""
            part = part.reshape(len(part), -1, blocks)
            score = np.einsum("kcb,kcb->kb", scores[:, fit.columns[band]].reshape(part.shape), part)
            information = overlap[band, :, None] * np.einsum("kcb,kcb->kb", part[first], part[second])
            return np.array([self._summing @ score, self._summing[:, first] @ information])

        slow = series[:, fit.columns[1]]
        fast = sum(by_block(band, series[:, fit.columns[band]]) for band in range(2, bands.COUNT))
        self.by_block = fast + by_block(1, slow)
        # With each block's own mean taken whole, a steady effect too shows when it began.
        self.by_whole_block = fast + by_block(1, slow + series[:, :1] * bands.BLOCK**0.5)

        self.score = self._summing @ np.einsum("kt,kt->k", scores, series)
        of_mean = self._summing[:, first] @ (overlap[0] * series[first, 0] * series[second, 0])
        absorbed = np.einsum("kp,kp->k", self._absorbed, self._shared)
        self.information = np.maximum(of_mean + self.by_block[1].sum(axis=1) - absorbed, 0)

    def adopt(self, effect: int, amount: float) -> None:
        """Changes the scores to what they are once the model has that amount of one effect."""
        own, direction, series = self._terms.owner == effect, self._terms.direction, self._terms.series
        shared = sum(
            (seen @ direction[own].T * (series[:, band] @ series[own, band].T)).sum(axis=1)
            for seen, band in zip(self._seen, self._fit.columns, strict=True)
        )
        self.score = self.score - amount * (self._summing @ shared - self._absorbed @ self._shared[effect])
        self._fit.step = self._fit.step - amount * self._absorbed[effect]
