"""What each device draws: its meter's readings, and for what no meter reads, a guess with an error of known size."""

import numpy as np

from pydsse.calibration import bands
from pydsse.calibration.generation import Generation
from pydsse.estimator import assumptions as assumed
from pydsse.estimator.prior import kinds_of, nominal_size
from pydsse.grid.feeder import Feeder
from pydsse.metering.quantities import QUANTITY

_UNUSUAL = 3.0  # times the mean deviation
_IDLE = 0.02  # of the power that the script and the other meters lead us to expect


class Demand:
    """From kW and kvar (devices, intervals) with gaps.

    An unmetered device follows the metered ones of its kind. Unmetered kvar follows the device's kW, less its own
    generation, at first by the script's power factor. There are common factors in each interval: one for the unmetered
    devices of each kind, and last one for all unmetered kvar.
    """

    def __init__(self, feeder: Feeder, kw: np.ndarray, kvar: np.ndarray, generation: Generation) -> None:
        self.has_p, self.has_q = ~np.isnan(kw).all(axis=1), ~np.isnan(kvar).all(axis=1)
        self.gaps = np.isnan(kw) & self.has_p[:, None]
        size, nominal = nominal_size(feeder), feeder.nominal_power
        size = np.where(
            np.abs(nominal) > assumed.PLACEHOLDER_KVA, nominal.real, np.copysign(size, nominal.real)
        )
        self._generated = generation.kw[:, None] * generation.sun
        self._kw = kw + self._generated
        self._kinds = []
        self.usual = np.zeros((len(size), bands.COUNT))
        self.is_idle = np.zeros(len(size), bool)  # its meter records next to nothing
        for kind in kinds_of(feeder):
            guides = kind & self.has_p & feeder.live_devices
            level, course = _course(self._kw[guides], size[guides])
            mean = np.where(self.has_p[kind], _mean(self._kw[kind]), level * size[kind])
            self._kw[kind] = np.where(np.isnan(self._kw[kind]), mean[:, None] * course, self._kw[kind])
            self.usual[kind] = _usual_variance(self._kw[guides], course) * (level * size[kind, None]) ** 2
            self.is_idle[kind] = np.abs(self._kw[kind]).max(axis=1) < _IDLE * np.abs(level * size[kind])
            if (unmetered := kind & ~self.has_p).any():
                self._kinds.append(np.where(unmetered, self._kw.mean(axis=1), 0))
        self.is_idle &= self.has_p & feeder.loads
        self._mean = self._kw.mean(axis=1)
        self._kvar = np.where(np.isnan(kvar), _mean(kvar)[:, None], kvar)
        self._ratio = np.divide(nominal.imag, nominal.real, out=np.zeros(len(size)), where=nominal.real != 0)
        self.follows = ~self.has_q & feeder.loads  # its kvar takes part in the common factor and slope
        courses = [self._kw[self.has_p].sum(axis=0), generation.sun]
        self.courses = np.array([each for each in courses if np.ptp(each)]).reshape(-1, kw.shape[1])
        root = np.sqrt(np.maximum(self._kw, 0) * np.maximum(self._mean, 0)[:, None])
        self._bend = (root - self._kw / 2) * (self.follows & (self._mean > 0))[:, None]
        self._bend -= self._bend.mean(axis=1, keepdims=True)
        self._along = 1 + 1j * self._ratio * ~self.has_q
        # (factors, devices) kVA
        self.by_factors = np.array(
            [*(kind * self._along for kind in self._kinds), 1j * self._mean * self.follows]
        )
        self.factor_spreads = np.array(
            [assumed.UNMETERED_SPREAD if self.has_p.any() else assumed.SHARED_SPREAD] * len(self._kinds)
            + [assumed.POWER_FACTOR_SPREAD]
        )

    def power(self, factors: np.ndarray, own: np.ndarray, common: np.ndarray) -> np.ndarray:
        """kVA. A metered device's `own` parameter is its further slope, and an unmetered one's its further swing.

        All share a further slope, and a bend, since the largest appliances are mostly heaters. Those are `common`.
        """
        change = self._kw - self._mean[:, None]
        power = (self._kw + (own * ~self.has_p)[:, None] * change) * self._along[:, None]
        slope = own * self.has_p + common[0] * self.follows
        power.imag += np.where(
            self.has_q[:, None], self._kvar, slope[:, None] * change + common[1] * self._bend
        )
        power.real -= self._generated
        return power + self.by_factors.T @ factors

    def by_swing(self, devices: np.ndarray) -> np.ndarray:
        """(devices, intervals) kVA."""
        return self.by_slope(devices) * self._along[devices, None]

    def by_slope(self, devices: np.ndarray) -> np.ndarray:
        """(devices, intervals) kvar."""
        return self._kw[devices] - self._mean[devices, None]

    def by_common(self) -> np.ndarray:
        """(2, intervals), as amounts of the last factor."""
        slope = self.follows @ self._kw - self.follows @ self._mean
        return np.array([slope, self._bend.sum(axis=0)]) / max(self.follows @ self._mean, 1e-9)

    def is_unusual(self, devices: np.ndarray) -> np.ndarray:
        """(devices, intervals): a mask of the kW that stand out from their neighbours in time."""
        change = np.abs(self._kw[devices] - bands.block_means(self._kw[devices]))
        return change > _UNUSUAL * change.mean(axis=1, keepdims=True)

    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Assumed of the errors in P and then in Q, as (2 · devices, bands); and by device, that of a gap's guess."""
        is_known = (self.has_p & ~self.is_idle)[:, None]
        own = bands.mean_squares(bands.split(self._kw))
        own[:, 1:] = np.where(is_known, own, self.usual)[:, 1:]
        metered = QUANTITY["p"].sigma_share ** 2 * own
        unmetered = own * [assumed.OWN_SPREAD**2, *[1] * (bands.COUNT - 1)]
        reactive = assumed.POWER_FACTOR_SPREAD**2 * own
        reactive += np.where(self.has_p, 0, self._ratio**2)[:, None] * unmetered
        p = np.where(is_known, metered, unmetered)
        return np.vstack([p, np.where(self.has_q[:, None], metered, reactive)]), self._kw.var(axis=1)


def _mean(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, axis=1) / np.maximum((~np.isnan(values)).sum(axis=1), 1)


def _course(kw: np.ndarray, size: np.ndarray) -> tuple[float, np.ndarray]:
    """The devices' mean as a share of their size, and each interval against that mean."""
    mean = _mean(kw)
    expected = np.abs(mean) @ ~np.isnan(kw)
    course = np.divide(
        np.nansum(kw * np.sign(mean)[:, None], axis=0), expected, out=np.ones(kw.shape[1]), where=expected > 0
    )
    return (mean.sum() / size.sum() if size.sum() else 1.0), course


def _usual_variance(kw: np.ndarray, course: np.ndarray) -> np.ndarray:
    """By band: how far a device strays from the common course, against the square of its mean."""
    kw = kw[kw.mean(axis=1) != 0]
    if len(kw) < 3:
        return np.full(bands.COUNT, assumed.OWN_SPREAD**2)
    return np.median(bands.mean_squares(bands.split(kw / kw.mean(axis=1, keepdims=True) - course)), axis=0)
