"""Local time stamps as instants, through the changes of the clocks."""

import datetime

import numpy as np
import pandas as pd

from pydsse.errors import InputError

_MOMENT = pd.Timedelta(1, "us")


class LocalClock:
    """Of the stamps of one table, in microseconds.

    A stamp may end its interval on the clock that the interval began on, as hour-ending tables do: 02:00
    then stands for 03:00 in spring, and comes twice in autumn.
    """

    def __init__(self, wall: pd.DatetimeIndex, zone: datetime.tzinfo) -> None:
        self._wall = wall.asi8
        self._zone = zone
        self._first, self._second = (_instants(wall, zone, is_summer) for is_summer in (True, False))
        self._first_as_end = _instants(wall - _MOMENT, zone, True)
        self._second_as_end = _instants(wall - _MOMENT, zone, False)
        self.is_twice = self._first != self._second
        self._is_twice_as_end = self._first_as_end != self._second_as_end
        skipped = self._first == pd.NaT.value
        ends_before_skip = skipped & (self._first_as_end != pd.NaT.value)
        self._first[ends_before_skip] = self._first_as_end[ends_before_skip] + 1
        # Where 03:00 is there as well, the meters did not change their clocks.
        self.nonexistent = skipped & (~ends_before_skip | np.isin(self._first, self._first[~skipped]))

    @property
    def earliest(self) -> np.ndarray:
        """Each stamp's instant, or the first of its two."""
        return self._first

    def instants(self, stamps: np.ndarray) -> np.ndarray:
        """Of one meter's rows, as indices of the table's stamps, in the file's order.

        When clocks go back an hour comes twice, and only that order tells the two apart.
        """
        time = self._first.take(stamps)
        rows = np.flatnonzero((self.is_twice | self._is_twice_as_end).take(stamps))
        if not len(rows):
            return time
        change = np.diff(self._wall.take(stamps))
        forward, backward = np.count_nonzero(change > 0), np.count_nonzero(change < 0)
        rows = rows if forward >= backward else rows[::-1]
        days = self._wall[stamps[rows]] // 86_400_000_000
        for day in np.unique(days):
            night = rows[days == day]
            codes = stamps[night]
            wall = self._wall[codes]
            if self.is_twice[codes].any() and min(forward, backward) > max(1, 0.2 * (forward + backward)):
                raise InputError(
                    f"{pd.Timestamp(wall.min(), unit='us')} came twice in {self._zone} as the clocks went back, "
                    "and the rows are not in order; sort them, or write offsets"
                )
            # Which of the hour's two bounds is there twice: 01:00, or 02:00.
            is_end_labelled = (~self.is_twice[codes]).sum() > (~self._is_twice_as_end[codes]).sum().clip(1)
            twice = (self._is_twice_as_end if is_end_labelled else self.is_twice)[codes]
            night, codes, wall = night[twice], codes[twice], wall[twice]
            is_second = np.zeros(len(night), bool)
            is_second[1:] = np.logical_or.accumulate(wall[1:] <= np.maximum.accumulate(wall)[:-1])
            if is_end_labelled:
                time[night] = np.where(is_second, self._second_as_end[codes], self._first_as_end[codes]) + 1
            else:
                time[night] = np.where(is_second, self._second[codes], self._first[codes])
        return time


def _instants(wall: pd.DatetimeIndex, zone: datetime.tzinfo, is_summer: bool) -> np.ndarray:
    zoned = wall.tz_localize(zone, ambiguous=np.full(len(wall), is_summer), nonexistent="NaT")
    return zoned.as_unit("us").asi8.copy()


def as_index(time: np.ndarray, zone: datetime.tzinfo | None) -> pd.DatetimeIndex:
    """From microseconds since 1970: instants if there is a zone, and else the wall clock's."""
    index = pd.DatetimeIndex(time.astype("M8[us]"))
    return index if zone is None else index.tz_localize("UTC").tz_convert(zone)


def wall_clock(time: np.ndarray, zone: datetime.tzinfo | None) -> np.ndarray:
    return as_index(time, zone).tz_localize(None).asi8
