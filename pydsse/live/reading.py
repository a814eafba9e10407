"""Reads as much of a file as has been written."""

import hashlib
import mmap
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydsse.errors import InputError, PydsseWarning
from pydsse.live.inbox import Arrival, version_of
from pydsse.tables.blocks import Block
from pydsse.tables.cells import stem_of
from pydsse.tables.findings import Findings
from pydsse.tables.names.naming import Namer
from pydsse.tables.reader import blocks_of
from pydsse.tables.timing.joining import joined

# These cannot be read until their last byte is there.
_SEALED = (".parquet", ".pq", ".xlsx", ".xlsm", ".xml", ".gz", ".bz2", ".xz", ".zip")


@dataclass
class Contents:
    arrival: Arrival
    digest: str = ""
    blocks: list[Block] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problem: str = ""  # why none of it can be used
    is_finished: bool = False  # its writer seems to be done


@contextmanager
def noting() -> Iterator[list[str]]:
    """Gathers pydsse's warnings in place of showing them. The list is filled when the block ends."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield notes
    notes += [str(each.message) for each in caught if issubclass(each.category, PydsseWarning)]


def known_stem(path: Path, namer: Namer) -> str:
    """What the options call a file: its stem, or failing that what comes before a date or a number in it."""
    stem = stem_of(path, "readings")
    named = {*namer.layout.names, *namer.layout.by_name["encoding"]}
    named.update(meter.partition(":")[0] for meter in namer.meters if ":" in meter)
    shorter = [stem[: found.start()] for found in re.finditer(r"(?<=.)[-_. ]\d|(?<=[a-z])\d{6}", stem)]
    return next((name for name in (stem, *reversed(shorter)) if name in named or namer.knows(name)), stem)


def read(arrival: Arrival, namer: Namer, is_overdue: bool) -> Contents:
    """A last line with no line end may be cut in a number, so it is left out until the file `is_overdue`.

    Raises OSError if the file cannot be opened or copied.
    """
    contents = Contents(arrival)
    stem = known_stem(arrival.path, namer)
    suffixes = arrival.path.name.lower().strip().removeprefix(stem_of(arrival.path, "readings"))
    with tempfile.TemporaryDirectory(prefix="pydsse-") as folder:
        copy = Path(shutil.copyfile(arrival.path, Path(folder, stem + suffixes)))
        with copy.open("rb") as file:
            contents.digest = hashlib.file_digest(file, "sha256").hexdigest()
        is_still = version_of(arrival.path.stat()) == arrival.version
        is_sealed = suffixes.endswith(_SEALED)
        has_loose_end = not is_sealed and not (is_overdue and is_still) and _cut_to_whole_lines(copy)
        is_cut_short = False
        try:
            with noting() as notes:
                contents.blocks = _blocks(copy, namer, str(arrival.path))
            contents.notes = [note.replace(str(copy), str(arrival.path)) for note in notes]
        except InputError as error:
            contents.problem = str(error).replace(str(copy), str(arrival.path))
            is_cut_short = is_sealed or _has_no_rows(copy)
    contents.is_finished = is_still and (is_overdue or not (has_loose_end or is_cut_short))
    return contents


def _blocks(path: Path, namer: Namer, label: str) -> list[Block]:
    findings = Findings()
    blocks = blocks_of(path, namer, findings)
    findings.raise_problems()
    blocks = joined([block for block in blocks if len(block.time)], namer.layout.duplicates, findings)
    findings.raise_problems()
    findings.give_notes()
    if not blocks:
        raise InputError("there are no readings")
    return [replace(block, label=label) for block in blocks]


def _cut_to_whole_lines(path: Path) -> bool:
    """Returns whether there was more."""
    if not (size := path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        end += end % 2 == 1 and text[end : end + 1] == b"\0"  # the rest of that character, in UTF-16
    os.truncate(path, end)
    return end < size


def _has_no_rows(path: Path) -> bool:
    with path.open("rb") as file:
        return len(file.read(1 << 24).splitlines()) < 2
