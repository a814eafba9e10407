"""Brings a filter into line with the readings as they now stand, and keeps its latest estimates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pydsse.estimator import arrivals
from pydsse.estimator.interface import Estimate
from pydsse.estimator.tracking import KEPT_STEPS, Filter
from pydsse.metering.readings import Readings
from pydsse.models.rows import SAME

CHUNK_STEPS = 256
RECENT_VALUES = 8_000_000  # of steps × nodes, kept for the summary
_JOINED_STEPS = 64  # up to which estimates are joined, since each costs the summary the same few calls


@dataclass(frozen=True)
class Revision:
    """In place of all estimates from `start` to `end`. There are none where those steps no longer exist."""

    start: pd.Timestamp
    end: pd.Timestamp
    estimate: Estimate | None


class Follower:
    """`recent` are the estimates of the last `window`, in order."""

    def __init__(self, tracked: Filter, window: pd.Timedelta) -> None:
        self.filter = tracked
        self.recent: list[Estimate] = []
        self.unsaved_steps = 0
        self._window = window
        self._owed: tuple[pd.Timestamp, pd.Timestamp] | None = None  # the span of revisions that broke off

    @property
    def present(self) -> pd.Timestamp | None:
        return self.filter.marks[-1].time

    @property
    def horizon(self) -> pd.Timestamp | None:
        """Only later steps can be revised."""
        return self.filter.marks[0].time

    def follow(self, readings: Readings, since: pd.Timestamp | None) -> Iterator[Revision]:
        """From the first step after `since` whose readings are not those that the filter had.

        If the caller does not take them all, the next call gives them again.
        """
        readings = _after(readings, self.horizon)
        changes = [self._first_change(readings, _latest(since, self.horizon)), self._owed and self._owed[0]]
        start = min(filter(None, changes), default=None)
        end = _latest(self.present, self._owed and self._owed[1], *readings.time[-1:])
        again = start
        if len(readings) and (not self.recent or self.filter.feeder is not readings.sensors.channels.feeder):
            again = min(filter(None, (start, readings.time[self._first_recent(readings.time)])))
        if again is None:
            return
        self._owed = start and (start, end)
        wanted = _after(readings, self._go_back(again))
        for estimate in self.filter.chunks(wanted, CHUNK_STEPS) if len(wanted) else ():
            self._keep(estimate)
            if start is not None and estimate.time[-1] >= start:
                self.unsaved_steps += len(estimate.time)
                yield Revision(start, estimate.time[-1], estimate[int(estimate.time.searchsorted(start)) :])
                start = estimate.time[-1] + pd.Timedelta(1, "us")
        if start is not None and start <= end:
            yield Revision(start, end, None)
        self._owed = None

    def recent_of(self, readings: Readings) -> tuple[Readings, list[Estimate]]:
        """The latest steps of these readings that have their estimates here, and those estimates."""
        time = self.recent[0].time.append([each.time for each in self.recent[1:]])
        count = min(len(time) - self._first_recent(time), len(readings))
        (differing,) = np.nonzero(time[-count:] != readings.time[-count:])
        count -= differing[-1] + 1 if len(differing) else 0
        first = time[-count]
        parts = [each[int(each.time.searchsorted(first)) :] for each in self.recent if each.time[-1] >= first]
        return readings[len(readings) - count :], parts

    def _first_change(self, readings: Readings, since: pd.Timestamp | None) -> pd.Timestamp | None:
        new = _after(readings, since)
        pieces = [
            _after(each, since) for each in self.filter.pieces if since is None or each.time[-1] > since
        ]
        if not pieces or not len(new):
            return next((each.time[0] for each in (*pieces, new) if len(each)), None)
        sensors = arrivals.united(readings.sensors.channels.feeder, [each.sensors for each in (*pieces, new)])
        had, has = (arrivals.merged(parts, sensors) for parts in (pieces, [arrivals.arrived(new)]))
        count = min(len(had), len(has))
        is_same = np.isclose(had.values[:count], has.values[:count], SAME, 0, equal_nan=True).all(axis=1)
        is_same &= had.time[:count] == has.time[:count]
        step = int(np.append(is_same, False).argmin())
        return min([*had.time[step : step + 1], *has.time[step : step + 1]], default=None)

    def _go_back(self, time: pd.Timestamp) -> pd.Timestamp | None:
        """To the last mark before `time`. Returns that mark's."""
        self.filter.go_back(time)
        if (present := self.present) is None:
            self.recent = []
            return None
        kept = [each for each in self.recent if each.time[0] <= present]
        self.recent = kept[:-1] + [
            each[: int(each.time.searchsorted(present, "right"))] for each in kept[-1:]
        ]
        return present

    def _keep(self, estimate: Estimate) -> None:
        if self.recent and self.recent[-1].feeder.controls != estimate.feeder.controls:
            self.recent = []
        if self.recent and len(self.recent[-1].time) + len(estimate.time) <= _JOINED_STEPS:
            last = self.recent.pop()
            estimate = Estimate.joined(iter([last, estimate]), last.time.append(estimate.time))
        self.recent.append(estimate)
        time = self.recent[0].time.append([each.time for each in self.recent[1:]])
        first = time[self._first_recent(time)]
        self.recent = [each for each in self.recent if each.time[-1] >= first]

    def _first_recent(self, time: pd.DatetimeIndex) -> int:
        most = np.clip(RECENT_VALUES // len(self.filter.feeder.nodes), 1, KEPT_STEPS)
        return int(max(time.searchsorted(time[-1] - self._window, "right"), len(time) - most))


def _after(readings: Readings, time: pd.Timestamp | None) -> Readings:
    return readings if time is None else readings[int(readings.time.searchsorted(time, "right")) :]


def _latest(*times: pd.Timestamp | None) -> pd.Timestamp | None:
    return max(filter(None, times), default=None)
