"""The whole of `pydsse estimate`: readings in; tables, a report and a summary out."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from pydsse.errors import InputError, PydsseWarning
from pydsse.estimator.interface import Estimator, chunk_steps
from pydsse.grid.feeder import Feeder
from pydsse.models.estimate import Subject, prepare
from pydsse.opendss.loading import files_of
from pydsse.outputs import files
from pydsse.outputs.cases import CaseStep, Time, check_is_a_case, master_file, stamp_of
from pydsse.outputs.geojson import crs_name, feature_collection
from pydsse.outputs.reports.history import History
from pydsse.outputs.run import Run
from pydsse.outputs.standards import limits_for
from pydsse.outputs.summary import Summary
from pydsse.outputs.tables import TABLES, WHOLE_TABLES, require_table, whole_table
from pydsse.progress import Progress, silent
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout
from pydsse.tables.names.naming import namer_of
from pydsse.tables.sensor_file import NO_SENSORS, read_sensor_file


def estimate_to_files(
    feeder_or_model: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    *,
    tables: Mapping[str, staging.PathLike] | None = None,
    report: staging.PathLike | None = None,
    geojson: staging.PathLike | None = None,
    crs: str | None = None,
    case: staging.PathLike | None = None,
    at: Time | None = None,
    limits: tuple[float, float] | None = None,
    standard: str | None = None,
    causal: bool = False,
    layout: Layout | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Summary:
    """Estimates chunk by chunk, and writes tables and a report. No file appears until all are complete.

    Parameters
    ----------
    feeder_or_model : Feeder, model or path
        A model or its folder. Or a feeder, an OpenDSS script or a built-in name, for which a model is
        first fitted to these readings.
    readings : path, DataFrame, or a list of them
        The meters' readings. docs/readings.md describes the tables.
    sensors : path or DataFrame, optional
        Each channel's accuracy. By default the model's own, or what is usual for the channel's kind.
    tables : mapping, optional
        From "voltages", "devices", "lines", "controls", "suspects", "steps", "events" or "assets" to a .csv,
        .csv.gz or .parquet file.
    report : path, optional
        An HTML page to write.
    geojson : path, optional
        A file for the assets' table as GeoJSON.
    crs : str, optional
        The system of the script's coordinates, such as "EPSG:2264", if they are not longitude and latitude.
    case : path, optional
        A folder for Master.dss, which plain OpenDSS solves to the estimate at one step.
    at : str or datetime, optional
        That step, such as "2025-06-02 17:30". By default, that of the peak supply.
    limits : (float, float), optional
        The lowest and highest acceptable voltage, per unit: 0.95 and 1.05, or 0.9 and 1.1 under EN 50160.
    standard : "ansi" or "en50160", optional
        Judges each customer by ANSI C84.1 or by EN 50160 as well.
    causal : bool
        No estimate uses a later reading, nor a prior that was fitted to one. Otherwise each uses them all.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    device : str, optional
        Where a network that is given by its folder runs: cpu, cuda or cuda:N. By default CUDA where it works.
    force : bool
        Replace outputs that exist. An input is never replaced.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    dict
        The summary, of plain values. docs/results.md lists its keys.

    Raises
    ------
    InputError
        If an input cannot be used, an output exists or is an input, or the model does not give a table.
    OSError
        If an output cannot be written, as on a full disk.
    """
    tables = tables or {}
    bounds = limits_for(standard, limits)
    master = master_file(case) if case else None
    outputs = [out for out in (*tables.values(), report, geojson, master) if out]
    files.check_outputs(outputs, inputs_of(feeder_or_model, readings, sensors), force)
    if master:
        check_is_a_case(master)
    for table, out in tables.items():
        require_table(table, (*TABLES, *WHOLE_TABLES))
        files.check_format(out)
    if crs and not (crs_name(crs) and geojson):
        raise InputError("--crs names the coordinates of --geojson, which is not given")
    if at is not None and stamp_of(at) and not case:
        raise InputError("--at names the step of --case, which is not given")

    model, given = prepare(feeder_or_model, readings, sensors, layout, device, progress, causal)
    run = Run(given, bounds, standard)
    history = History(run) if report else None
    case_step = CaseStep(given.time, at) if case else None
    with ExitStack() as publishing, ExitStack() as writing:
        partial = {out: publishing.enter_context(staging.staged_file(out, force)) for out in outputs}
        appends = {
            table: writing.enter_context(files.appending(partial[out], out))
            for table, out in tables.items()
            if table in TABLES
        }
        # A quarter of the usual chunk, since the tables are several times its size.
        size = max(64, chunk_steps(model.feeder) // 256 * 64)
        progress("estimating", 0, len(given))
        for estimate in model.chunks(given, size):
            for table, append in appends.items():
                append(TABLES[table](estimate))
            judged = run.add(estimate)
            if history:
                history.add(estimate, judged)
            if case_step:
                case_step.add(estimate)
            progress("estimating", run.done, len(given))

        summary = run.summary(model.kind)
        summary["case"] = case_step.write(partial[master]) if case_step and master else None
        if "events" in tables:
            files.write_whole(whole_table(run.tally, "events"), partial[tables["events"]], tables["events"])
        if "assets" in tables or geojson:
            assets = whole_table(run.tally, "assets", _meter_names(model.feeder, sensors, layout))
        if "assets" in tables:
            files.write_whole(assets, partial[tables["assets"]], tables["assets"])
        if geojson:
            partial[geojson].write_text(feature_collection(assets, run.tally.feeder, crs), encoding="utf-8")
        if history and report:
            from pydsse.outputs.reports import estimates

            page = estimates.page(history, summary, _meter_names(model.feeder, sensors, layout))
            partial[report].write_text(page, encoding="utf-8")
    return summary


def _meter_names(feeder: Feeder, sensors: Source | None, layout: Layout | None) -> dict[str, str]:
    """The users' own, by channel or by place."""
    layout, names = layout or DEFAULT_LAYOUT, defaultdict(list)
    with warnings.catch_warnings(
        action="ignore", category=PydsseWarning
    ):  # they were given with the readings
        listed = NO_SENSORS if sensors is None else read_sensor_file(sensors, feeder, layout)
    for meter, row in namer_of(feeder, listed, layout, None).meters.items():
        names[row.channel or row.place].append(meter)
    return {place: "; ".join(meters) for place, meters in names.items()}


def inputs_of(
    subject: Subject, readings: Source | Sequence[Source], sensors: Source | None
) -> Iterator[object]:
    """What no output may replace."""
    yield from readings if isinstance(readings, list | tuple) else [readings]
    yield sensors
    if isinstance(subject, Estimator):
        yield subject.path
    elif isinstance(subject, Feeder | str | os.PathLike):
        yield from files_of(subject)
