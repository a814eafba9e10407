"""Fits a prior to meter history by marginal likelihood. No true voltage is needed."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator import assumptions as assumed
from pydsse.estimator import variances
from pydsse.estimator.clocks import Clocks, Table, rows_under, step_hours
from pydsse.estimator.controls import settled
from pydsse.estimator.lasting import Means
from pydsse.estimator.loads import learn_devices
from pydsse.estimator.prior import Lasting, Meters, Prior, nominal_controls, nominal_devices, nominal_source
from pydsse.estimator.script_error import ScriptError
from pydsse.estimator.smoother import Belief, Problems, Solved, Window
from pydsse.metering.measure import base_case, measure
from pydsse.metering.quantities import ANGLES
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.progress import Progress, silent

MIN_STEPS = 24
RUN = 24  # rows are taken in runs, so that each has neighbours in time
DIRTY = 0.002  # the share of suspect readings above which the history is fitted again without them


@dataclass(frozen=True)
class Effort:
    ranks: tuple[int, ...]  # to choose from
    for_devices: int  # the most rows to learn the devices from
    for_the_rest: int
    rounds: int
    with_clock: bool = False


EFFORT = {
    "wls": Effort((0, 1, 2, 3), 4000, 1500, 4),
    "bayes": Effort((0, 1, 2, 4, 8, 12, 16, 24), 4000, 1500, 4, with_clock=True),
    "nominal": Effort((4,), 960, 240, 4),
}


def nominal_prior(readings: Readings, live: bool = True) -> Prior:
    """The script's own figures. Where no meter sees the source, it is the script's, and its doubt is in the bars alone."""
    channels = readings.sensors.channels
    feeder, metered = channels.feeder, readings.counts > 0
    has_voltages = bool((channels.of("v", "vre", "vim") & metered).any())
    has_angles = bool((channels.of(*ANGLES, "vre", "vim") & metered).any())
    error = ScriptError.of(feeder, feeder.nominal_power).assumed()
    return Prior(
        devices=nominal_devices(feeder),
        source=nominal_source(has_voltages, has_angles, _angle_offset(readings)),
        controls=nominal_controls(feeder, live),
        lasting=Lasting(
            error.variance,
            error.angle_variance,
            np.zeros((len(feeder.devices), 2)),
            0 if has_voltages else assumed.SOURCE_SPREAD**2,
            current=error.current_variance,
            skew=error.angle_variance,
        ),
        meters=Meters.as_declared(len(channels)),
    )


def fit_prior(kind: str, readings: Readings, progress: Progress = silent, live: bool = True) -> Prior:
    """`kind` is wls, bayes or nominal. `live=False` says that unreported controls stay where the script has them."""
    start, effort, clocks = nominal_prior(readings, live), EFFORT[kind], Clocks(readings)
    if start.lasting.source:
        warnings.warn(
            "no voltage is metered, so the source is taken at the script's value, and the error bars allow for 3% more or less",
            PydsseWarning,
            stacklevel=2,
        )
    rows = clocks.rows_with_readings()
    if (steps := len(rows) * clocks.span) < MIN_STEPS or not len(start.devices.mean):
        if kind != "nominal":
            raise InputError(
                f"{kind} needs at least {MIN_STEPS} steps of history, not {steps}; estimate from the feeder itself instead"
            )
        return start

    most = max(4_000_000 // len(start.lasting.voltage), 240)
    tables = clocks.tables(_in_runs(rows, min(effort.for_devices, most)))
    few = _in_runs(
        np.arange(len(tables[0])), min(effort.for_the_rest, max(most // 2 // clocks.span, 6 * RUN))
    )
    history = _History(start, readings.sensors, tables, few, step_hours(readings.time), live)
    for attempt in range(2):
        progress("learning the prior", attempt, 2)
        prior = history.fitted(effort)
        if attempt or not history.cleaned(prior):
            break
    progress("learning the prior", 2, 2)
    return replace(prior, independent=kind == "wls")


def _in_runs(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many, in runs at scattered places: a regular stride could meet one hour of each day."""
    if len(rows) <= most:
        return rows
    runs = most // RUN
    edges = np.linspace(0, len(rows), runs + 1).astype(int)
    places = np.arange(runs) * (5**0.5 - 1) / 2 % 1
    first = edges[:-1] + (places * (np.diff(edges) - RUN + 1)).astype(int)
    return rows[(first[:, None] + np.arange(RUN)).ravel()]


class _History:
    """The devices are learned from `tables`, and all else from the rows `few` of the first."""

    def __init__(
        self, start: Prior, sensors: Sensors, tables: list[Table], few: np.ndarray, step: float, live: bool
    ) -> None:
        self._sensors, self._few, self._live = sensors, few, live
        self._feeder = sensors.channels.feeder
        self._clock: dict[str, Any] = {"fitted_hours": tables[0].hours, "step_hours": step}
        is_bank = self._feeder.control_table.kind == "capacitor"
        spread = np.maximum(start.controls.spread, assumed.OTHER_STATUS_PROBABILITY[""] * (is_bank & live))
        self._start = replace(
            start,
            controls=replace(start.controls, spread=spread),
            source=replace(start.source, process=replace(start.source.process, **self._clock)),
            devices=replace(start.devices, own_process=replace(start.devices.own_process, **self._clock)),
        )
        self._declared = Problems(self._start, sensors, start.meters)
        self._tables = [
            replace(table, values=np.where(self._absurd(table, parent), np.nan, table.values))
            for table, parent in zip(tables, [None, *tables], strict=False)
        ]
        rounding = np.zeros(len(sensors.channels))
        for table in self._tables:
            hours = sensors.mean_over[table.columns] / np.timedelta64(1, "h")
            unit = np.where(sensors.channels.is_energy[table.columns] & (hours > 0), hours, 1)
            rounding[table.columns] = _rounding(table.values[:256] * unit) / unit
        self._meters = replace(start.meters, rounding=rounding, learned=np.ones(len(rounding), bool))

    def _absurd(self, table: Table, parent: Table | None) -> np.ndarray:
        """Readings far outside their own channel's range, and voltages that the feeder cannot have."""
        problem = self._declared.of(table, parent)
        sample = np.sort(np.abs(table.values[:: 1 + len(table) // 500]), axis=0)
        high = np.take_along_axis(sample, (0.95 * (~np.isnan(sample)).sum(axis=0)).astype(int)[None], axis=0)[
            0
        ]
        beyond = np.abs(table.values) > assumed.PLAUSIBLE_SIZES * np.where(high > 0, high, np.inf)
        return np.where(
            problem.is_voltage | problem.channels.of("vang"),
            problem.implausible(table.values),
            beyond & problem.channels.of("p", "q", "i"),
        )

    def _problems(self, prior: Prior, meters: Meters) -> Problems:
        return Problems(prior, self._sensors, meters, self._declared.equations)

    def fitted(self, effort: Effort) -> Prior:
        devices, unseen = learn_devices(self._declared, self._tables[0], effort.ranks, effort.with_clock)
        devices = replace(devices, factor_process=replace(devices.factor_process, **self._clock))
        prior, meters = replace(self._start, devices=devices), self._meters
        typical = np.sqrt(np.abs(devices.mean) ** 2 + devices.variance @ [1, 0, 1]) * np.exp(
            1j * np.angle(devices.mean)
        )
        script = ScriptError.of(self._feeder, typical)
        error, tables = script.assumed(), rows_under(self._tables, self._few)
        seen_source = self._start.source.variance
        prior = self._about_the_usual_taps(
            prior, rows_under(tables, _in_runs(np.arange(len(tables[0])), 4 * RUN))
        )
        for turn in range(effort.rounds):
            window = Window(self._problems(prior, meters), tables, Belief(), learning=True)
            result = window.solve(variances.WANTED, learns_controls=turn > 0)
            levels = result.levels
            if not all(solved.found.converged.any() for solved in levels):
                return replace(self._start, controls=nominal_controls(self._feeder, self._live))
            residuals = [variances.trimmed_residuals(solved) for solved in levels]
            tables = [_without_outliers(*pair) for pair in zip(levels, residuals, strict=True)]
            means = Means(levels[0], residuals[0], unseen, seen_source)
            prior = replace(
                prior,
                devices=variances.fitted_devices(prior.devices, unseen, levels, with_own_memory=turn == 0),
                source=variances.fitted_source(prior.source, seen_source > 0, levels),
                controls=result.decisions.controls,
            )
            meters = variances.with_noise(meters, levels, residuals)
            prior, meters, error = means.fitted(
                prior, meters, script, error, is_last=turn == effort.rounds - 1
            )
        controls = settled(prior.controls, self._feeder.control_table.moved_by)
        if not self._live:
            controls = replace(controls, spread=0 * controls.spread)
        return replace(prior, meters=meters, controls=controls)

    def _about_the_usual_taps(self, prior: Prior, tables: list[Table]) -> Prior:
        """A survey is linear in a tap's change, so it must start near the taps, or its error passes for the meters'."""
        controls = prior.controls
        if not controls.regulated.any():
            return prior
        state = (
            Window(self._problems(prior, self._meters), tables, Belief(), learning=True)
            .solve(())
            .decisions.state
        )
        usual = np.where(
            controls.regulated, np.quantile(state, 0.5, axis=0, method="nearest"), controls.usual
        )
        return replace(prior, controls=replace(controls, usual=usual))

    def cleaned(self, prior: Prior) -> bool:
        """Leaves out the readings that this prior rejects, if a trial finds enough of them."""
        problems = self._problems(replace(prior, independent=True), prior.meters)
        for tables in (rows_under(self._tables, self._few[:: 1 + len(self._few) // 96]), self._tables):
            levels = Window(problems, tables, Belief()).solve(()).levels
            rejected = [
                solved.faults.mask(len(solved.table)) & prior.meters.learned[solved.table.columns]
                for solved in levels
            ]
            if sum(map(np.count_nonzero, rejected)) < DIRTY * sum(
                (~np.isnan(table.values)).sum() for table in tables
            ):
                return False
        self._tables = [
            replace(table, values=np.where(mask, np.nan, table.values))
            for table, mask in zip(tables, rejected, strict=True)
        ]
        return True


def _without_outliers(solved: Solved, residual: np.ndarray) -> Table:
    """A device's own outlier may be its real power, and stays."""
    outlying = np.isnan(residual) & (solved.problem.equations.device < 0) & ~solved.problem.is_report
    return replace(solved.table, values=np.where(outlying, np.nan, solved.table.values))


def _rounding(values: np.ndarray) -> np.ndarray:
    """By column: the coarsest decimal place that all its values are rounded to. A few distinct values show nothing."""
    varied = (np.diff(np.sort(values, axis=0), axis=0) > 0).sum(axis=0) >= 2
    found = np.zeros(values.shape[1])
    for place in (1e-3, 1e-2, 1e-1, 1.0):
        steps = np.nan_to_num(values / place)
        found[varied & (np.abs(steps - steps.round()) < 1e-3).all(axis=0)] = place
    return found


def _angle_offset(readings: Readings) -> float:
    """Phasor meters keep their own reference, which can be far from the script's."""
    angles = readings.sensors.channels.of("vang")
    if not angles.any():
        return 0.0
    readings = readings.columns(angles)
    channels = readings.sensors.channels
    ahead = np.exp(1j * np.radians(readings.values - measure(channels, base_case(channels.feeder))))
    ahead = ahead[~np.isnan(ahead)]
    offset = float(np.arctan2(np.median(ahead.imag), np.median(ahead.real))) if len(ahead) else 0.0
    return offset if abs(offset) > 3 * assumed.ANGLE_SPREAD else 0.0
