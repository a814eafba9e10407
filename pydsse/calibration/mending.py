"""The readings as sound meters would have given them, and a model that expects the meters as they are."""

from dataclasses import replace

import numpy as np

from pydsse.calibration.finding import Finding
from pydsse.calibration.model import Model
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings


def of_todays_network(readings: Readings, findings: list[Finding]) -> Readings:
    """From the last change of a switch or a bank on. That moved every meter."""
    dates = [
        each.since
        for each in findings
        if each.applied and each.since and each.kind in ("switch", "capacitor")
    ]
    return readings[int(readings.time.searchsorted(max(dates))) :] if dates else readings


class Mending:
    """The trusted findings about meters, by channel of the readings."""

    def __init__(self, model: Model, findings: list[Finding], readings: Readings) -> None:
        channels, history = readings.sensors.channels, model.history
        places = np.array([name.partition(":")[2] for name in channels.names])
        of_history = np.array([channels.names.index(name) for name in model.channels.names], int)
        self.names, self.factor = list(channels.names), np.ones(len(channels))
        self._late = np.zeros(len(channels), int)  # in steps
        for key in (each.key for each in findings if each.key and each.is_trusted):
            value = model.answers[key].value
            if key.topic == "label":
                self.names[of_history[key.item]] = model.names()[key.item]
            elif key.topic == "clock":
                self._late[places == model.meters[key.item]] = int(value) * history.span
            elif key.topic == "gain":
                self.factor[of_history[model.gain_of == key.item]] /= np.exp(value)
            elif key.topic == "sign":
                self.factor[of_history[key.item]] *= -1
            else:
                own = (places == model.feeder.devices[key.item]) & channels.of("p", "q")
                self.factor[own] *= np.exp(value) if key.topic == "recorded" else -1

        self._since = np.zeros(len(channels), int)  # the first step from which each is of today's feeder
        own = np.flatnonzero((channels.place == "device") & channels.of("p", "q"))
        self._since[of_history], self._since[own] = (
            model.channel_since,
            model.device_since[channels.index[own]],
        )
        self._since = np.where(self._since > 0, readings.time.searchsorted(history.time[self._since]), 0)

    def mended(self, readings: Readings) -> Readings:
        parts = []
        for series in readings.series:
            factor, late, since = (each[series.columns] for each in (self.factor, self._late, self._since))
            if (factor != 1).any() or late.any() or since.any():
                values = series.values * factor
                for k in np.flatnonzero(late | since).tolist():
                    rows = np.arange(len(values)) + late[k] // series.span
                    kept = (rows >= 0) & (rows < len(values)) & (series.last_steps >= since[k])
                    values[:, k] = np.where(kept, values[rows.clip(0, len(values) - 1), k], np.nan)
                series = replace(series, values=values)
            parts.append(series)
        channels = parse_channels(readings.sensors.channels.feeder, self.names)
        return Readings(readings.time, replace(readings.sensors, channels=channels), tuple(parts))

    def for_real_meters(self, estimator: ClassicalEstimator) -> ClassicalEstimator:
        """From a model of the mended readings."""
        meters = estimator.prior.meters
        meters = replace(meters, gain=meters.gain / self.factor, offset=meters.offset / self.factor)
        return ClassicalEstimator(estimator.kind, estimator.sensors, replace(estimator.prior, meters=meters))
