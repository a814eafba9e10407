"""Commands that change a feeder's elements, and a script that gives them after the feeder's own."""

from collections.abc import Iterable, Mapping

import numpy as np

from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.opendss import builtin
from pydsse.opendss.circuit import reopen_engine
from pydsse.opendss.engine import Engine


def reconnecting(feeder: Feeder, name: str, terminal: int, nodes: np.ndarray) -> str:
    """Puts a terminal, counted from 1, on these nodes of one bus."""
    bus = feeder.buses.names[feeder.buses.of_node[nodes[nodes != GROUND][0]]]
    place = bus + "".join(f".{0 if node == GROUND else feeder.phase[node]}" for node in nodes.tolist())
    setting = f"wdg={terminal} bus" if name.startswith("transformer.") else f"bus{terminal}"
    return f'edit "{name}" {setting}="{place}"'


def scaling(feeder: Feeder, factors: Mapping[str, float]) -> list[str]:
    """Multiplies the lengths of lines, and the series impedances of transformers."""
    commands = []
    with reopen_engine(feeder) as engine:
        for name, factor in factors.items():
            engine.activate(name)
            commands.append(f'edit "{name}" {scaled(engine, feeder.elements[name], factor, factor)}')
    return commands


def scaled(engine: Engine, element: Element, r: float, x: float) -> str:
    """The settings that multiply the R and X of the engine's active element. A line's are both its length's."""
    if element.kind != "line":
        lists = {
            key: " ".join(f"{factor * each:.9g}" for each in engine.numbers(key))
            for key, factor in (("xscarray", x), ("%rs", r))
        }
        return " ".join(f"{key}=[{figures}]" for key, figures in lists.items())
    if engine.text("geometry") or engine.text("spacing"):
        return as_matrices(element, r, engine.dss.Solution.Frequency())
    return f"length={r * engine.number('length'):.9g}"


def as_matrices(line: Element, factor: float, hertz: float) -> str:
    """Once OpenDSS has solved a line that is given by its wires, it ignores a new length. So its figures are restated."""
    primitive = line.primitive if line.when_closed is None else line.when_closed[-1]
    own, across = np.hsplit(primitive[: len(primitive) // 2], 2)
    ohms = np.linalg.inv(-across) / line.km
    nanofarads = 2e9 * (own + across).imag / (2 * np.pi * hertz) / line.km
    settings = []
    for key, matrix in (("rmatrix", ohms.real), ("xmatrix", ohms.imag), ("cmatrix", nanofarads)):
        rows = (" ".join(f"{x:.9g}" for x in row[: k + 1]) for k, row in enumerate(matrix))
        settings.append(f"{key}=[{' | '.join(rows)}]")
    return f"{' '.join(settings)} length={factor * line.km:.9g} units=km"


def removing(feeder: Feeder, capacitor: int) -> list[str]:
    """Takes a bank out of service, with its controls."""
    controls = [each.name for each in feeder.capacitor_controls if each.element == capacitor]
    return [f'edit "{name}" enabled=no' for name in (feeder.elements.names[capacitor], *controls)]


def own_commands(feeder: Feeder) -> list[str]:
    """Those that define the feeder."""
    is_builtin = feeder.script in builtin.NAMES
    return ["clear", *builtin.commands(feeder.script)] if is_builtin else [f'redirect "{feeder.script}"']


def edited_script(feeder: Feeder, commands: Iterable[str]) -> str:
    return "\n".join([*own_commands(feeder), *commands, "solve", ""])
