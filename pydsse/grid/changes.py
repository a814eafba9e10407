"""Feeders with one element changed, and the derivatives of Y by such changes.

A changed feeder keeps the base case of the script; physics.base_case solves its own.
Every function raises InputError for a name that the feeder lacks.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from pydsse.errors import InputError, nearest
from pydsse.grid.controls import tapped_winding
from pydsse.grid.element import Element
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import Block, Entries

if TYPE_CHECKING:
    import scipy.sparse

Which = int | str  # an element's index or name


def with_elements(feeder: Feeder, changed: Iterable[Element]) -> Feeder:
    """With these in the places of their namesakes. It compiles once, however many there are."""
    return replace(feeder, script="", elements=feeder.elements.replaced(list(changed))).recompiled()


def with_impedance(feeder: Feeder, element: Which, factor: complex) -> Feeder:
    """With an element's series impedance times `factor`."""
    if factor == 0 or not np.isfinite(factor):
        raise InputError(f"an impedance's factor must be finite and not 0, but it is {factor}")
    return with_elements(feeder, [feeder.elements[element].with_impedance(factor)])


def with_tap(feeder: Feeder, element: Which, tap: float, winding: int | None = None) -> Feeder:
    """With a transformer's tap at this ratio: by default, on the winding that tap:NAME stands for."""
    if not 0 < tap < np.inf:
        raise InputError(f"a tap is a positive ratio, such as 1.025, not {tap}")
    return with_elements(feeder, [feeder.elements[element].with_tap(_winding(feeder, element, winding), tap)])


def with_status(feeder: Feeder, element: Which, status: int) -> Feeder:
    """With an element open at 0, or else closed, even if it was disabled. A capacitor gets that many steps."""
    before = feeder.elements[element]
    if status not in range(before.steps + 1):
        raise InputError(
            f"the status of {before.name} is a whole number from 0 to {before.steps}, not {status}"
        )
    return with_elements(feeder, [before.with_status(int(status))])


def with_connection(feeder: Feeder, name: str, moves: Mapping[str, str]) -> Feeder:
    """With the conductors of an element or a device on other nodes, as in {"671.1": "671.2"} for another phase."""
    if name.lower() not in feeder.devices:
        return with_elements(feeder, [_reconnected(feeder, name, moves)])
    branches = feeder.branches
    own = branches.device == feeder.devices.index(name.lower())
    ends = branches.ends.copy()
    ends[own] = _moved(feeder, name, ends[own], moves)
    ports = np.union1d(feeder.ports, ends[ends < len(feeder.nodes)])
    return replace(feeder, script="", branches=replace(branches, ends=ends), ports=ports)


@dataclass(frozen=True, eq=False, repr=False)
class Derivatives:
    """∂Y/∂θ for several parameters θ, in siemens. `entries.owner` is the parameter of each entry."""

    count: int
    shape: tuple[int, int]
    entries: Entries

    def matrix(self, parameter: int = 0) -> "scipy.sparse.csr_matrix":
        own = self.entries.owner == parameter
        return Entries(*(array[own] for array in self.entries)).summed(self.shape)

    def scores(self, multipliers: np.ndarray, voltages: np.ndarray) -> np.ndarray:
        """λᵀ (∂Y/∂θ) V for every parameter at once: from two (..., nodes) arrays to (..., parameters)."""
        owner, row, column, value = self.entries
        products = multipliers[..., row] * voltages[..., column]
        weights = Entries(owner, np.arange(len(owner)), owner, value).summed((len(owner), self.count))
        batch = products.shape[:-1]
        return (products.reshape(int(np.prod(batch)), len(owner)) @ weights).reshape(*batch, self.count)


def by_impedance(feeder: Feeder, elements: Iterable[Which]) -> Derivatives:
    """Y's derivative by the factor of each element's series impedance, at 1."""
    chosen = [feeder.elements[each] for each in elements]
    return _derivatives(feeder, [_on_nodes(each, each.by_impedance()) for each in chosen])


def by_tap(feeder: Feeder, elements: Iterable[Which], winding: int | None = None) -> Derivatives:
    """Y's derivative by each transformer's tap."""
    chosen = [(feeder.elements[each], _winding(feeder, each, winding)) for each in elements]
    return _derivatives(feeder, [_on_nodes(each, each.by_tap(number)) for each, number in chosen])


def by_status(feeder: Feeder, elements: Iterable[Which]) -> Derivatives:
    """Y with each element closed, less Y with it open.

    A disabled element may touch nodes that the feeder lacks: use Feeder.with_controls first.
    """
    chosen = [feeder.elements[each] for each in elements]
    for each in chosen:
        if each.nodes.max() >= len(feeder.nodes):
            raise InputError(
                f"{each.name} ends at a node that the feeder lacks; add its status as a control first"
            )
    return _derivatives(feeder, [_on_nodes(each, each.status_terms().sum(axis=0)) for each in chosen])


def by_connection(feeder: Feeder, changes: Iterable[tuple[Which, Mapping[str, str]]]) -> Derivatives:
    """Y after each (element, moves) of with_connection, less Y before it."""
    blocks = []
    for which, moves in changes:
        before, after = feeder.elements[which], _reconnected(feeder, which, moves)
        nodes = np.concatenate([after.nodes.ravel(), before.nodes.ravel()])
        blocks.append(Block(nodes, nodes, np.kron(np.diag([1, -1]), before.primitive)))
    return _derivatives(feeder, blocks)


def _derivatives(feeder: Feeder, blocks: list[Block]) -> Derivatives:
    return Derivatives(len(blocks), feeder.network.shape, Entries.of(blocks))


def _on_nodes(element: Element, matrix: np.ndarray) -> Block:
    return Block(element.nodes.ravel(), element.nodes.ravel(), matrix)


def _winding(feeder: Feeder, which: Which, winding: int | None) -> int:
    index = feeder.elements.index(which)
    transformer = feeder.elements[index]
    if winding is None:
        controlled = [each.winding for each in feeder.controlled if each.element == index and each.winding]
        return controlled[0] if controlled else tapped_winding(transformer)
    if winding not in range(1, len(transformer.windings) + 1):
        raise InputError(f"{transformer.name} has no winding {winding}")
    return winding


def _reconnected(feeder: Feeder, which: Which, moves: Mapping[str, str]) -> Element:
    element = feeder.elements[which]
    return replace(element, nodes=_moved(feeder, element.name, element.nodes, moves))


def _moved(feeder: Feeder, name: str, nodes: np.ndarray, moves: Mapping[str, str]) -> np.ndarray:
    def index(node: str) -> int:
        if node.lower() not in feeder.node_index:
            raise InputError(f"the feeder has no node {node}{nearest(node.lower(), feeder.nodes)}")
        return feeder.node_index[node.lower()]

    moved = nodes.copy()
    for old, new in moves.items():
        if index(old) not in nodes:
            raise InputError(f"{name} is not connected to {old}")
        moved[nodes == index(old)] = index(new)
    return moved
