"""Finds the files that are new or have changed, and says when each is worth reading."""

import os
import stat
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import watchfiles

from pydsse.live.ledger import Ledger

QUIET_SECONDS = 1.0  # without a change, before a file is read
GROWING_SECONDS = 10.0  # after which a file that is never quiet is read as far as it goes
TICK_SECONDS = 0.25
LISTING_SECONDS = 2.0  # between listings, for what no event tells of, as on a network share
LISTING_SHARE = 0.01  # of the time, at most
_TEMPORARY = (
    *("~", ".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", ".swp", ".bak"),
    *(".lock", ".done", ".ok", ".md5", ".sha256", "thumbs.db", "desktop.ini"),
)


@dataclass(eq=False)
class Arrival:
    """One version of a file that has not been dealt with. Times are time.monotonic's: a share's clock may be wrong."""

    name: str
    path: Path
    version: str
    modified: int
    changed: float  # when this version was first seen
    unread_since: float | None  # None once it has been read, and found unfinished
    wanting: str = ""  # why it seems unfinished
    stamps: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # of its rows, once it has been read
    size: int = 0  # of its rows, in bytes
    is_finished: bool = False  # as it seemed when it was read
    waits: int = 0  # how often it, or an earlier version, was found unfinished

    def wait(self, reason: str) -> None:
        """It is read again when it changes, or is overdue."""
        self.wanting = reason
        self.waits += 1
        self.unread_since = None
        self.stamps = self.stamps[:0]


def version_of(status: os.stat_result) -> str:
    """The time of the last change of status also shows a replacement that keeps the size and the date."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_temporary(name: str) -> bool:
    return name.startswith((".", "~", "#")) or name.lower().endswith(_TEMPORARY)


class Inbox:
    """`excluded` are resolved paths of files and folders that hold no readings."""

    def __init__(self, folder: Path, excluded: set[Path], ledger: Ledger, patience: float) -> None:
        self.folder = folder
        self.arrivals: dict[str, Arrival] = {}
        self.problem = ""  # why the folder cannot be listed
        self._root = folder.resolve()
        self._excluded = {str(path) for path in excluded}
        self._ledger = ledger
        self.patience = patience
        self._next_listing = 0.0

    def look(self, touched: Iterable[str] = (), only_known: bool = False) -> None:
        """At the paths that events have named, and now and then at the whole folder."""
        start = time.monotonic()
        for arrival in list(self.arrivals.values()):
            self._look_at(str(self._root / arrival.name))
        if only_known:
            return
        if start < self._next_listing:
            for path in filter(self._is_wanted, touched):
                self._look_at(path)
            return
        self.problem = ""
        for path in self._files_under(str(self._root)):
            self._look_at(path)
        now = time.monotonic()
        self._next_listing = now + max(LISTING_SECONDS, (now - start) / LISTING_SHARE)

    def ready(self) -> list[Arrival]:
        now = time.monotonic()
        return [each for each in self.arrivals.values() if self._is_ready(each, now)]

    def is_overdue(self, arrival: Arrival) -> bool:
        """Whether it has been left alone for so long that its writer must have finished, or died."""
        return time.monotonic() - arrival.changed >= self.patience

    def remove(self, arrival: Arrival) -> None:
        del self.arrivals[arrival.name]
        arrival.stamps = arrival.stamps[:0]

    def is_gone(self, name: str) -> bool:
        return not os.path.lexists(self._root / name)

    def _is_ready(self, arrival: Arrival, now: float) -> bool:
        if arrival.unread_since is None:
            return self.is_overdue(arrival)
        is_quiet = now - arrival.changed >= min(QUIET_SECONDS, self.patience)
        return is_quiet or now - arrival.unread_since >= GROWING_SECONDS

    def _is_wanted(self, path: str) -> bool:
        if not Path(path).is_relative_to(self._root):
            return False
        is_excluded = any(str(each) in self._excluded for each in (Path(path), *Path(path).parents))
        return not is_excluded and not any(map(_is_temporary, Path(path).relative_to(self._root).parts))

    def _files_under(self, folder: str) -> Iterator[str]:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if _is_temporary(entry.name) or entry.path in self._excluded:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._files_under(entry.path)
                    else:
                        yield entry.path
        except OSError as error:
            self.problem = f"{folder} cannot be listed: {error.strerror}"

    def _look_at(self, path: str) -> None:
        name = path.removeprefix(str(self._root)).lstrip(os.sep)
        version = ""
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (a Path would double the time of a listing)
            version = version_of(status) if stat.S_ISREG(status.st_mode) else ""
        known = self.arrivals.get(name)
        if known and known.version == version:
            return
        if not version or self._ledger.has(name, version):
            self.arrivals.pop(name, None)
            return
        now = time.monotonic()
        unread_since = known.unread_since if known and known.unread_since is not None else now
        arrival = Arrival(name, self.folder / name, version, status.st_mtime_ns, now, unread_since)
        if known:
            arrival.wanting = known.wanting
            arrival.waits = known.waits
        self.arrivals[name] = arrival


def changes(folder: Path) -> Generator[set[str], None, None]:
    """The paths that the system says have changed, at least once a tick. While it cannot say, there are none."""
    while True:
        with suppress(OSError, RuntimeError):  # the folder is gone, or the system has no more watches
            for events in watchfiles.watch(
                folder.resolve(),
                watch_filter=None,
                debounce=int(1000 * TICK_SECONDS),
                rust_timeout=int(1000 * TICK_SECONDS),
                yield_on_timeout=True,
                force_polling=False,
                ignore_permission_denied=True,
            ):
                yield {path for _, path in events}
        time.sleep(LISTING_SECONDS)
        yield set()
