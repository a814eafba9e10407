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
    layout: Layout | None = None,
    device: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Summary:
    """`tables` maps voltages, devices, lines, suspects or steps to a CSV or Parquet file.

    Estimates are written chunk by chunk, and no file appears until all are complete.
    """
    tables, bounds = tables or {}, Limits(*limits)
    inputs = _inputs(feeder_or_model, readings, sensors)
    files.check_outputs([*tables.values(), *([report] if report else [])], inputs, force)
    for table, out in tables.items():
        require_table(table)
        files.check_format(out)

    model, given = prepare(feeder_or_model, readings, sensors, layout, device, progress)
    tally = Tally(given, bounds)
    history = History(tally) if report else None
    with ExitStack() as publishing, ExitStack() as writing:
        page = publishing.enter_context(staging.staged_file(report, force)) if report else None
        appends = {
            table: writing.enter_context(
                files.appending(publishing.enter_context(staging.staged_file(out, force)), out)
            )
            for table, out in tables.items()
        }
        size = max(
            64, chunk_steps(model.feeder) // 256 * 64
        )  # a quarter, since the tables are several times its size
        progress("estimating", done := 0, len(given))
        for estimate in model.chunks(given, size):
            for table, append in appends.items():
                append(TABLES[table](estimate))
            tally.add(estimate)
            if history:
                history.add(estimate)
            progress("estimating", done := done + len(estimate.time), len(given))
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
