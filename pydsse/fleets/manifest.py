"""The table that lists a fleet's feeders."""

import difflib
import itertools
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pydsse.errors import InputError, PydsseWarning, some_of
from pydsse.storage import staging
from pydsse.tables.cells import Source, read_cells

COLUMNS = ("name", "feeder", "readings", "sensors", "history", "model")


@dataclass(frozen=True)
class Entry:
    """A row as it was written. A blank cell is empty text, and paths start from `home`."""

    home: Path
    folder: str  # the name of its results' folder
    name: str
    feeder: str
    readings: str
    sensors: str
    history: str
    model: str


def read_entries(manifest: Source) -> list[Entry]:
    """Refuses only what concerns the whole table. A fault in one row is that feeder's."""
    table = read_cells(manifest, "manifest", lambda name: name in COLUMNS)
    if not {"feeder", "readings"} <= table.columns.keys():
        raise InputError(
            f"{table.label} needs the columns feeder and readings, but it has {some_of(table.columns)}"
        )
    unknown = [name for name in table.columns if name not in (*COLUMNS, "index", "note")]
    for name in unknown:
        if meant := difflib.get_close_matches(name, set(COLUMNS) - table.columns.keys(), 1, cutoff=0.7):
            raise InputError(f"{table.label}: the column {name!r} is unknown; is it {meant[0]}?")
    if unknown:
        warnings.warn(
            f"{table.label}: leaving out the column {some_of(unknown)}", PydsseWarning, stacklevel=3
        )

    columns = {name: table.text(name).to_pylist() for name in COLUMNS if name in table.columns}
    rows = [
        dict.fromkeys(COLUMNS, "") | {name: cell for name, cell in zip(columns, cells, strict=True) if cell}
        for cells in zip(*columns.values(), strict=True)
        if any(cells)
    ]
    if not rows:
        raise InputError(f"{table.label} lists no feeders")
    if twice := [name for name, count in Counter(row["name"] for row in rows).items() if name and count > 1]:
        raise InputError(f"{table.label} gives the name {twice[0]} to more than one row")

    home = Path.cwd() if isinstance(manifest, pd.DataFrame) else Path(manifest).expanduser().absolute().parent
    taken: set[str] = set()
    entries = []
    for row in rows:
        folder = _unique(staging.folder_name(row["name"] or _name_of(row["feeder"])) or "feeder", taken)
        entries.append(Entry(home, folder, **row | {"name": row["name"] or folder}))
    return entries


def _name_of(feeder: str) -> str:
    """With the script's folder, since most are named Master.dss."""
    path = Path(feeder.replace("\\", "/"))
    return f"{path.parent.name}-{path.stem}".lower()


def _unique(name: str, taken: set[str]) -> str:
    """Also where the file system ignores letter case."""
    numbered = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    free = next(each for each in numbered if each.casefold() not in taken)
    taken.add(free.casefold())
    return free
