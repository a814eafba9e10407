"""The fleet's summary: a row for each feeder, the worst first."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from pydsse.calibration.finding import COLUMNS
from pydsse.fleets.manifest import Entry
from pydsse.fleets.work import Outcome
from pydsse.outputs.files import as_text
from pydsse.storage import staging

Row = dict[str, Any]  # plain values; docs/fleet.md lists the keys
_KINDS = "phase transformer impedance capacitor tap switch meter generation under-recording".split()
_COUNTS = ("nodes_outside", "steps_outside", "nodes_at_risk")
_SCOPE = ("model", "nodes", "steps", "start", "end", "missing", "suspect_channels")


def _by_voltages(outcome: Outcome) -> tuple[float, ...] | None:
    if not (summary := outcome.summary) or not summary["lowest"]:
        return None
    low, high = summary["limits"]
    margin = min(summary["lowest"]["v_pu"] - low, high - summary["highest"]["v_pu"])
    return -summary["nodes_outside"], -summary["steps_outside"], margin


def _by_findings(outcome: Outcome) -> tuple[float, ...] | None:
    if not (found := outcome.calibration):
        return None
    return -found["customers_affected"], -sum(found["found"].values()), -(found["rms_before_pu"] or 0)


ORDERS = {
    "voltages": _by_voltages,
    "findings": _by_findings,
}  # the worst has the least key, and None has no rank


def ranked(outcomes: Iterable[tuple[Entry, Outcome]], order: str, with_findings: bool) -> list[Row]:
    keyed = [(ORDERS[order](outcome), entry, outcome) for entry, outcome in outcomes]
    keyed.sort(key=lambda each: (each[0] is None, each[0] or (), each[1].name))
    return [
        _row(rank if key else None, entry, outcome, _findings(entry, outcome) if with_findings else {})
        for rank, (key, entry, outcome) in enumerate(keyed, 1)
    ]


def _findings(entry: Entry, outcome: Outcome) -> Row:
    found = outcome.calibration
    return {
        "customers_misconnected": found and found["customers_affected"],
        "findings": found and sum(found["found"].values()),
        "corrections": found and sum(found["applied"].values()),
        **{f"found_{kind.replace('-', '_')}": found and found["found"].get(kind, 0) for kind in _KINDS},
        **{key: found and found[key] for key in ("rms_before_pu", "rms_after_pu")},
        "calibrated": found and f"models/{entry.folder}",
    }


def _row(rank: int | None, entry: Entry, outcome: Outcome, findings: Row) -> Row:
    summary = outcome.summary or {}
    return {
        "rank": rank,
        "name": entry.name,
        "status": outcome.status,
        **findings,
        **{key: summary.get(key) for key in _COUNTS},
        **{
            f"{extreme}_{key}": (summary.get(extreme) or {}).get(key)
            for extreme in ("lowest", "highest")
            for key in ("v_pu", "node")
        },
        **{key: summary.get(key) for key in _SCOPE},
        "failed_steps": summary["statuses"]["failed"] if summary else None,
        "results": f"feeders/{entry.folder}" if summary else None,
        "notes": "; ".join(outcome.notes) or None,
        "error": outcome.error,
    }


def write_findings(rows: list[Row], path: Path) -> None:
    """Those of all calibrated feeders, in the order of the rows."""
    tables = [
        pd.read_csv(path.parent / row["calibrated"] / path.name, dtype=str, keep_default_na=False).assign(
            name=as_text(row["name"])
        )
        for row in rows
        if row["calibrated"]
    ]
    table = pd.concat(tables) if tables else pd.DataFrame()
    with staging.staged_file(path, force=True) as partial:
        table.reindex(columns=["name", *COLUMNS]).to_csv(partial, index=False, lineterminator="\n")


def write_rows(rows: list[Row], path: Path) -> None:
    with (
        staging.staged_file(path, force=True) as partial,
        partial.open("w", newline="", encoding="utf-8") as file,
    ):
        cells = ([as_text(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows)
        csv.writer(file).writerows([list(rows[0]), *cells])
