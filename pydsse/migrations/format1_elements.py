"""Recovers the elements of a format-1 feeder from its matrices.

Format 1 kept the rows of each primitive at its first terminal. A line is symmetric, so they give all of it.
A transformer's or a reactor's far side is what the other elements leave of Y there. A capacitor is its control's
terms. Whatever is still left of Y becomes elements of the kind "other", so that the elements always add up to Y.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import scipy.sparse

from pydsse.grid import topology
from pydsse.grid.element import Element, Winding
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND, Block, Entries, SwitchedMatrix

# OpenDSS's defaults, for what format 1 did not keep.
_NORMAL_LOADING = 1.1
_TAP_CHANGER = {"tap": 1.0, "lowest": 0.9, "highest": 1.1, "step": 0.00625}
_ROUND_OFF = 1e-13  # as a share of the entries that were summed
_OPEN_SIEMENS = 1e-11  # above what OpenDSS leaves at an open conductor
_ANTIFLOAT = (
    1e-5  # above the share of a winding's admittance that OpenDSS puts to ground, and below a real ground's
)


class _FirstTerminal(NamedTuple):
    """What format 1 kept of a line, a transformer or a reactor. The columns of its own nodes come first."""

    name: str
    rated_amps: float
    rows: Block  # as it stands
    closed_rows: Block


def recover_elements(feeder: Feeder) -> list[Element]:
    kept = {each.name: each for each in _first_terminals(feeder)}
    switches = {
        name.removeprefix("status:"): k
        for k, name in enumerate(feeder.controls)
        if name.startswith("status:")
    }
    km = dict(zip(map(tuple, feeder.buses.links.tolist()), feeder.buses.link_km.tolist(), strict=True))
    found: dict[str, Element] = {}
    for name, each in kept.items():
        if name.startswith("line.") and (line := _line(feeder, each, name in switches, km)):
            found[name] = line
    for name, control in switches.items():
        if name not in found:
            found[name] = _switched(feeder, name, control, kept.get(name))

    completed = {name: _completed(each.rows) for name, each in kept.items() if name not in found}
    whole = [Block(each.nodes.ravel(), each.nodes.ravel(), each.primitive) for each in found.values()]
    left = _left_of_y(feeder, [*whole, *completed.values()])
    for name, block in completed.items():
        far = list(enumerate(block.rows.tolist()))[len(kept[name].rows.rows) :]
        for (i, row), (j, column) in product(far, far):
            block.values[i, j] += left.pop((row, column), 0)
        found[name] = _two_sided(feeder, kept[name], block)

    in_the_order_of_terminals = [found.pop(name) for name in kept]
    return [*in_the_order_of_terminals, *found.values(), *_others(feeder, left)]


def _first_terminals(feeder: Feeder) -> Iterator[_FirstTerminal]:
    terminals, control = feeder.terminals, {name: k for k, name in enumerate(feeder.controls)}
    matrix, first = terminals.current.at_base(), 0
    for name, own in groupby(name.rpartition(".")[0] for name in terminals.names):
        last = first + len(list(own))
        closed_rows = rows = _dense_rows(matrix, first, terminals.node[first:last])
        if (k := control.get(f"status:{name}")) is not None and not feeder.state[k]:
            closed_rows = _dense_rows(matrix + _term(terminals.current, k, 1), first, rows.rows)
        yield _FirstTerminal(name, terminals.rated_amps.item(first), rows, closed_rows)
        first = last


def _dense_rows(matrix: scipy.sparse.csr_matrix, first: int, nodes: np.ndarray) -> Block:
    starts = matrix.indptr[first : first + len(nodes) + 1].tolist()
    entries = slice(starts[0], starts[-1])
    place = {node: k for k, node in enumerate(nodes.tolist())}
    columns = [place.setdefault(column, len(place)) for column in matrix.indices[entries].tolist()]
    rows = [k for k in range(len(nodes)) for _ in range(starts[k], starts[k + 1])]
    values = np.zeros((len(nodes), len(place)), np.complex128)
    values[rows, columns] = matrix.data[entries]
    return Block(nodes, np.array(list(place)), values)


def _term(matrix: SwitchedMatrix, control: int, order: int) -> scipy.sparse.csr_matrix:
    own = (matrix.term_control == control) & (matrix.term_order == order)
    entries = matrix.term_value[own], (matrix.term_row[own], matrix.term_column[own])
    return scipy.sparse.csr_matrix(entries, shape=matrix.shape)


def _line(
    feeder: Feeder, kept: _FirstTerminal, is_switch: bool, km: dict[tuple[int, ...], float]
) -> Element | None:
    """None if its two ends do not pair off, as where a conductor is grounded or open at one of them."""
    near, columns, values = kept.closed_rows
    width = len(near)
    if len(columns) != 2 * width:
        return None
    own, across = values[:, :width], values[:, width:]
    partner = np.abs(across + own.diagonal()[:, None]).argmin(axis=1)
    if len(set(partner.tolist())) < width:
        return None
    primitive = np.empty((2 * width, 2 * width), np.complex128)
    primitive[:width, :width] = primitive[width:, width:] = own
    primitive[:width, width:] = across[:, partner]
    primitive[width:, :width] = primitive[:width, width:].T
    nodes = np.array([near, columns[width + partner]])
    line = Element(
        kept.name,
        "line",
        width,
        nodes,
        primitive,
        closed=np.ones(nodes.shape, bool),
        is_switch=is_switch,
        rated_amps=kept.rated_amps,
        km=km.get(tuple(feeder.buses.of_node[nodes[:, 0]].tolist()), 0.0),
    )
    if kept.closed_rows is not kept.rows:
        opened = 1 if np.abs(kept.rows.values).max() < _OPEN_SIEMENS else 2
        for conductor in range(width):
            line = line.with_open_conductor(opened, conductor + 1)
    return line


def _completed(rows: Block) -> Block:
    """The whole primitive, if the far side has nothing but the series impedance."""
    near = len(rows.rows)
    own, across = rows.values[:, :near], rows.values[:, near:]
    values = np.empty((len(rows.columns),) * 2, np.complex128)
    values[:near] = rows.values
    values[near:, :near] = across.T
    values[near:, near:] = across.T @ np.linalg.lstsq(own, across, rcond=_ANTIFLOAT)[0]
    return Block(rows.columns, rows.columns, values)


def _switched(feeder: Feeder, name: str, control: int, kept: _FirstTerminal | None) -> Element:
    """A capacitor, or a switch whose ends do not pair off, from what each step of its status adds to Y."""
    y, status = feeder.network, int(feeder.state[control])
    own = y.term_control == control
    near = kept.rows.rows.tolist() if kept else []
    nodes = np.array(list(dict.fromkeys([*near, *y.term_row[own]])), np.int64)
    orders = range(1, y.term_order[own].max(initial=1) + 1)
    steps = np.cumsum([_term(y, control, order)[nodes][:, nodes].toarray() for order in orders], axis=0)
    layout, steps = _by_terminal(feeder, nodes, len(near), steps)
    primitive = steps[status - 1] if status else np.zeros_like(steps[0])
    element = _plain(name, "capacitor", layout, primitive)
    if kept:
        element = replace(element, kind="reactor", rated_amps=kept.rated_amps)
    else:
        nominal = np.append(feeder.base_volts * np.exp(-2j * np.pi / 3 * feeder.phase), 0)[layout.ravel()]
        element = replace(element, rated_kva=abs(np.vdot(steps[-1] @ nominal, nominal)) / 1000)
    return replace(element, status=status, when_closed=steps)


def _left_of_y(feeder: Feeder, blocks: list[Block]) -> dict[tuple[int, int], complex]:
    entries, shape = Entries.of(blocks), feeder.network.shape
    left = (feeder.admittance - entries.summed(shape)).tocoo()
    size = np.bincount(entries.row, np.abs(entries.value), shape[0])
    real = np.abs(left.data) > np.maximum(_ROUND_OFF * size[left.row], _OPEN_SIEMENS)
    places = zip(left.row[real].tolist(), left.col[real].tolist(), strict=True)
    return dict(zip(places, left.data[real].tolist(), strict=True))


def _two_sided(feeder: Feeder, kept: _FirstTerminal, block: Block) -> Element:
    """A transformer, or else a plain impedance."""
    layout, primitive = _by_terminal(feeder, block.rows, len(kept.rows.rows), block.values)
    kind = kept.name.partition(".")[0]
    if kind != "transformer":  # an autotransformer's rows were kept as zeros, so all of it is left over
        plain = _plain(kept.name, "reactor" if kind == "line" else kind, layout, primitive)
        return replace(plain, rated_amps=kept.rated_amps)

    grounded = _restore_grounds(primitive.reshape(*layout.shape, *layout.shape))
    numbers = [feeder.phase[nodes[nodes != GROUND]].tolist() for nodes in layout]
    phases = 3 if sum(number <= 3 for number in numbers[0]) >= 3 else 1
    deltas = [not has_ground and max(own) <= 3 for has_ground, own in zip(grounded, numbers, strict=True)]
    kvs = [
        feeder.base_volts.item(node) / 1000 * (3**0.5 if phases == 3 or delta else 1)
        for node, delta in zip(layout[:, 0], deltas, strict=True)
    ]
    kva = kept.rated_amps / _NORMAL_LOADING * kvs[0] * phases**0.5
    return Element(
        kept.name,
        kind,
        phases,
        layout,
        primitive,
        closed=np.ones(layout.shape, bool),
        rated_amps=kept.rated_amps,
        rated_kva=kva,
        windings=tuple(
            Winding(kv, kva, delta, **_TAP_CHANGER) for kv, delta in zip(kvs, deltas, strict=True)
        ),
    )


def _restore_grounds(primitive: np.ndarray) -> list[bool]:
    """Fills in the last conductor of each grounded winding, and says which those are.

    `primitive` is (terminals, conductors, terminals, conductors).
    """
    grounded = []
    for k in range(len(primitive)):
        own = primitive[k, :, k]
        grounded.append(bool(np.abs(own.sum(axis=1)).max() > _ANTIFLOAT * np.abs(own).max()))
        if grounded[k]:
            primitive[:, :, k, -1] = -primitive[:, :, k].sum(axis=2)
            primitive[k, -1] = -primitive[k].sum(axis=0)
    return grounded


def _others(feeder: Feeder, left: dict[tuple[int, int], complex]) -> Iterator[Element]:
    if not left:
        return
    row, column = np.array(list(left)).T
    matrix = scipy.sparse.csr_matrix((list(left.values()), (row, column)), shape=feeder.network.shape)
    island = topology.islands(row, column, len(feeder.nodes))
    for label in np.unique(island[row]):
        nodes = np.flatnonzero(island == label)
        layout, primitive = _by_terminal(feeder, nodes, 0, matrix[nodes][:, nodes].toarray())
        yield _plain(f"other.{feeder.nodes[nodes[0]]}", "other", layout, primitive)


def _plain(name: str, kind: str, layout: np.ndarray, primitive: np.ndarray) -> Element:
    return Element(
        name, kind, int((layout[0] != GROUND).sum()), layout, primitive, np.ones(layout.shape, bool)
    )


def _by_terminal(
    feeder: Feeder, nodes: np.ndarray, near: int, matrices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Makes a terminal of the first `near` nodes and of each bus among the rest, and fills them up with the ground.

    Returns the (terminals, conductors) nodes, and the (..., nodes, nodes) matrices on those conductors.
    """
    terminals = defaultdict(list)
    for k, bus in enumerate(feeder.buses.of_node[nodes].tolist()):
        terminals[-1 if k < near else bus].append(k)
    width = max(map(len, terminals.values()), default=0) + 1
    picked = np.array([[*own, *[-1] * (width - len(own))] for own in terminals.values() or [[]]])
    padded = np.zeros((*matrices.shape[:-2], len(nodes) + 1, len(nodes) + 1), np.complex128)
    padded[..., :-1, :-1] = matrices
    return np.append(nodes, GROUND)[picked], np.ascontiguousarray(
        padded[..., picked.reshape(-1, 1), picked.ravel()]
    )
