"""The whole of `pydsse fleet`: a manifest in; each feeder's results and a ranked summary out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from pydsse.errors import InputError, PydsseError
from pydsse.fleets.manifest import read_entries
from pydsse.fleets.ranking import Row, ranked, write_rows
from pydsse.fleets.work import MARKER, RunOptions
from pydsse.outputs.files import check_format
from pydsse.outputs.tables import require_table
from pydsse.outputs.voltage_limits import Limits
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
    limits: tuple[float, float] = (Limits.low, Limits.high),
    layout: Layout | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> list[Row]:
    """Trains and estimates many feeders, and ranks them by their voltage violations.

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
    limits : (float, float)
        The lowest and highest acceptable voltage, per unit.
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
    bounds = Limits(*limits)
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
    options = RunOptions(
        folder.resolve(), tuple(sorted(tables)), reports, (bounds.low, bounds.high), layout or Layout(), force
    )
    finished = []
    dask = cluster.remote_client(scheduler) if scheduler else cluster.local_client(workers, len(entries))
    with dask as client, _claimed(folder):
        progress("feeders", 0, len(entries))
        for outcome in cluster.outcomes(client, entries, options):
            finished.append(outcome)
            progress("feeders", len(finished), len(entries))
        rows = ranked(finished)
        write_rows(rows, folder / SUMMARY)
    return rows


def default_out(manifest: Source) -> Path:
    """The same for every run of a manifest, so that a rerun finds what is finished."""
    stem = "" if isinstance(manifest, pd.DataFrame) else Path(manifest).stem
    return staging.home_of("result") / (staging.folder_name(stem) or "fleet")


def _check_tables(names: Sequence[str]) -> None:
    tables = [name.split(".")[0] for name in names]
    for name, table in zip(names, tables, strict=True):
        require_table(table)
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
