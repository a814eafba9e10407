"""Factor analysis by maximum likelihood, of data with gaps and known noise.

    data = regressors · coefficients + z · loadingsᵀ + e,   z ~ N(0, I),   e ~ N(0, diag(own + noise))

Data are (steps, columns), with NaN for gaps. Products with them are taken in their own precision,
so float32 is about twice as fast. It resolves own variances down to about 1e-5 of a column's.
"""

from dataclasses import dataclass, replace

import numpy as np

from pydsse.estimator.blas_threads import one_blas_thread

TOLERANCE = 1e-4  # the gain in log-likelihood, for each value, at which iterations stop
MAX_ROUNDS = 40


@dataclass(frozen=True)
class Scores:
    """The factors z, given each step's data."""

    mean: np.ndarray  # (steps, rank)
    covariance: np.ndarray  # (steps, rank, rank), or (1, rank, rank) for data without gaps
    log_likelihood: float  # of all those data


@dataclass(frozen=True)
class Factors:
    coefficients: np.ndarray  # (regressors, columns)
    loadings: np.ndarray  # (columns, rank)
    own: np.ndarray  # (columns,) the variance that neither the factors nor the noise explain
    noise: np.ndarray  # (columns,)
    log_likelihood: float  # of the data that were fitted

    @one_blas_thread()
    def scores(self, data: np.ndarray, regressors: np.ndarray | None = None) -> Scores:
        """For any steps of the same columns and regressors."""
        return _expect(self, _Sample(data, regressors))


@one_blas_thread()
def factor_analysis(
    data: np.ndarray,
    noise: np.ndarray,
    rank: int,
    regressors: np.ndarray | None = None,
    *,
    noise_is_in_data: bool = True,
    tolerance: float = TOLERANCE,
) -> Factors:
    """Fits `rank` factors, which is at most the number of columns.

    `noise` is each column's variance, and is positive. `regressors` is (steps, regressors); a column
    of ones among them gives the data a mean. With `noise_is_in_data=False` the data are true values
    without gaps, and the fit is the one to be expected of such data with that noise added.
    """
    sample = _Sample(data, regressors)
    if sample.has_gaps and not noise_is_in_data:
        raise ValueError("data without their noise cannot have gaps")
    coefficients, _ = _regress(sample, sample.regressors, np.zeros((1, 0, 0)), noise)
    added = np.zeros_like(noise) if noise_is_in_data else noise
    factors = _principal_factors(sample, coefficients, noise, added, rank, tolerance)
    return _maximised(factors, sample, tolerance) if sample.has_gaps else factors


class _Sample:
    def __init__(self, data: np.ndarray, regressors: np.ndarray | None) -> None:
        seen = ~np.isnan(data)
        self.has_gaps = not seen.all()
        self.seen = seen.astype(data.dtype) if self.has_gaps else np.ones((1, data.shape[1]), data.dtype)
        self.values = np.where(seen, data, 0) if self.has_gaps else data
        self.regressors = np.zeros((len(data), 0)) if regressors is None else regressors
        self.counts = seen.sum(axis=0)
        self.squares = _squares(self.values)

    def residuals(self, coefficients: np.ndarray) -> np.ndarray:
        """Zero in the gaps."""
        if not len(coefficients):
            return self.values
        fitted = _product(self.regressors.astype(self.values.dtype), coefficients)
        fitted *= self.seen
        return np.subtract(self.values, fitted, out=fitted)


def _product(large: np.ndarray, small: np.ndarray) -> np.ndarray:
    return large @ small.astype(large.dtype, copy=False)


def _squares(values: np.ndarray) -> np.ndarray:
    return np.einsum("tc,tc->c", values, values, dtype=np.float64)


def _outer_products(rows: np.ndarray) -> np.ndarray:
    return rows[:, :, None] * rows[:, None, :]


def _masked_sums(mask: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """For each row of the mask, the sum of the symmetric matrices that it selects."""
    if mask.all():
        return matrices.sum(axis=0, keepdims=True)
    size = matrices.shape[1]
    rows, columns = np.triu_indices(size)
    position = np.empty((size, size), np.intp)
    position[rows, columns] = position[columns, rows] = np.arange(len(rows))
    return _product(mask, matrices[:, rows, columns]).take(position, axis=1).astype(np.float64, copy=False)


def _principal_factors(
    sample: _Sample,
    coefficients: np.ndarray,
    noise: np.ndarray,
    added: np.ndarray,
    rank: int,
    tolerance: float,
) -> Factors:
    """Lawley's fixed point: the loadings are the leading eigenvectors of the covariance, whitened by the rest.

    Subspace iteration follows them, so the covariance is never formed. With gaps this is only a start.
    """
    residuals = sample.residuals(coefficients)
    steps, columns = residuals.shape
    share_seen = np.maximum(sample.counts, 1) / steps
    mean_square = _squares(residuals) / (steps * share_seen)
    total = mean_square + added
    # Over the zeros in the gaps, the covariance is right once it is divided by both columns' shares,
    # but for its diagonal.
    diagonal = added + mean_square * (1 - 1 / share_seen)

    unexplained = np.maximum(total / 2, noise)
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((columns, rank))).Q
    before = -np.inf
    for _ in range(MAX_ROUNDS):
        scale = np.sqrt(unexplained)[:, None]
        weights = axes / scale
        covaried = residuals.T @ _product(residuals, weights / share_seen[:, None])
        covaried = covaried / (steps * share_seen[:, None]) + diagonal[:, None] * weights
        axes, eigenvalues, _ = np.linalg.svd(covaried / scale, full_matrices=False)
        eigenvalues = np.maximum(eigenvalues, 1)
        loadings = scale * axes * np.sqrt(eigenvalues - 1)
        misfit = np.sum(np.log(unexplained) + total / unexplained)
        misfit += np.sum(np.log(eigenvalues) - eigenvalues + 1)
        unexplained = np.maximum(total - np.square(loadings).sum(axis=1), noise)
        if abs(misfit - before) / 2 < tolerance * columns:
            break
        before = misfit
    log_likelihood = -steps / 2 * (misfit + columns * np.log(2 * np.pi))
    return Factors(coefficients, loadings, unexplained - noise, noise, float(log_likelihood))


def _maximised(factors: Factors, sample: _Sample, tolerance: float) -> Factors:
    """Expectation-maximisation, in which each column is regressed on the steps that have it."""
    known = sample.regressors.shape[1]
    scores = _expect(factors, sample)
    for _ in range(MAX_ROUNDS):
        design = np.column_stack([sample.regressors, scores.mean])
        solution, variance = _regress(sample, design, scores.covariance, factors.own + factors.noise)
        own = np.maximum(variance - factors.noise, 0)
        factors = replace(factors, coefficients=solution[:known], loadings=solution[known:].T, own=own)
        before = scores.log_likelihood
        scores = _expect(factors, sample)
        if scores.log_likelihood - before < tolerance * sample.counts.sum():
            break
    return replace(factors, log_likelihood=scores.log_likelihood)


def _expect(factors: Factors, sample: _Sample) -> Scores:
    residuals = sample.residuals(factors.coefficients)
    variance = factors.own + factors.noise
    whitened = factors.loadings / np.sqrt(variance)[:, None]
    information = _masked_sums(sample.seen, _outer_products(whitened)) + np.eye(whitened.shape[1])
    covariance = np.linalg.inv(information)
    projected = _product(residuals, factors.loadings / variance[:, None])
    mean = (covariance @ projected[..., None])[..., 0]
    misfit = np.sum(_squares(residuals) / variance) - np.sum(mean * projected)
    log_determinant = len(mean) * np.linalg.slogdet(information)[1].mean()
    log_determinant += sample.counts @ np.log(2 * np.pi * variance)
    return Scores(mean, covariance, -float(misfit + log_determinant) / 2)


def _regress(
    sample: _Sample, design: np.ndarray, covariance: np.ndarray, variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's coefficients (terms, columns) and the variance that they leave.

    `covariance` is that of the design's last terms. A column may have fewer values than there are terms,
    so each term has a prior: it explains about as much as the column's mean square, `variance` being the rest.
    """
    terms = design.shape[1]
    first_uncertain = terms - covariance.shape[1]
    moments = _outer_products(design)
    moments[:, first_uncertain:, first_uncertain:] += covariance
    counts = np.maximum(sample.counts, 1)
    term_squares = np.einsum("tkk->k", moments) / len(design)
    penalty = variance / np.maximum(sample.squares / counts, variance)
    prior = penalty[:, None, None] * np.diag(np.where(term_squares > 0, term_squares, 1))
    target = _product(sample.values.T, design).astype(np.float64)
    solution = np.linalg.solve(_masked_sums(sample.seen.T, moments) + prior, target[..., None])[..., 0]
    return solution.T, (sample.squares - np.sum(solution * target, axis=1)) / counts
