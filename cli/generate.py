from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import options
from .output import progress_bar, show

if TYPE_CHECKING:
    from pydsse.tables.layout import Layout


@options.reads_tables
def generate(
    feeder: options.Feeder,
    scenario: Annotated[
        str, Option(help="profiles (a time series) or uniform (independent draws).")
    ] = "profiles",
    steps: Annotated[int | None, Option(help="By default 3,580 of a series, or 10,000 draws.")] = None,
    start: Annotated[int, Option(help="The first step of the shapes, the profiles or the year.")] = 0,
    profiles: Annotated[str | None, Option(help="A table of p: and q: for devices, or synthetic.")] = None,
    pv: Annotated[float, Option(help="Rooftop PV, as a share of the nominal load.")] = 0.0,
    sensors: Annotated[str, Option(help="hybrid, injections, ami, ami-kvarh or a sensors file.")] = "hybrid",
    step: Annotated[
        str | None, Option(help="The length of a step of made-up profiles. By default 15min.")
    ] = None,
    interval: Annotated[str | None, Option(help="That of ami's smart meters. By default 15min.")] = None,
    steady: Annotated[
        float | None, Option(help="The share of a meter's error that never changes. 0.9 for ami, else 0.")
    ] = None,
    errors: Annotated[
        str | None,
        Option(
            metavar="KIND[=SHARE],...",
            help="How the real feeder differs from FEEDER: all, or some of phase, transformer, impedance, capacitor, "
            "generation and under-recording.",
        ),
    ] = None,
    controls: Annotated[str | None, Option(help="live (the default for a series) or frozen.")] = None,
    source_drift: Annotated[
        float | None, Option(help="The source voltage's spread. 0.003 for a series.")
    ] = None,
    missing: Annotated[float, Option(help="The share of readings to leave out.")] = 0.0,
    gaps: options.Gaps = "reading",
    seed: options.Seed = 0,
    out: options.OutFolder = None,
    force: options.Force = False,
    *,
    layout: "Layout",
) -> None:
    """Simulate a feeder, and store its readings and true voltages."""
    import pydsse

    with progress_bar() as progress:
        dataset = pydsse.generate(
            feeder,
            scenario=scenario,
            steps=steps,
            start=start,
            profiles=profiles,
            layout=layout,
            pv=pv,
            sensors=sensors,
            step=step,
            interval=interval,
            steady=steady,
            errors=errors,
            controls=controls,
            source_drift=source_drift,
            missing=missing,
            gaps=gaps,
            seed=seed,
            out=out,
            force=force,
            progress=progress,
        )
    facts = dataset.manifest
    show(
        f"Wrote {dataset.path}: {dataset.steps:,} steps of {facts['feeder']} from {facts['origin']}, with {facts['controls']} controls."
    )
    if dataset.errors is not None:
        counts = ", ".join(
            f"{count:,} {kind}" for kind, count in dataset.errors["kind"].value_counts(sort=False).items()
        )
        show(f"The real feeder differs from {feeder} as errors.csv lists: {counts or 'in nothing'}.")
