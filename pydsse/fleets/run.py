"""The whole of `pydsse fleet`: a manifest in; each feeder's results and a ranked summary out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from pydsse.errors import InputError, PydsseError
from pydsse.fleets.manifest import read_entries
from pydsse.fleets.ranking import ORDERS, Row, ranked, write_findings, write_rows
from pydsse.fleets.work import MARKER, RunOptions
from pydsse.outputs.calibrate import FINDINGS
from pydsse.outputs.files import check_format
from pydsse.outputs.standards import limits_for
from pydsse.outputs.tables import TABLES as BY_STEP
from pydsse.outputs.tables import WHOLE_TABLES, require_table
from pydsse.progress import Progress, silent
from pydsse.storage import staging
from pydsse.storage.locks import Locked, locked
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout

SUMMARY = "summary.csv"
TABLES = ("voltages.parquet",)


def fleet(
    manifest: Source,
    out: staging.PathLike | None = None,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    tables: Sequence[str] = TABLES,
    reports: bool = False,
    calibrate: bool = False,
    rank: str | None = None,
    limits: tuple[float, float] | None = None,
    standard: str | None = None,
    layout: Layout | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> list[Row]:
    """Trains or calibrates many feeders, estimates them, and ranks them by their voltages or their scripts' errors.

    Without `scheduler` this starts processes, so a script must call it under `if __name__ == "__main__":`.

    Parameters
    ----------
    manifest : path or DataFrame
        A row for each feeder: feeder and readings, and optionally name, sensors, history and model.
    out : path, optional
        The results' folder. By default the manifest's name under results/.
    scheduler : str, optional
        The address of a dask scheduler. By default a local cluster is started.
    workers : int, optional
        The local cluster's processes. By default one a core.
    tables : sequence of str
        The files to write for each feeder, such as "lines.csv".
    reports : bool
        Write an HTML page for each feeder.
    calibrate : bool
        Correct each script from its history, or else from its readings, and estimate with the result.
    rank : "voltages" or "findings", optional
        What puts a feeder first. By default the findings if there are any to look for, and else the voltages.
    limits, standard : optional
        By which the voltages are judged, as `estimate_to_files` takes them.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    force : bool
        Also redo the feeders whose inputs have not changed.
    progress : callable
        Called as progress(task, done, total).

    Returns
    -------
    list of dict
        The rows of summary.csv, worst first; docs/fleet.md lists the keys. A feeder that cannot be
        estimated has a row with an `error`, and raises nothing.

    Raises
    ------
    InputError
        If the manifest or an option cannot be used, `out` is taken, or no scheduler answers.
    PydsseError
        If dask is not installed, or the scheduler is lost.
    """
    bounds = limits_for(standard, limits)
    rank = rank or ("findings" if calibrate else "voltages")
    if rank not in ORDERS:
        raise InputError(f"feeders are ranked by {' or '.join(ORDERS)}, not by {rank!r}")
    if rank == "findings" and not calibrate:
        raise InputError("ranking by findings needs --calibrate")
    _check_tables(tables)
    if workers is not None and (scheduler or workers < 1):
        raise InputError("workers is at least 1, and is for the local cluster; a scheduler has its own")
    entries = read_entries(manifest)
    folder = default_out(manifest) if out is None else Path(out)
    if not all(map(find_spec, ("distributed", "cryptography"))):
        raise PydsseError("this needs dask: install pydsse with its extra, as pydsse[fleet]")
    from pydsse.fleets import cluster

    if folder.is_dir() and any(folder.iterdir()) and not (folder / MARKER).is_file():
        raise InputError(f"{folder} holds files that no fleet wrote; choose another --out")
    staging.check_not_input(folder / SUMMARY, [manifest])
    if calibrate:
        staging.check_not_input(folder / FINDINGS, [manifest])
    options = RunOptions(
        folder.resolve(),
        tuple(sorted(tables)),
        reports,
        (bounds.low, bounds.high),
        layout or Layout(),
        force,
        calibrate,
        standard,
    )
    finished = []
    dask = cluster.remote_client(scheduler) if scheduler else cluster.local_client(workers, len(entries))
    with dask as client, _claimed(folder):
        progress("feeders", 0, len(entries))
        for outcome in cluster.outcomes(client, entries, options):
            finished.append(outcome)
            progress("feeders", len(finished), len(entries))
        rows = ranked(finished, rank, calibrate)
        write_rows(rows, folder / SUMMARY)
        if calibrate:
            write_findings(rows, folder / FINDINGS)
    return rows


def default_out(manifest: Source) -> Path:
    """The same for every run of a manifest, so that a rerun finds what is finished."""
    stem = "" if isinstance(manifest, pd.DataFrame) else Path(manifest).stem
    return staging.home_of("result") / (staging.folder_name(stem) or "fleet")


def _check_tables(names: Sequence[str]) -> None:
    tables = [name.split(".")[0] for name in names]
    for name, table in zip(names, tables, strict=True):
        require_table(table, (*BY_STEP, *WHOLE_TABLES))
        check_format(name)
        if tables.count(table) > 1 or Path(name).name != name:
            raise InputError(f"give each table once, as a file name such as {table}.csv")


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    staging.make_folder(folder)
    (folder / MARKER).touch()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / f"{MARKER}.lock"))
        except Locked:
            raise InputError(f"another fleet is writing to {folder}; wait, or choose another --out") from None
        yield
