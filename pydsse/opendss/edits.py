"""Commands that change a feeder's elements, and a script that gives them after the feeder's own."""

from collections.abc import Iterable, Mapping

import numpy as np

from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.opendss import builtin
from pydsse.opendss.circuit import reopen_engine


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
            if name.startswith("line.") and (engine.text("geometry") or engine.text("spacing")):
                settings = _as_matrices(feeder.elements[name], factor, engine.dss.Solution.Frequency())
            elif name.startswith("line."):
                settings = f"length={factor * engine.number('length'):.9g}"
            else:
                lists = {
                    key: (f"{factor * x:.9g}" for x in engine.numbers(key)) for key in ("xscarray", "%rs")
                }
                settings = " ".join(f"{key}=[{' '.join(figures)}]" for key, figures in lists.items())
            commands.append(f'edit "{name}" {settings}')
    return commands


def _as_matrices(line: Element, factor: float, hertz: float) -> str:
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


def edited_script(feeder: Feeder, commands: Iterable[str]) -> str:
    is_builtin = feeder.script in builtin.NAMES
    own = ["clear", *builtin.commands(feeder.script)] if is_builtin else [f'redirect "{feeder.script}"']
    return "\n".join([*own, *commands, "solve", ""])
