from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from . import options
from .output import progress_bar, say, show_json, show_table


def evaluate(
    models: Annotated[list[Path] | None, Argument(help="By default, every model of the dataset.")] = None,
    data: Annotated[Path | None, Option(help="By default, the first model's dataset, or the newest.")] = None,
    missing: Annotated[str, Option(help="The shares of readings to hide.")] = "0,0.2,0.4",
    gaps: options.Gaps = "reading",
    noise: Annotated[
        str | None, Option(help="Shares of noise on P and Q, in place of the dataset's own.")
    ] = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    json: options.Json = False,
    report: options.Report = None,
    force: options.Force = False,
) -> None:
    """Compare models on a dataset's last 20%."""
    from pydsse.models import evaluate as evaluation
    from pydsse.models.selection import models_and_dataset

    ratios = options.numbers("--missing", missing)
    levels = options.numbers("--noise", noise)
    loaded, dataset = models_and_dataset(models or [], data, device)
    with progress_bar() as progress:
        sweeps: dict[str, Any] = {
            "missing": ratios,
            "gaps": gaps,
            "noise": levels,
            "seed": seed,
            "progress": progress,
        }
        if report:
            from pydsse.outputs.reports.scores import evaluate_with_report

            rows = evaluate_with_report(loaded, dataset, report, force, **sweeps)
            say(f"Wrote {report}.")
        else:
            rows = evaluation.evaluate(loaded, dataset, **sweeps)
    if json:
        show_json(rows)
        return
    say(f"Errors on the last {dataset.test.stop - dataset.test.start:,} steps of {dataset.path}:")
    show_scores(rows)


def show_scores(rows: list[dict[str, Any]]) -> None:
    from pydsse.outputs import summary_text

    table = summary_text.scores(rows)
    show_table(table.headings, table.rows)
