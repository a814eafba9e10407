"""Factor analysis of device powers that are seen with noise and gaps."""

from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.factor_analysis import factor_analysis
from pydsse.estimator.prior import covariance_of

HELD_OUT = 0.25
TOLERANCE = 0.003
WORTHWHILE = 0.003  # the gain in held-out log-likelihood, for each device and step, that a factor must bring


@dataclass(frozen=True)
class FactorModel:
    mean: np.ndarray  # (devices,) complex
    by_feature: np.ndarray  # (features or 0, devices)
    factors: np.ndarray  # (devices, rank)
    own: np.ndarray  # (devices, 3)


def fit_factors(
    power: np.ndarray, noise: np.ndarray, features: np.ndarray, ranks: tuple[int, ...]
) -> FactorModel:
    """`power` and its noise variance are (steps, devices, 2), NaN where unseen. Rank and features are chosen on the last quarter."""
    seen = ~np.isnan(power)
    mean = _mean(power, seen)
    centred = np.where(seen, power - mean, 0)
    spread = _pair_covariance(centred, seen)

    # P and Q of one device are often nearly proportional, and a factor would be spent on each such pair.
    # So the analysis runs on the device's principal axes, with a missing part regressed from the other.
    slope = spread[:, [1, 1]] / np.maximum(spread[:, [2, 0]], 1e-300)
    filled = np.where(seen, centred, centred[..., ::-1] * slope)
    axis = np.exp(0.5j * np.arctan2(2 * spread[:, 1], spread[:, 0] - spread[:, 2]))
    data = (filled.view(np.complex128)[..., 0] / axis).view(np.float64)
    present = np.stack([seen.any(axis=2), seen.all(axis=2)], axis=2).reshape(len(data), -1)
    unit = np.sqrt(_mean(data**2, present)) + 1e-9 * np.abs(mean).sum(axis=1).repeat(2) + 1e-30
    data = np.where(present, data / unit, np.nan).astype(np.float32)
    least = np.maximum(_mean(noise, seen).mean(axis=1).repeat(2) / unit**2 / 2, 1e-5).clip(max=0.5)

    rank, features, strayed, swung = _choose(data, least, features, ranks)
    model = factor_analysis(data, least, rank, _with_constant(features), tolerance=TOLERANCE)
    scores = model.scores(data, _with_constant(features))
    latent, doubt = scores.mean, scores.covariance.mean(axis=0)

    def physical(coefficients: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(coefficients * unit).view(np.complex128) * axis

    offset, by_feature, factors = (
        physical(model.coefficients[:1])[0],
        physical(model.coefficients[1:]),
        physical(model.loadings.T),
    )
    explained = (offset + features @ by_feature + latent @ factors).view(np.float64).reshape(power.shape)
    own = _pair_covariance(np.where(seen, centred - explained, 0), seen)
    own += covariance_of(factors.T @ np.linalg.cholesky(doubt))
    floor = 0.1 * _mean(noise, seen) + 1e-6 * (mean**2).sum(axis=1, keepdims=True) + 1e-12
    own[:, [0, 2]] = np.maximum(own[:, [0, 2]] - _mean(noise, seen), 0) + floor
    own[:, 1] = np.clip(own[:, 1], *np.outer([-1, 1], np.sqrt(np.prod(own[:, [0, 2]] - floor, axis=1))))
    # Seasons drift. The future is taken to stray as far from all the history as its last quarter did from the rest.
    own *= np.clip(strayed[::2], 1, assumed.MOST_DRIFT)[:, None]
    return FactorModel(
        mean @ [1, 1j] + offset, by_feature, factors.T * np.sqrt(np.clip(swung, 1, assumed.MOST_DRIFT)), own
    )


def _mean(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    return np.where(present, values, 0).sum(axis=0) / np.maximum(present.sum(axis=0), 1)


def _pair_covariance(centred: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The correlation comes from the steps that have both parts, so that the result is a covariance."""
    both = centred * seen.all(axis=2, keepdims=True)
    correlation = np.einsum("td,td->d", both[..., 0], both[..., 1]) / (
        np.sqrt(np.einsum("tdk,tdk->dk", both, both).prod(axis=1)) + 1e-300
    )
    variance = np.einsum("tdk,tdk->dk", centred, centred) / np.maximum(seen.sum(axis=0) - 1, 1)
    return np.column_stack([variance[:, 0], correlation * np.sqrt(variance.prod(axis=1)), variance[:, 1]])


def _choose(
    data: np.ndarray, least: np.ndarray, features: np.ndarray, ranks: tuple[int, ...]
) -> tuple[int, np.ndarray, np.ndarray, float]:
    """The rank and the features, and how much more the late steps varied than was expected: by column, and in z."""
    early, late = np.split(np.arange(len(data)), [round((1 - HELD_OUT) * len(data))])
    ranks = (
        tuple(rank for rank in ranks if rank <= max(1, min(len(early) // 12, data.shape[1] // 3)))
        or ranks[:1]
    )

    def trial(rank: int, given: np.ndarray) -> tuple[float, int, np.ndarray, np.ndarray, float]:
        regressors, seen = _with_constant(given), ~np.isnan(data[late])
        model = factor_analysis(data[early], least, rank, regressors[early], tolerance=TOLERANCE)
        scores = model.scores(data[late], regressors[late])
        latent, loadings = scores.mean, model.loadings.T
        detrended = data[late] - regressors[late] @ model.coefficients
        left = detrended - latent @ loadings
        uncertain = ((scores.covariance.mean(axis=0) @ loadings) * loadings).sum(axis=0)
        strayed = (_mean(left**2, seen) + uncertain) / (model.own + least)
        # Each column's variance is taken as it turned out, or one that drifted would decide alone.
        as_found = replace(model, own=np.maximum(strayed * (model.own + least) - least, 0))
        likelihood = as_found.scores(data[late], regressors[late]).log_likelihood / len(late)
        score = likelihood / (data.shape[1] / 2) - WORTHWHILE * (rank + bool(given.size))
        shared = _mean(detrended**2, seen) - strayed * (model.own + least)
        swung = float(shared[seen.any(axis=0)].sum() / (np.square(loadings).sum() + 1e-9))
        return score, rank, given, strayed, swung

    best = trial(ranks[0], features[:, :0])
    for rank in ranks[1:]:
        if rank > 2 * best[1] + 6:
            break
        best = max(best, trial(rank, features[:, :0]), key=itemgetter(0))
    if features.shape[1]:
        best = max(best, trial(best[1], features), key=itemgetter(0))
    return best[1:]


def _with_constant(features: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(features)), features])
