"""The customers' voltages against ANSI C84.1 and EN 50160."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pydsse.errors import InputError
from pydsse.outputs.excursions import Steps, any_by_owner, least_by_owner
from pydsse.outputs.voltage_limits import Customers, Limits

LIMITS = {None: Limits(), "ansi": Limits(), "en50160": Limits(0.9, 1.1)}
_LOW_VOLTAGE = 1000  # volts between phases
# Service voltages on a 120 V base: the lowest at low voltage, the lowest above that, and the highest.
_ANSI_RANGES = {"a": (114, 117, 126), "b": (110, 114, 127)}
_MEAN_MICROSECONDS = 600_000_000
_DAYS = 7


def limits_for(standard: str | None, limits: tuple[float, float] | None) -> Limits:
    """Those given, or else the standard's usual ones. Raises InputError for an unknown standard."""
    if standard not in LIMITS:
        raise InputError(f"the standard is ansi or en50160, not {standard!r}")
    return LIMITS[standard] if limits is None else Limits(*limits)


def _is_low_voltage(customers: Customers) -> np.ndarray:
    points = customers.points
    return points.base_volts * np.where(points.phases[:, 1], 1, 3**0.5) <= _LOW_VOLTAGE


@dataclass
class Ansi:
    """The steps and the hours that each customer was outside each range, as (ranges, customers)."""

    steps: np.ndarray
    hours: np.ndarray

    @classmethod
    def none(cls, customers: Customers) -> Self:
        shape = len(_ANSI_RANGES), len(customers.names)
        return cls(np.zeros(shape, int), np.zeros(shape))

    def add(self, customers: Customers, per_unit: np.ndarray, steps: Steps) -> None:
        for k, (low, low_above, high) in enumerate(_ANSI_RANGES.values()):
            lowest = np.where(_is_low_voltage(customers), low, low_above)
            mask = (per_unit < lowest / 120) | (per_unit > high / 120)
            owners, outside = any_by_owner(mask, customers.owner)
            self.steps[k, owners] += outside.sum(axis=0)
            self.hours[k, owners] += np.einsum("t,tk->k", steps.hours, outside)

    def columns(self, customers: Customers) -> dict[str, np.ndarray]:
        """By customer."""
        return {
            "ansi_range": np.array(["A", "B", "outside"])[(self.steps > 0).sum(axis=0)],
            **{f"hours_outside_{name}": hours for name, hours in zip(_ANSI_RANGES, self.hours, strict=True)},
        }

    def verdict(self, customers: Customers) -> tuple[dict[str, Any], np.ndarray]:
        """The counts, and a severity by customer, which is 0 for one that complies."""
        counts = {
            f"outside_{name}": int(np.count_nonzero(row)) for name, row in zip("ab", self.steps, strict=True)
        }
        return counts, self.steps[0] + self.steps[1] * self.steps[0].max(initial=0)


@dataclass
class En50160:
    """By the customers' points. A day is 24 hours of steps, and a week is any seven days in a row."""

    interval: int  # the ten minutes that are being averaged, counted from 1970
    interval_hours: float
    integral: np.ndarray  # of the square over those, which is NaN once the supply fails
    hours: float  # in all the intervals before
    day: int
    days: np.ndarray  # (days, 3, points) the hours with supply, under −10% and over +10%; today's come last
    worst_share: np.ndarray  # of a week that has ended
    lowest: np.ndarray  # mean
    highest: np.ndarray

    @classmethod
    def none(cls, customers: Customers) -> Self:
        count = len(customers.owner)
        share, lowest, highest = np.full((3, count), np.nan)
        return cls(0, 0.0, np.zeros(count), 0.0, 0, np.zeros((_DAYS, 3, count)), share, lowest, highest)

    def add(self, customers: Customers, per_unit: np.ndarray, steps: Steps) -> None:
        counted = steps.hours > 0
        hours = np.append(self.interval_hours, steps.hours[counted])
        interval = np.append(self.interval, -(-steps.time[counted] // _MEAN_MICROSECONDS))
        first = np.flatnonzero(np.diff(interval, prepend=interval[0] - 1))
        integral = np.add.reduceat(
            np.vstack([self.integral, per_unit[counted] ** 2 * hours[1:, None]]), first
        )
        hours = np.add.reduceat(hours, first)
        self._close(customers, integral[:-1], hours[:-1])
        self.interval, self.interval_hours, self.integral = int(interval[-1]), float(hours[-1]), integral[-1]

    def _close(self, customers: Customers, integral: np.ndarray, hours: np.ndarray) -> None:
        integral, hours = integral[hours > 0], hours[hours > 0]
        means = np.sqrt(integral / hours[:, None])
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(means, axis=0, initial=np.nan))
        self.highest = np.fmax(self.highest, np.fmax.reduce(means, axis=0, initial=np.nan))
        day = (self.hours + np.cumsum(hours) - hours / 2) // 24
        for today in np.unique(day):
            if today > self.day:
                self._begin_day(customers, int(today))
            own, weight = means[day == today], hours[day == today]
            self.days[-1] += np.einsum("t,ctk->ck", weight, [~np.isnan(own), own < 0.9, own > 1.1])
            self.hours += float(weight.sum())

    def _begin_day(self, customers: Customers, day: int) -> None:
        self.day = day
        if day >= _DAYS:
            self.worst_share = np.fmax(self.worst_share, self._share(customers))
        self.days = np.concatenate([self.days[1:], np.zeros_like(self.days[:1])])

    def _share(self, customers: Customers) -> np.ndarray:
        """Of the present week. At medium voltage, each side is judged by itself."""
        supplied, under, over = self.days.sum(axis=0)
        outside = np.where(_is_low_voltage(customers), under + over, np.maximum(under, over))
        return outside / np.where(supplied > 0, supplied, np.nan)

    def columns(self, customers: Customers) -> dict[str, np.ndarray]:
        """By customer, with the interval and the week that have not ended."""
        whole = replace(self, days=self.days.copy())
        whole._close(customers, self.integral[None], np.array([self.interval_hours]))
        share, is_low = np.fmax(whole.worst_share, whole._share(customers)), _is_low_voltage(customers)
        fails = share.round(9) > np.where(is_low, 0.05, 0.01)
        fails |= (whole.lowest < 0.85) | (whole.highest > np.where(is_low, 1.1, 1.15))
        count = len(customers.names)

        def least(values: np.ndarray) -> np.ndarray:
            return np.append(values, np.nan)[least_by_owner(values, customers.owner, count)]

        return {
            "en50160": np.where(np.bincount(customers.owner, fails, count), "fails", "meets"),
            "weekly_share_within": least(1 - share),
            "lowest_mean_pu": least(whole.lowest),
            "highest_mean_pu": -least(-whole.highest),
        }

    def verdict(self, customers: Customers) -> tuple[dict[str, Any], np.ndarray]:
        """The counts, and a severity by customer, which is 0 for one that complies."""
        columns = self.columns(customers)
        fails, within = columns["en50160"] == "fails", columns["weekly_share_within"]
        least = np.fmin.reduce(within, initial=np.nan)
        counts = {
            "failing": int(fails.sum()),
            "weekly_share_within": None if np.isnan(least) else float(least),
            "days": round((self.hours + self.interval_hours) / 24, 6),
        }
        return counts, np.where(fails, 2 - within, 0)
