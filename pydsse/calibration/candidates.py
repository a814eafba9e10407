"""The meters that could be added: everywhere on the feeder, or as a user's table lists them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pydsse.errors import InputError, nearest, some_of
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND
from pydsse.metering.channels import normalised
from pydsse.tables.cells import Source, read_cells
from pydsse.tables.findings import Findings
from pydsse.tables.layout import DEFAULT_LAYOUT, Layout
from pydsse.tables.names.places import places_of
from pydsse.tables.numbers import Numbers

QUANTITIES = {"voltage": ("v",), "flow": ("p", "q"), "phasor": ("v", "vang")}
COSTS = {"voltage": 1.0, "flow": 2.0, "phasor": 4.0}  # relative, where the user gives none
KINDS = tuple(QUANTITIES)
_COLUMNS = ("place", "kind", "cost")


@dataclass(frozen=True)
class Candidate:
    kind: str
    place: str
    channels: tuple[str, ...]
    cost: float

    @classmethod
    def at(cls, kind: str, place: str, points: Sequence[str], cost: float | None = None) -> "Candidate":
        channels = tuple(f"{quantity}:{point}" for point in points for quantity in QUANTITIES[kind])
        return cls(kind, place, channels, COSTS[kind] if cost is None else cost)


def checked_kinds(kinds: str | Sequence[str]) -> list[str]:
    """From names, or one text of them between commas. Raises InputError for an unknown one."""
    names = [normalised(name) for name in (kinds.split(",") if isinstance(kinds, str) else kinds)]
    if not names or not set(names) <= set(KINDS):
        raise InputError(f"the kinds are some of {', '.join(KINDS)}, not {','.join(names)!r}")
    return names


def everywhere(feeder: Feeder, kinds: Sequence[str]) -> list[Candidate]:
    """One-phase meters: of voltage at each energised phase, and of flow in each phase of a line or a transformer."""
    voltages = _voltage_points(feeder, np.arange(len(feeder.nodes)))
    terminals = feeder.terminals
    in_series = np.isin(feeder.elements.kind[terminals.element], ("line", "transformer"))
    flows = _flow_points(feeder, np.flatnonzero(in_series))
    return [
        Candidate.at(kind, point, [point])
        for kind in dict.fromkeys(kinds)
        for point in (flows if kind == "flow" else voltages)
    ]


def _voltage_points(feeder: Feeder, nodes: np.ndarray) -> list[str]:
    """Each phase to its neutral or the ground, or to another phase where there is no ground."""
    ends = feeder.supply.nodes.ends
    return [
        feeder.nodes[first] + ("" if second == GROUND else f".{feeder.phase[second]}")
        for first, second in ends[np.isin(ends[:, 0], nodes)].tolist()
    ]


def _flow_points(feeder: Feeder, rows: np.ndarray) -> list[str]:
    return [feeder.terminals.names[k] for k in rows[feeder.phase_nodes[feeder.terminals.node[rows]]]]


def read_candidates(source: Source, feeder: Feeder, layout: Layout | None = None) -> list[Candidate]:
    """From a table place,kind,cost, of which only the place is needed. Raises InputError that names each bad row."""
    layout = layout or DEFAULT_LAYOUT
    cells = read_cells(source, "candidates", lambda name: name == "place", layout)
    if "place" not in cells.columns:
        raise InputError(
            f"{cells.label} needs the columns place,kind,cost, but it has {','.join(cells.columns)}"
        )
    findings = Findings()
    for name in cells.columns:
        if name not in (*_COLUMNS, "note", "index"):
            if nearest(name, set(_COLUMNS) - cells.columns.keys()):
                findings.refuse(f"{cells.label}: the column {name!r} is not one of {', '.join(_COLUMNS)}")
            findings.count(f"{cells.label}: columns that it does not use are left out", repr(name))
    places, kinds = (
        [normalised(text or "") for text in cells.text(name).to_pylist()]
        if name in cells.columns
        else [""] * len(cells.rows)
        for name in ("place", "kind")
    )
    costs = np.full(len(cells.rows), np.nan)
    if "cost" in cells.columns:
        (costs,) = Numbers(layout.decimal, "", findings, allows_words=False).columns(cells, ["cost"])
    findings.raise_problems()

    found = []
    for row, place, kind, cost in zip(cells.rows, places, kinds, costs.tolist(), strict=True):
        try:
            if not 0 < cost < np.inf and not np.isnan(costs).all():
                raise InputError("where one meter has a cost, each needs one above zero")
            found.append(_listed(feeder, place, kind, None if np.isnan(cost) else cost))
        except InputError as error:
            findings.refuse(f"{cells.label}: {error}", [f"row {row}"])
    findings.raise_problems()
    findings.give_notes()
    if not found:
        raise InputError(f"{cells.label} lists no places")
    return found


def _listed(feeder: Feeder, place: str, kind: str, cost: float | None) -> Candidate:
    """A bus or an element gets a meter on all its phases. With no kind, an element's is of flow and any other of voltage."""
    if kind and kind not in KINDS:
        raise InputError(f"the kind is one of {', '.join(KINDS)}, not {kind!r}")
    known = places_of(feeder)
    if place in feeder.buses.names:
        nodes = np.flatnonzero(feeder.buses.of_node == feeder.buses.names.index(place))
        is_flow, points = False, _voltage_points(feeder, nodes)
    elif not (name := known.named(place)):
        options = [*feeder.buses.names, *feeder.nodes, *feeder.devices, *feeder.elements.names]
        raise InputError(f"the feeder has no bus, node, load or line {place!r}{nearest(place, options)}")
    elif name in feeder.elements.names:
        rows = feeder.terminals.of_element(feeder.elements.index(name))
        is_flow, points = True, _flow_points(feeder, rows)
    else:
        is_flow, points = not known.has(f"v:{name}"), [name]
    candidate = Candidate.at(kind or ("flow" if is_flow else "voltage"), place, points, cost)
    if not points:
        raise InputError(f"{place} has no energised phase to meter")
    if unknown := [channel for channel in candidate.channels if not known.has(channel)]:
        raise InputError(f"a {kind} meter cannot go at {place}, which has no channel {some_of(unknown, 1)}")
    if kind == "flow" and place in feeder.buses.names:
        raise InputError(f"a flow meter goes in a line or a transformer, and {place} is a bus")
    return candidate
