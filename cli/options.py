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
SensorsFile = Annotated[
    Path | None, Option(help="A table channel,sigma or meter,load, perhaps with more columns.")
]

Limits = Annotated[
    str | None,
    Option(metavar="LOW,HIGH", help="The allowed voltages, per unit: 0.95,1.05, or 0.9,1.1 under en50160."),
]
Standard = Annotated[
    str | None, Option(metavar="ansi|en50160", help="Judge each customer by ANSI C84.1 or EN 50160.")
]


_LAYOUT = {  # by Layout's field: the type, the flag and its help
    "time_column": (str, "--time-column", "The column of time stamps."),
    "day_first": (bool, "--day-first/--month-first", "The order in a date such as 01/02/2024."),
    "year_first": (bool, "--year-first", "The order in a date such as 24/01/30."),
    "timezone": (str, "--timezone", "The zone of local stamps, such as America/Chicago."),
    "stamps": (str, "--stamps", "start or end: which end of its interval a row is stamped with."),
    "every": (str, "--every", "The length of a step, such as 15min. Faster readings are averaged."),
    "energy": (str, "--energy", "interval, since-last or total: what kWh readings are."),
    "energy_hours": (float, "--energy-hours", "The interval of kWh readings whose stamps do not show it."),
    "meter_column": (str, "--meter-column", "The column that names each row's meter."),
    "decimal": (str, "--decimal", "The decimal mark, where a table leaves it open."),
    "duplicates": (str, "--duplicates", "For two values at one time: refuse, first, last or mean."),
    "drop_flags": (str, "--drop-flags", "The quality flags whose readings are left out, between commas."),
    "unit_check": (bool, "--unit-check/--no-unit-check", "Refuse readings in a plainly wrong unit or sign."),
}
_DEFAULTS = {"year_first": False, "duplicates": "refuse", "unit_check": True}
_BY_NAME = {  # those that can be given several times: the flag, its form and its help
    "quantities": ("--as", "NAME=QUANTITY", "What a file or a column holds, or ignore."),
    "meters": ("--meter", "NAME=PLACE", "The load, node or line of a meter, or of a file of one meter."),
    "units": ("--unit", "[NAME=]UNIT", "The unit of a quantity, a column or a file, as in kwh=Wh."),
    "sigmas": ("--sigma", "[NAME=]SIGMA", "The meters' accuracy, as in v=0.2%."),
    "mean_over": ("--mean-over", "[NAME=]INTERVAL", "Readings that are means, as in v=15min."),
    "voltage_base": ("--voltage-base", "[NAME=]VOLTS", "What the nominal voltage reads as, such as 120."),
    "pt_ratio": ("--pt-ratio", "[NAME=]RATIO", "For readings behind a voltage transformer, such as 60:1."),
    "ct_ratio": ("--ct-ratio", "[NAME=]RATIO", "For readings behind a current transformer, such as 400:5."),
    "encoding": ("--encoding", "[NAME=]ENCODING", "Of text that is not UTF-8, such as cp1252."),
}
_OPTIONS: dict[str, Any] = {
    **{name: (kind, Option(flag, help=text)) for name, (kind, flag, text) in _LAYOUT.items()},
    **{
        name: (list[str], Option(flag, help=text, metavar=form))
        for name, (flag, form, text) in _BY_NAME.items()
    },
}


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the table reader's options, which reach it together as `layout`."""

    @wraps(command)
    def with_layout(**given: Any) -> None:
        from pydsse.tables.layout import Layout

        fields = {name: given.pop(name) for name in _OPTIONS}
        for name, (flag, form, _) in _BY_NAME.items():
            pairs = [text.rpartition("=") for text in fields[name] or ()]
            fields[name] = {scope: value for scope, _, value in pairs}
            if "" in fields[name] and not form.startswith("["):
                raise InputError(f"{flag} takes {form}, not {fields[name]['']!r}")
        command(**given, layout=Layout(**fields))

    own = [parameter for name, parameter in signature(command).parameters.items() if name != "layout"]
    added = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=_DEFAULTS.get(name),
            annotation=Annotated[kind | None, option],
        )
        for name, (kind, option) in _OPTIONS.items()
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
