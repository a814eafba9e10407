"""Solar generation behind customers' meters, from their kW alone.

Customers who export show the sun's course, with its clouds. Anyone else has generation if their kW follows those clouds.
"""

from dataclasses import dataclass

import numpy as np
import scipy.special

from pydsse.calibration import beliefs
from pydsse.calibration.history import History
from pydsse.grid.feeder import Feeder

_DAYLIGHT_HOURS = 8.0  # each side of noon, at the most
_LOCAL_NOON = 12.5
_FEWEST_DAYS = 2
_BY_DAY = (
    0.6  # the length of the mean of unit vectors at their hours: 0.64 for any twelve hours, and 0 for all
)
_SIZES = np.geomspace(0.3, 10, 40)  # of generation, in the customer's mean kW; each is as likely


@dataclass(frozen=True)
class Generation:
    sun: np.ndarray  # by interval; 1 at its strongest
    kw: np.ndarray  # by device, in that sun; 0 where generation is not the likelier
    probability: np.ndarray
    exports: np.ndarray  # by device: the intervals of daylight in which it drew nothing, or less


def find_generation(feeder: Feeder, history: History, kw: np.ndarray) -> Generation:
    """`kw` is (devices, intervals) with gaps."""
    hour = (history.time.hour + history.time.minute / 60).to_numpy()
    day = np.unique(history.time.normalize(), return_inverse=True)[1]
    loads = feeder.loads & ~np.isnan(kw).all(axis=1)
    exporters, noon = _exporters(np.where(loads[:, None], kw, np.nan), hour, day)
    nothing = np.zeros(len(kw))
    plants = (feeder.device_kind == "pvsystem") & (np.nansum(kw, axis=1) < 0)
    if not (exporters | plants).any() or day.max() < _FEWEST_DAYS:
        return Generation(np.zeros(len(hour)), nothing, nothing, nothing)
    night = np.abs((hour - noon + 12) % 24 - 12) > _DAYLIGHT_HOURS
    usual = _total(kw[loads & ~exporters])
    shown, missing = exporters | plants, _missing(kw, usual, night)
    sun, others = _sun(missing, shown)

    # What recurs each day could be any habit, so the evidence is in the changes that do not.
    slot = np.unique(np.round(hour / max(history.hours, 0.25)), return_inverse=True)[1]
    same_slot = np.eye(slot.max() + 1)[slot]

    def clouds(series: np.ndarray) -> np.ndarray:
        change = series - history.later(series, -1)
        known = ~np.isnan(change)
        mean = np.nan_to_num(change) @ same_slot / np.maximum(known @ same_slot, 1)
        return np.nan_to_num(change - mean[..., slot])

    # Nobody is judged by a sun that their own meter helped to show.
    signal, changes = clouds(-others), clouds(kw)
    strength = np.maximum((~np.isnan(kw) * signal**2).sum(axis=1), 1e-12)
    by_clouds = (changes * signal).sum(axis=1) / strength
    variance = ((changes - by_clouds[:, None] * signal) ** 2 * signal**2).sum(axis=1) / strength**2 + 1e-12
    mean_kw = _total(np.abs(kw).T)
    sizes = mean_kw[:, None] * _SIZES
    log_ratio = (sizes * by_clouds[:, None] - sizes**2 / 2) / variance[:, None]
    log_odds = scipy.special.logsumexp(log_ratio, axis=1, b=1 / len(_SIZES))
    probability = scipy.special.expit(log_odds + scipy.special.logit(beliefs.GENERATION)) * loads
    probability[exporters & (kw < 0).any(axis=1)] = 1  # a load alone cannot export

    # The dip by day gives a size too. Noise in the sun shrinks those from the clouds, all by one factor.
    by_dip = _total(missing.T) / sun.mean()
    dip_variance = _total((by_dip / np.maximum(mean_kw, 1e-9))[loads & ~exporters, None] ** 2) * mean_kw**2
    shrunk = max(by_clouds[shown].sum() / by_dip[shown].sum(), 0)
    weight = dip_variance * shrunk / variance
    size = (by_dip + weight * by_clouds) / (1 + weight * shrunk)
    size = np.where(probability > beliefs.WORTH_LISTING, np.fmax(size, -np.fmin.reduce(kw, axis=1)), 0)
    return Generation(sun, np.maximum(size, 0), probability, ((kw <= 0) & ~night).sum(axis=1))


def _exporters(kw: np.ndarray, hour: np.ndarray, day: np.ndarray) -> tuple[np.ndarray, float]:
    """A mask of those who export by day only, and the hour of noon. Some meters record an export as zero."""
    clock = np.exp(2j * np.pi * hour / 24)

    def by_day(when: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centre = when @ clock / np.maximum(when.sum(axis=1), 1)
        days = (when @ np.eye(day.max() + 1)[day] > 0).sum(axis=1)
        return centre, (np.abs(centre) > _BY_DAY) & (days >= _FEWEST_DAYS)

    centre, exports = by_day(kw < 0)
    noon = np.angle(centre[exports].sum()) * 12 / np.pi % 24 if exports.any() else _LOCAL_NOON
    centre, idles = by_day(kw <= 0)
    at_noon = np.abs(np.angle(centre * np.exp(-2j * np.pi * noon / 24))) < np.pi / 6
    return (exports if exports.any() else idles) & at_noon, float(noon)


def _total(kw: np.ndarray) -> np.ndarray:
    """The mean of the rows that have a value."""
    return np.nansum(kw, axis=0) / np.maximum((~np.isnan(kw)).sum(axis=0), 1)


def _missing(kw: np.ndarray, usual: np.ndarray, night: np.ndarray) -> np.ndarray:
    """What each draws less by day than others would who draw as much by night."""
    usual = usual if usual.any() else np.ones(len(usual))
    level = np.nan_to_num(kw) @ night / np.maximum(~np.isnan(kw) @ (usual * night), 1e-12)
    return (level[:, None] * usual - kw) * ~night


def _sun(missing: np.ndarray, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As the `shown` devices have it, and for each device as those others do. Steady customers weigh more."""
    known = ~np.isnan(missing[shown])
    shares = np.nan_to_num(missing[shown])
    shares /= np.maximum(shares.mean(axis=1, keepdims=True), 1e-9)
    weight = known / (np.diff(shares).var(axis=1, keepdims=True) + 1e-9)
    total, weights = (weight * shares).sum(axis=0), weight.sum(axis=0) + 1e-12
    sun = np.maximum(total / weights, 0)
    others = np.tile(sun, (len(missing), 1))
    others[shown] = np.maximum((total - weight * shares) / (weights - weight + 1e-6 * weights), 0)
    strongest = max(np.quantile(sun, 0.99), 1e-9)
    return sun / strongest, others / strongest
