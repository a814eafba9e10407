"""Assembles Y, the terminal currents and the sources from OpenDSS's primitive matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from pydsse.grid.feeder import Sources, SwitchedMatrix, Terminals
from pydsse.opendss.engine import Engine

Stamp = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows, columns and a dense block; −1 is left out
Term = tuple[int, int, Stamp]  # control and order; see SwitchedMatrix


@dataclass(frozen=True)
class Element:
    conductors: np.ndarray  # nodes, terminal by terminal; the ground is −1
    primitive: np.ndarray
    width: int  # conductors a terminal
    rated_amps: float
    km: float


def read_elements(engine: Engine) -> dict[str, Element]:
    km_per_unit = {
        "mi": 1.609344,
        "kft": 0.3048,
        "km": 1.0,
        "m": 1e-3,
        "ft": 3.048e-4,
        "in": 2.54e-5,
        "cm": 1e-5,
        "mm": 1e-6,
    }
    element, elements = engine.dss.CktElement, {}
    for name in engine.elements("TPDClass"):
        km = 0.0
        if name.startswith("line."):  # OpenDSS's default line data are for 1,000 ft
            km = engine.number("length") * km_per_unit.get(engine.text("units"), km_per_unit["kft"])
        elements[name] = Element(
            engine.conductors(), engine.primitive(), element.NumConductors(), element.NormalAmps(), km
        )
    return elements


def assemble(shape: tuple[int, int], stamps: Sequence[Stamp], terms: Sequence[Term] = ()) -> SwitchedMatrix:
    row, column, value, _ = _entries(stamps)
    matrix = scipy.sparse.csr_matrix((value, (row, column)), shape=shape).tocoo()
    term_row, term_column, term_value, term = _entries([stamp for _, _, stamp in terms])
    control, order = np.array([each[:2] for each in terms], dtype=np.int64).reshape(-1, 2)[term].T
    return SwitchedMatrix(
        shape, matrix.row, matrix.col, matrix.data, term_row, term_column, term_value, control, order
    )


def _entries(stamps: Sequence[Stamp]) -> tuple[np.ndarray, ...]:
    """The row, column and value of each entry, and the stamp that it came from."""
    none = np.zeros(0, np.int64)
    row = np.concatenate([none, *(rows.repeat(len(columns)) for rows, columns, _ in stamps)])
    column = np.concatenate([none, *(columns for rows, columns, _ in stamps for _ in range(len(rows)))])
    value = np.concatenate([none + 0j, *(block.ravel() for _, _, block in stamps)])
    origin = np.repeat(np.arange(len(stamps)), [block.size for _, _, block in stamps])
    kept = (row >= 0) & (column >= 0) & (value != 0)
    return row[kept], column[kept], value[kept], origin[kept]


def admittance_and_terminals(
    nodes: Sequence[str], elements: dict[str, Element], terms: Sequence[tuple[str, int, int, np.ndarray]]
) -> tuple[SwitchedMatrix, Terminals]:
    """`terms` holds (element, control, order, primitive matrix)."""
    index: dict[str, int] = {}
    at_node: list[int] = []
    rated_amps, rows = [], {}
    for name, element in elements.items():
        if name.split(".")[0] not in ("line", "transformer", "autotrans", "reactor"):
            continue
        rows[name] = np.full(element.width, -1)
        for k, node in enumerate(element.conductors[: element.width].tolist()):
            if node >= 0:
                rows[name][k] = index.setdefault(f"{name}.{nodes[node].rsplit('.', 1)[1]}", len(index))
                if len(index) > len(at_node):
                    at_node.append(node)
                    rated_amps.append(element.rated_amps)

    def whole(name: str, block: np.ndarray) -> Stamp:
        return elements[name].conductors, elements[name].conductors, block

    def first_terminal(name: str, block: np.ndarray) -> Stamp:
        return rows[name], elements[name].conductors, block[: elements[name].width]

    network = assemble(
        (len(nodes), len(nodes)),
        [whole(name, element.primitive) for name, element in elements.items()],
        [(control, order, whole(name, block)) for name, control, order, block in terms],
    )
    current = assemble(
        (len(index), len(nodes)),
        [first_terminal(name, elements[name].primitive) for name in rows],
        [
            (control, order, first_terminal(name, block))
            for name, control, order, block in terms
            if name in rows
        ],
    )
    return network, Terminals(tuple(index), np.array(at_node, dtype=np.int64), np.array(rated_amps), current)


def read_sources(engine: Engine, voltages: np.ndarray) -> Sources:
    with_ground = np.append(voltages, 0)
    norton = {"vsource": np.zeros_like(with_ground), "isource": np.zeros_like(with_ground)}
    stamps = []
    for name in engine.elements("TPCClass"):
        kind = name.split(".")[0]
        if kind in norton:
            nodes, primitive = engine.conductors(), engine.primitive()
            np.add.at(norton[kind], nodes, primitive @ with_ground[nodes] - engine.currents())
            stamps.append((nodes, nodes, primitive))
    return Sources(
        assemble((len(voltages), len(voltages)), stamps), norton["vsource"][:-1], norton["isource"][:-1]
    )
