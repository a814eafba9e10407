"""The part of a prior that describes the devices, from the set points that the history's readings pin down."""

from dataclasses import dataclass, replace

import numpy as np

from pydsse.estimator import assumptions as assumed
from pydsse.estimator.clocks import Table
from pydsse.estimator.controls import Reports
from pydsse.estimator.factors import fit_factors
from pydsse.estimator.prior import (
    Devices,
    Meters,
    Process,
    along_power_factor,
    clock_features,
    covariance_of,
    kinds_of,
    nominal_size,
    rotated,
    zone_name,
)
from pydsse.estimator.smoother import Problems
from pydsse.grid.feeder import Feeder
from pydsse.physics.posterior import Observations

WIDE = 5.0  # times a device's size: a prior that leaves it to the readings
SEEN = 1e-3  # the share of that variance which the readings may leave
SOFTENING = 1e-3  # exact readings against so wide a prior would leave the variances to round-off
MIN_SIGHTINGS = 12
MIN_GUIDES = 3  # metered devices, for the unmetered ones of their kind to follow
CLOCK_DAYS = np.repeat([10, 21], [8, 3])  # of history for each feature: the day's, then the weekend's


@dataclass(frozen=True)
class Unseen:
    """What no meter shows directly. Its factors are the last `rank` of the prior's."""

    parts: np.ndarray  # (devices, 2): a mask of P and Q
    rank: int
    own: np.ndarray  # (devices, 3), as first assumed
    clock: np.ndarray  # a mask of the clock's features that the history is long enough for


def learn_devices(
    problems: Problems, table: Table, ranks: tuple[int, ...], with_clock: bool
) -> tuple[Devices, Unseen]:
    """Factor analysis of the metered devices. An unmetered one follows those of its kind, and an unmetered Q its P."""
    feeder, start = problems.sensors.channels.feeder, problems.prior.devices
    nominal = feeder.nominal_power
    power, noise = _sightings(problems, table)
    unseen = (~np.isnan(power)).sum(axis=0) < MIN_SIGHTINGS
    unseen[:, 1] |= unseen[:, 0]
    metered, no_q = ~unseen[:, 0], unseen[:, 1] & ~unseen[:, 0]
    power[:, no_q, 1] = np.nan

    known = with_clock * (table.time[-1] - table.time[0]).days >= CLOCK_DAYS
    has_clock = bool(known.any())
    features = clock_features(table.time) * known if has_clock else np.zeros((len(table), 0))
    terms, own, clock = np.zeros((1, len(nominal)), complex), start.own.copy(), 1
    if metered.any():
        model = fit_factors(np.ascontiguousarray(power[:, metered]), noise[:, metered], features, ranks)
        clock += len(model.by_feature)
        terms = np.zeros((clock + model.factors.shape[1], len(nominal)), complex)
        terms[:, metered] = np.vstack([model.mean, model.by_feature, model.factors.T])
        own[metered] = model.own
        has_clock = clock > 1

    kvar_per_kw = np.divide(nominal.imag, nominal.real, out=np.zeros(len(nominal)), where=nominal.real != 0)[
        no_q
    ]
    terms[:, no_q] = terms[:, no_q].real * (1 + 1j * kvar_per_kw)
    own[no_q] = rotated(own[no_q] * [1, 0, 0], 1 + 1j * kvar_per_kw)
    size = np.sqrt((np.abs(terms) ** 2).sum(axis=0) + own[:, 0])
    own[no_q, 2] += (assumed.POWER_FACTOR_SPREAD * size[no_q]) ** 2
    shared = [1j * assumed.POWER_FACTOR_SPREAD * np.abs(terms[0]) * no_q] if no_q.any() else []

    for kind in kinds_of(feeder):
        guides, rest = kind & metered & (nominal.real != 0), kind & ~metered
        if rest.any() and guides.sum() < MIN_GUIDES:
            terms[0, rest] = nominal[rest]
            shared.append(assumed.SHARED_SPREAD * nominal * rest)
        elif rest.any():
            profile = terms[:, guides].real.sum(axis=1) / nominal.real[guides].sum()
            strays = terms[1:, guides] / nominal[guides] - profile[1:, None]  # as a multiple of nominal power
            relative = covariance_of(strays.T) + rotated(own[guides], 1 / nominal[guides])
            terms[:, rest] = np.outer(profile, nominal[rest])
            own[rest] = pooled(relative, guides, feeder)[rest]
            shared.append(assumed.UNMETERED_SPREAD * np.linalg.norm(profile) * nominal * rest)

    factors = np.vstack([terms[clock:], *shared]).T
    devices = Devices(
        mean=terms[0],
        factors=factors,
        own=own,
        own_process=start.own_process,
        factor_process=Process.assumed(factors.shape[1], 0),
        by_clock=terms[1:clock]
        if clock > 1
        else np.zeros((features.shape[1] * has_clock, len(nominal)), complex),
        timezone=zone_name(table.time),
    )
    return devices, Unseen(unseen, len(shared), own, known)


def pooled(relative: np.ndarray, guides: np.ndarray, feeder: Feeder) -> np.ndarray:
    """Each device's covariance, from the guides' as shares of their nominal power.

    Larger devices pool more customers, and so stray by a smaller share: a power law in their size.
    """
    size = nominal_size(feeder)
    centred = np.log(size[guides]) - np.log(size[guides]).mean()
    slope = np.clip(centred @ np.log(relative @ [1, 0, 1] + 1e-12) / (centred @ centred + 1), -1, 0)
    trend = size**slope
    return along_power_factor(trend[:, None] * (size[guides] @ relative) / (size @ (trend * guides)), feeder)


def _sightings(problems: Problems, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The set points (rows, devices, 2) that the power readings pin down, NaN elsewhere, and their noise variance."""
    prior, sensors = problems.prior, problems.sensors
    problem = problems.of(table)
    size, owner = nominal_size(sensors.channels.feeder), problem.equations.device
    np.fmax.at(size, owner[owner >= 0], np.fmax.reduce(np.abs(table.values[:, owner >= 0])) / WIDE)
    wide = (WIDE * size) ** 2
    branches = sensors.channels.feeder.branches
    at_meter = np.isin(branches.ends, problem.channels.node[problem.is_signed & (owner < 0)]).any(axis=1)
    # A device far from any meter that is left so free would only slow the solver.
    spread = np.where(np.isin(np.arange(len(size)), [*branches.device[at_meter], *owner]), wide, size**2)
    devices = replace(
        prior.devices,
        factors=prior.devices.factors[:, :0],
        own=np.outer(spread, [1, 0, 1]),
        factor_process=Process.assumed(0, 0),
    )
    still = replace(prior.source, variance=0 * prior.source.variance)
    wide_problem = Problems(
        replace(prior, devices=devices, source=still),
        sensors,
        Meters.as_declared(len(sensors.channels)),
        problems.equations,
    ).of(table)
    gaussian = wide_problem.gaussian
    gaussian.meters["floor"] = problem.gaussian.meters["floor"] + (SOFTENING * problem.channel_size) ** 2
    gaussian = replace(
        gaussian, own=devices.own, held=gaussian.free_factors.shape[1], free_factors=0 * gaussian.free_factors
    )
    state = Reports.of(table, problem.channels, prior.controls.usual).latest
    given = Observations(np.where(problem.is_signed, table.values, np.nan), state=state)
    found = problem.equations.conditioner.solve(gaussian, given, ("power", "power_variance"))

    def parts(values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values).view(np.float64).reshape(*values.shape, 2)

    left = (parts(found.power_variance) / spread[:, None]).clip(0, 0.5)
    power = parts(found.power - devices.mean) / (1 - left) + parts(devices.mean)
    power[~((left < SEEN) & found.converged[:, None, None])] = np.nan
    # For a device without readings of its own, most of the variance comes from its neighbours' wide priors.
    return power, parts(found.power_variance) * np.isin(np.arange(len(size)), owner)[:, None]
