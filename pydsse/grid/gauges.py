"""The currents that load the lines and the transformers, and what each may be."""

from dataclasses import dataclass

import numpy as np

from pydsse.grid.controls import Control
from pydsse.grid.element import TRANSFORMERS
from pydsse.grid.elements import Elements
from pydsse.grid.matrices import GROUND, ReadOnly, SwitchedMatrix
from pydsse.grid.network import Terminals, conductor_currents


@dataclass(frozen=True, eq=False, repr=False)
class Gauges(ReadOnly):
    """The wye side of each delta-wye transformer, whose windings' currents the delta side hides, and then the terminals."""

    current: SwitchedMatrix  # (gauges, nodes): volts to amperes
    element: np.ndarray
    rated_amps: np.ndarray  # of a line's conductor, or else NaN
    rated_va: (
        np.ndarray
    )  # a transformer phase's nameplate, as these amperes times the volts across `ends`; else NaN
    ends: np.ndarray  # (gauges, 2)
    terminals: slice


def find_gauges(elements: Elements, controls: tuple[Control, ...], terminals: Terminals) -> Gauges:
    owner, terminal, place = elements.conductors
    windings, nodes = elements.windings, terminals.current.shape[1]
    is_transformer = np.isin(elements.kind, TRANSFORMERS) & np.isin(
        np.arange(len(elements)), windings.element
    )
    wound = np.flatnonzero(is_transformer[owner])
    phases, first = elements.phases[owner[wound]], np.searchsorted(windings.element, owner[wound])
    side = (phases > 1) & windings.delta[first] & ~windings.delta[np.minimum(first + 1, len(windings.kv) - 1)]
    is_delta = (phases > 1) & windings.delta[first + side]
    far_end = np.select([phases == 1, is_delta], [1 - place[wound], (place[wound] + 1) % phases], phases)
    is_auto = elements.kind[owner[wound]] == "autotrans"
    counts = (terminal[wound] == side) & (place[wound] < np.maximum(phases, 2 - is_auto))

    rated_va, other = np.full(len(owner), np.nan), np.full(len(owner), GROUND)
    rated_va[wound[counts]] = (1000 * windings.kva[first + side] / phases * np.where(is_delta, 3**0.5, 1))[
        counts
    ]
    across = counts & ~is_auto
    other[wound[across]] = elements.node[(wound - place[wound] + far_end)[across]]

    wyes = np.flatnonzero((terminal > 0) & (rated_va > 0) & (elements.node != GROUND))
    row = np.full(len(owner), GROUND)
    row[wyes] = np.arange(len(wyes))
    at_first = np.flatnonzero((terminal == 0) & (elements.node != GROUND))
    stride = nodes + elements.node.max(initial=0)
    keys, which = np.unique(owner[at_first] * stride + elements.node[at_first], return_index=True)
    of_terminals = at_first[which[np.searchsorted(keys, terminals.element * stride + terminals.node)]]
    conductor = np.append(wyes, of_terminals)
    amps = np.where((elements.kind == "line") & (elements.rated_amps > 0), elements.rated_amps, np.nan)
    return Gauges(
        current=conductor_currents(elements, controls, row, (len(wyes), nodes)).above(terminals.current),
        element=owner[conductor],
        rated_amps=amps[owner[conductor]],
        rated_va=rated_va[conductor],
        ends=np.column_stack([elements.node, other])[conductor],
        terminals=slice(len(wyes), None),
    )
