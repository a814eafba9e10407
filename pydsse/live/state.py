"""What a watcher keeps in its output folder to go on from. Each file there is replaced whole."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydsse.errors import InputError
from pydsse.estimator.classical import ClassicalEstimator
from pydsse.estimator.tracking import Filter
from pydsse.grid.feeder import Feeder
from pydsse.live.ledger import Ledger
from pydsse.models.rows import Rows
from pydsse.models.tracker import filter_from, filter_record
from pydsse.storage import manifests, staging
from pydsse.storage.locks import Locked, locked
from pydsse.storage.records import read_record, write_record

FOLDER = ".state"


class State:
    """The rows are saved with every file that is taken. The filter may lag: it catches up from the rows."""

    def __init__(self, out: Path, subject: Feeder | ClassicalEstimator, ledger: Ledger) -> None:
        self.out = out
        self.ledger = ledger
        self._subject = subject
        self.folder = out / FOLDER

    @contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """The new file is written out of readers' sight, and is on the disk before it takes the old one's name."""
        partial = self.folder / "partial"
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
            _sync_folder(target.parent)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise OSError(f"{target} cannot be written: {reason}") from None
        finally:
            partial.unlink(missing_ok=True)

    def write_text(self, target: Path, text: str) -> None:
        with self.replacing(target) as partial:
            partial.write_text(text, encoding="utf-8")

    def rows(self) -> Rows:
        if not (path := self.folder / "rows.safetensors").exists():
            return Rows()
        with manifests.refusing_damage(path):
            return Rows.from_record(read_record(dict, path))

    def save_rows(self, rows: Rows) -> None:
        with self.replacing(self.folder / "rows.safetensors") as partial:
            write_record(rows.as_record(), partial)

    def filter(self) -> Filter:
        fresh = Filter(self._subject)
        if not (path := self.folder / "filter.safetensors").exists():
            return fresh
        with manifests.refusing_damage(path):
            record = read_record(dict, path)
            return filter_from(record["filter"], fresh.feeder.with_controls(record["controls"]), fresh.kind)

    def save_filter(self, tracked: Filter) -> None:
        with self.replacing(self.folder / "filter.safetensors") as partial:
            write_record({"filter": filter_record(tracked), "controls": tracked.feeder.controls}, partial)

    def claim(self) -> None:
        """Refuses a folder whose estimates are of another feeder or model."""
        path = self.folder / "watch.json"
        identity = _identity(self._subject)
        if path.exists() and (self.folder / "rows.safetensors").exists():
            stored = manifests.read_manifest(self.folder, "watch")
            if any(stored.get(key) != value for key, value in identity.items()):
                raise InputError(
                    f"{self.out} holds the estimates of another feeder or model ({stored['feeder']}, {stored['model']}), "
                    "or that has changed since; choose another --out"
                )
        else:
            self.write_text(path, json.dumps({"format": manifests.FORMATS["watch"], **identity, "files": {}}))


def _sync_folder(folder: Path) -> None:
    """So that a power cut keeps the order of the writes. Some systems cannot."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, opened_folder := os.open(folder, os.O_RDONLY))
        os.fsync(opened_folder)


def _identity(subject: Feeder | ClassicalEstimator) -> dict[str, Any]:
    if isinstance(subject, Feeder):
        return {"feeder": subject.name, "fingerprint": subject.fingerprint, "model": "nominal"}
    checksum = subject.manifest.get("files", {}).get("model.safetensors")
    return _identity(subject.feeder) | {"model": subject.kind, "checksum": checksum}


@contextmanager
def opened(out: Path, subject: Feeder | ClassicalEstimator) -> Iterator[State]:
    """Raises InputError if `out` holds something else, or another watcher has it."""
    folder = out / FOLDER
    staging.make_folder(out)
    if any(not each.name.startswith((".", "lost+found")) for each in out.iterdir()) and not folder.is_dir():
        raise InputError(f"{out} holds other files than a watcher's; choose a new or empty folder")
    staging.make_folder(folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / "lock"))
        except Locked:
            raise InputError(
                f"another watcher is writing to {out}; stop it, or choose another --out"
            ) from None
        state = State(out, subject, stack.enter_context(closing(Ledger(folder / "files.sqlite"))))
        state.claim()
        yield state
