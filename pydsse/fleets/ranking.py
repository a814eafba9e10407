"""The fleet's summary: a row for each feeder, the worst voltages first."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydsse.fleets.manifest import Entry
from pydsse.fleets.work import Outcome
from pydsse.outputs.files import as_text
from pydsse.storage import staging

Row = dict[str, Any]  # plain values; docs/fleet.md lists the keys
_COUNTS = ("nodes_outside", "steps_outside", "nodes_at_risk")
_SCOPE = ("model", "nodes", "steps", "start", "end", "missing", "suspect_channels")


def ranked(outcomes: Iterable[tuple[Entry, Outcome]]) -> list[Row]:
    def badness(pair: tuple[Entry, Outcome]) -> tuple[bool, int, int, float, str]:
        name = pair[0].name
        summary = pair[1].summary
        if not summary or not summary["lowest"]:
            return True, 0, 0, 0, name
        low, high = summary["limits"]
        margin = min(summary["lowest"]["v_pu"] - low, high - summary["highest"]["v_pu"])
        return False, -summary["nodes_outside"], -summary["steps_outside"], margin, name

    return [_row(rank, *pair) for rank, pair in enumerate(sorted(outcomes, key=badness), 1)]


def _row(rank: int, entry: Entry, outcome: Outcome) -> Row:
    summary = outcome.summary or {}
    return {
        "rank": rank if summary.get("lowest") else None,
        "name": entry.name,
        "status": outcome.status,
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


def write_rows(rows: list[Row], path: Path) -> None:
    with (
        staging.staged_file(path, force=True) as partial,
        partial.open("w", newline="", encoding="utf-8") as file,
    ):
        cells = ([as_text(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows)
        csv.writer(file).writerows([list(rows[0]), *cells])
