"""Readings of many channels, on one clock."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pydsse.metering.sensors import Sensors


@dataclass(frozen=True, eq=False)
class Readings:
    time: pd.DatetimeIndex
    values: (
        np.ndarray
    )  # (steps, channels); NaN is a missing reading. It may be a view of the user's DataFrame
    sensors: Sensors

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, steps: slice | np.ndarray) -> "Readings":
        return Readings(self.time[steps], self.values[steps], self.sensors)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.values, self.time, self.sensors.channels.names)

    def columns(self, which: np.ndarray) -> "Readings":
        return Readings(self.time, self.values[:, which], self.sensors[which])
