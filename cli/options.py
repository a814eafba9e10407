"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pydsse.errors import InputError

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

Limits = Annotated[str, Option(metavar="LOW,HIGH", help="The allowed voltages, per unit.")]

_LAYOUT = {  # by Layout's field: the type, the default and the option
    "quantities": (
        list[str],
        None,
        Option("--as", metavar="NAME=QUANTITY", help="What a file or a column holds, or ignore."),
    ),
    "time_column": (str, None, Option(help="The column of time stamps.")),
    "day_first": (
        bool,
        None,
        Option("--day-first/--month-first", help="The order in a date such as 01/02/2024."),
    ),
    "timezone": (str, None, Option(help="The zone of local stamps, such as America/Chicago.")),
    "decimal": (str, None, Option(help="The decimal mark, where a table leaves it open.")),
    "duplicates": (str, "refuse", Option(help="For two values at one time: refuse, first, last or mean.")),
    "every": (str, None, Option(help="Round the stamps to a grid, such as 15min.")),
    "energy_hours": (
        float,
        None,
        Option(help="The interval of kWh readings, where their stamps do not show it."),
    ),
    "unit_check": (
        bool,
        True,
        Option(
            "--unit-check/--no-unit-check", help="Refuse readings that are plainly in the wrong unit or sign."
        ),
    ),
}


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the table reader's options, which reach it together as `layout`."""

    @wraps(command)
    def with_layout(**given: Any) -> None:
        from pydsse.tables.layout import Layout

        fields = {name: given.pop(name) for name in _LAYOUT}
        pairs = [text.rpartition("=") for text in fields.pop("quantities") or ()]
        if not all(name for name, _, _ in pairs):
            raise InputError("--as takes NAME=QUANTITY, such as --as power_real=p")
        command(**given, layout=Layout({name: quantity for name, _, quantity in pairs}, **fields))

    own = [parameter for name, parameter in signature(command).parameters.items() if name != "layout"]
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, option])
        for name, (kind, default, option) in _LAYOUT.items()
    ]
    vars(with_layout)["__signature__"] = Signature([*own, *added])
    with_layout.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return with_layout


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
