"""Taps and statuses at each step: as reported, as last reported, or as the regulator would set them."""

from dataclasses import dataclass

import numpy as np
import scipy.special

from pydsse.estimator.equations import SOURCE_VARIABLES, regulator_table
from pydsse.estimator.prior import TAP_SPREAD, Prior
from pydsse.grid.feeder import Feeder
from pydsse.metering.last_reports import latest_report
from pydsse.metering.readings import Readings

TAP_STEP = 0.00625
TAP_RANGE = (0.75, 1.25)  # a reported ratio outside this is a fault, such as a step number


@dataclass(frozen=True)
class Travel:
    """By control: the positions that it can take."""

    lowest: np.ndarray
    highest: np.ndarray
    step: np.ndarray
    is_tap: np.ndarray
    is_switch: np.ndarray  # opening a line is too large a change to treat as doubt

    @classmethod
    def of(cls, feeder: Feeder) -> "Travel":
        is_tap = np.array([name.startswith("tap:") for name in feeder.controls], dtype=bool)
        steps = np.ones(len(is_tap))
        np.maximum.at(steps, feeder.network.term_control, feeder.network.term_order)
        lowest, highest, step = (
            np.where(is_tap, 0.9, 0),
            np.where(is_tap, 1.1, steps),
            np.where(is_tap, TAP_STEP, 1),
        )
        table = regulator_table(feeder)
        for array, name in ((lowest, "lowest"), (highest, "highest"), (step, "step")):
            array[table["control"].astype(int)] = table[name]
        return cls(
            lowest,
            highest,
            step,
            is_tap,
            np.array([name.startswith("status:line.") for name in feeder.controls], dtype=bool),
        )

    def nearest(self, state: np.ndarray, which: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        lowest, step = self.lowest[which], self.step[which]
        return np.clip(lowest + step * np.round((state - lowest) / step), lowest, self.highest[which])

    def settle(
        self, estimate: np.ndarray, variance: np.ndarray, which: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest position of a continuous estimate, and the variance that the other positions leave."""
        position, step = self.nearest(estimate, which), self.step[which]
        others = position[..., None] + step[:, None] * np.arange(-4, 5)
        possible = (
            np.abs(others - np.clip(others, self.lowest[which, None], self.highest[which, None])) < 1e-9
        )
        chance = scipy.special.softmax(
            np.where(
                possible, -0.5 * (others - estimate[..., None]) ** 2 / (variance[..., None] + 1e-14), -np.inf
            ),
            axis=-1,
        )
        return position, (chance * (others - position[..., None]) ** 2).sum(axis=-1)


@dataclass(frozen=True)
class Knowledge:
    """(steps, controls) arrays."""

    state: np.ndarray
    variance: np.ndarray
    by_relay: np.ndarray  # the regulator's setting says more than the last report
    impossible: list[tuple[int, np.ndarray]]  # channels, and the steps at which they report no possible state


def known_controls(readings: Readings, prior: Prior, travel: Travel) -> Knowledge:
    channels, steps = readings.sensors.channels, len(readings)
    feeder, shape = channels.feeder, (steps, len(prior.follows))
    offset, spread = prior.free_mean[SOURCE_VARIABLES:, 0], prior.free_variance[SOURCE_VARIABLES:, 0]
    usual = np.where(offset == 0, feeder.state, travel.nearest(feeder.state + offset))
    state, variance, by_relay = (np.broadcast_to(each, shape) for each in (usual, spread, prior.follows))
    reported, impossible = np.flatnonzero(channels.place == "control"), []
    if len(reported):
        state, variance, by_relay = state.copy(), variance.copy(), by_relay.copy()
        hours = readings.time.as_unit("s").asi8 / 3600
    for k in reported.tolist():
        control, values = channels.index[k], readings.values[:, k]
        if travel.is_tap[control]:
            valid = (values > TAP_RANGE[0]) & (values < TAP_RANGE[1])
        else:
            valid = np.abs(values - travel.nearest(values, control)) < 0.25
        impossible.append((k, np.flatnonzero(~valid & ~np.isnan(values))))
        latest = latest_report(valid)
        since = latest >= 0
        state[since, control] = (values if travel.is_tap[control] else values.round())[latest[since]]
        most = TAP_SPREAD**2 if travel.is_tap[control] else 0.25
        stale = np.minimum(prior.drift[control] * (hours - hours[latest]), most)
        noise = (readings.sensors.absolute[k] + readings.sensors.share[k]) ** 2 * travel.is_tap[control]
        variance[since, control] = stale[since] + noise
        by_relay[since, control] &= stale[since] > (0.7 * travel.step[control]) ** 2
    return Knowledge(state, variance * ~travel.is_switch if len(reported) else variance, by_relay, impossible)
