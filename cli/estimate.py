from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .output import progress_bar, say, show, show_facts, show_json, show_table

if TYPE_CHECKING:
    from pydsse.outputs.summary import Summary
    from pydsse.tables.layout import Layout

_SHOWN_ROWS = 5


@options.reads_tables
def estimate(
    subject: Annotated[
        str, Argument(metavar="MODEL|FEEDER", help="A model's folder, or " + options.FEEDER_HELP)
    ],
    readings: Annotated[
        list[Path], Argument(metavar="READINGS...", help="CSV (also compressed), Parquet or xlsx.")
    ],
    sensors: options.SensorsFile = None,
    out: Annotated[Path | None, Option(help="Write the voltages, as .csv, .csv.gz or .parquet.")] = None,
    devices: Annotated[Path | None, Option(help="Write the devices' powers.")] = None,
    lines: Annotated[
        Path | None, Option(help="Write the lines' and transformers' currents and loading.")
    ] = None,
    suspects: Annotated[Path | None, Option(help="Write the suspect readings.")] = None,
    steps: Annotated[Path | None, Option("--status", help="Write each step's status and fit.")] = None,
    events: Annotated[
        Path | None, Option(help="Write the outages and the switching that were found.")
    ] = None,
    controls: Annotated[Path | None, Option(help="Write every tap and status at each step.")] = None,
    assets: Annotated[
        Path | None, Option(help="Write a row for each customer, transformer and line.")
    ] = None,
    geojson: Annotated[Path | None, Option(help="Write the same for a GIS.")] = None,
    crs: Annotated[
        str | None, Option(metavar="CODE", help="The system of projected coordinates, such as EPSG:2264.")
    ] = None,
    case: Annotated[
        Path | None, Option(metavar="DIR", help="Write DIR/Master.dss, an OpenDSS case of one step.")
    ] = None,
    at: Annotated[
        str | None,
        Option(metavar="TIME", help="That step, such as '2025-06-02 17:30'. By default, the peak."),
    ] = None,
    report: options.Report = None,
    limits: options.Limits = None,
    standard: options.Standard = None,
    causal: Annotated[bool, Option("--causal", help="Use no later reading, as in live operation.")] = False,
    json: Annotated[bool, Option("--json", help="Print the summary as JSON, and nothing else.")] = False,
    force: options.Force = False,
    device: options.Device = None,
    *,
    layout: "Layout",
) -> None:
    """Estimate the voltages from meter readings."""
    bounds = None if limits is None else options.limits_of(limits)
    from pydsse.outputs.estimate_to_files import estimate_to_files

    wanted = {
        "voltages": out,
        "devices": devices,
        "lines": lines,
        "controls": controls,
        "suspects": suspects,
        "steps": steps,
        "events": events,
        "assets": assets,
    }
    tables = {table: path for table, path in wanted.items() if path}
    with progress_bar() as progress:
        summary = estimate_to_files(
            subject,
            readings,
            sensors,
            tables=tables,
            report=report,
            geojson=geojson,
            crs=crs,
            case=case,
            at=at,
            limits=bounds,
            standard=standard and standard.lower(),
            causal=causal,
            layout=layout,
            device=device,
            force=force,
            progress=progress,
        )
    if json:
        show_json(summary)
    else:
        show_summary(summary)
    written = [str(path) for path in (*tables.values(), geojson, report) if path]
    if case:
        written.append(f"{case / 'Master.dss'} (the step at {summary['case']['time']})")
    if written:
        say(f"Wrote {', '.join(written)}.")


def show_summary(summary: "Summary") -> None:
    from pydsse.outputs import summary_tables, summary_text

    show(f"{summary['feeder']}: {summary_text.scope(summary)}\n")
    show_facts(summary_text.facts(summary))
    for table in summary_tables.findings(summary):
        cut = f" (the first {_SHOWN_ROWS} of {table.total:,})" if table.total > _SHOWN_ROWS else ""
        show(f"\n{table.title}{cut}")
        show_table(table.headings, table.rows[:_SHOWN_ROWS])
