"""The part of a prior that describes the devices."""

from dataclasses import replace

import numpy as np

from pydsse.estimator.factors import fit_factors
from pydsse.estimator.history import History
from pydsse.estimator.prior import (
    POWER_FACTOR_SPREAD,
    SHARED_SPREAD,
    Prior,
    along_power_factor,
    clock_features,
    covariance_of,
    kinds_of,
    sized,
    turned,
)
from pydsse.estimator.problem import FAILED_STEP
from pydsse.physics.posterior import Posterior

WIDE = 5.0  # times a device's size: a prior that leaves it to the readings
SEEN = 1e-3  # the share of that variance which the readings may leave
SOFTENING = 1e-3  # exact readings against so wide a prior would leave the variances to round-off
MIN_SIGHTINGS = 12
UNSEEN_SHARED_SPREAD = (
    0.3  # how far the unmetered devices may stray together, as a share of what the metered ones do
)
MIN_CLOCK_DAYS = 10


def learn_loads(
    history: History, prior: Prior, ranks: tuple[int, ...], with_clock: bool
) -> tuple[Prior, np.ndarray]:
    """Also returns a mask (devices, 2) of the P and Q that no meter shows directly."""
    nominal = history.feeder.nominal_power
    power, noise = _sightings(history, prior)
    hidden = (~np.isnan(power)).sum(axis=0) < MIN_SIGHTINGS
    metered, no_q = ~hidden[:, 0], hidden[:, 1] & ~hidden[:, 0]
    hidden[:, 1] |= hidden[:, 0]
    kvar_per_kw = np.divide(nominal.imag, nominal.real, out=np.zeros(len(nominal)), where=nominal.real != 0)
    power[:, no_q, 1], noise[:, no_q, 1] = power[:, no_q, 0] * kvar_per_kw[no_q], 0
    if not metered.any():
        return prior, hidden

    long_enough = (history.time[-1] - history.time[0]).days >= MIN_CLOCK_DAYS
    features = clock_features(history.time) if with_clock and long_enough else np.zeros((len(power), 0))
    model = fit_factors(np.ascontiguousarray(power[:, metered]), noise[:, metered], features, ranks)
    terms = np.zeros((1 + len(model.by_feature) + model.factors.shape[1], len(nominal)), complex)
    terms[:, metered] = np.vstack([model.mean, model.by_feature, model.factors.T])
    own = np.zeros((len(nominal), 3))
    own[metered] = model.own
    own[no_q, 2] += (POWER_FACTOR_SPREAD * np.linalg.norm(terms[:, no_q], axis=0)) ** 2

    # An unmetered device follows its kind's metered ones, and strays as far as they do from their own nominal share.
    shared = []
    for kind in kinds_of(history.feeder):
        guides, rest = kind & metered & (nominal.real != 0), kind & ~metered
        if not rest.any():
            continue
        if guides.sum() < 3:
            terms[0, rest], own[rest] = nominal[rest], prior.own[rest]
            shared.append(SHARED_SPREAD * nominal * rest)
            continue
        profile = terms[:, guides].real.sum(axis=1) / nominal.real[guides].sum()
        strays = terms[:, guides] / nominal[guides] - profile[:, None]  # as a multiple of nominal power
        relative = covariance_of(strays.T) + turned(own[guides], 1 / nominal[guides])
        # Larger devices pool more customers, and so stray by a smaller share.
        weight, size = np.abs(nominal[guides]), np.log(sized(history.feeder))
        offset = size[guides] - size[guides].mean()
        slope = np.clip(offset @ np.log(relative @ [1, 0, 1] + 1e-12) / (offset @ offset + 1), -1, 0)
        trend = np.exp(slope * size)
        pooled = trend[:, None] * (weight @ relative) / (weight @ trend[guides])
        terms[:, rest] = np.outer(profile, nominal[rest])
        own[rest] = along_power_factor(pooled, history.feeder)[rest]
        together = np.hypot(np.linalg.norm(profile[1:]), np.sqrt(weight @ strays[0].real ** 2 / weight.sum()))
        shared.append(UNSEEN_SHARED_SPREAD * together * nominal * rest)
    clock = 1 + len(model.by_feature)
    timezone = str(history.time.tz or "")
    return replace(
        prior,
        mean=terms[0],
        by_clock=terms[1:clock],
        timezone=timezone,
        factors=np.vstack([terms[clock:], *shared]).T,
        own=own,
    ), hidden


def _sightings(history: History, prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """The set points (steps, devices, 2) that the readings alone pin down, NaN elsewhere, and their noise variance."""
    size, device = sized(history.feeder), history.wiring.device
    np.fmax.at(size, device[device >= 0], np.fmax.reduce(np.abs(history.values[:, device >= 0])) / WIDE)
    wide = (np.where(_beside_a_power_meter(history), WIDE, 1) * size) ** 2
    found = history.solve(
        replace(
            prior,
            factors=prior.factors[:, :0],
            own=np.outer(wide, [1, 0, 1]),
            excess=dict.fromkeys("pq", SOFTENING),
        ),
        np.s_[:],
    )
    power, variance = (
        each.view(np.float64).reshape(len(each), -1, 2)
        for each in (found.power - prior.mean, found.power_variance)
    )
    left = (variance / wide[:, None]).clip(0, 0.5)
    power = power / (1 - left) + prior.mean.copy().view(np.float64).reshape(-1, 2)
    power[~((left < SEEN) & (found.change < FAILED_STEP)[:, None, None])] = np.nan
    # For a device without readings of its own, most of the variance comes from its neighbours' wide priors.
    return power, variance.clip(0) * np.isin(np.arange(len(size)), device)[:, None]


def _beside_a_power_meter(history: History) -> np.ndarray:
    """By device. Any other that is left too free chases the noise of the voltage readings, and the solver fails."""
    channels, branches = history.sensors.channels, history.feeder.branches
    at_meter = np.isin(branches.ends, channels.node[channels.of("p", "q") & (history.wiring.device < 0)]).any(
        axis=1
    )
    return np.isin(
        np.arange(len(history.feeder.devices)), [*branches.device[at_meter], *history.wiring.device]
    )


def rescale_hidden(prior: Prior, hidden: np.ndarray, found: Posterior) -> Prior:
    """Narrows the unmetered devices' spread to the pull that the other readings put on them."""
    assert found.strain is not None
    unseen = hidden.all(axis=1)
    p, q, pp, pq, qq = found.strain[found.change < FAILED_STEP][:, unseen].transpose(2, 0, 1)
    own = prior.own[unseen].T
    pulled, due = (
        (own[0] * a + 2 * own[1] * b + own[2] * c).sum() / max(len(p), 1)
        for a, b, c in ((p * p, p * q, q * q), (pp, pq, qq))
    )
    return replace(
        prior, own=prior.own * np.where(unseen, np.clip((pulled + 2) / (due + 2), 0.4, 1), 1)[:, None]
    )


def refit_hidden(prior: Prior, hidden: np.ndarray, found: Posterior, shift: np.ndarray | None) -> Prior:
    """Takes into the prior what the other readings, such as the head's flows, keep saying of the unmetered devices."""
    good = found.change < FAILED_STEP
    if not hidden.any() or good.sum() < MIN_SIGHTINGS:
        return prior
    latent = found.latent[good]
    strayed = (
        found.power[good] - prior.mean - latent @ prior.factors.T - (0 if shift is None else shift[good])
    )
    design = np.column_stack([np.ones(len(latent)), latent - latent.mean(axis=0)])
    change = np.linalg.solve(
        design.T @ design + np.diag(np.r_[0, np.full(latent.shape[1], 0.1 * len(latent))]), design.T @ strayed
    )
    change[0] += prior.factors @ latent.mean(axis=0)
    change = change.real * hidden[:, 0] + 1j * change.imag * hidden[:, 1]
    mean, factors = prior.mean + change[0], prior.factors + change[1:].T
    unseen = hidden.all(axis=1)
    growth = np.abs(mean[unseen]).sum() / (np.abs(prior.mean[unseen]).sum() + 1e-9) if unseen.any() else 1.0
    growth = np.where(unseen, np.clip(growth, 0.3, 3), 1)[:, None]
    return replace(prior, mean=mean, factors=factors, own=prior.own * growth**2)
