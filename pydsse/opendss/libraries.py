"""Keeps a script from loading a program library, which would run its code.

OpenDSS has no switch for this, and it takes a property by any abbreviation, or by its position.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from pydsse.errors import FeederError
from pydsse.opendss.engine import Engine, empty_engine

KINDS = ("generator", "pvsystem", "storage", "capcontrol")
PROPERTIES = ("usermodel", "shaftmodel", "dynadll")
_PLAIN_TARGET = re.compile(r"(?:new|edit) +(?:object=)?(\w+)\.[^\s=]+ +[^\s=]")


def refuse_libraries(engine: Engine, command: str, place: str) -> None:
    """Call it just before the command runs, since a continuation edits whichever class is active."""
    text = command.lower().replace("@", "$")  # the public parser crashes on a variable
    plain = _PLAIN_TARGET.match(text)
    if (plain and plain[1] not in KINDS) or not engine.dss.Basic.NumCircuits():
        return
    if text.startswith(("~ ", "more ")) and engine.dss.ActiveClass.ActiveClassName().lower() not in KINDS:
        return
    (name, value), *given = _parameters(engine, text)
    if name:  # class.object.property=value, which OpenDSS rewrites in this way
        target, _, name = name.rpartition(".")
        given = [*_parameters(engine, f'{name}="{value}"')][:-1] + given
    elif value[:1] == "~" or "more".startswith(value):
        target = ""
    elif given and any(each.startswith(value) for each in ("new", "edit", "batchedit", "select")):
        (_, target), *given = given
    else:
        return
    named = re.match(r"(\w+)\.", target)
    for kind in KINDS:
        if (not named or named[1] == kind) and (found := _library_among(given, _properties()[kind])):
            raise FeederError(f"{place}: {found} would load a program library, which pydsse does not allow")


def _library_among(given: list[tuple[str, str]], properties: list[str]) -> str | None:
    at = [-1]
    for name, value in given:
        if not name:
            at = [k + 1 for k in at]
        elif name in properties:
            at = [properties.index(name)]
        else:
            at = [k for k, each in enumerate(properties) if each.startswith(name)] or [-1]
        for each in PROPERTIES:
            if each in properties and properties.index(each) in at and value not in ("", "none"):
                return each
    return None


def _parameters(engine: Engine, text: str) -> Iterator[tuple[str, str]]:
    parser = engine.dss.Parser
    parser.CmdString(text)
    while True:
        name, value = parser.NextParam(), parser.StrValue()
        yield name, value
        if not value:
            return


@cache
def _properties() -> dict[str, list[str]]:
    found = {}
    with empty_engine("OpenDSS") as engine:
        engine.run("new circuit.empty")
        for kind in KINDS:
            with suppress(FeederError):  # a control with nothing to control is made all the same
                engine.run(f"new {kind}.empty")
            found[kind] = [name.lower() for name in engine.dss.Element.AllPropertyNames()]
    return found
