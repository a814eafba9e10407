"""Locks between processes. The system releases one when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Locked(OSError):
    """Another process, or another thread, holds the lock."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock file `path`, and makes it if need be. It raises Locked, and does not wait."""
    import filelock

    try:
        held = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise Locked(f"{path} is locked") from None
    with held:
        yield
