"""Which files have been dealt with. It is on disk, since a folder may gather them by the million."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydsse.errors import InputError

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, version TEXT, digest TEXT, problem TEXT);
    CREATE INDEX IF NOT EXISTS by_digest ON files (digest);
    CREATE INDEX IF NOT EXISTS skipped ON files (name) WHERE problem IS NOT NULL;
"""


class Ledger:
    """A file has the `version` that was last read, and the digest of what was taken or else its problem.

    Names are relative to the watched folder. A failure to write is an OSError, as for any other file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._as_file_errors():
            self._database = sqlite3.connect(path)
            self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def has(self, name: str, version: str) -> bool:
        return bool(
            self._rows("SELECT 1 FROM files WHERE name = ? AND version = ?", os.fsencode(name), version)
        )

    def names_with(self, digest: str) -> list[str]:
        return [
            os.fsdecode(name) for (name,) in self._rows("SELECT name FROM files WHERE digest = ?", digest)
        ]

    def skipped(self, most: int) -> tuple[int, dict[str, str]]:
        """How many there are, and the problems of the latest."""
        ((count,),) = self._rows("SELECT count(*) FROM files WHERE problem IS NOT NULL")
        latest = "SELECT name, problem FROM files WHERE problem IS NOT NULL ORDER BY rowid DESC LIMIT ?"
        return count, {os.fsdecode(name): problem for name, problem in self._rows(latest, most)}

    def enter(self, entries: list[tuple[str, str, str | None, str | None]]) -> None:
        """Each is a name, a version, a digest and a problem."""
        rows = [(os.fsencode(name), *rest) for name, *rest in entries]
        with self._as_file_errors(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", rows)

    def forget_skipped(self) -> None:
        with self._as_file_errors(), self._database:
            self._database.execute("DELETE FROM files WHERE problem IS NOT NULL")

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        with self._as_file_errors(), self._database:
            names = self._database.execute("SELECT name FROM files")
            gone = [row for row in names if is_gone(os.fsdecode(row[0]))]
            self._database.executemany("DELETE FROM files WHERE name = ?", gone)

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._as_file_errors():
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _as_file_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise OSError(f"{self._path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._path} is damaged ({error}); delete it, and the files are read again"
            ) from None
