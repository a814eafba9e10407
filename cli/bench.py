from typing import Annotated, Any

from typer import Argument, Option

from pydsse.errors import InputError

from . import options
from .output import progress_bar, show, show_json, show_table


def bench(
    suite: Annotated[str, Argument(help="kernel, powerflow or estimate.")] = "kernel",
    feeder: Annotated[list[str] | None, Option(help=options.FEEDER_HELP + " It can be repeated.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="Snapshots in a call. It can be repeated.")] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Time pydsse beside its peers, after checking that they agree."""
    if suite not in ("kernel", "powerflow", "estimate"):
        raise InputError(f"the benchmark is kernel, powerflow or estimate, not {suite!r}")
    import importlib

    import pydsse
    from pydsse.physics.native import describe_build
    from pydsse.physics.tensors import choose_device

    chosen = choose_device(device)
    feeders = [pydsse.load_feeder(name) for name in feeder or ()]
    with progress_bar() as progress:
        rows = importlib.import_module(f"pydsse.bench.{suite}").benchmark(
            feeders, chosen, batch or (), progress
        )
    if json:
        show_json(rows)
        return
    show(
        f"On {chosen} ({describe_build()}). Times are for one call; a ratio is the peer's time over pydsse's.\n"
    )
    for peers in dict.fromkeys(row["peers"] for row in rows):
        _show_rows([row for row in rows if row["peers"] == peers])


def _show_rows(rows: list[dict[str, Any]]) -> None:
    labels = [key for key in ("feeder", "pass", "nodes", "batch", "threads") if key in rows[0]]
    timed, ratios, errors = (
        list(dict.fromkeys(name for row in rows for name in row.get(key, ())))
        for key in ("seconds", "ratios", "errors")
    )
    cells = [
        [
            *(str(row[key]) for key in labels),
            *(_duration(row["seconds"][name]) if name in row["seconds"] else "" for name in timed),
            *(f"{row['ratios'][name]:.1f}x" if name in row["ratios"] else "" for name in ratios),
            *(f"{row['errors'][name]:.2e}" if name in row["errors"] else "" for name in errors),
        ]
        for row in rows
    ]
    headings = [*labels, *timed, *ratios, *(f"{name} error" for name in errors)]
    show_table(
        [heading.replace("_", " ") for heading in headings], cells, text_columns=1 + ("pass" in labels)
    )
    show()


def _duration(seconds: float) -> str:
    # The bounds are where three digits round up to the next unit.
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"
