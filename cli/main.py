"""The pydsse command, and its exit status: 0 done, 2 bad input, 1 anything else."""

import gc
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from pydsse.errors import InputError, PydsseError, PydsseWarning

from . import (
    bench,
    calibrate,
    demo,
    estimate,
    evaluate,
    fleet,
    generate,
    inspect,
    place,
    train,
    validate,
    watch,
)
from .output import say

_INTERRUPTED = 130

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    demo.demo,
    inspect.inspect,
    generate.generate,
    train.train,
    evaluate.evaluate,
    estimate.estimate,
    calibrate.calibrate,
    validate.validate,
    place.place,
    watch.watch,
    fleet.fleet,
    bench.bench,
):
    app.command()(command)
app.command("benchmark", hidden=True)(bench.bench)


@app.callback(invoke_without_command=True)
def pydsse(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and how it was built.")
    ] = False,
) -> None:
    """State estimation for unbalanced power distribution feeders."""
    if version:
        from importlib import metadata

        from pydsse.physics.native import describe_build

        typer.echo(f"pydsse {metadata.version('pydsse')} ({describe_build()})")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def run(arguments: list[str]) -> int:
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, PydsseWarning):
            say(f"note: {message}")
        else:
            show_others(message, category, *rest)

    try:
        with warnings.catch_warnings(action="default", category=PydsseWarning):
            warnings.showwarning = show  # type: ignore[assignment]
            status = app(arguments, prog_name="pydsse", standalone_mode=False) or 0
        if status != _INTERRUPTED:  # Typer turns Ctrl-C into that status
            return status
        message = "interrupted"
    except typer.TyperException as error:
        status = 2
        message = getattr(error, "format_message", error.__str__)()
    except InputError as error:
        status = 2
        message = str(error)
    except (PydsseError, OSError) as error:
        status = 1
        message = str(error)
    except MemoryError:
        status = 1
        message = "there is not enough memory"
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
        message = "interrupted"
    say(f"error: {' '.join(message.split())}")
    return status


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a kill also clears partial outputs
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    status = run(sys.argv[1:])
    gc.freeze()  # or Python would search them all again as it exits
    sys.exit(status)
