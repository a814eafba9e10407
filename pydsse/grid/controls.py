"""Taps and statuses, and the equipment that moves them. Settings keep OpenDSS's names and units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pydsse.errors import InputError
from pydsse.grid.element import Element
from pydsse.grid.elements import Elements
from pydsse.grid.matrices import ReadOnly

Pairs = tuple[tuple[int, ...], ...]  # two nodes for each phase, of which the second may be GROUND


@dataclass(frozen=True)
class Control:
    """The tap of an element's winding, or with winding 0 the element's status."""

    element: int
    winding: int = 0


@dataclass(frozen=True)
class Regulator:
    """A RegControl. It holds |v / ptratio + (r + jx) · i / ctprim| within band / 2 of vreg.

    v is the voltage across the pair of `ends` that `ptphase` picks, and i the current into the winding
    there. With `ldc_z` it holds |v| / ptratio − ldc_z · |i| / ctprim. With a remote `bus` it holds the
    voltage across `remote_ends` over `remoteptratio`, with no compensation. Above `vlimit`, unless that
    is 0, it lowers |v| / ptratio to it. When more than `revthreshold` kW flow backwards, a `cogen`
    regulator takes its rev settings; a `reversible` one also regulates its other side, v / tap.
    """

    name: str
    element: int
    control: int  # an index of Feeder.controls, or −1 if no one number describes the transformer's taps
    active: bool  # it is enabled and may move, and the script has not turned the controls off
    winding: int  # that it senses
    tapwinding: int
    ends: Pairs
    vreg: float
    band: float
    ptratio: float
    ctprim: float
    r: float
    x: float
    ptphase: int | Literal["min", "max"] = 1
    ldc_z: float = 0.0
    vlimit: float = 0.0
    bus: str = ""
    remote_ends: Pairs = ()
    remoteptratio: float = 60.0
    reversible: bool = False
    cogen: bool = False
    revvreg: float = 120.0
    revband: float = 3.0
    revr: float = 0.0
    revx: float = 0.0
    rev_z: float = 0.0
    revthreshold: float = 100.0
    revneutral: bool = False  # in reverse, it goes to a tap of 1
    delay: float = 15.0  # seconds, as are the next two
    tapdelay: float = 2.0
    revdelay: float = 60.0
    inversetime: bool = False
    maxtapchange: int = 16


@dataclass(frozen=True)
class CapacitorControl:
    """A CapControl. It closes a step at `onsetting` and opens one at `offsetting` of what `type` names."""

    name: str
    element: int  # the capacitor
    control: int  # an index of Feeder.controls, or −1 if no one number describes the capacitor's steps
    active: bool
    type: str  # current, voltage, kvar, time, powerfactor or follow
    monitored: str  # the name of an element or a device
    terminal: int
    ends: Pairs  # across which it reads each phase's voltage at that terminal
    onsetting: float
    offsetting: float
    ptratio: float
    ctratio: float
    ptphase: int | Literal["min", "max", "avg"]
    ctphase: int | Literal["min", "max", "avg"]
    voltoverride: bool
    vmin: float
    vmax: float
    vbus: str  # where the override reads the voltage, if not at the terminal
    vbus_nodes: tuple[int, ...]
    pctminkvar: float
    controlsignal: str
    delay: float  # seconds, as are the next two
    delayoff: float
    deadtime: float


@dataclass(frozen=True)
class Switchgear:
    """What opens an element. A fuse opens one conductor at a time, and the others all phases."""

    name: str
    kind: str  # fuse, recloser, relay or swtcontrol
    element: int
    terminal: int
    active: bool
    amps: float  # a fuse's rating, or the phase current that trips; NaN for a swtcontrol


@dataclass(frozen=True, eq=False, repr=False)
class ControlTable(ReadOnly):
    """Arrays in the order of Feeder.controls."""

    kind: np.ndarray  # tap, capacitor or switch
    element: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    step: np.ndarray
    moved_by: np.ndarray  # regcontrol, capcontrol, a kind of Switchgear, or empty if only a crew moves it


def control_table(
    elements: Elements,
    controls: Sequence[Control],
    regulators: Sequence[Regulator],
    capacitor_controls: Sequence[CapacitorControl],
    switchgear: Sequence[Switchgear],
) -> ControlTable:
    """Ranges come from the elements, and `moved_by` from the equipment that is active."""
    tap_movers = {each.element: "regcontrol" for each in regulators if each.active}
    status_movers = {each.element: each.kind for each in switchgear if each.active}
    status_movers |= {each.element: "capcontrol" for each in capacitor_controls if each.active}
    kinds, travel, moved_by = [], [], []
    for control in controls:
        element = elements[control.element]
        if control.winding:
            winding = element.windings[control.winding - 1]
            kinds.append("tap")
            travel.append((winding.lowest, winding.highest, winding.step))
        else:
            kinds.append("capacitor" if element.kind == "capacitor" else "switch")
            travel.append((0, element.steps, 1))
        moved_by.append((tap_movers if control.winding else status_movers).get(control.element, ""))
    lowest, highest, step = np.array(travel, np.float64).reshape(-1, 3).T
    owners = np.array([control.element for control in controls], np.int64)
    return ControlTable(np.array(kinds, str), owners, lowest, highest, step, np.array(moved_by, str))


def state_of(elements: Elements, controls: Sequence[Control]) -> np.ndarray:
    """Each control's tap or status, as the elements stand."""
    first_winding = np.searchsorted(elements.windings.element, [each.element for each in controls])
    return np.array(
        [
            elements.windings.tap[first + each.winding - 1] if each.winding else elements.status[each.element]
            for each, first in zip(controls, first_winding, strict=True)
        ],
        np.float64,
    )


def control_named(elements: Elements, name: str) -> Control | None:
    """What status:ELEMENT, tap:TRANSFORMER or tap:TRANSFORMER.WINDING stands for. None if there is no such thing."""
    quantity, _, place = name.partition(":")
    if quantity == "status" and place in elements:
        return Control(elements.index(place))
    if quantity == "tap" and place in elements and elements[place].windings:
        return Control(elements.index(place), tapped_winding(elements[place]))
    place, _, number = place.rpartition(".")
    if quantity == "tap" and place in elements:
        numbers = [str(k + 1) for k in range(len(elements[place].windings))]
        return Control(elements.index(place), int(number)) if number in numbers else None
    return None


def tapped_winding(transformer: Element) -> int:
    """The one winding that is off its neutral tap; else the second of two, or the primary of a centre-tapped unit."""
    if not transformer.windings:
        raise InputError(f"{transformer.name} has no tap")
    off_neutral = [k + 1 for k, winding in enumerate(transformer.windings) if winding.tap != 1]
    if len(off_neutral) == 1:
        return off_neutral[0]
    return 2 if len(transformer.windings) == 2 else 1
