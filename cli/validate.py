from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .output import progress_bar, say, show, show_facts, show_json, show_table

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout


@options.reads_tables
def validate(
    subject: Annotated[
        str, Argument(metavar="MODEL|FEEDER", help="A model's folder, or " + options.FEEDER_HELP)
    ],
    readings: Annotated[
        list[Path], Argument(metavar="READINGS...", help="With voltages at two buses or more.")
    ],
    sensors: options.SensorsFile = None,
    groups: Annotated[int, Option(help="Hide the voltage meters in so many groups, one at a time.")] = 4,
    report: options.Report = None,
    json: Annotated[bool, Option("--json", help="Print the scores as JSON, and nothing else.")] = False,
    force: options.Force = False,
    device: options.Device = None,
    *,
    layout: "Layout",
) -> None:
    """Hide meters, predict them, and show the errors."""
    from pydsse.calibration.validation import validate
    from pydsse.outputs import validation_text
    from pydsse.outputs.estimate_to_files import inputs_of
    from pydsse.outputs.files import check_outputs
    from pydsse.outputs.reports.writing import write_report

    check_outputs([report] if report else [], inputs_of(subject, readings, sensors), force)
    with progress_bar() as progress:
        found = validate(
            subject, readings, sensors, groups=groups, layout=layout, device=device, progress=progress
        )
    if report:
        write_report(found, report, force=force)
        say(f"Wrote {report}.")
    if json:
        show_json(found.as_dict())
        return
    show(f"{found.feeder.name}: {validation_text.scope(found)}\n")
    show_facts(validation_text.facts(found))
    for table in validation_text.tables(found):
        cut = f" ({len(table.rows)} of {table.total:,})" if table.total > len(table.rows) else ""
        show(f"\n{table.title}{cut}")
        show_table(table.headings, table.rows)
