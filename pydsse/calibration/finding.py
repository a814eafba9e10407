"""One way in which the feeder or its meters differ from the script, and the table of all of them."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pydsse.calibration import beliefs
from pydsse.calibration.history import History
from pydsse.calibration.questions import Key

COLUMNS = ["kind", "element", "model", "found", "probability", "note"]
CANNOT_TELL = "cannot tell"


@dataclass(frozen=True, eq=False)
class Finding:
    kind: str
    element: str
    model: str
    found: str
    probability: float
    note: str
    bus: str
    customers: int
    effect: float  # on their voltages, or on a meter's readings, per unit
    since: pd.Timestamp | None = None
    commands: tuple[str, ...] = ()  # that correct the script
    key: Key | None = None  # of the answer that corrects a meter's readings
    channels: np.ndarray = field(
        default_factory=lambda: np.zeros(0, int)
    )  # of the history, that should gain by it
    withdrawn: bool = False  # it made the validation worse

    @property
    def is_trusted(self) -> bool:
        return self.probability >= beliefs.CONFIDENT and not self.withdrawn

    @property
    def applied(self) -> bool:
        """Whether the folder holds its correction. A clock or a label can only be mended at the readings' source."""
        is_stored = self.key is not None and self.key.topic not in ("clock", "label")
        return self.is_trusted and (bool(self.commands) or is_stored)

    @property
    def full_note(self) -> str:
        if self.withdrawn:
            return f"{self.note} Not applied: it predicted hidden meters worse."
        if (self.commands or self.key) and not self.is_trusted:
            return f"{self.note} Not applied: it is not sure enough."
        return self.note


def ranked(findings: list[Finding]) -> list[Finding]:
    """By the error that each is expected to remove, summed over its customers."""
    return sorted(findings, key=lambda each: -each.probability * each.effect * max(each.customers, 1))


def tabulated(findings: list[Finding]) -> pd.DataFrame:
    rows = [
        (
            *(each.kind, each.element, each.model, each.found, np.floor(1000 * each.probability) / 1000),
            *(each.full_note, each.applied, each.bus, each.customers, each.effect, each.since),
        )
        for each in findings
    ]
    table = pd.DataFrame(rows, columns=[*COLUMNS, "applied", "bus", "customers", "effect", "since"])
    return table.astype({"probability": float, "applied": bool}).assign(since=pd.to_datetime(table["since"]))


def dated(history: History, interval: int) -> tuple[pd.Timestamp | None, str]:
    """When a change came, given the first interval after it, and a sentence that says so. Interval 0 is no change."""
    if not interval:
        return None, ""
    last, first = history.time[interval - 1], history.time[interval]
    if history.number[interval] - history.number[interval - 1] > 1:
        return first, f" It changed between {last:%Y-%m-%d} and {first:%Y-%m-%d}."
    return first, f" It changed at about {first:%Y-%m-%d %H:%M}."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
