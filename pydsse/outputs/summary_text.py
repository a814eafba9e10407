"""A summary and scores as the text that the terminal and the reports both show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydsse.outputs.summary import AT_RISK, Summary

_SCORES = {
    "missing": ("missing", ".0%"),
    "noise": ("noise", ".1%"),
    "v_mae": ("V MAE [V]", ".3g"),
    "i_mae": ("I MAE [A]", ".3g"),
    "vmag_mae_pu": ("|V| MAE [pu]", ".2e"),
    "vmag_rmse_pct": ("|V| RMSE [%]", ".3g"),
    "vang_mae_rad": ("angle MAE [rad]", ".2e"),
    "coverage": ("95% holds", ".1%"),
    "failed": ("failed", "d"),
}


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    total: int  # rows, with those that are not listed


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str = ""
    alarming: bool = False


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def when(time: str) -> str:
    return re.sub(r"( \d\d:\d\d):00(?!\.)", r"\1", time)


def scope(summary: Summary) -> str:
    return (
        f"{counted(summary['steps'], 'step')} from {when(summary['start'])} to {when(summary['end'])}; "
        f"{counted(summary['nodes'], 'node')}; {counted(summary['channels'], 'channel')}, "
        f"with {summary['missing']:.1%} of the readings missing; {summary['model']} model"
    )


def facts(summary: Summary) -> list[Fact]:
    found = []
    low, high = summary["limits"]
    statuses = summary["statuses"]
    for side in ("lowest", "highest"):
        if record := summary[side]:
            where = f"at {record['node']}, {when(record['time'])}"
            outside = not low <= record["v_pu"] <= high
            found.append(Fact(f"{side.title()} voltage", f"{record['v_pu']:.4f} pu", where, outside))
    if summary["lowest"]:
        count = summary["nodes_outside"]
        often = f"in {summary['steps_outside']:,} of {counted(summary['steps'], 'step')}" if count else ""
        found.append(Fact(f"Outside {low:g} to {high:g} pu", counted(count, "node"), often, count > 0))
    if record := summary["unbalance"]:
        found.append(
            Fact("Worst unbalance", f"{record['ratio']:.2%}", f"at {record['bus']}, {when(record['time'])}")
        )
    if (count := summary["suspect_readings"]) is None:
        found.append(Fact("Suspect readings", "not checked", "(a network does not test them)"))
    else:
        where = f"({counted(summary['suspect_channels'], 'suspect meter')})" if count else ""
        found.append(Fact("Suspect readings", f"{count:,}", where))
    details = []
    if statuses["failed"]:
        details.append(f"first at {when(summary['failed_times'][0])}")
    if statuses["poor-fit"]:
        details.append(f"{statuses['poor-fit']:,} fit poorly")
    if statuses["no-readings"]:
        details.append(f"{statuses['no-readings']:,} had no readings")
    detail = f"({'; '.join(details)})" if details else ""
    found.append(Fact("Failed snapshots", f"{statuses['failed']:,}", detail, statuses["failed"] > 0))
    if warning := summary.get("model_warning"):
        found.append(Fact("The feeder's model", "looks wrong:", warning, True))
    return found


def findings(summary: Summary) -> list[Table]:
    """The tables that have rows."""

    def chance(probability: float | None) -> str:
        return "unknown" if probability is None else ">99%" if probability > 0.99 else f"{probability:.0%}"

    headings = ("node", "worst [pu]", "at", "steps outside", "probability")
    outside, at_risk = (
        [
            (r["node"], f"{r['v_pu']:.4f}", when(r["time"]), f"{r['steps']:,}", chance(r["probability"]))
            for r in summary[key]
        ]
        for key in ("violations", "at_risk")
    )
    suspects = [
        (r["channel"], f"{r['readings']:,}", f"{r['share']:.2%}", f"{r['sigmas']:,.0f}")
        for r in summary["suspects"]
    ]
    tables = (
        Table("Nodes outside the limits", headings, outside, summary["nodes_outside"]),
        Table(
            f"Inside, but at least {AT_RISK:.0%} likely to have been outside",
            headings,
            at_risk,
            summary["nodes_at_risk"],
        ),
        Table(
            "Suspect meters",
            ("channel", "suspect readings", "share", "worst [sigmas]"),
            suspects,
            summary["suspect_channels"],
        ),
    )
    return [table for table in tables if table.rows]


def model_names(rows: Sequence[dict[str, Any]]) -> dict[tuple[str, str | None], str]:
    """By kind and path: a model's kind, or its folder where the kind does not tell it apart."""
    models = list(dict.fromkeys((row["model"], row["path"]) for row in rows))
    names = {}
    for kind, path in models:
        alike = [Path(other or kind).name for each, other in models if each == kind]
        folder = Path(path or kind).name
        names[kind, path] = kind if len(alike) == 1 else folder if alike.count(folder) == 1 else str(path)
    return names


def scores(rows: Sequence[dict[str, Any]]) -> Table:
    shown = {
        key: style for key, style in _SCORES.items() if key == "missing" or any(row[key] for row in rows)
    }
    names = model_names(rows)
    cells = [
        [
            names[row["model"], row["path"]],
            *("" if row[key] is None else format(row[key], style) for key, (_, style) in shown.items()),
        ]
        for row in rows
    ]
    return Table("Scores", ["model", *(heading for heading, _ in shown.values())], cells, len(cells))
