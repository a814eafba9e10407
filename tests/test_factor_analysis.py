"""Against the dense Gaussian, and against the model that made the data."""

import numpy as np
import pytest
import threadpoolctl
from scipy.stats import multivariate_normal

from pydsse.estimator.factor_analysis import factor_analysis

COLUMNS, RANK = 12, 2


def made(steps, missing):
    """Data in mixed units, their regressors, the noise, and the true coefficients and covariance."""
    random = np.random.default_rng(1)
    unit = np.logspace(-2, 3, COLUMNS)
    loadings = random.standard_normal((COLUMNS, RANK)) * unit[:, None]
    noise = 0.05 * unit**2
    covariance = loadings @ loadings.T + np.diag(random.uniform(0.1, 0.5, COLUMNS) * unit**2 + noise)
    regressors = np.column_stack([np.ones(steps), 100 * np.sin(np.arange(steps))])
    coefficients = np.outer([50, 0.02], unit)
    data = (
        regressors @ coefficients
        + random.standard_normal((steps, COLUMNS)) @ np.linalg.cholesky(covariance).T
    )
    data[random.random(data.shape) < missing] = np.nan
    return data, regressors, noise, coefficients, covariance


def covariance_of(factors):
    return factors.loadings @ factors.loadings.T + np.diag(factors.own + factors.noise)


def dense_log_likelihood(residuals, covariance):
    scale = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(scale, scale)
    total = 0
    for row in residuals / scale:
        seen = ~np.isnan(row)
        total += multivariate_normal.logpdf(row[seen], cov=correlation[np.ix_(seen, seen)])
        total -= np.log(scale[seen]).sum()
    return total


@pytest.mark.parametrize("rank", [0, RANK])
@pytest.mark.parametrize("missing", [0, 0.4])
def test_the_likelihood_is_the_dense_one(missing, rank):
    data, regressors, noise, coefficients, covariance = made(200, missing)
    found = factor_analysis(data, noise, rank, regressors, tolerance=1e-8)
    dense = dense_log_likelihood(data - regressors @ found.coefficients, covariance_of(found))
    assert found.log_likelihood == pytest.approx(dense, abs=0.01)
    assert found.scores(data, regressors).log_likelihood == pytest.approx(dense, abs=1e-6)
    assert (dense > dense_log_likelihood(data - regressors @ coefficients, covariance)) == (rank == RANK)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("missing", [0, 0.6])
def test_it_finds_the_model_that_made_the_data(missing, kind):
    data, regressors, noise, coefficients, covariance = made(20_000, missing)
    found = factor_analysis(data.astype(kind), noise, RANK, regressors)
    scale = np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    np.testing.assert_allclose(covariance_of(found) / scale, covariance / scale, atol=0.06)
    np.testing.assert_allclose(found.coefficients, coefficients, rtol=0.05)


def test_scores_are_the_conditional_means():
    data, regressors, noise, _, _ = made(100, 0.3)
    found = factor_analysis(data, noise, RANK, regressors)
    residual = data[0] - regressors[0] @ found.coefficients
    seen = ~np.isnan(residual)
    gain = np.linalg.solve(covariance_of(found)[np.ix_(seen, seen)], found.loadings[seen]).T
    scores = found.scores(data, regressors)
    np.testing.assert_allclose(scores.mean[0], gain @ residual[seen], atol=1e-7)
    np.testing.assert_allclose(scores.covariance[0], np.eye(RANK) - gain @ found.loadings[seen], atol=1e-7)


def test_empty_constant_and_rare_columns_stay_finite():
    data, regressors, noise, _, _ = made(100, 0.1)
    data[:, 0] = np.nan
    data[:, 1] = 0
    data[1:, 2] = np.nan
    data[5] = np.nan
    found = factor_analysis(data, noise, RANK, np.column_stack([regressors, np.zeros(100)]))
    assert np.isfinite(found.log_likelihood)
    np.testing.assert_array_equal(found.loadings[:2], 0)


def test_the_fit_neither_depends_on_the_blas_threads_nor_changes_them():
    data = np.random.default_rng(0).standard_normal((1000, 200))
    loadings = []
    for threads in (1, 3):
        with threadpoolctl.threadpool_limits(threads, "blas"):
            before = threadpoolctl.threadpool_info()
            loadings.append(factor_analysis(data, np.full(200, 0.1), 60).loadings)
            assert threadpoolctl.threadpool_info() == before
    np.testing.assert_array_equal(*loadings)
