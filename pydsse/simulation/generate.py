"""Generates a dataset from a feeder."""

import shutil
import warnings
from itertools import chain

import numpy as np

from pydsse import limits
from pydsse.errors import InputError, PydsseWarning
from pydsse.grid.feeder import Feeder
from pydsse.metering.degrade import check_gaps, draw_gaps, with_noise
from pydsse.metering.measure import measure
from pydsse.metering.readings import Readings
from pydsse.opendss.loading import as_feeder, files_of
from pydsse.progress import Progress, silent
from pydsse.simulation import scenarios
from pydsse.simulation.dataset import Dataset, DatasetWriter, bytes_a_step
from pydsse.simulation.meter_plans import plan_sensors
from pydsse.simulation.stepping import Simulation
from pydsse.simulation.synthetic import Wander
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout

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
    controls: str | None = None,
    source_drift: float | None = None,
    missing: float = 0.0,
    gaps: str = "reading",
    seed: int = 0,
    out: staging.PathLike | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """A series has live controls and a wandering source by default, and uniform draws have neither."""
    is_series = scenario == "profiles"
    controls = controls or ("live" if is_series else "frozen")
    source_drift = SOURCE_DRIFT * is_series if source_drift is None else source_drift
    check_gaps(missing, gaps)
    for wrong, message in (
        (scenario not in ("profiles", "uniform"), f"the scenario is profiles or uniform, not {scenario!r}"),
        (controls not in ("live", "frozen"), f"the controls are live or frozen, not {controls!r}"),
        (steps is not None and steps < 1, f"steps must be at least 1, not {steps}"),
        (not 0 <= start <= limits.STEPS, f"start must be between 0 and {limits.STEPS:,}, not {start}"),
        (seed < 0, f"the seed must not be negative, but it is {seed}"),
        (
            not 0 <= source_drift <= 0.1,
            f"the source drift is a share up to 0.1, such as 0.01, not {source_drift:g}",
        ),
        (not 0 <= pv <= 10, f"pv is a share of the nominal load up to 10, such as 0.8, not {pv:g}"),
        (
            not is_series and (profiles is not None or pv or start),
            "uniform draws take no profiles, pv or start",
        ),
    ):
        if wrong:
            raise InputError(message)
    limits.require(steps or 0, limits.STEPS, "steps")
    staging.check_folder_is_free("dataset", out, force)
    if out is not None:
        staging.check_not_input(out, chain([profiles, sensors], files_of(feeder)))
    feeder = as_feeder(feeder)
    if not feeder.devices:
        raise InputError(f"{feeder.name} has no loads, generators, PV or storage to vary")

    for_power, for_source, for_noise, for_gaps = np.random.default_rng(seed).spawn(4)
    meters = plan_sensors(feeder, sensors, with_states=controls == "live")
    feeder = meters.channels.feeder  # with the further controls that the sensors report
    plan = (
        scenarios.series(feeder, steps, start, profiles, layout, pv, for_power)
        if is_series
        else scenarios.uniform(feeder, steps, for_power)
    )
    steps, size = len(plan.time), bytes_a_step(feeder, meters)
    chunk = int(np.clip((128 << 20) // size, 16, 2048)) // 16 * 16

    def readings_of(part: slice, clean: np.ndarray) -> Readings:
        if meters.channels.is_energy.any():
            clean[:, meters.channels.is_energy] *= plan.hours
        values = with_noise(clean, meters, for_noise)
        if missing:
            values[draw_gaps(meters.channels, (len(values),), missing, gaps, for_gaps)] = np.nan
        return Readings.of_snapshots(plan.time[part], values, meters)

    with staging.staged_folder("dataset", out, feeder.name, force) as staged:
        if steps * size > (free := shutil.disk_usage(staged.path).free):
            raise InputError(
                f"{steps:,} steps need {steps * size / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} GB free"
            )
        drift = (
            Wander(1, is_series * DRIFT_MEMORY_HOURS / plan.hours, for_source)(steps)[:, 0]
            if source_drift
            else np.zeros(steps)
        )
        with (
            Simulation(feeder, controls == "live") as simulation,
            DatasetWriter(staged.path, feeder, meters, steps) as writer,
        ):
            for first in range(0, steps, chunk):
                part = slice(first, min(first + chunk, steps))
                snapshots = simulation.solve(
                    plan.power(part),
                    1 + source_drift * drift[part],
                    lambda done: progress("solving", done, steps),
                )
                writer.append(snapshots, readings_of(part, measure(meters.channels, snapshots)))
            facts = {
                "scenario": scenario,
                "origin": plan.origin,
                "steps": steps,
                "start": start,
                "hours": plan.hours,
            }
            facts |= {
                "controls": controls,
                "source_drift": source_drift,
                "pv": pv,
                "missing": missing,
                "gaps": gaps,
            }
            writer.finish(
                facts | {"seed": seed, "solver": simulation.solver, "nudged_steps": simulation.nudged}
            )
    if simulation.nudged:
        warnings.warn(
            f"{simulation.nudged} steps did not converge until their loads were moved by up to 0.5%",
            PydsseWarning,
            stacklevel=2,
        )
    return Dataset(staged.final)
