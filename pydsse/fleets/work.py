"""What a worker does for one feeder. Doing it twice, or after a killed attempt, gives the same files."""

import glob
import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from pydsse.errors import InputError, PydsseError, PydsseWarning
from pydsse.fleets.manifest import Entry
from pydsse.models.store import load_model
from pydsse.models.train import train
from pydsse.opendss import builtin
from pydsse.opendss.loading import files_of
from pydsse.outputs.calibrate import FINDINGS, calibrate
from pydsse.outputs.estimate_to_files import estimate_to_files
from pydsse.outputs.summary import Summary
from pydsse.storage import manifests, staging
from pydsse.tables.cells import existing_file
from pydsse.tables.layout import Layout

# A file in the output folder. Only the client writes it, so a worker that sees it shares the folder.
MARKER = ".fleet"
_ONE_AT_A_TIME = threading.Lock()  # warnings are caught for a whole process


@dataclass(frozen=True)
class RunOptions:
    """What the feeders have in common."""

    out: Path
    tables: tuple[str, ...]
    reports: bool
    limits: tuple[float, float]
    layout: Layout
    force: bool
    calibrate: bool
    standard: str | None


@dataclass(frozen=True)
class Outcome:
    status: str  # estimated, unchanged, refused (bad input) or failed
    summary: Summary | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None
    calibration: Summary | None = None  # what calibrate found, in counts

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        text = str(error) if isinstance(error, PydsseError | OSError) else f"{type(error).__name__}: {error}"
        return cls("refused" if isinstance(error, InputError) else "failed", error=" ".join(text.split()))


def work(entry: Entry, options: RunOptions) -> Outcome:
    with _ONE_AT_A_TIME:
        try:
            return _estimated(entry, options)
        except Exception as error:
            return Outcome.of(error)


def _estimated(entry: Entry, options: RunOptions) -> Outcome:
    if not (options.out / MARKER).is_file():
        raise PydsseError(f"a worker cannot see {options.out}; every machine must have it at that path")
    if not entry.feeder or not entry.readings:
        raise InputError(f"its row gives no {'readings' if entry.feeder else 'feeder'}")
    if options.calibrate and entry.model.lower() == "wls":
        raise InputError("a calibrated model is bayes; this row gives wls")
    if entry.model and not (entry.history and entry.model.lower() in ("wls", "bayes")):
        raise InputError(f"the model is wls or bayes, and needs a history; this row gives {entry.model!r}")
    subject: str | Path = entry.feeder
    if entry.feeder.lower() not in builtin.NAMES:
        subject = _path(entry.home, entry.feeder)
    readings = _files(entry.home, entry.readings, "readings")
    history = _files(entry.home, entry.history, "history") if entry.history else []
    sensors = existing_file(_path(entry.home, entry.sensors), "sensors") if entry.sensors else None
    kind = entry.model.lower() or "bayes"

    # These are taken before the files are used, so one that changes meanwhile is redone by the next run.
    for_model = _digest(
        [
            metadata.version("pydsse"),
            Path(subject).name.lower(),
            kind,
            asdict(options.layout),
            options.calibrate,
        ],
        files_of(subject),
        [sensors] if sensors else [],
        history or (readings if options.calibrate else []),
    )
    for_results = _digest(
        [for_model, options.tables, options.reports, options.limits, options.standard], readings
    )
    folder = options.out / "feeders" / entry.folder
    model = options.out / "models" / entry.folder
    earlier = None if options.force else _finished(folder, for_results)
    if earlier and (not earlier.calibration or (model / FINDINGS).is_file()):
        return earlier

    arguments: dict[str, Any] = {
        "feeder": subject,
        "readings": history or readings,
        "sensors": sensors,
        "layout": options.layout,
    }
    notes: tuple[str, ...] = ()
    calibration = None
    with staging.staged_folder("result", folder, entry.folder, force=True) as staged:
        if options.calibrate:
            try:
                notes, calibration = _made(model, partial(_calibrate, **arguments), for_model, options.force)
                subject = model
            except InputError as error:  # as for too few voltage meters. A bad file stops the estimate too
                notes = (f"not calibrated: {Outcome.of(error).error}",)
        if history and not calibration:
            more, _ = _made(
                model, partial(_train, model=kind, **arguments), f"{for_model} plain", options.force
            )
            subject = model
            notes += more
        with warnings.catch_warnings(record=True, action="always") as caught:
            summary = estimate_to_files(
                subject,
                readings,
                sensors,
                tables={name.split(".")[0]: staged.path / name for name in options.tables},
                report=staged.path / "report.html" if options.reports else None,
                limits=options.limits,
                standard=options.standard,
                layout=options.layout,
            )
        notes = tuple(dict.fromkeys(notes + _notes(caught)))
        facts = {"inputs": for_results, "notes": notes, "summary": summary, "calibration": calibration}
        manifests.write_manifest(staged.path, "result", facts, {})
    return Outcome("estimated", summary, notes, calibration=calibration)


def _finished(folder: Path, inputs: str) -> Outcome | None:
    with suppress(InputError, KeyError):
        manifest = manifests.read_manifest(folder, "result")
        if manifest["inputs"] == inputs:
            for name in manifest["files"]:
                manifests.verified(folder, manifest, name)
            return Outcome(
                "unchanged", manifest["summary"], tuple(manifest["notes"]), None, manifest["calibration"]
            )
    return None


def _made(
    folder: Path, make: Callable[[Path], Summary | None], inputs: str, force: bool
) -> tuple[tuple[str, ...], Summary | None]:
    """Makes a model unless that in `folder` has these inputs already. Returns the notes, and what `make` did."""
    stamp = folder / ".inputs"
    with suppress(OSError, ValueError):
        earlier, notes, made = json.loads(stamp.read_text(encoding="utf-8"))
        if earlier == inputs and not force and (made is None or (folder / FINDINGS).is_file()):
            load_model(folder)
            return tuple(notes), made
    with warnings.catch_warnings(record=True, action="always") as caught:
        made = make(folder)
    stamp.write_text(json.dumps([inputs, _notes(caught), made]), encoding="utf-8")
    return _notes(caught), made


def _train(folder: Path, **arguments: Any) -> None:
    train(out=folder, force=True, **arguments)


def _calibrate(folder: Path, **arguments: Any) -> Summary:
    summary = calibrate(out=folder, force=True, **arguments).summary()
    return {
        key: summary[key]
        for key in ("found", "applied", "customers_affected", "rms_before_pu", "rms_after_pu")
    }


def _notes(caught: list[warnings.WarningMessage]) -> tuple[str, ...]:
    return tuple(str(each.message) for each in caught if each.category is PydsseWarning)


def _path(home: Path, written: str) -> Path:
    return home / Path(written.replace("\\", "/")).expanduser()


def _files(home: Path, written: str, what: str) -> list[Path]:
    """One file, or those that a pattern matches."""
    path = _path(home, written)
    pattern = str(_path(Path(), written))
    matches = [] if path.exists() else sorted(glob.glob(pattern, root_dir=home))  # noqa: PTH207
    return [existing_file(home / each, what) for each in matches or [pattern]]


def _digest(facts: object, *groups: Iterable[Path]) -> str:
    """Of the files' names and contents, but not of their folders or times."""

    def described(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return path.name, hashlib.file_digest(file, "sha256").hexdigest()

    files = [list(map(described, group)) for group in groups]
    return hashlib.sha256(json.dumps([facts, files], sort_keys=True).encode()).hexdigest()
