import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .estimate import show_summary
from .output import say, show_json

if TYPE_CHECKING:
    from pydsse.live.notices import Notice
    from pydsse.tables.layout import Layout


@options.reads_tables
def watch(
    subject: Annotated[
        str, Argument(metavar="MODEL|FEEDER", help="A wls or bayes model's folder, or " + options.FEEDER_HELP)
    ],
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Where files of readings arrive.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write, or to go on with.")],
    sensors: options.SensorsFile = None,
    table: Annotated[
        list[str] | None, Option(help="A further table to keep, such as lines. It can be repeated.")
    ] = None,
    limits: options.Limits = None,
    standard: options.Standard = None,
    window: Annotated[str, Option(help="The latest time that the summary and the report cover.")] = "7d",
    patience: Annotated[
        float, Option(help="The seconds after which a file that seems half-written counts as finished.")
    ] = 60,
    once: Annotated[bool, Option("--once", help="Take the files that are there, and exit.")] = False,
    json: Annotated[bool, Option("--json", help="With --once, print the summary as JSON.")] = False,
    *,
    layout: "Layout",
) -> None:
    """Estimate from files as they appear in a folder, until stopped."""
    bounds = None if limits is None else options.limits_of(limits)
    import pydsse

    try:
        summary = pydsse.watch(
            subject,
            folder,
            out,
            sensors,
            tables=table or (),
            limits=bounds,
            standard=standard and standard.lower(),
            window=window,
            patience=patience,
            once=once,
            layout=layout,
            notify=_log,
        )
    except KeyboardInterrupt:
        if once:
            raise
        say("Stopped. The same command goes on from here.")
        return
    if json:
        show_json(summary)
    elif summary["steps"]:
        show_summary(summary)


def _log(notice: "Notice") -> None:
    kind = f"{notice.kind}: " if notice.kind in ("note", "error") else ""
    with suppress(OSError):  # the log may be on the disk that is full
        say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {kind}{' '.join(notice.text.split())}")
