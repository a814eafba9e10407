"""Generates a dataset from a feeder."""

import shutil
import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from pydsse import limits
from pydsse.errors import FeederError, InputError, PydsseWarning
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.degrade import check_gaps, draw_gaps
from pydsse.metering.readings import Readings
from pydsse.metering.sensors import Sensors
from pydsse.opendss import edits
from pydsse.opendss.loading import as_feeder, files_of
from pydsse.progress import Progress, silent
from pydsse.simulation import scenarios
from pydsse.simulation.dataset import ERRORS, REAL_SCRIPT, Dataset, DatasetWriter, bytes_a_step
from pydsse.simulation.meter_plans import SMART_PLANS, plan_sensors
from pydsse.simulation.meters import Meters
from pydsse.simulation.model_errors import Differences, Wanted, draw_errors, shares_of
from pydsse.simulation.stepping import Simulation
from pydsse.simulation.synthetic import Autoregression
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout, microseconds
from pydsse.tables.timing.spacing import HOUR, SECOND

SMART_INTERVAL = microseconds("15min")
SMART_STEADY = 0.9  # an accuracy class is mostly gain
SOURCE_DRIFT = 0.003
DRIFT_MEMORY_HOURS = 3.0


def generate(
    feeder: Feeder | staging.PathLike,
    *,
    scenario: str = "profiles",
    steps: int | None = None,
    start: int = 0,
    profiles: Source | None = None,
    layout: Layout | None = None,
    pv: float = 0.0,
    sensors: Source = "hybrid",
    step: str | None = None,
    interval: str | None = None,
    steady: float | None = None,
    errors: Wanted = None,
    controls: str | None = None,
    source_drift: float | None = None,
    missing: float = 0.0,
    gaps: str = "reading",
    seed: int = 0,
    out: staging.PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Simulates a feeder, and stores its readings beside the true states.

    Parameters
    ----------
    feeder : Feeder or path
        A feeder, an OpenDSS script or a built-in name.
    scenario : str
        "profiles" for a time series, or "uniform" for independent draws.
    steps : int, optional
        By default 3,580 of a series, fewer if its shapes or profiles are shorter, or 10,000 draws.
    start : int
        The first step of the shapes, the profiles or the year.
    profiles : path or DataFrame, optional
        The devices' powers. By default the feeder's own shapes, or else made-up ones, which "synthetic" asks for.
    layout : Layout, optional
        How to read the profiles.
    pv : float
        Rooftop PV, as a share of the nominal load.
    sensors : str, path or DataFrame
        "hybrid", "injections", "ami", "ami-kvarh", or a table of channels with their sigmas and intervals.
    step : str, optional
        The length of a step of made-up profiles. By default "15min".
    interval : str, optional
        That of the smart meters of "ami". By default "15min", or the next whole number of steps.
    steady : float, optional
        The share of a meter's error variance that never changes. By default 0.9 for "ami", and else 0.
    errors : str, list or mapping, optional
        How the real feeder differs from `feeder`: "all", or some of "phase", "transformer", "impedance", "capacitor",
        "generation" and "under-recording", each perhaps with the share that has it, as in "phase=0.2".
    controls : str, optional
        "live" taps and capacitors move, and "frozen" ones do not. By default live in a series.
    source_drift : float, optional
        The source voltage's standard deviation, per unit. By default 0.003 in a series, and 0 in draws.
    missing : float
        The share of the readings to leave out.
    gaps : str
        How: each "reading" alone, a "meter"'s together, or a meter in an "outage".
    seed : int
        The same seed gives the same data.
    out : path, optional
        The dataset's folder. By default the next free name under datasets/.
    force : bool
        Replace the dataset in `out`.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    Dataset

    Raises
    ------
    InputError
        If the feeder, a table or an option cannot be used, `out` exists, the disk is too small,
        or a step has no solution. Nothing is then stored.
    """
    is_series = scenario == "profiles"
    controls = controls or ("live" if is_series else "frozen")
    if source_drift is None:
        source_drift = SOURCE_DRIFT if is_series else 0.0
    check_gaps(missing, gaps)
    if scenario not in ("profiles", "uniform"):
        raise InputError(f"the scenario is profiles or uniform, not {scenario!r}")
    if controls not in ("live", "frozen"):
        raise InputError(f"the controls are live or frozen, not {controls!r}")
    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    if not 0 <= start <= limits.STEPS:
        raise InputError(f"start must be between 0 and {limits.STEPS:,}, not {start}")
    if seed < 0:
        raise InputError(f"the seed must not be negative, but it is {seed}")
    if not 0 <= source_drift <= 0.1:
        raise InputError(f"the source drift is a share up to 0.1, such as 0.01, not {source_drift:g}")
    if not 0 <= pv <= 10:
        raise InputError(f"pv is a share of the nominal load up to 10, such as 0.8, not {pv:g}")
    if not is_series and (profiles is not None or pv or start):
        raise InputError("uniform draws take no profiles, pv or start")
    is_smart = isinstance(sensors, str) and sensors in SMART_PLANS
    if not is_series and (step or is_smart):
        raise InputError("uniform draws have no time, so they take no step and no smart meters")
    if interval and not is_smart:
        raise InputError("an interval is for the sensors ami or ami-kvarh; in a sensors file, give mean_over")
    if any(text is not None and microseconds(text) < SECOND for text in (step, interval)):
        raise InputError("a step or an interval is at least a second, such as 5min")
    steady = SMART_STEADY * is_smart if steady is None else steady
    if not 0 <= steady <= 1:
        raise InputError(f"steady is a share between 0 and 1, such as 0.9, not {steady:g}")
    shares = shares_of(errors)
    limits.require(steps or 0, limits.STEPS, "steps")
    staging.check_folder_is_free("dataset", out, force)
    if out is not None:
        staging.check_not_input(out, chain([profiles, sensors], files_of(feeder)))
    feeder = as_feeder(feeder)
    if not feeder.devices:
        raise InputError(f"{feeder.name} has no loads, generators, PV or storage to vary")

    for_power, for_source, for_noise, for_gaps, for_errors, for_sun = np.random.default_rng(seed).spawn(6)
    step_hours = microseconds(step) / HOUR if step else None
    plan = (
        scenarios.series(feeder, steps, start, profiles, layout, pv, for_power, step_hours)
        if is_series
        else scenarios.uniform(feeder, steps, for_power)
    )
    steps = len(plan.time)
    length = round(plan.hours * HOUR)
    smart_interval = microseconds(interval) if interval else -(-SMART_INTERVAL // length) * length
    planned_sensors = plan_sensors(feeder, sensors, controls == "live", smart_interval)
    if not is_series:
        planned_sensors = replace(planned_sensors, mean_over=np.zeros((), "m8[us]"))
    differences = (
        draw_errors(feeder, shares, planned_sensors.channels, is_series, for_errors) if shares else None
    )
    if differences:
        plan = scenarios.with_generation(plan, feeder, differences.pv_kw, for_sun)
    step_bytes = bytes_a_step(feeder, planned_sensors)
    chunk = int(np.clip((128 << 20) // step_bytes, 16, 2048)) // 16 * 16

    def readings_of(part: slice, values: np.ndarray) -> Readings:
        if missing:
            values[draw_gaps(planned_sensors.channels, (len(values),), missing, gaps, for_gaps)] = np.nan
        return Readings.of_snapshots(plan.time[part], values, planned_sensors)

    with staging.staged_folder("dataset", out, feeder.name, force) as staged:
        if steps * step_bytes > (free := shutil.disk_usage(staged.path).free):
            raise InputError(
                f"{steps:,} steps need {steps * step_bytes / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} GB free"
            )
        if differences:
            planned_sensors = _on_real_feeder(feeder, planned_sensors, differences, staged.path)
        feeder = planned_sensors.channels.feeder  # with the further controls that the sensors report
        recorded = differences.recorded if differences else None
        meters = Meters(planned_sensors, plan.time, plan.hours, steady, recorded, for_noise)
        drift = np.zeros(steps)
        if source_drift:
            memory_steps = DRIFT_MEMORY_HOURS / plan.hours if is_series else 0.0
            drift = Autoregression(1, memory_steps, for_source)(steps)[:, 0]
        with (
            Simulation(feeder, controls == "live") as simulation,
            DatasetWriter(staged.path, feeder, planned_sensors, steps) as writer,
        ):
            for first in range(0, steps, chunk):
                part = slice(first, min(first + chunk, steps))
                snapshots = simulation.solve(
                    plan.power(part),
                    1 + source_drift * drift[part],
                    lambda done: progress("solving", done, steps),
                )
                writer.append(snapshots, readings_of(part, meters.read(snapshots)))
            facts = {
                "scenario": scenario,
                "origin": plan.origin,
                "steps": steps,
                "start": start,
                "hours": plan.hours,
                "controls": controls,
                "source_drift": source_drift,
                "pv": pv,
                "missing": missing,
                "gaps": gaps,
                "steady": steady,
                "errors": shares,
                "seed": seed,
                "solver": simulation.solver,
                "nudged_steps": simulation.nudged,
            }
            writer.finish(facts)
    if simulation.nudged:
        warnings.warn(
            f"{simulation.nudged} steps did not converge until their loads were moved by up to 0.5%",
            PydsseWarning,
            stacklevel=2,
        )
    return Dataset(staged.final)


def _on_real_feeder(model: Feeder, sensors: Sensors, differences: Differences, folder: Path) -> Sensors:
    """Writes the real feeder's script and the list of errors. A bank that is out of service reports nothing."""
    script = folder / REAL_SCRIPT
    heading = f"! The real feeder. {ERRORS} lists how it differs from the model, also in PV and meters."
    script.write_text(f"{heading}\n{edits.edited_script(model, differences.commands)}", encoding="utf-8")
    differences.table().to_csv(folder / ERRORS, index=False, lineterminator="\n")
    try:
        with warnings.catch_warnings(action="ignore", category=PydsseWarning):  # the model has given them
            real = as_feeder(script)
    except FeederError as error:
        reason = str(error).replace(f"{script.absolute()}: ", "")
        raise FeederError(
            f"{model.name} fails with these errors ({reason}); try fewer, or another seed"
        ) from None
    blown = {f"status:{error.element}" for error in differences.errors if error.kind == "capacitor"}
    sensors = sensors[~np.isin(sensors.channels.names, list(blown))]
    return replace(sensors, channels=parse_channels(real, sensors.channels.names))
