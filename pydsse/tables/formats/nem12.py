"""Australia's NEM12 files of interval readings, through nemreader."""

import logging
import re
from pathlib import Path

import pandas as pd

from pydsse.errors import InputError
from pydsse.tables.findings import Findings
from pydsse.tables.formats.delimited import open_text
from pydsse.tables.formats.sheets import Sheet, from_frame

_MARKET_TIME = "Etc/GMT-10"  # ten hours ahead of UTC, in every state and season
# By the first letter of a data stream's suffix. The market's "export" is the grid's, so E is what a customer takes.
_DIRECTIONS = {"E": "delivered", "B": "received", "Q": "delivered", "K": "received", "N": "net", "V": ""}
_QUALITIES = {
    "A": "actual",
    "E": "estimated",
    "S": "substituted",
    "F": "substituted",
    "N": "missing",
    "V": "",
}


class _Errors(logging.Handler):
    """nemreader skips a day that is cut short, and only logs that."""

    def __init__(self, path: Path, findings: Findings) -> None:
        super().__init__(logging.ERROR)
        self._path = path
        self._findings = findings

    def emit(self, record: logging.LogRecord) -> None:
        # Its count of rows leaves out the header, so the day that it names has to do.
        place = re.sub(r"^Skipping | on row \d+", "", record.getMessage())
        self._findings.refuse(f"{self._path} is damaged", [place[:200]])


def is_nem12(lines: list[str]) -> bool:
    return bool(re.match(r'\s*("?100"?,"?nem1[23]|200,.*\s+300,\d{8},)', "".join(lines[:4]), re.IGNORECASE))


def from_nem12(path: Path, encoding: str, findings: Findings) -> Sheet:
    """A row for each reading. A connection point's elements, such as E1 and E2, are numbered in its quantity."""
    from nemreader import NEMFile

    log = logging.getLogger("nemreader")
    errors = _Errors(path, findings)
    log.addHandler(errors)
    try:
        with open_text(path, encoding) as file:
            parser = NEMFile(path)
            points = parser.parse_nem_file(file).readings
    finally:
        log.removeHandler(errors)
    if parser.header.version_header != "NEM12":
        raise InputError(
            f"{path} is a NEM13 file of meter reads months apart; pydsse needs NEM12's intervals"
        )
    frames = []
    for point, streams in points.items():
        for suffix, readings in streams.items():
            direction = _DIRECTIONS.get(suffix[:1].upper())
            if direction is None:
                findings.count(f"{path}: data streams of other kinds are left out", suffix)
                continue
            columns = {
                "nmi": point,
                "start": [reading.t_start for reading in readings],
                "end": [reading.t_end for reading in readings],
                "quantity": [f"{reading.uom} {direction} element {suffix[1:]}" for reading in readings],
                "value": pd.array([reading.read_value for reading in readings], float),
                "quality": [_QUALITIES.get(reading.quality_method[:1].upper()) for reading in readings],
            }
            frames.append(frame := pd.DataFrame(columns))
            # nemreader takes a surplus reading for the quality, and a damaged one for a blank.
            for day in sorted({start.date() for start in frame["start"][frame["quality"].isna()]}):
                problem = f"{path} has days with more readings than their interval allows, or with no quality"
                findings.refuse(problem, [f"{point} {suffix} {day:%Y%m%d}"])
            findings.count(
                f"{path}: readings that are no numbers are gaps", point, frame["value"].isna().sum()
            )
    if not any(map(len, frames)):
        raise InputError(f"{path} has no rows of readings")
    table = pd.concat(filter(len, frames), ignore_index=True)
    for name in ("start", "end"):
        table[name] = table[name].dt.tz_localize(_MARKET_TIME)
    return from_frame(table)
