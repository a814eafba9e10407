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
) -> None:
    """Compare models on a dataset's last 20%."""
    from pydsse.evaluation import sweep

    ratios, levels = options.numbers("--missing", missing), options.numbers("--noise", noise)
    loaded, dataset = sweep.choose(models or [], data, device)
    with progress_bar() as progress:
        rows = sweep.evaluate(
            loaded, dataset, missing=ratios, gaps=gaps, noise=levels, seed=seed, progress=progress
        )
    if json:
        show_json(rows)
        return
    say(f"Errors on the last {dataset.test.stop - dataset.test.start:,} steps of {dataset.path}:")
    show_scores(rows)


def show_scores(rows: list[dict[str, Any]]) -> None:
    columns = {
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
    shown = {
        key: style for key, style in columns.items() if key == "missing" or any(row[key] for row in rows)
    }
    kinds = [kind for kind, _ in {(row["model"], row["path"]) for row in rows}]
    names = [Path(row["path"]).name if kinds.count(row["model"]) > 1 else row["model"] for row in rows]
    cells = [
        ["" if row[key] is None else format(row[key], style) for key, (_, style) in shown.items()]
        for row in rows
    ]
    show_table(
        ["model", *(heading for heading, _ in shown.values())],
        [[name, *row] for name, row in zip(names, cells, strict=True)],
    )
