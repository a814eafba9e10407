from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .output import progress_bar, show, show_json, show_table

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout


@options.reads_tables
def place(
    subject: Annotated[
        str, Argument(metavar="MODEL|FEEDER", help="A model's folder, or " + options.FEEDER_HELP)
    ],
    readings: Annotated[
        list[Path] | None,
        Argument(
            metavar="[READINGS...]", help="They show which meters there are, and teach a feeder's loads."
        ),
    ] = None,
    *,
    count: Annotated[int, Option(help="How many meters to add.")],
    sensors: options.SensorsFile = None,
    kinds: Annotated[str, Option(help="The kinds of meter to choose from.")] = "voltage,flow,phasor",
    candidates: Annotated[
        Path | None, Option(help="A table place,kind,cost. By default, each phase of every bus and line.")
    ] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
    layout: "Layout",
) -> None:
    """Say where the next meters should go, and what each would gain."""
    from pydsse.calibration.placement import place

    with progress_bar() as progress:
        rows = place(
            subject,
            readings,
            sensors,
            count=count,
            kinds=kinds,
            candidates=candidates,
            seed=seed,
            layout=layout,
            progress=progress,
        )
    if json:
        show_json(rows)
        return
    before, after = rows[0]["error_before_pu"], rows[-1]["error_pu"]
    show(
        f"The live estimate's mean error is expected to fall from {before:.3%} of the nominal voltage to {after:.3%}.\n"
    )
    cells = [
        [
            str(row["rank"]),
            row["kind"],
            " ".join(row["channels"]),
            f"{row['cost']:,.10g}",
            f"{row['gain_pu']:.4%}",
            f"{row['error_pu']:.4%}",
        ]
        for row in rows
    ]
    show_table(["", "kind", "channels", "cost", "gain", "error left"], cells, text_columns=3)
