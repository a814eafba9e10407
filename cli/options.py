"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pydsse.errors import InputError

if TYPE_CHECKING:
    from pydsse.metering.readings import Layout

FEEDER_HELP = "ieee13, ieee34, ieee37, ieee123 or the path of an OpenDSS script."
Feeder = Annotated[str, Argument(help=FEEDER_HELP, metavar="FEEDER")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
OutFolder = Annotated[Path | None, Option(help="The folder to write. By default, the next free name.")]
Force = Annotated[bool, Option("--force", help="Replace an existing output.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default, CUDA where it works.")]
Json = Annotated[bool, Option("--json", help="Print a list of rows as JSON, and nothing else.")]
Gaps = Annotated[
    str, Option(help="What a gap takes: reading, meter (its channels together) or outage (many steps).")
]
Report = Annotated[Path | None, Option(help="Write a self-contained HTML page.")]
SensorsFile = Annotated[Path | None, Option(help="A table channel,sigma, and optionally meter,scale.")]

As = Annotated[
    list[str] | None,
    Option("--as", metavar="NAME=QUANTITY", help="What a file or a column holds, or ignore."),
]
TimeColumn = Annotated[str | None, Option(help="The column of time stamps.")]
DayFirst = Annotated[
    bool | None, Option("--day-first/--month-first", help="The order in a date such as 01/02/2024.")
]
Timezone = Annotated[str | None, Option(help="The zone of local stamps, such as America/Chicago.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, where a table leaves it open.")]
Duplicates = Annotated[str, Option(help="For two values at one time: refuse, first, last or mean.")]
Every = Annotated[str | None, Option(help="Round the stamps to a grid, such as 15min.")]
EnergyHours = Annotated[
    float | None, Option(help="The interval of kWh readings, where their stamps do not show it.")
]
UnitCheck = Annotated[
    bool,
    Option(
        "--unit-check/--no-unit-check", help="Refuse readings that are plainly in the wrong unit or sign."
    ),
]
Limits = Annotated[str, Option(metavar="LOW,HIGH", help="The allowed voltages, per unit.")]


def layout_of(given: dict[str, object]) -> "Layout":
    """From a command's arguments, which name the table options as Layout does."""
    from dataclasses import fields

    from pydsse.metering.readings import Layout

    values: dict = {field.name: given[field.name] for field in fields(Layout) if field.name in given}
    pairs = [text.rpartition("=") for text in values.get("quantities") or ()]
    if not all(name for name, _, _ in pairs):
        raise InputError("--as takes NAME=QUANTITY, such as --as power_real=p")
    values["quantities"] = {name: quantity for name, _, quantity in pairs}
    return Layout(**values)


def limits_of(text: str) -> tuple[float, float]:
    if len(bounds := numbers("--limits", text)) != 2:
        raise InputError(f"--limits takes two per-unit voltages, such as 0.95,1.05, not {text!r}")
    return bounds[0], bounds[1]


def numbers(option: str, text: str | None) -> list[float]:
    try:
        words = [word.strip() for word in text.split(",")] if text is not None else []
        return [float(word[:-1]) / 100 if word.endswith("%") else float(word) for word in words]
    except ValueError:
        raise InputError(f"{option} takes numbers between commas, such as 0,0.2,0.4, not {text!r}") from None
