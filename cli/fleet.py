from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from . import options
from .output import progress_bar, say, show, show_json, show_table

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout

_SHOWN_ROWS = 20
_OF_VOLTAGES = {  # by key: the heading and the format
    "nodes_outside": ("nodes outside", "d"),
    "steps_outside": ("steps outside", "d"),
    "steps": ("of", "d"),
    "lowest_v_pu": ("lowest pu", ".4f"),
    "highest_v_pu": ("highest pu", ".4f"),
}
_OF_FINDINGS = {
    "customers_misconnected": ("customers misconnected", "d"),
    "findings": ("findings", "d"),
    "corrections": ("corrections", "d"),
    "rms_before_pu": ("error before [pu]", ".5f"),
    "rms_after_pu": ("after", ".5f"),
    "nodes_outside": ("nodes outside", "d"),
}


@options.reads_tables
def fleet(
    manifest: Annotated[
        Path, Argument(help="A table feeder,readings and optionally name,sensors,history,model.")
    ],
    out: Annotated[Path | None, Option(help="By default, the manifest's name under results/.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Your dask scheduler. By default, a local cluster.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Processes in the local cluster. By default, one a core.")
    ] = None,
    table: Annotated[
        list[str] | None,
        Option(
            help="A table for each feeder, such as lines.csv. It can be repeated. By default, voltages.parquet."
        ),
    ] = None,
    reports: Annotated[bool, Option("--reports", help="Write an HTML page for each feeder.")] = False,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Correct each feeder's script from its meters first.")
    ] = False,
    rank: Annotated[
        str | None, Option(metavar="voltages|findings", help="By default, findings with --calibrate.")
    ] = None,
    limits: options.Limits = None,
    standard: options.Standard = None,
    json: options.Json = False,
    force: Annotated[bool, Option("--force", help="Redo the feeders that have not changed, too.")] = False,
    *,
    layout: "Layout",
) -> None:
    """Train or calibrate many feeders, estimate them, and rank them."""
    bounds = None if limits is None else options.limits_of(limits)
    from pydsse.fleets import run

    out = out or run.default_out(manifest)
    with progress_bar() as progress:
        rows = run.fleet(
            manifest,
            out,
            scheduler=scheduler,
            workers=workers,
            tables=table or run.TABLES,
            reports=reports,
            calibrate=calibrate,
            rank=rank,
            limits=bounds,
            standard=standard and standard.lower(),
            layout=layout,
            force=force,
            progress=progress,
        )
    if json:
        show_json(rows)
    else:
        columns = _OF_FINDINGS if calibrate and rank != "voltages" else _OF_VOLTAGES
        _show_worst([row for row in rows if row["rank"]], columns)
    for row in rows:
        if row["error"]:
            say(f"error: {row['name']}: {row['error']}")
        elif calibrate and not row["calibrated"]:
            say(f"note: {row['name']}: {row['notes']}")
    statuses = Counter(row["status"] for row in rows)
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(statuses.items()))
    noted = sum(bool(row["notes"]) for row in rows)
    notes = f" See its notes on {noted:,} of them." if noted else ""
    say(f"Wrote {out / run.SUMMARY}: {counts}.{notes}")
    if statuses["failed"]:
        raise Exit(1)
    if statuses["refused"]:
        raise Exit(2)


def _show_worst(rows: list[dict[str, Any]], columns: dict[str, tuple[str, str]]) -> None:
    cells = [
        [
            row["name"],
            *("" if row[key] is None else format(row[key], style) for key, (_, style) in columns.items()),
        ]
        for row in rows[:_SHOWN_ROWS]
    ]
    if cells:
        show_table(["feeder", *(heading for heading, _ in columns.values())], cells)
    if len(rows) > _SHOWN_ROWS:
        show(f"and {len(rows) - _SHOWN_ROWS:,} more")
