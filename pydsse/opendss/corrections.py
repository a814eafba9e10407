"""The commands with which calibration corrects a script, and the files that hold them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pydsse.grid.controls import Regulator
from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.opendss import edits
from pydsse.opendss.circuit import reopen_engine

MASTER, CORRECTIONS = "Master.dss", "corrections.dss"


def moving(feeder: Feeder, name: str, old: np.ndarray, new: np.ndarray) -> str:
    """Puts the terminal of an element or a device that is on the `old` nodes on the `new`. The ground is len(nodes)."""
    old, new = (np.where(each < len(feeder.nodes), each, GROUND) for each in (old, new))
    if name in feeder.devices:
        return edits.reconnecting(feeder, name, 1, np.append(new[:, 0], new[0, 1]))
    terminals = feeder.elements[name].nodes
    terminal = int((terminals == old[0, 0]).any(axis=1).argmax())
    moves = dict(zip(old.ravel().tolist(), new.ravel().tolist(), strict=True)) | {GROUND: GROUND}
    nodes = np.array([moves.get(node, node) for node in terminals[terminal].tolist()])
    return edits.reconnecting(feeder, name, terminal + 1, nodes)


def impedances(
    feeder: Feeder, elements: np.ndarray, factors: np.ndarray, matrices: Sequence[np.ndarray | None]
) -> list[str]:
    """A command for each element, from the two factors of its R and X, or else from a line's whole matrix in ohms."""
    commands = []
    with reopen_engine(feeder) as engine:
        for index, (r, x), ohms in zip(elements.tolist(), factors.tolist(), matrices, strict=True):
            element = feeder.elements[index]
            engine.activate(element.name)
            if element.kind == "line" and (ohms is not None or r != x):
                settings = edits.as_matrices(
                    _with_ohms(element, r, x, ohms), 1, engine.dss.Solution.Frequency()
                )
            else:
                settings = edits.scaled(engine, element, r, x)
            commands.append(f'edit "{element.name}" {settings}')
    return commands


def _with_ohms(line: Element, r: float, x: float, ohms: np.ndarray | None) -> Element:
    width = line.nodes.shape[1]
    siemens = -line.primitive[:width, width:]
    if ohms is None:
        ohms = r * np.linalg.inv(siemens).real + 1j * x * np.linalg.inv(siemens).imag
    return replace(
        line, primitive=line.primitive + np.kron([[1, -1], [-1, 1]], np.linalg.inv(ohms) - siemens)
    )


def primary_tap(transformer: str, tap: float) -> str:
    return f'edit "{transformer}" wdg=1 tap={tap:.6g}'


def regulator_settings(regulator: Regulator) -> str:
    return f'edit "{regulator.name}" vreg={regulator.vreg:g} r={regulator.r:g} x={regulator.x:g}'


def bank_status(bank: Element, feeder: Feeder, closed: int) -> list[str]:
    """Closes so many of a bank's steps. With none, it is out of service."""
    if not closed:
        return edits.removing(feeder, feeder.elements.index(bank.name))
    states = [int(k < closed) for k in range(bank.steps)]
    return [f'close "{bank.name}" 1', f'edit "{bank.name}" states={states}']


def blown_fuses(bank: Element, conductors: Iterable[int]) -> list[str]:
    """The conductors count from 0."""
    return [f'open "{bank.name}" 1 {k + 1}' for k in conductors]


def switch_status(feeder: Feeder, element: int, closed: bool) -> list[str]:
    """Its controls are taken out first, since they would put it back."""
    name = feeder.elements.names[element]
    commands = [f'disable "{each.name}"' for each in feeder.switchgear if each.element == element]
    if closed:
        return [*commands, f'enable "{name}"', f'close "{name}" 1', f'close "{name}" 2']
    return [*commands, f'open "{name}" 1']


def write_scripts(feeder: Feeder, corrections: Iterable[tuple[str, Sequence[str]]], folder: Path) -> Path:
    """Writes each correction's commands under its comment, and returns the master, which runs the feeder's script first."""
    lines = [f"! Corrections to {_one_line(feeder.name)}. findings.csv has the evidence for each."]
    for comment, commands in corrections:
        lines += [f"! {_one_line(comment)}", *commands]
    (folder / CORRECTIONS).write_text("\n".join([*lines, ""]), encoding="utf-8")
    own = edits.own_commands(feeder)
    (folder / MASTER).write_text("\n".join([*own, f"redirect {CORRECTIONS}", ""]), encoding="utf-8")
    return folder / MASTER


def _one_line(text: str) -> str:
    return " ".join(text.split())
