from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from . import options
from .output import progress_bar, say, show, show_json, show_table

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout

_SHOWN_ROWS = 20
_SHOWN = {"name": "feeder", "nodes_outside": "nodes outside", "steps_outside": "steps outside", "steps": "of"}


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
    limits: options.Limits = "0.95,1.05",
    json: options.Json = False,
    force: Annotated[bool, Option("--force", help="Redo the feeders that have not changed, too.")] = False,
    *,
    layout: "Layout",
) -> None:
    """Train and estimate many feeders, and rank them by voltage violations."""
    bounds = options.limits_of(limits)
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
            limits=bounds,
            layout=layout,
            force=force,
            progress=progress,
        )
    if json:
        show_json(rows)
    else:
        _show_worst([row for row in rows if row["rank"]])
    for row in rows:
        if row["error"]:
            say(f"error: {row['name']}: {row['error']}")
    statuses = Counter(row["status"] for row in rows)
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(statuses.items()))
    noted = sum(bool(row["notes"]) for row in rows)
    notes = f" See its notes on {noted:,} of them." if noted else ""
    say(f"Wrote {out / run.SUMMARY}: {counts}.{notes}")
    if statuses["failed"]:
        raise Exit(1)
    if statuses["refused"]:
        raise Exit(2)


def _show_worst(rows: list[dict[str, Any]]) -> None:
    cells = [
        [*(str(row[key]) for key in _SHOWN), f"{row['lowest_v_pu']:.4f}", f"{row['highest_v_pu']:.4f}"]
        for row in rows[:_SHOWN_ROWS]
    ]
    if cells:
        show_table([*_SHOWN.values(), "lowest pu", "highest pu"], cells)
    if len(rows) > _SHOWN_ROWS:
        show(f"and {len(rows) - _SHOWN_ROWS:,} more")
