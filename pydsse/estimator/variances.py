"""One step towards the variances and memories of greatest marginal likelihood, from the history as last solved.

A variance that scales many terms is updated by MacKay's fixed point: the squares that the terms took on, over the
number of them that the readings determine. Where the readings give one variable's likelihood outright, it is searched.
"""

import itertools
from dataclasses import replace

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.loads import Unseen
from pydsse.estimator.prior import Devices, Meters, Process, Source, clock_features, combined
from pydsse.estimator.smoother import Solved, own_evidence
from pydsse.physics.chains import DeviceChain, filter_latent
from pydsse.physics.posterior import SOURCE_VARIABLES

WANTED = (
    *("power", "free", "latent", "expected", "expected_variance", "noise_variance"),
    *("score", "information", "own_information", "own_vector"),
)
MEMORY_HOURS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
WHITE_SHARES = (0.02, 0.2, 0.5, 0.8)
SOURCE_SPREADS = np.geomspace(1e-5, 0.3, 46)
JUMP_SIGMAS = 4.0
OUTLYING = 6.0  # robust sigmas, beyond which a residual says nothing of the usual noise


def _ratio(squares: np.ndarray, determined: np.ndarray) -> np.ndarray:
    return (squares + assumed.PRIOR_WEIGHT) / (determined + assumed.PRIOR_WEIGHT)


def trimmed_residuals(solved: Solved) -> np.ndarray:
    """(rows, channels), with NaN for gaps and for what lies far from the channel's others."""
    found = solved.found
    residual = solved.problem.residual(solved.given.values, found.expected)
    residual[~found.converged] = np.nan
    distance = np.abs(residual - _median(residual)) / np.sqrt(found.noise_variance)
    usual = np.maximum(1.5 * _median(distance), np.sqrt(_redundancy(solved).mean(axis=0)) / 2)
    return np.where(distance > OUTLYING * usual, np.nan, residual)


def _median(values: np.ndarray) -> np.ndarray:
    """Of each column, without its gaps."""
    middle = (~np.isnan(values)).sum(axis=0) // 2
    return np.take_along_axis(np.sort(values, axis=0), middle[None], axis=0)[0]


def _redundancy(solved: Solved) -> np.ndarray:
    """The share of an error in a reading that shows in its residual."""
    return np.nan_to_num(1 - solved.found.expected_variance / solved.found.noise_variance).clip(0, 1)


def noise_multiples(solved: Solved, residual: np.ndarray) -> np.ndarray:
    """By channel: the noise of a row, in declared variances of one reading. Channels of one kind inform each other.

    A device's own readings are left as declared, since their noise cannot be told from the device's variation.
    """
    problem, present = solved.problem, ~np.isnan(residual)
    centre = np.nansum(residual, axis=0) / np.maximum(present.sum(axis=0), 1)
    squares = (
        np.nansum((residual - centre) ** 2 / solved.found.noise_variance, axis=0) * problem.noise_multiple
    )
    determined = (_redundancy(solved) * present).sum(axis=0)
    multiple = problem.noise_multiple.copy()
    learnable = (problem.equations.device < 0) & ~problem.is_report
    samples = solved.table.samples
    for quantity, count in set(zip(problem.channels.quantity[learnable], samples[learnable], strict=True)):
        kind = np.flatnonzero(learnable & (problem.channels.quantity == quantity) & (samples == count))
        declared = problem.averaging[kind]
        each = np.log(squares[kind] / np.maximum(determined[kind], 1e-9) / declared + 1e-12)
        order = np.argsort(each)
        weight = determined[kind][order].cumsum()
        typical = np.exp(each[order[np.searchsorted(weight, weight[-1] / 2)]])
        pooled = declared * _ratio(typical * weight[-1], weight[-1])
        multiple[kind] = pooled * _ratio(squares[kind] / pooled, determined[kind])
    return multiple


def with_noise(meters: Meters, levels: list[Solved], residuals: list[np.ndarray]) -> Meters:
    """A channel's fastest clock shows its noise, and what the slowest shows beyond that is slow."""
    noise, slow = meters.noise.copy(), meters.slow_noise.copy()
    multiples = [noise_multiples(*pair) for pair in zip(levels, residuals, strict=True)]
    for solved, multiple in zip(levels, multiples, strict=True):
        noise[solved.table.columns] = multiple / solved.problem.averaging
    top = levels[0]
    slow[top.table.columns] = np.maximum(multiples[0] - noise[top.table.columns] * top.problem.averaging, 0)
    return replace(meters, noise=noise, slow_noise=slow)


def _source_sites(solved: Solved) -> tuple[np.ndarray, np.ndarray]:
    """(rows, variables, 2): where the readings alone put each part of the source, and that value's precision."""
    score, gaussian = solved.found.score[solved.found.converged, -SOURCE_VARIABLES:], solved.problem.gaussian
    gradient, information = score[..., :2], score[..., 2::2].clip(1e-12)
    variance = gaussian.free_covariance[:SOURCE_VARIABLES, ::2].copy()
    variance[0, 0] += (gaussian.free_factors[0] ** 2).sum()
    return gradient / information, information / np.maximum(1 - information * variance, 1e-12)


def _likeliest_variance(value: np.ndarray, precision: np.ndarray, still_probability: float) -> np.ndarray:
    """Of values (rows, ...) about their own mean. It is exactly zero unless the readings show otherwise."""
    variances = np.append(0, SOURCE_SPREADS**2)
    log_prior = np.log(
        np.append(still_probability, np.full(len(SOURCE_SPREADS), 1 / len(SOURCE_SPREADS))) + 1e-300
    )
    log_posterior = []
    for variance, log_probability in zip(variances, log_prior, strict=True):
        weight = precision / (1 + precision * variance)
        centred = value - (weight * value).sum(axis=0) / weight.sum(axis=0)
        log_posterior.append(log_probability + 0.5 * (np.log(weight) - weight * centred**2).sum(axis=0))
    return variances[np.argmax(log_posterior, axis=0)]


def _memory(solved: Solved, value: np.ndarray, precision: np.ndarray) -> float:
    """Of one variable of unit variance, from where each row's readings put it."""
    elapsed = solved.table.elapsed()[solved.found.converged, None]
    information, vector = precision[:, None, None], (precision * value)[:, None]

    def log_probability(hours: float) -> float:
        chain = filter_latent(np.exp(-elapsed / hours), information, vector, assumed.FORGETTING_PROBABILITY)
        return chain.log_likelihood - abs(np.log(hours / assumed.MEMORY_HOURS)) / 2

    return max(MEMORY_HOURS, key=log_probability)


def fitted_source(source: Source, free: np.ndarray, levels: list[Solved]) -> Source:
    """`free` (variables, 2) marks the parts that a meter sees."""
    top, process = levels[0], source.process
    value, precision = _source_sites(top)
    distance = np.abs(value - np.median(value, axis=0))
    jumped = distance > OUTLYING * np.maximum(1.5 * np.median(distance, axis=0), precision**-0.5)
    precision = np.where(jumped, 1e-12, precision)
    variance = free * _likeliest_variance(value, precision, assumed.STILL_PROBABILITY)
    if not (magnitude := variance[0, 0]):
        return replace(source, variance=variance)
    value, precision = value[:, 0, 0], precision[:, 0, 0]
    centred = value - np.average(value, weights=precision / (1 + precision * magnitude))
    process = replace(
        process, memory=np.array([_memory(top, centred / np.sqrt(magnitude), precision * magnitude)])
    )
    if len(levels) > 1:
        value, precision = _source_sites(levels[-1])
        within = _likeliest_variance(value[:, 0, :1], precision[:, 0, :1], 0) / magnitude
        last = levels[-1].problem
        process = process.with_within(
            within * process.within() / (process.variance(0) - process.variance(last.within or 0))
        )
    return replace(source, variance=variance, process=process)


def _latent_moments(solved: Solved) -> tuple[np.ndarray, np.ndarray]:
    """(rows, rank): the mean and the variance of the devices' factors."""
    found, shared = solved.found, solved.problem.shared
    precision = found.information[found.converged, :shared, :shared] + np.eye(shared)
    variance = np.diagonal(np.linalg.inv(precision), axis1=1, axis2=2)
    return found.latent[found.converged, : shared - 1], variance[:, :-1]


def _own_sums(solved: Solved, covariance: np.ndarray, which: np.ndarray) -> np.ndarray:
    """By row, the two sums of MacKay's update, for a part (rows or 1, devices, 3) of the own covariance of the devices `which`."""
    p, q, pp, pq, qq = np.moveaxis(solved.found.score[:, which], 2, 0)
    a, b, c = np.moveaxis(covariance[:, which], 2, 0)
    sums = [(a * p * p + 2 * b * p * q + c * q * q).sum(axis=1), (a * pp + 2 * b * pq + c * qq).sum(axis=1)]
    return np.array(sums)[:, solved.found.converged]


def _unseen_change(solved: Solved, part: np.ndarray, assumed_part: np.ndarray) -> np.ndarray:
    """To a part (devices, 3) of the own covariance that no meter shows directly.

    Devices differ, so many rows say no more of the rest than the number of devices that one row determines.
    """
    which = np.flatnonzero(assumed_part.any(axis=1))
    if not len(which):
        return 0 * part
    scale = part[which[0], 2] / assumed_part[which[0], 2]
    squares, determined = _own_sums(solved, part[None], which).mean(axis=1)
    return assumed_part * _ratio(scale * squares, determined) - part


def _across(own: np.ndarray) -> np.ndarray:
    """The part of each covariance that is Q's, given P."""
    return np.outer(own[:, 2] - own[:, 1] ** 2 / own[:, 0], [0, 0, 1])


def _jump_rate(solved: Solved, metered: np.ndarray) -> float:
    """From the metered devices that stay far outside their range for two rows, as a glitch of a meter does not.

    An energy register has no such glitches, so there one row is enough.
    """
    p, q, pp, _, qq = np.moveaxis(solved.found.score[:, np.flatnonzero(metered)], 2, 0)
    far = np.maximum(p * p - JUMP_SIGMAS**2 * pp, q * q - JUMP_SIGMAS**2 * qq) > 0
    counted = np.isin(
        np.flatnonzero(metered), solved.problem.equations.device[solved.problem.channels.is_energy]
    )
    lasting = far[1:] & (far[:-1] | counted)
    return min(float(_ratio(lasting.sum(), lasting.size * assumed.LASTING_JUMP_SHARE)), 1.0)


def fitted_devices(devices: Devices, unseen: Unseen, levels: list[Solved], with_own_memory: bool) -> Devices:
    top, own = levels[0], devices.own.copy()
    unmetered = unseen.parts[:, 0]
    no_q = unseen.parts[:, 1] & ~unmetered
    own += _unseen_change(top, own * unmetered[:, None], unseen.own * unmetered[:, None])
    own += _unseen_change(top, _across(own) * no_q[:, None], _across(unseen.own) * no_q[:, None])

    mean, variance = _latent_moments(top)
    centred = mean - mean.mean(axis=0)
    factors, by_clock, seen = devices.factors.copy(), devices.by_clock, mean.shape[1] - unseen.rank
    if unseen.rank:  # what the unmetered devices do together is regressed on the clock and the other factors
        clock = (clock_features(top.table.time[top.found.converged]) * unseen.clock)[:, : len(by_clock)]
        design = np.hstack([clock - clock.mean(axis=0), centred[:, :seen]])
        ridge = assumed.PRIOR_WEIGHT * np.eye(design.shape[1])
        slopes = np.linalg.solve(design.T @ design + ridge, design.T @ centred[:, seen:])
        centred[:, seen:] -= design @ slopes
        explained = slopes @ factors[:, seen:].T
        by_clock = by_clock + explained[: len(by_clock)]
        factors[:, :seen] += explained[len(by_clock) :].T
        factors[:, seen:] *= np.sqrt(
            _ratio((centred[:, seen:] ** 2).sum(axis=0), (1 - variance[:, seen:]).sum(axis=0))
        )

    precision = np.maximum(1 / variance - 1, 1e-9)
    values = centred / (variance * precision)
    memory = np.array(
        [_memory(top, value, weight) for value, weight in zip(values.T, precision.T, strict=True)]
    )
    factor_process = replace(devices.factor_process, memory=memory)
    own_process = _own_process(top, devices.own_process) if with_own_memory else devices.own_process
    if len(levels) > 1:
        mean, variance = _latent_moments(levels[-1])
        ratio = _ratio((mean**2).sum(axis=0), (1 - variance).sum(axis=0))
        factor_process = factor_process.with_within(ratio * devices.factor_process.within())
        if not with_own_memory:
            ratio = _ratio(
                *_own_sums(levels[-1], np.asarray(levels[-1].given.own_by_step), np.arange(len(own))).sum(
                    axis=1
                )
            )
            own_process = replace(own_process, burst=own_process.burst * ratio)
    return replace(
        devices,
        factors=factors,
        by_clock=by_clock,
        own=own,
        own_process=own_process,
        factor_process=factor_process,
        jump_rate=_jump_rate(top, ~unmetered),
    )


def _own_process(solved: Solved, process: Process) -> Process:
    """Each metered device's memory and white share. The rest take the likeliest for all together."""
    gaussian, rows = solved.problem.gaussian, np.s_[:256]
    metered = np.unique(solved.problem.equations.device[solved.problem.equations.device >= 0])
    if not len(metered):
        return process
    shared = combined(solved.found.latent[:, : gaussian.factors.shape[1]], gaussian.factors.T)
    evidence = np.ascontiguousarray(own_evidence(solved.found, shared)[rows][:, :, metered])
    options = np.array(list(itertools.product(MEMORY_HOURS[1::2] + MEMORY_HOURS[4:5], WHITE_SHARES)))
    ones = np.ones(len(metered))
    chains = (
        DeviceChain(gaussian.own[metered], white * ones, hours * ones, assumed.FORGETTING_PROBABILITY)
        for hours, white in options
    )
    log_likelihood = np.array(
        [chain.log_likelihood(solved.table.elapsed()[rows], evidence) for chain in chains]
    )
    typical = log_likelihood.mean(axis=1)
    chosen = np.full(len(gaussian.own), typical.argmax())
    chosen[metered] = (log_likelihood + typical[:, None] * assumed.PRIOR_WEIGHT / len(evidence)).argmax(
        axis=0
    )
    return replace(process, memory=options[chosen, 0], white=options[chosen, 1])
