from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .output import progress_bar, say, show, show_facts, show_json, show_table

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout


@options.reads_tables
def calibrate(
    feeder: Annotated[str, Argument(metavar="FEEDER", help=options.FEEDER_HELP)],
    readings: Annotated[
        list[Path], Argument(metavar="READINGS...", help="The meters' history, with kWh and volts.")
    ],
    sensors: options.SensorsFile = None,
    out: options.OutFolder = None,
    report: options.Report = None,
    json: Annotated[
        bool, Option("--json", help="Print the findings and scores as JSON, and nothing else.")
    ] = False,
    force: options.Force = False,
    *,
    layout: "Layout",
) -> None:
    """Correct a feeder's model from its own meters."""
    import pydsse
    from pydsse.outputs import calibration_text
    from pydsse.outputs.estimate_to_files import inputs_of
    from pydsse.outputs.files import check_outputs

    check_outputs([report] if report else [], inputs_of(feeder, readings, sensors), force)
    with progress_bar() as progress:
        result = pydsse.calibrate(
            feeder, readings, sensors, out=out, layout=layout, force=force, progress=progress
        )
    if json:
        show_json(result.summary())
    else:
        show(f"{result.feeder.name}: {calibration_text.scope(result)}\n")
        show_facts(calibration_text.facts(result))
        table = calibration_text.first_findings(result)
        if table.rows:
            show(f"\n{table.title} ({len(table.rows)} of {table.total:,})")
            show_table(table.headings, table.rows, text_columns=4)
    say(f"Wrote {result.path}: Master.dss, corrections.dss, findings.csv and a trained model.")
    if report:
        pydsse.write_report(result, report, force=force)
        say(f"Wrote {report}.")
