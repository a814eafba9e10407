"""From a feeder or a model, and readings, to estimates."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydsse import limits
from pydsse.errors import InputError
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.interface import Estimate, Estimator, chunk_steps
from pydsse.estimator.tracking import Filter
from pydsse.grid.feeder import Feeder
from pydsse.metering.readings import Readings
from pydsse.models.store import load_model
from pydsse.opendss.loading import as_feeder
from pydsse.progress import Progress, silent
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.plausibility import read_plausible

Subject = Estimator | Feeder | staging.PathLike


def opened(subject: Subject, device: str | None = None) -> Estimator | Feeder:
    if isinstance(subject, str | os.PathLike) and (Path(subject).expanduser() / "model.json").exists():
        return load_model(Path(subject).expanduser(), device)
    if isinstance(subject, Feeder | str | os.PathLike):
        return as_feeder(subject)
    if not isinstance(subject, Estimator):
        raise InputError(
            f"the first argument is a feeder, a model or the path of one, not {type(subject).__name__}"
        )
    return subject


def read_for(
    subject: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    layout: Layout | None = None,
    device: str | None = None,
) -> tuple[Estimator | None, Readings]:
    """The model, or None for a bare feeder, and the readings on its feeder."""
    model = opened(subject, device)
    if isinstance(model, Feeder):
        return None, read_plausible(readings, model, sensors, layout)
    table = read_plausible(readings, model.feeder, sensors, layout, model.sensors)
    if table.sensors.channels.feeder is not model.feeder:
        model = model.for_feeder(table.sensors.channels.feeder)
    return model, table


def prepare(
    subject: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    layout: Layout | None = None,
    device: str | None = None,
    progress: Progress = silent,
    causal: bool = False,
) -> tuple[Estimator | Filter, Readings]:
    """Reads the readings, and loads the model or, for a feeder, fits one to them. A network is causal as it is."""
    model, table = read_for(subject, readings, sensors, layout, device)
    if model is None:
        if causal:
            return Filter(table.sensors.channels.feeder), table
        return ClassicalEstimator.fitted("nominal", table, progress), table
    return Filter(model) if causal and isinstance(model, ClassicalEstimator) else model, table


def estimate(
    feeder_or_model: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    uncertainty: bool = True,
    *,
    causal: bool = False,
    layout: Layout | None = None,
    progress: Progress = silent,
) -> Estimate:
    """Estimates the voltages at every step of the readings, and keeps them in memory.

    Parameters
    ----------
    feeder_or_model : Feeder, model or path
        A model or its folder. Or a feeder, an OpenDSS script or a built-in name, for which a model is
        first fitted to these readings.
    readings : path, DataFrame, or a list of them
        The meters' readings. docs/readings.md describes the tables.
    sensors : path or DataFrame, optional
        Each channel's accuracy. By default the model's own, or what is usual for the channel's kind.
    uncertainty : bool
        False skips the sigmas, and changes no voltage.
    causal : bool
        No estimate uses a later reading, nor a prior that was fitted to one. Otherwise each uses them all.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    Estimate
        Arrays with a row for each step, which `to_frame` turns into tables. A step that fails has the
        status "failed" and NaN voltages, and raises nothing.

    Raises
    ------
    InputError
        If the feeder, the model or a table cannot be used, or the estimates would not fit in memory.
    """
    model, table = prepare(feeder_or_model, readings, sensors, layout, progress=progress, causal=causal)
    size = chunk_steps(model.feeder)
    if len(table) > size:
        needed = 32.0 * len(table) * (len(model.feeder.nodes) + len(model.feeder.devices))
        limits.require_memory(needed, "keeping these estimates", "use estimate_to_files")
    return Estimate.joined(model.chunks(table, size, uncertainty), table.time)
