"""What a worker does for one feeder. Doing it twice, or after a killed attempt, gives the same files."""

import glob
import hashlib
import json
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from pydsse.errors import InputError, PydsseError, PydsseWarning
from pydsse.fleets.manifest import Entry
from pydsse.models.store import load_model
from pydsse.models.train import train
from pydsse.opendss import builtin
from pydsse.opendss.loading import files_of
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


@dataclass(frozen=True)
class Outcome:
    status: str  # estimated, unchanged, refused (bad input) or failed
    summary: Summary | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None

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
        [metadata.version("pydsse"), Path(subject).name.lower(), kind, asdict(options.layout)],
        files_of(subject),
        [sensors] if sensors else [],
        history,
    )
    for_results = _digest([for_model, options.tables, options.reports, options.limits], readings)
    folder = options.out / "feeders" / entry.folder
    if not options.force and (earlier := _finished(folder, for_results)):
        return earlier

    notes: tuple[str, ...] = ()
    with staging.staged_folder("result", folder, entry.folder, force=True) as staged:
        if history:
            model = options.out / "models" / entry.folder
            arguments = {"feeder": subject, "readings": history, "sensors": sensors, "layout": options.layout}
            subject = model
            notes = _trained(model, kind, arguments, for_model, options.force)
        with warnings.catch_warnings(record=True, action="always") as caught:
            summary = estimate_to_files(
                subject,
                readings,
                sensors,
                tables={name.split(".")[0]: staged.path / name for name in options.tables},
                report=staged.path / "report.html" if options.reports else None,
                limits=options.limits,
                layout=options.layout,
            )
        notes = tuple(dict.fromkeys(notes + _notes(caught)))
        facts = {"inputs": for_results, "notes": notes, "summary": summary}
        manifests.write_manifest(staged.path, "result", facts, {})
    return Outcome("estimated", summary, notes)


def _finished(folder: Path, inputs: str) -> Outcome | None:
    with suppress(InputError, KeyError):
        manifest = manifests.read_manifest(folder, "result")
        if manifest["inputs"] == inputs:
            for name in manifest["files"]:
                manifests.verified(folder, manifest, name)
            return Outcome("unchanged", manifest["summary"], tuple(manifest["notes"]))
    return None


def _trained(folder: Path, kind: str, arguments: dict[str, Any], inputs: str, force: bool) -> tuple[str, ...]:
    """Trains unless the model in `folder` has these inputs already, and returns the training's notes."""
    stamp = folder / ".inputs"
    with suppress(OSError, ValueError):
        earlier, *notes = json.loads(stamp.read_text(encoding="utf-8"))
        if earlier == inputs and not force:
            load_model(folder)
            return tuple(notes)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(model=kind, out=folder, force=True, **arguments)
    stamp.write_text(json.dumps([inputs, *_notes(caught)]), encoding="utf-8")
    return _notes(caught)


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
