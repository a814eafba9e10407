"""The whole of `pydsse watch`."""

import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pandas as pd

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.live import state
from pydsse.live.estimation import Estimation
from pydsse.live.inbox import TICK_SECONDS, Inbox, changes
from pydsse.live.notices import Notice, Notify, warn
from pydsse.live.publishing import Publisher
from pydsse.live.watcher import Watcher
from pydsse.models.estimate import Subject
from pydsse.models.tracker import trackable
from pydsse.opendss.loading import files_of
from pydsse.outputs.standards import limits_for
from pydsse.outputs.summary import Summary
from pydsse.outputs.tables import require_table
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout, microseconds
from pydsse.tables.names.naming import Namer, namer_of
from pydsse.tables.sensor_file import NO_SENSORS, read_sensor_file

RETRY_SECONDS = 5.0  # after a failure to write


def watch(
    feeder_or_model: Subject,
    folder: staging.PathLike,
    out: staging.PathLike,
    sensors: Source | None = None,
    *,
    tables: Sequence[str] = (),
    limits: tuple[float, float] | None = None,
    standard: str | None = None,
    window: str = "7d",
    patience: float = 60.0,
    once: bool = False,
    layout: Layout | None = None,
    stop: threading.Event | None = None,
    notify: Notify = warn,
) -> Summary:
    """Estimates from the files in a folder as they appear, until it is stopped. docs/watch.md describes it.

    Parameters
    ----------
    feeder_or_model : Feeder, model or path
        As for `estimate`, but not a network.
    folder : path
        Where the readings arrive, also in its subfolders. Nothing in it is changed.
    out : path
        The folder of the tables, the summary and the report. If a watcher has written it, this one goes on from there.
    sensors : path or DataFrame, optional
        As for `estimate`. It is read once.
    tables : list of str
        Tables to keep beside the usual ones, such as "devices" and "lines".
    limits, standard : optional
        By which the summary judges the voltages, as `estimate_to_files` takes them.
    window : str
        The latest stretch of time that the summary and the report cover.
    patience : float
        The seconds for which a file that seems half-written must stay unchanged, to count as finished.
    once : bool
        Return when the files that are there now have been dealt with.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    stop : threading.Event, optional
        Makes it return, after the files in hand.
    notify : callable
        Called with each Notice, which has a `kind`, a `text` and perhaps a `file`. By default, skipped files,
        notes and errors are warnings.

    Returns
    -------
    dict
        The latest summary, as in summary.json.

    Raises
    ------
    InputError
        If the feeder, the model, the sensors file or an option cannot be used, or if `out` holds something else or
        has another watcher. A file that cannot be used is only skipped.
    OSError
        If `out` cannot be written at the start, or with `once`. Otherwise it is tried again until it can.
    """
    folder, out = Path(folder).expanduser(), Path(out).expanduser()
    bounds = limits_for(standard, limits)
    tables = [tables] if isinstance(tables, str) else tables
    for table in tables:
        require_table(table)
    if not (span := pd.Timedelta(microseconds(window), "us")):
        raise InputError(f"the window is a stretch of time, such as 24h or 7d, not {window!r}")
    if not patience >= 0:
        raise InputError(f"the patience is a number of seconds, not {patience}")
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder} to watch")
    if folder.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out} is or holds the watched folder; choose another --out")

    subject = trackable(feeder_or_model, "watch")
    feeder, known = (subject, None) if isinstance(subject, Feeder) else (subject.feeder, subject.sensors)
    layout = layout or DEFAULT_LAYOUT
    listed = NO_SENSORS if sensors is None else read_sensor_file(sensors, feeder, layout)

    def namer_for(widened: Feeder) -> Namer:
        return namer_of(widened, listed, layout, known, expects_more=True)

    namer_for(feeder)  # which refuses a meter that the layout puts on no place
    own = [out, *files_of(subject if isinstance(subject, Feeder) else subject.path or feeder)]
    own += [Path(sensors).expanduser()] if isinstance(sensors, str | Path) else []
    with state.opened(out, subject) as kept:
        kept.ledger.forget_skipped()  # the options may have been put right
        inbox = Inbox(folder, {path.resolve() for path in own}, kept.ledger, patience)
        publisher = Publisher(kept, tables, bounds, standard)
        watcher = Watcher(inbox, kept.ledger, Estimation(kept, publisher, namer_for, span), publisher, notify)
        notify(Notice("started", f"watching {folder}, and writing to {out}"))
        if once:
            _work_off(inbox, watcher, stop or threading.Event())
        else:
            _keep_watching(inbox, watcher, stop or threading.Event(), notify)
        return publisher.summary


def _work_off(inbox: Inbox, watcher: Watcher, stop: threading.Event) -> None:
    inbox.look()
    if inbox.problem:
        raise OSError(inbox.problem)
    names = set(inbox.arrivals)
    while not stop.is_set():
        has_worked = watcher.work()
        inbox.look(only_known=True)
        names &= {name for name, each in inbox.arrivals.items() if each.waits < 2}  # or it may grow for ever
        if not names:
            return
        if not has_worked:
            stop.wait(TICK_SECONDS)


def _keep_watching(inbox: Inbox, watcher: Watcher, stop: threading.Event, notify: Notify) -> None:
    told = ""
    touched: set[str] = set()
    with closing(changes(inbox.folder)) as events:
        while not stop.is_set():
            try:
                inbox.look(touched)
                watcher.work()
                problem = inbox.problem
            except OSError as error:
                problem = str(error)
            if problem != told:
                notify(
                    Notice("error", f"{problem}; it is tried again")
                    if problem
                    else Notice("note", "all is well again")
                )
                told = problem
            if problem and not inbox.problem:
                stop.wait(RETRY_SECONDS)
            touched = next(events)
