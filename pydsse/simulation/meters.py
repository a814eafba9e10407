"""What the meters record of a simulated series."""

import numpy as np
import pandas as pd

from pydsse.errors import InputError, some_of
from pydsse.metering.degrade import with_noise
from pydsse.metering.measure import Snapshots, measure, wrapped
from pydsse.metering.quantities import ANGLES
from pydsse.metering.sensors import Sensors
from pydsse.tables.timing.spacing import HOUR, in_words


class Meters:
    """A mean is given at the step that ends its interval, and intervals end at round times of the day.

    `steady` is the share of each meter's error variance that is the same at every step, and `recorded` the share of
    each device's power that its meter sees. Raises InputError for an interval that is no whole number of steps.
    """

    def __init__(
        self,
        sensors: Sensors,
        time: pd.DatetimeIndex,
        hours: float,
        steady: float,
        recorded: np.ndarray | None,
        random: np.random.Generator,
    ) -> None:
        self._sensors = sensors
        self._steady = steady
        self._random = random
        channels = sensors.channels
        step = round(hours * HOUR)
        interval = sensors.mean_over.astype(np.int64)
        if (odd := interval % step > 0).any():
            raise InputError(
                f"the intervals of {some_of(channels[odd].names)} are no whole number of steps of {in_words(step)}"
            )
        self._span = np.where(channels.place == "control", 1, np.maximum(interval // step, 1))
        if (self._span > 1).any() and self._span.max() * 2 > len(time) + 1:
            raise InputError(
                f"{len(time):,} steps are too few for intervals of {in_words(int(interval.max()))}"
            )
        self._gain = np.where(channels.is_energy, hours * self._span, 1.0)
        if recorded is not None:
            of_device = channels.of("p", "q") & (channels.place == "device")
            self._gain[of_device] *= recorded[channels.index[of_device]]
        self._bias = (
            steady**0.5 * random.standard_normal(len(channels)) if steady else np.zeros(len(channels))
        )
        self._steps_done = round((time[0] - time[0].normalize()) / pd.Timedelta(step, "us"))  # since midnight
        self._earlier = np.full((self._span.max(initial=1) - 1, len(channels)), np.nan)

    def read(self, snapshots: Snapshots) -> np.ndarray:
        """(steps, channels) for the next steps, with energy in kWh."""
        clean = measure(self._sensors.channels, snapshots)
        if len(self._earlier):
            clean = self._means(clean)
        if (self._gain != 1).any():
            clean *= self._gain
        values = with_noise(clean, self._sensors, self._random)
        if not self._steady:
            return values
        return clean + (1 - self._steady) ** 0.5 * (values - clean) + self._bias * self._sensors.sigma(clean)

    def _means(self, snapshots: np.ndarray) -> np.ndarray:
        series = np.vstack([self._earlier, snapshots])
        is_angle = self._sensors.channels.of(*ANGLES)
        means = np.full(snapshots.shape, np.nan, order="F")
        for span in np.unique(self._span).tolist():
            columns = np.flatnonzero(self._span == span)
            ends = np.arange(-self._steps_done % span, len(snapshots), span)
            rows = len(self._earlier) + ends[:, None] - np.arange(span)
            inside = series[:, columns][rows]  # (intervals, span, columns)
            apart = inside - inside[:, :1]
            means[np.ix_(ends, columns)] = inside[:, 0] + np.where(
                is_angle[columns], wrapped(apart), apart
            ).mean(axis=1)
        self._earlier = series[len(snapshots) :].copy()
        self._steps_done += len(snapshots)
        return means
