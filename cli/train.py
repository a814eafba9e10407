from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pydsse.errors import InputError

from . import options
from .output import progress_bar, say, show

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout


@options.reads_tables
def train(
    paths: Annotated[
        list[Path] | None, Argument(metavar="[DATASET]", help="By default, the newest under datasets/.")
    ] = None,
    model: Annotated[str, Option(help="dt, pinn, mlp, lstm, transformer, wls or bayes.")] = "dt",
    feeder: Annotated[
        str | None, Option(help="For wls and bayes, in place of a dataset: " + options.FEEDER_HELP)
    ] = None,
    readings: Annotated[
        list[Path] | None, Option(help="That feeder's meter history: one file or several.")
    ] = None,
    sensors: options.SensorsFile = None,
    controls: Annotated[str | None, Option(help="frozen: unreported taps and capacitors never move.")] = None,
    missing: Annotated[float | None, Option(help="The share of readings to hide while training.")] = None,
    physics: Annotated[
        str | None, Option(help="none, loss (the current loss) or layer (the power flow).")
    ] = None,
    preset: Annotated[str | None, Option(help="paper: the model as its paper has it.")] = None,
    horizon: Annotated[int | None, Option(help="Estimate this many steps ahead of the readings.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the training steps.")] = None,
    width: Annotated[int | None, Option(help="Features in a layer.")] = None,
    feedforward: Annotated[int | None, Option(help="Features inside a feed-forward layer.")] = None,
    blocks: Annotated[int | None, Option(help="Blocks or layers.")] = None,
    heads: Annotated[int | None, Option(help="Attention heads.")] = None,
    groups: Annotated[int | None, Option(help="Groups of heads that share keys and values.")] = None,
    window: Annotated[int | None, Option(help="Steps that a sequence model sees.")] = None,
    rank: Annotated[int | None, Option(help="Factors in the linear path; 0 for no such path.")] = None,
    batch_size: Annotated[int | None, Option(help="Windows in an update.")] = None,
    learning_rate: Annotated[float | None, Option(help="Adam's highest rate.")] = None,
    physics_weight: Annotated[float | None, Option(help="The weight of the current loss.")] = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    out: options.OutFolder = None,
    force: options.Force = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue the same command from its last checkpoint.")
    ] = False,
    *,
    layout: "Layout",
) -> None:
    """Train a model on a dataset, or on a feeder's meter history."""
    given = dict(locals())
    from dataclasses import fields

    import pydsse
    from pydsse.neural.settings import Settings

    settings = {
        field.name: given[field.name] for field in fields(Settings) if given.get(field.name) is not None
    }
    paths = paths or []
    data = None
    if readings:  # in "--readings a.csv b.csv", the parser takes b.csv for an argument
        readings = [*readings, *paths]
    elif len(paths) > 1:
        raise InputError(f"train takes one dataset, not {len(paths)}")
    elif paths or not feeder:
        data = pydsse.load_dataset(*paths)
        if not paths:
            say(f"Training on the newest dataset, {data.path}.")
    with progress_bar() as progress:
        trained = pydsse.train(
            data,
            model,
            feeder=feeder,
            readings=readings,
            sensors=sensors,
            layout=layout,
            controls=controls,
            **settings,
            preset=preset,
            device=device,
            seed=seed,
            out=out,
            force=force,
            resume=resume,
            progress=progress,
        )
    facts = trained.manifest
    outcome = (
        f"at its best after epoch {facts['best_epoch']} of {facts['epochs']}"
        if "epochs" in facts
        else f"from {facts['steps']:,} steps of readings"
    )
    show(f"Wrote {trained.path}: {trained.kind}, {outcome}.")
