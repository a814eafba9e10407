import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from pydsse.errors import PydsseWarning

from . import options
from .output import say, show, show_facts


def inspect(
    feeder: options.Feeder,
    write_sensors: Annotated[Path | None, Option(help="Write a sensors file to start from.")] = None,
    write_readings: Annotated[Path | None, Option(help="Write a template of the readings.")] = None,
    force: options.Force = False,
) -> None:
    """Summarise a feeder, and list what looks wrong in it."""
    from pydsse.opendss.loading import load_feeder
    from pydsse.outputs import inspection, templates

    with warnings.catch_warnings(record=True, action="always", category=PydsseWarning) as caught:
        loaded = load_feeder(feeder)
    if written := [str(path) for path in (write_sensors, write_readings) if path]:
        templates.write_templates(loaded, write_sensors, write_readings, force)
    show(f"{loaded.name}\n")
    show_facts(inspection.describe(loaded))
    concerns = [
        *(str(each.message) for each in caught if each.category is PydsseWarning),
        *inspection.concerns(loaded),
    ]
    show("\nTo check:" if concerns else "\nNothing looks suspicious or unsupported.")
    for concern in concerns:
        show(f"- {concern}")
    if written:
        say(f"Wrote {', '.join(written)}.")
