"""What is believed of the loads, the source and the controls before a step's readings arrive."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pydsse.estimator.equations import SOURCE_VARIABLES, regulator_table
from pydsse.grid.feeder import Feeder

SHARED_SPREAD, OWN_SPREAD, POWER_FACTOR_SPREAD = 0.6, 0.4, 0.15  # of nominal power
SOURCE_SPREAD, ANGLE_SPREAD, UNBALANCE_SPREAD = 0.03, 0.02, 0.002  # per unit, and radians
TAP_SPREAD = 0.05
PLACEHOLDER_KVA = 0.05
CLOCK_FEATURES = 11


@dataclass(frozen=True, eq=False)
class Prior:
    """Set points are  mean + clock_features(time) · by_clock + factors · z + own,  with z standard normal."""

    mean: np.ndarray  # (devices,) kVA
    by_clock: np.ndarray  # (CLOCK_FEATURES or 0, devices) kVA
    timezone: str  # of that clock; empty if the history's stamps had none
    factors: np.ndarray  # (devices, rank) kVA
    own: np.ndarray  # (devices, 3): the covariance of P and Q as PP, PQ, QQ
    # The source's variables, then the controls. Each has a real and an imaginary part, of which a control uses one.
    free_mean: np.ndarray  # (variables + controls, 2), from the script's values
    free_variance: np.ndarray
    turn: float  # radians by which the meters' reference leads the script's
    follows: np.ndarray  # (controls,) an unreported tap keeps its regulator's relay in band
    drift: np.ndarray  # (controls,) the variance that a reported state gains in an hour without a report
    model_error: np.ndarray  # (nodes,) per unit at the mean load, from wrong impedances
    excess: dict[str, float]  # by quantity, noise beyond the declared, as a share of the channel's scale
    independent: bool  # estimate as if the devices were uncorrelated, as classical pseudo-measurements do

    def validate(self, feeder: Feeder) -> None:
        """Checks the sizes of a prior that came from a file."""
        devices, controls = len(feeder.devices), len(feeder.controls)
        shapes = (
            (self.mean, (devices,)),
            (self.by_clock, (CLOCK_FEATURES * bool(len(self.by_clock)), devices)),
            (self.factors, (devices, self.factors.shape[1])),
            (self.own, (devices, 3)),
            (self.free_mean, (SOURCE_VARIABLES + controls, 2)),
            (self.free_variance, (SOURCE_VARIABLES + controls, 2)),
            (self.follows, (controls,)),
            (self.drift, (controls,)),
            (self.model_error, (len(feeder.nodes),)),
        )
        if any(array.shape != shape for array, shape in shapes):
            raise ValueError("the prior does not fit its feeder")

    @property
    def variance(self) -> np.ndarray:
        """(devices, 3), of each device alone."""
        return self.own + covariance_of(self.factors)

    @property
    def size(self) -> np.ndarray:
        """Each device's usual kVA."""
        return np.sqrt(np.abs(self.mean) ** 2 + self.variance @ [1, 0, 1])

    def shift(self, time: pd.DatetimeIndex) -> np.ndarray | None:
        if not len(self.by_clock):
            return None
        local = time.tz_convert(self.timezone) if time.tz and self.timezone else time
        # Not by BLAS, whose threads would then spin on the cores that the solver needs.
        return np.einsum("tf,fd->td", clock_features(local), self.by_clock.view(np.float64)).view(
            np.complex128
        )


def clock_features(time: pd.DatetimeIndex) -> np.ndarray:
    days = time.tz_localize(None).as_unit("s").asi8 / 86_400
    waves = np.exp(2j * np.pi * (days % 1)[:, None] * np.arange(1, 5)).view(np.float64)
    weekend = (((days + 3) % 7 >= 5) - 2 / 7)[:, None]
    return np.hstack([waves, weekend, weekend * waves[:, :2]])


def sized(feeder: Feeder) -> np.ndarray:
    """Each device's nominal kVA, with room for one that the model sets to nothing."""
    size = np.abs(feeder.nominal_power)
    given = size > PLACEHOLDER_KVA
    return np.where(given, size, 0.1 * np.median(size[given]) if given.any() else 1.0)


def covariance_of(factors: np.ndarray) -> np.ndarray:
    """(devices, 3), from (devices, rank) complex loadings on independent standard normals."""
    return np.stack([factors.real**2, factors.real * factors.imag, factors.imag**2], axis=-1).sum(axis=1)


def turned(covariance: np.ndarray, by: np.ndarray | complex) -> np.ndarray:
    """The covariance (..., 3) of a complex quantity, once it is multiplied by `by`."""
    rr, ri, ii = np.moveaxis(covariance, -1, 0)
    size, shape = (rr + ii) * np.abs(by) ** 2, (rr - ii + 2j * ri) * np.square(by)
    return np.stack([size + shape.real, shape.imag, size - shape.real], axis=-1) / 2


def along_power_factor(covariance: np.ndarray, feeder: Feeder) -> np.ndarray:
    """From shares of each device's size, along its nominal power and across it, to P and Q."""
    return turned(covariance, sized(feeder) * np.exp(1j * np.angle(feeder.nominal_power)))


def kinds_of(feeder: Feeder) -> np.ndarray:
    """Masks (kinds, devices) of the devices that rise and fall together."""
    kind = np.array([name.split(".")[0] for name in feeder.devices], str)
    return np.unique(kind)[:, None] == kind


def nominal_prior(feeder: Feeder, has_voltages: bool, has_angles: bool, live: bool) -> Prior:
    """Nominal power, with one shared scale for each kind of device. Where nothing meters the source, it is the script's."""
    nominal, controls = feeder.nominal_power, len(feeder.controls)
    follows = np.isin(np.arange(controls), regulator_table(feeder)["control"]) & live
    source = np.array([[SOURCE_SPREAD, ANGLE_SPREAD], *[[UNBALANCE_SPREAD] * 2] * (SOURCE_VARIABLES - 1)]) * [
        has_voltages,
        has_angles,
    ]
    is_tap = np.array([name.startswith("tap:") for name in feeder.controls], dtype=bool)
    is_capacitor = np.array([name.startswith("status:capacitor.") for name in feeder.controls], dtype=bool)
    return Prior(
        mean=nominal,
        by_clock=np.zeros((0, len(nominal)), complex),
        timezone="",
        factors=(SHARED_SPREAD * nominal * kinds_of(feeder)).T,
        own=along_power_factor(np.square([OWN_SPREAD, 0, POWER_FACTOR_SPREAD]), feeder),
        free_mean=np.zeros((SOURCE_VARIABLES + controls, 2)),
        free_variance=np.vstack([source, np.outer(TAP_SPREAD * follows, [1, 0])]) ** 2,
        turn=0.0,
        follows=follows,
        drift=live * (is_tap * 0.005**2 + is_capacitor * 0.05),
        model_error=np.zeros(len(feeder.nodes)),
        excess={},
        independent=False,
    )
