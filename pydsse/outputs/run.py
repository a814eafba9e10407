"""The estimates of one table of readings, as they come: their tally, and what needs the readings whole."""

from pydsse.calibration.symptoms import Symptoms
from pydsse.estimator.interface import Estimate
from pydsse.metering.readings import Readings
from pydsse.outputs.coverage import Coverage
from pydsse.outputs.summary import Summary, summarise
from pydsse.outputs.tally import Judged, Tally
from pydsse.outputs.voltage_limits import Limits


class Run:
    def __init__(self, readings: Readings, limits: Limits, standard: str | None = None) -> None:
        self.readings = readings
        self.tally = Tally(readings.sensors.channels.feeder, limits, standard)
        self.coverage = Coverage(readings)
        self.done = 0  # steps
        self._symptoms = Symptoms(readings)

    def add(self, estimate: Estimate) -> Judged:
        first, self.done = self.done, self.done + len(estimate.time)
        self._symptoms.add(estimate)
        return self.tally.add(estimate, self.readings[first : self.done])

    def summary(self, model: str) -> Summary:
        """`model` is the estimator's kind."""
        missing = float(self.coverage.missing.mean())
        return summarise(self.tally, model) | {"missing": missing, "model_warning": self._symptoms.warning()}
