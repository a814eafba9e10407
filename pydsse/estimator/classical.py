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
from pydsse.estimator.switching.course import Course, Memory, causal_course, smoothed_course
from pydsse.estimator.switching.model import Model
from pydsse.estimator.switching.outcome import concluded, without_cut_off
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
        self._course: Course | None = None  # of the history, while a bare feeder is yet to estimate it
        self._last: tuple[Model, bool] | None = None

    @classmethod
    def fitted(cls, kind: str, history: Readings, progress: Progress = silent, live: bool = True) -> Self:
        """`kind` is wls, bayes or nominal. `live=False` says that unreported controls stay where the script has them."""
        with one_blas_thread():
            fitted = cls(kind, history.sensors, fit_prior(kind, history, progress, live))
            course = smoothed_course(fitted._model(history.sensors, history.time), history)
            usual = course.without_events()
            if usual is not history and usual.counts.sum() > history.counts.sum() / 2:
                fitted = cls(kind, history.sensors, fit_prior(kind, usual, progress, live))
            elif kind == "nominal":
                fitted._course = course
        return fitted

    def __getstate__(self) -> dict[str, Any]:
        """The solver's native tables cannot be copied. They are built again on first use."""
        return vars(self) | {"_last": None, "_course": None}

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
        course, self._course, belief = self._course, None, Belief()
        if course is None or course.readings is not readings:
            course = smoothed_course(self._model(readings.sensors, readings.time), readings)
        look_ahead = 0 if self.prior.independent else LOOK_AHEAD
        for steps, state in course.runs():
            problems, clocks = course.model.network(state).problems, Clocks(course.between_changes(steps))
            rows = max(chunk_steps(self.feeder) // clocks.span, 8 * LOOK_AHEAD)
            done = steps.start
            for first in range(0, clocks.rows, rows):
                tables = clocks.tables(np.arange(first, min(first + rows + look_ahead, clocks.rows)))
                tables = [without_cut_off(table, course.model, state) for table in tables]
                window = Window(problems, tables, belief, min(rows, len(tables[0])))
                result = window.solve(_wanted(uncertainty))
                estimate = concluded(result, uncertainty, course, done)
                belief, done = result.belief, done + len(estimate.time)
                yield from (estimate[start : start + size] for start in range(0, len(estimate.time), size))

    def advance(
        self, belief: Belief, readings: Readings, uncertainty: bool = True
    ) -> tuple[Belief, Estimate]:
        """From the belief before these arrived readings to that after them. No estimate uses a later reading."""
        model = self._model(readings.sensors, readings.time)
        course, memory = causal_course(model, readings, Memory.from_record(belief.switching))
        parts = []
        for steps, state in course.runs():
            table, means = causal_tables(course.readings[steps], self.prior.source.process.step_hours)
            table, *means = (without_cut_off(each, model, state) for each in (table, *means))
            window = Window(model.network(state).problems, [table], belief, causal=True, means=means)
            result = window.solve(_wanted(uncertainty))
            belief = result.belief
            parts.append(concluded(result, uncertainty, course, steps.start))
        return replace(belief, switching=memory.as_record()), Estimate.joined(iter(parts), readings.time)

    def _model(self, sensors: Sensors, time: pd.DatetimeIndex) -> Model:
        """Kept for the next call, which in service brings the same sensors."""
        knows_clock = self.prior.devices.knows_clock_of(time)
        if not knows_clock:
            warnings.warn(
                "only the history or only these stamps have offsets, so the time of day is not used; give --timezone for both",
                PydsseWarning,
                stacklevel=2,
            )
        if self._last and self._last[1] == knows_clock and _alike(self._last[0].problems.sensors, sensors):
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
        self._last = Model(Problems(prior, sensors, meters)), knows_clock
        return self._last[0]


def _wanted(uncertainty: bool) -> tuple[str, ...]:
    return results.POINT + (results.ERROR_BARS if uncertainty else ())


def _alike(first: Sensors, second: Sensors) -> bool:
    return first is second or (
        first.channels.names == second.channels.names
        and np.array_equal(first.absolute, second.absolute)
        and np.array_equal(first.share, second.share)
    )
