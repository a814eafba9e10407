"""Running records of quantities that have limits: how far each went, when, for how long and how probably."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import scipy.special

AT_RISK = 0.05  # the probability from which what stayed inside its limits is named
_OUT_OF_REACH = 6  # sigmas, beyond which a limit is as good as never crossed


class Steps(NamedTuple):
    time: np.ndarray  # microseconds since 1970
    hours: np.ndarray  # that each stands for; none if it failed


class Series(NamedTuple):
    """Two arrays (steps, columns)."""

    values: np.ndarray
    sigma: np.ndarray | None = None


@dataclass
class Record:
    """Each column's extreme so far, or NaN, with its time and its sigma."""

    value: np.ndarray
    time: np.ndarray
    sigma: np.ndarray

    @classmethod
    def none(cls, columns: int) -> Self:
        return cls(np.full(columns, np.nan), np.zeros(columns, np.int64), np.full(columns, np.nan))

    def add(self, extreme: np.ufunc, series: Series, time: np.ndarray) -> np.ndarray:
        """`extreme` is np.fmin or np.fmax. Returns that of these steps alone."""
        found = extreme.reduce(series.values, axis=0)
        columns = np.flatnonzero((extreme(found, self.value) != self.value) & ~np.isnan(found))
        rows = (series.values.take(columns, axis=1) == found[columns]).argmax(axis=0)
        self.value[columns], self.time[columns] = found[columns], time[rows]
        if series.sigma is not None:
            self.sigma[columns] = series.sigma[rows, columns]
        return found

    def at(self, columns: np.ndarray) -> "Record":
        """Column −1 has no record."""
        none = Record.none(1)
        return Record(
            *(np.append(getattr(self, f.name), getattr(none, f.name))[columns] for f in fields(self))
        )


@dataclass
class Excursions:
    """By column. Several columns may have one owner, such as a customer's phases, which is outside when any of them is."""

    lowest: Record
    highest: Record
    probability: np.ndarray  # of being outside, at the step where that was likeliest; NaN without sigmas
    steps: np.ndarray  # outside, by owner
    hours: np.ndarray
    steps_with_any: int = 0

    @classmethod
    def none(cls, columns: int, owners: int) -> Self:
        nothing = np.full(columns, np.nan)
        return cls(
            Record.none(columns), Record.none(columns), nothing, np.zeros(owners, int), np.zeros(owners)
        )

    def widened(self, columns: int) -> "Excursions":
        """With further columns, of the same owners."""
        more = columns - len(self.probability)
        index = np.append(np.arange(len(self.probability)), np.full(more, -1))
        probability = np.append(self.probability, np.nan)[index]
        return replace(
            self, lowest=self.lowest.at(index), highest=self.highest.at(index), probability=probability
        )

    def add(
        self, series: Series, steps: Steps, owner: np.ndarray, low: float, high: float, widest: float = np.inf
    ) -> None:
        """A sigma of `widest` or more stands for another doubt than that of the limits, and gives no probability."""
        least = self.lowest.add(np.fmin, series, steps.time) if np.isfinite(low) else np.inf
        greatest = self.highest.add(np.fmax, series, steps.time)
        margin = np.minimum(least - low, high - greatest)
        if len(columns := np.flatnonzero(margin < 0)):
            values = series.values.take(columns, axis=1)
            owners, outside = any_by_owner((values < low) | (values > high), owner[columns])
            self.steps[owners] += outside.sum(axis=0)
            self.hours[owners] += np.einsum("t,tk->k", steps.hours, outside)
            self.steps_with_any += int(outside.any(axis=1).sum())
        if series.sigma is None:
            return
        self.probability[np.isnan(self.probability) & ~np.isnan(margin)] = 0
        reach = _OUT_OF_REACH * np.fmax.reduce(series.sigma, axis=0)
        columns = np.flatnonzero((margin <= reach) & (self.probability < 1))
        values, sigma = (each.take(columns, axis=1) for each in series if each is not None)
        np.maximum(sigma, 1e-12, out=sigma)
        inside = np.minimum(values - low, high - values) / sigma
        inside[np.isnan(inside) | (sigma >= widest)] = np.inf
        likeliest = inside.argmin(axis=0), np.arange(len(columns))
        near = inside[likeliest]
        far = np.where(np.isfinite(near), (high - low) / sigma[likeliest] - np.nan_to_num(near), np.inf)
        chance = scipy.special.ndtr(-near) + scipy.special.ndtr(-far)
        self.probability[columns] = np.fmax(self.probability[columns], chance)

    def by_owner(self, owner: np.ndarray) -> "Excursions":
        """With a column for each owner: the worst of its own."""
        count = len(self.steps)
        return replace(
            self,
            lowest=self.lowest.at(least_by_owner(self.lowest.value, owner, count)),
            highest=self.highest.at(least_by_owner(-self.highest.value, owner, count)),
            probability=np.append(self.probability, np.nan)[least_by_owner(-self.probability, owner, count)],
        )

    @property
    def at_risk(self) -> np.ndarray:
        """With a column for each owner: a mask of those that stayed inside, and may truly have been outside."""
        return (self.probability >= AT_RISK) & (self.steps == 0)


def any_by_owner(mask: np.ndarray, owner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct owners of a (steps, columns) mask, and the mask with a column for each."""
    owners, index = np.unique(owner, return_inverse=True)
    if len(owners) == len(owner):
        return owner, mask
    order = np.argsort(index, kind="stable")
    starts = np.searchsorted(index[order], np.arange(len(owners)))
    return owners, np.logical_or.reduceat(mask.take(order, axis=1), starts, axis=1)


def least_by_owner(values: np.ndarray, owner: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` owners, the column of its least value, or −1."""
    columns, order = np.full(count, -1), np.argsort(values, kind="stable")[::-1]
    columns[owner[order]] = order
    return columns
