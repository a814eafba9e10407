"""The whole of `pydsse fleet`: a manifest in; each feeder's results and a ranked summary out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from pydsse.errors import InputError, PydsseError
from pydsse.fleets.manifest import read_entries
from pydsse.fleets.ranking import Row, ranked, write_rows
from pydsse.fleets.work import MARKER, Job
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
    """Returns the summary's rows. A feeder that cannot be estimated has a row with an `error`, and raises nothing.

    Without `scheduler` this starts processes, so a script must call it under `if __name__ == "__main__":`.
    """
    bounds = Limits(*limits)
    _check_tables(tables)
    if workers is not None and (scheduler or workers < 1):
        raise InputError("workers is at least 1, and is for the local cluster; a scheduler has its own")
    entries, folder = read_entries(manifest), default_out(manifest) if out is None else Path(out)
    if not all(map(find_spec, ("distributed", "cryptography"))):
        raise PydsseError("this needs dask: install pydsse with its extra, as pydsse[fleet]")
    from pydsse.fleets import cluster

    if folder.is_dir() and any(folder.iterdir()) and not (folder / MARKER).is_file():
        raise InputError(f"{folder} holds files that no fleet wrote; choose another --out")
    staging.check_not_input(folder / SUMMARY, [manifest])
    job = Job(
        folder.resolve(), tuple(sorted(tables)), reports, (bounds.low, bounds.high), layout or Layout(), force
    )
    finished = []
    dask = cluster.remote_client(scheduler) if scheduler else cluster.local_client(workers, len(entries))
    with dask as client, _claimed(folder):
        progress("feeders", 0, len(entries))
        for outcome in cluster.outcomes(client, entries, job):
            finished.append(outcome)
            progress("feeders", len(finished), len(entries))
        write_rows(rows := ranked(finished), folder / SUMMARY)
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
