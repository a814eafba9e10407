"""From a feeder of format 1, which had matrices and names but no elements, to format 2.

Every stored array is kept as it is. What format 1 told only by a name is read from the name, once, here.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pydsse.grid import topology
from pydsse.grid.controls import Control, Regulator
from pydsse.grid.devices import Branches, Source, Sources
from pydsse.grid.elements import Elements
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND, SwitchedMatrix
from pydsse.grid.network import Buses, Terminals
from pydsse.grid.validation import validate_arrays, within
from pydsse.migrations.format1_elements import recover_elements

_UNCHANGED = """name script nodes base_volts voltages energised floating ports devices nominal_power drawn_power
    controls state unmodelled""".split()


def upgrade_feeder(stored: dict[str, Any]) -> Feeder:
    """Raises ValueError or KeyError if the record is damaged."""
    feeder = _with_arrays_only(stored)
    validate_arrays(feeder)
    table = stored["regulators"]
    within(table[:, 0].astype(int), len(feeder.controls))
    within(table[:, 1:3].astype(int), len(feeder.nodes) + 1)

    elements = Elements.of(recover_elements(feeder))
    controlled = tuple(_control(feeder, elements, k) for k in range(len(feeder.controls)))
    elements = _with_tap_changers(elements, controlled, feeder.state, table)
    owners = [elements.index(name.rpartition(".")[0]) for name in feeder.terminals.names]
    return replace(
        feeder,
        elements=elements,
        terminals=replace(feeder.terminals, element=np.array(owners, np.int64)),
        sources=replace(feeder.sources, each=_separate_sources(feeder)),
        controlled=controlled,
        regulators=tuple(_regulator(elements, controlled, row, len(feeder.nodes)) for row in table.tolist()),
    )


def _with_arrays_only(stored: dict[str, Any]) -> Feeder:
    terminals, sources = stored["terminals"], stored["sources"]
    return Feeder(
        **{name: stored[name] for name in _UNCHANGED},
        phase=np.array([int(node.rpartition(".")[2]) for node in stored["nodes"]]),
        network=SwitchedMatrix(**stored["network"]),
        buses=Buses(**stored["buses"]),
        terminals=Terminals(
            **terminals | {"current": SwitchedMatrix(**terminals["current"])},
            element=np.zeros(len(terminals["names"]), np.int64),
        ),
        sources=Sources(SwitchedMatrix(**sources["admittance"]), sources["scaled"], sources["fixed"]),
        branches=Branches(**stored["branches"]),
        device_kind=np.array([name.partition(".")[0] for name in stored["devices"]], str),
        device_kva=np.full(len(stored["devices"]), np.nan),
        absent_nodes=(),
        elements=Elements.of([]),
        controlled=(),
        regulators=(),
        capacitor_controls=(),
        switchgear=(),
    )


def _control(feeder: Feeder, elements: Elements, k: int) -> Control:
    quantity, _, name = feeder.controls[k].partition(":")
    if quantity == "status":
        return Control(elements.index(name))
    y = feeder.network
    tapped = y.term_row[
        (y.term_control == k) & (y.term_order == -2)
    ]  # only that winding's own block has 1 / tap²
    return Control(elements.index(name), int(np.isin(elements[name].nodes, tapped).sum(axis=1).argmax()) + 1)


def _with_tap_changers(
    elements: Elements, controlled: tuple[Control, ...], state: np.ndarray, table: np.ndarray
) -> Elements:
    travel = {
        int(row[0]): dict(zip(("step", "lowest", "highest"), row[8:], strict=True)) for row in table.tolist()
    }
    changed = []
    for k, control in enumerate(controlled):
        if control.winding:
            windings = list(elements[control.element].windings)
            windings[control.winding - 1] = windings[control.winding - 1]._replace(
                tap=state[k], **travel.get(k, {})
            )
            changed.append(replace(elements[control.element], windings=tuple(windings)))
    return elements.replaced(changed)


def _regulator(
    elements: Elements, controlled: tuple[Control, ...], row: list[float], ground: int
) -> Regulator:
    control, node, other = map(int, row[:3])
    ptratio, vreg, band, r, x = row[3:8]
    transformer = elements[controlled[control].element]
    ends = tuple(GROUND if end == ground else end for end in (node, other))
    return Regulator(
        name=f"regcontrol.{transformer.name.partition('.')[2]}",
        element=controlled[control].element,
        control=control,
        active=True,
        winding=int((transformer.nodes == node).any(axis=1).argmax()) + 1,
        tapwinding=controlled[control].winding,
        ends=(ends,),  # only those of the sensed phase were kept
        vreg=vreg,
        band=band,
        ptratio=ptratio,
        ctprim=1.0,  # r and x were kept as volts for each ampere
        r=r,
        x=x,
    )


def _separate_sources(feeder: Feeder) -> tuple[Source, ...]:
    """A Vsource for each group of nodes that the sources' admittance joins, and one Isource for all the rest."""
    sources, y = feeder.sources, feeder.sources.admittance
    island, matrix = topology.islands(y.row, y.column, len(feeder.nodes)), y.at_base()
    found = []
    for label in np.unique(island[np.append(y.row, np.flatnonzero(sources.scaled))]):
        nodes = np.flatnonzero(island == label)
        name = f"vsource.{feeder.nodes[nodes[0]]}"
        found.append(Source(name, "vsource", nodes, matrix[nodes][:, nodes].toarray(), sources.scaled[nodes]))
    if len(nodes := np.flatnonzero(sources.fixed)):
        nothing = np.zeros((len(nodes), len(nodes)), np.complex128)
        found.append(Source("isource.all", "isource", nodes, nothing, sources.fixed[nodes]))
    return tuple(found)
