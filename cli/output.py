"""Results go to standard output; progress and notes go to standard error."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from pydsse.progress import Progress, silent

if TYPE_CHECKING:
    from pydsse.outputs.summary_text import Fact


def _printable(text: str) -> str:
    """A name from a user's file must not drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(_printable(text), file=sys.stderr)


def show(text: str = "") -> None:
    print(_printable(text), flush=True)


def show_json(rows: Any) -> None:
    print(json.dumps(rows, indent=2))


def show_facts(facts: Sequence["Fact"]) -> None:
    width = max(len(fact.label) for fact in facts)
    for fact in facts:
        show(f"{fact.label:{width}}  {fact.value} {fact.detail}".rstrip())


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in (headings, ["-" * width for width in widths], *rows):
        cells = (
            cell.ljust(width) if k < text_columns else cell.rjust(width)
            for k, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        show("  ".join(cells).rstrip())


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield silent
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, refresh_per_second=2
    ) as display:
        bars: dict[str, progress.TaskID] = {}

        def update(task: str, done: int, total: int) -> None:
            if task not in bars:
                bars[task] = display.add_task(task)
            display.update(bars[task], completed=done, total=total)

        yield update
