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
    sun = _sun(kw[exporters | plants], usual, night)

    # What recurs each day could be any habit, so the evidence is in the changes that do not.
    slot = np.unique(np.round(hour / max(history.hours, 0.25)), return_inverse=True)[1]
    same_slot = np.eye(slot.max() + 1)[slot]

    def clouds(series: np.ndarray) -> np.ndarray:
        change = series - history.later(series, -1)
        known = ~np.isnan(change)
        mean = np.nan_to_num(change) @ same_slot / np.maximum(known @ same_slot, 1)
        return np.nan_to_num(change - mean[..., slot])

    signal, changes = clouds(-sun), clouds(kw)
    strength = np.maximum(~np.isnan(kw) @ signal**2, 1e-12)
    size = changes @ signal / strength
    variance = (changes - size[:, None] * signal) ** 2 @ signal**2 / strength**2 + 1e-12
    sizes = np.nan_to_num(_total(np.abs(kw).T))[:, None] * _SIZES
    log_ratio = (sizes * size[:, None] - sizes**2 / 2) / variance[:, None]
    log_odds = scipy.special.logsumexp(log_ratio, axis=1, b=1 / len(_SIZES))
    probability = scipy.special.expit(log_odds + scipy.special.logit(beliefs.GENERATION)) * loads
    exports = exporters & (np.nan_to_num(kw) < 0).any(axis=1)  # a load alone cannot
    probability[exports] = 1
    least = -np.fmin.reduce(kw, axis=1)
    size = np.where(probability > beliefs.WORTH_LISTING, np.fmax(size, least), 0)
    return Generation(sun, size, probability, ((kw <= 0) & ~night).sum(axis=1))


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


def _sun(kw: np.ndarray, usual: np.ndarray, night: np.ndarray) -> np.ndarray:
    """What exporters draw less than others who draw as much as they do by night."""
    known = ~np.isnan(kw)
    usual = usual if usual.any() else np.ones(len(usual))
    level = np.nan_to_num(kw) @ night / np.maximum(known @ (usual * night), 1e-12)
    missing = np.nan_to_num(level[:, None] * usual - kw) * ~night
    size = np.maximum(np.quantile(missing, 0.99, axis=1), 1e-9)
    sun = np.maximum((missing / size[:, None]).sum(axis=0) / np.maximum(known.sum(axis=0), 1), 0)
    return sun / max(np.quantile(sun, 0.995), 1e-9)
