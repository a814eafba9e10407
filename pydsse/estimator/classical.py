"""wls, bayes and a bare feeder: a prior, conditioned on the readings."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pydsse.errors import PydsseWarning
from pydsse.estimator import results
from pydsse.estimator.arrivals import causal_tables
from pydsse.estimator.blas_threads import one_blas_thread
from pydsse.estimator.clocks import Clocks
from pydsse.estimator.fitting import fit_prior
from pydsse.estimator.interface import Estimate, Estimator, chunk_steps
from pydsse.estimator.prior import Prior
from pydsse.estimator.smoother import Belief, Problems, Window
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.progress import Progress, silent

LOOK_AHEAD = 24  # rows after a window that inform it


class ClassicalEstimator(Estimator):
    def __init__(self, kind: str, sensors: Sensors, prior: Prior) -> None:
        super().__init__(kind, sensors)
        self.prior = prior
        self._last: tuple[Problems, bool] | None = None

    @classmethod
    def fitted(cls, kind: str, history: Readings, progress: Progress = silent, live: bool = True) -> Self:
        """`kind` is wls, bayes or nominal. `live=False` says that unreported controls stay where the script has them."""
        with one_blas_thread():
            return cls(kind, history.sensors, fit_prior(kind, history, progress, live))

    def __getstate__(self) -> dict[str, Any]:
        """The solver's native tables cannot be copied. They are built again on first use."""
        return vars(self) | {"_last": None}

    def for_feeder(self, feeder: Feeder) -> "ClassicalEstimator":
        sensors = replace(self.sensors, channels=parse_channels(feeder, self.sensors.channels.names))
        extended = ClassicalEstimator(self.kind, sensors, self.prior.extended_to(feeder))
        extended.manifest = self.manifest
        return extended

    def parameters(self) -> dict[str, Any]:
        return dict(vars(self.prior))

    @classmethod
    def restored(cls, kind: str, sensors: Sensors, parameters: dict[str, Any]) -> Self:
        prior = Prior.from_record(parameters)
        prior.validate(sensors.channels.feeder, len(sensors.channels))
        return cls(kind, sensors, prior)

    def chunks(self, readings: Readings, size: int, uncertainty: bool = True) -> Iterator[Estimate]:
        """Every estimate uses earlier and later readings, unless the prior takes each step alone."""
        problems, clocks = self._problems(readings.sensors, readings.time), Clocks(readings)
        look_ahead = 0 if self.prior.independent else LOOK_AHEAD
        rows = max(chunk_steps(self.feeder) // clocks.span, 8 * LOOK_AHEAD)
        belief = Belief()
        for first in range(0, clocks.rows, rows):
            tables = clocks.tables(np.arange(first, min(first + rows + look_ahead, clocks.rows)))
            result = Window(problems, tables, belief, min(rows, len(tables[0]))).solve(_wanted(uncertainty))
            belief, estimate = result.belief, results.estimate_of(result, uncertainty)
            yield from (estimate[start : start + size] for start in range(0, len(estimate.time), size))

    def advance(
        self, belief: Belief, readings: Readings, uncertainty: bool = True
    ) -> tuple[Belief, Estimate]:
        """From the belief before these arrived readings to that after them. No estimate uses a later reading."""
        table, means = causal_tables(readings, self.prior.source.process.step_hours)
        window = Window(
            self._problems(readings.sensors, readings.time), [table], belief, causal=True, means=means
        )
        result = window.solve(_wanted(uncertainty))
        return result.belief, results.estimate_of(result, uncertainty)

    def _problems(self, sensors: Sensors, time: pd.DatetimeIndex) -> Problems:
        """Kept for the next call, which in service brings the same sensors."""
        knows_clock = self.prior.devices.knows_clock_of(time)
        if not knows_clock:
            warnings.warn(
                "only the history or only these stamps have offsets, so the time of day is not used; give --timezone for both",
                PydsseWarning,
                stacklevel=2,
            )
        if self._last and self._last[1] == knows_clock and _alike(self._last[0].sensors, sensors):
            return self._last[0]
        prior = self.prior
        if not knows_clock:
            prior = replace(prior, devices=prior.devices.without_clock())
        known = pd.Index(self.sensors.channels.keys)
        index = np.where(known.is_unique, known.drop_duplicates().get_indexer(sensors.channels.keys), -1)
        meters = prior.meters.at(index)
        # A sigma that the user has changed since the training is taken at its word.
        same = np.isclose(self.sensors.absolute[index], sensors.absolute) & np.isclose(
            self.sensors.share[index], sensors.share
        )
        meters = replace(meters, noise=np.where(same, meters.noise, 1), slow_noise=meters.slow_noise * same)
        self._last = Problems(prior, sensors, meters), knows_clock
        return self._last[0]


def _wanted(uncertainty: bool) -> tuple[str, ...]:
    return results.POINT + (results.ERROR_BARS if uncertainty else ())


def _alike(first: Sensors, second: Sensors) -> bool:
    return first is second or (
        first.channels.names == second.channels.names
        and np.array_equal(first.absolute, second.absolute)
        and np.array_equal(first.share, second.share)
    )
