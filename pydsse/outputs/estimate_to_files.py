"""The whole of `pydsse estimate`: readings in; tables, a report and a summary out."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from pydsse.estimator.interface import Estimator, chunk_steps
from pydsse.grid.feeder import Feeder
from pydsse.models.estimate import Subject, prepare
from pydsse.opendss.loading import files_of
from pydsse.outputs import files
from pydsse.outputs.reports.history import History
from pydsse.outputs.summary import Summary, Tally
from pydsse.outputs.tables import TABLES, require_table
from pydsse.outputs.voltage_limits import Limits
from pydsse.progress import Progress, silent
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout


def estimate_to_files(
    feeder_or_model: Subject,
    readings: Source | Sequence[Source],
    sensors: Source | None = None,
    *,
    tables: Mapping[str, staging.PathLike] | None = None,
    report: staging.PathLike | None = None,
    limits: tuple[float, float] = (Limits.low, Limits.high),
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
        From "voltages", "devices", "lines", "suspects" or "steps" to a .csv, .csv.gz or .parquet file.
    report : path, optional
        An HTML page to write.
    limits : (float, float)
        The lowest and highest acceptable voltage, per unit.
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
    bounds = Limits(*limits)
    inputs = _inputs(feeder_or_model, readings, sensors)
    outputs = list(tables.values())
    if report:
        outputs.append(report)
    files.check_outputs(outputs, inputs, force)
    for table, out in tables.items():
        require_table(table)
        files.check_format(out)

    model, given = prepare(feeder_or_model, readings, sensors, layout, device, progress, causal)
    tally = Tally(given, bounds)
    history = History(tally) if report else None
    with ExitStack() as publishing, ExitStack() as writing:
        page = publishing.enter_context(staging.staged_file(report, force)) if report else None
        appends = {}
        for table, out in tables.items():
            partial = publishing.enter_context(staging.staged_file(out, force))
            appends[table] = writing.enter_context(files.appending(partial, out))
        # A quarter of the usual chunk, since the tables are several times its size.
        size = max(64, chunk_steps(model.feeder) // 256 * 64)
        done = 0
        progress("estimating", done, len(given))
        for estimate in model.chunks(given, size):
            for table, append in appends.items():
                append(TABLES[table](estimate))
            tally.add(estimate)
            if history:
                history.add(estimate)
            done += len(estimate.time)
            progress("estimating", done, len(given))
        summary = tally.summary(model.kind)
        if history and page:
            from pydsse.outputs.reports import estimates

            page.write_text(estimates.page(history, summary), encoding="utf-8")
    return summary


def _inputs(
    subject: Subject, readings: Source | Sequence[Source], sensors: Source | None
) -> Iterator[object]:
    yield from readings if isinstance(readings, list | tuple) else [readings]
    yield sensors
    if isinstance(subject, Estimator):
        yield subject.path
    elif isinstance(subject, Feeder | str | os.PathLike):
        yield from files_of(subject)
