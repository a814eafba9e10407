"""An estimator that returns given voltages, so that what is made of them can be checked exactly."""

import numpy as np
import pandas as pd

from pydsse.estimator.interface import FAILED, OK, Estimate, Estimator
from pydsse.metering.channels import parse_channels
from pydsse.metering.measure import base_case, measure
from pydsse.metering.sensors import default_sensors


class Scripted(Estimator):
    """Starts as the base case at every step, with a sigma of 0.001 pu. Tests change `voltages`."""

    parameters = restored = None

    def __init__(self, feeder, steps, channels=None):
        channels = parse_channels(feeder, channels or [f"p:{device}" for device in feeder.devices])
        super().__init__("scripted", default_sensors(channels))
        time = pd.date_range("2024-06-01", periods=steps, freq="15min", unit="us")
        self.readings = pd.DataFrame(
            measure(channels, base_case(feeder)).repeat(steps, 0), time, channels.names
        )
        self.voltages = np.tile(feeder.voltages, (steps, 1))
        self.suspect_steps, self.breaks_at = [], None

    def chunks(self, readings, size, uncertainty=True):
        feeder = self.feeder
        for first in range(0, len(readings), size):
            if self.breaks_at is not None and first >= self.breaks_at:
                raise KeyboardInterrupt
            time, voltages = (
                readings.time[first : first + size],
                self.voltages[: len(readings)][first : first + size],
            )
            sigma = np.tile(0.001 * feeder.base_volts, (len(time), 1))
            flagged = time.intersection(readings.time[self.suspect_steps])
            suspects = {
                "channel": self.sensors.channels.names[0],
                "reading": 9.0,
                "expected": 1.0,
                "sigmas": -8.0,
            }
            yield Estimate(
                feeder,
                time,
                voltages,
                np.where(np.isnan(voltages).any(axis=1), FAILED, OK),
                np.tile(feeder.state, (len(time), 1)),
                v_sigma=sigma,
                vang_sigma=np.full(sigma.shape, 0.02),
                pair_sigma=np.tile(0.001 * feeder.supply.pairs.nominal, (len(time), 1)),
                power=np.tile(feeder.drawn_power, (len(time), 1)),
                suspects=pd.DataFrame({"time": flagged, **suspects}),
            )
