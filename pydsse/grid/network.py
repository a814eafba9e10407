"""Compiles the elements into Y, the currents at their terminals and the links between buses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pydsse.grid.controls import Control
from pydsse.grid.element import TRANSFORMERS, Element
from pydsse.grid.elements import Elements
from pydsse.grid.matrices import GROUND, Block, Entries, ReadOnly, SwitchedMatrix, Term, assemble

_WITH_TERMINALS = ("line", "reactor", *TRANSFORMERS)


@dataclass(frozen=True, eq=False, repr=False)
class Terminals(ReadOnly):
    """The conductors of each line's and transformer's first terminal, such as line.650632.1."""

    names: tuple[str, ...]
    element: np.ndarray
    node: np.ndarray
    rated_amps: np.ndarray
    current: SwitchedMatrix  # (terminals, nodes): volts to the amperes that flow in

    def of_element(self, element: int) -> np.ndarray:
        """The rows whose powers add up to all that flows into an element's first terminal."""
        return np.flatnonzero(self.element == element)


@dataclass(frozen=True, eq=False, repr=False)
class Buses(ReadOnly):
    names: tuple[str, ...]
    of_node: np.ndarray
    coordinates: np.ndarray  # (buses, 2), NaN where the model has none
    links: np.ndarray  # (links, 2) buses that a closed element joins
    link_km: np.ndarray


def compile_network(
    elements: Elements, controls: Sequence[Control], phase: np.ndarray
) -> tuple[SwitchedMatrix, Terminals]:
    """Y and the terminals, given each node's phase number. A disabled element has terminals if it has a control."""
    names, first_conductors, row = _terminal_rows(elements, controls, phase)
    owner = elements.conductors[0][first_conductors]
    terminals = Terminals(
        names=names,
        element=owner,
        node=elements.node[first_conductors],
        rated_amps=elements.rated_amps[owner],
        current=conductor_currents(elements, controls, row, (len(names), len(phase))),
    )
    return conductor_currents(elements, controls, elements.node, (len(phase), len(phase))), terminals


def conductor_currents(
    elements: Elements, controls: Sequence[Control], row: np.ndarray, shape: tuple[int, int]
) -> SwitchedMatrix:
    """From the nodes' volts to the amperes that flow into the conductors, each added to its `row` unless that is GROUND."""
    terms = []
    for k, control in enumerate(controls):
        own = slice(*elements.first_conductor[control.element : control.element + 2])
        if (row[own] != GROUND).any():
            for order, matrix in _terms(elements[control.element], control.winding):
                terms.append(Term(k, order, Block(row[own], elements.node[own], matrix)))
    return assemble(shape, elements.entries(rows=row), terms)


def currents_into(
    elements: Elements,
    controls: Sequence[Control],
    index: int,
    terminal: int,
    nodes: Sequence[int],
    size: int,
) -> SwitchedMatrix:
    """(len(nodes), size): from the nodes' volts to the amperes into an element's terminal at each of `nodes`."""
    element = elements[index]
    row = np.full(element.nodes.shape, GROUND)
    # An autotransformer's series winding ends at the terminal of its common winding.
    at = slice(None) if element.kind == "autotrans" else terminal - 1
    for k, node in enumerate(nodes):
        row[at][element.nodes[at] == node] = k
    rows, columns = row.ravel(), element.nodes.ravel()
    terms = [
        Term(k, order, Block(rows, columns, matrix))
        for k, control in enumerate(controls)
        if control.element == index
        for order, matrix in _terms(element, control.winding)
    ]
    return assemble((len(nodes), size), Entries.of([Block(rows, columns, element.primitive)]), terms)


def compile_links(elements: Elements, bus_of_node: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of buses that a closed element joins, and its length in km."""
    owner, terminal, place = elements.conductors
    conductor = np.arange(len(owner))
    across = elements.entries(
        np.where(terminal == 0, conductor, GROUND), np.where(terminal > 0, conductor, GROUND)
    )
    far = np.flatnonzero((terminal > 0) & (place == 0) & np.isin(owner, across.owner))
    ends = elements.node[np.column_stack([elements.first_conductor[owner[far]], far])]
    buses = bus_of_node[ends]
    joins = (ends != GROUND).all(axis=1) & (buses[:, 0] != buses[:, 1])
    links = dict(zip(map(tuple, buses[joins].tolist()), elements.km[owner[far[joins]]].tolist(), strict=True))
    return np.array(list(links), dtype=np.int64).reshape(-1, 2), np.array(list(links.values()))


def _terms(element: Element, winding: int) -> Iterator[tuple[int, np.ndarray]]:
    if winding:
        return zip((-1, -2), element.tap_terms(winding), strict=True)
    return enumerate(element.status_terms(), 1)


def _terminal_rows(
    elements: Elements, controls: Sequence[Control], phase: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The terminals' names, a conductor of each, and each conductor's row or else GROUND."""
    owner, terminal, place = elements.conductors
    # The other conductors of an autotransformer's first terminal are the far ends of its series winding.
    metered = np.where(elements.kind == "autotrans", elements.phases, elements.width)
    metered *= np.isin(elements.kind, _WITH_TERMINALS)
    eligible = (terminal == 0) & (place < metered[owner]) & (elements.node != GROUND)
    # Those of disabled elements come last, so that a further control moves no earlier row.
    disabled = [control.element for control in controls if not elements.enabled[control.element]]
    listed = np.concatenate(
        [
            np.flatnonzero(eligible & elements.enabled[owner]),
            *(np.flatnonzero(eligible & (owner == k)) for k in disabled),
        ]
    )
    index: dict[str, int] = {}
    row = np.full(len(owner), GROUND)
    row[listed] = [
        index.setdefault(f"{elements.names[k]}.{number}", len(index))
        for k, number in zip(owner[listed].tolist(), phase[elements.node[listed]].tolist(), strict=True)
    ]
    return tuple(index), listed[np.unique(row[listed], return_index=True)[1]], row
