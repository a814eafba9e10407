"""Reads regulators, capacitor controls and switchgear, and picks the taps and statuses that are controls by default."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pydsse.grid.controls import CapacitorControl, Control, Regulator, Switchgear
from pydsse.grid.element import Element
from pydsse.grid.elements import Elements
from pydsse.grid.matrices import GROUND
from pydsse.opendss.engine import Engine
from pydsse.opendss.network import capacitor_states, in_order

# Each kind of switchgear, and its property that holds the current at which it opens.
SWITCHGEAR = {"fuse": "ratedcurrent", "relay": "phasetrip", "recloser": "phasetrip", "swtcontrol": ""}
_REGULATOR_NUMBERS = """vreg band ptratio ctprim r x ldc_z vlimit remoteptratio revvreg revband revr revx rev_z
    revthreshold delay tapdelay revdelay""".split()
_REGULATOR_FLAGS = ("reversible", "cogen", "revneutral", "inversetime")
_CAPACITOR_NUMBERS = (
    "onsetting offsetting ptratio ctratio vmin vmax pctminkvar delay delayoff deadtime".split()
)

Relay = TypeVar("Relay", Regulator, CapacitorControl)
Settings = dict[str, Any]


def controlled_element(engine: Engine, kind: str) -> tuple[str, str]:
    """The kind and the name of what the active regcontrol or capcontrol moves."""
    if kind == "capcontrol":
        return "capacitor", f"capacitor.{engine.text('capacitor')}"
    name = engine.text("transformer")
    is_auto = name in engine.names("autotrans") and name not in engine.names("transformer")
    kind = "autotrans" if is_auto else "transformer"
    return kind, f"{kind}.{name}"


def read_state(engine: Engine, kind: str, element: str, winding: int) -> float:
    """A capacitor's closed steps, or the tap of a transformer's winding."""
    if kind == "capacitor":
        engine.activate(element)
        return sum(capacitor_states(engine)) if engine.all_closed() else 0.0
    if kind == "autotrans":  # it has no interface of its own
        engine.activate(element)
        return engine.numbers("taps")[winding - 1]
    engine.dss.Transformers.Name(element.removeprefix("transformer."))
    engine.dss.Transformers.Wdg(winding)
    return engine.dss.Transformers.Tap()


class ControlSettings:
    """What the script says of its controls. It is read before the circuit is spoilt, and joined to the elements after."""

    def __init__(self, engine: Engine, nodes: Sequence[str]) -> None:
        self._engine, self._node = engine, {name: k for k, name in enumerate(nodes)}
        self._free = not engine.controls_are_off()
        self._regulators = [self._regulator(name) for _, name in engine.members("regcontrol", enabled=False)]
        self._capacitors = [self._capacitor(name) for _, name in engine.members("capcontrol", enabled=False)]
        self._switchgear = [
            self._gear(kind, name) for kind, name in engine.members(*SWITCHGEAR, enabled=False)
        ]
        self._unordered = {
            name for _, name in engine.members("capacitor") if not in_order(capacitor_states(engine))
        }

    def joined_to(
        self, elements: Elements
    ) -> tuple[
        tuple[Control, ...], tuple[Regulator, ...], tuple[CapacitorControl, ...], tuple[Switchgear, ...]
    ]:
        def present(listed: list[tuple[str, Settings]]) -> list[Settings]:
            return [
                settings | {"element": elements.index(name)} for name, settings in listed if name in elements
            ]

        regulators = [_regulator_on(elements[each["element"]], each) for each in present(self._regulators)]
        capacitors = [CapacitorControl(**each) for each in present(self._capacitors)]
        switchgear = [Switchgear(**each) for each in present(self._switchgear)]
        controls = (*_regulated_taps(regulators), *self._statuses(elements, switchgear))
        index = {control.element: k for k, control in enumerate(controls)}
        return controls, _numbered(regulators, index), _numbered(capacitors, index), tuple(switchgear)

    def _statuses(self, elements: Elements, switchgear: list[Switchgear]) -> list[Control]:
        """Of capacitors, switches and opened lines, wherever one number describes the element."""
        switched = np.isin(
            np.arange(len(elements)), [each.element for each in switchgear if each.kind == "swtcontrol"]
        )
        lines = (elements.kind == "line") & (elements.is_switch | switched | (elements.status == 0))
        found = []
        for k in np.flatnonzero(elements.enabled & (lines | (elements.kind == "capacitor"))).tolist():
            element = elements[k]
            ganged = element.status == 0 or element.closed[:, : element.phases].all()
            if ganged and element.name not in self._unordered:
                found.append(Control(k))
        return found

    def _regulator(self, name: str) -> tuple[str, Settings]:
        engine = self._engine
        settings = self._relay(name, _REGULATOR_NUMBERS, _REGULATOR_FLAGS)
        settings |= {key: int(engine.number(key)) for key in ("winding", "tapwinding", "maxtapchange")}
        settings["active"] &= settings["maxtapchange"] > 0
        settings["bus"], remote = self._bus(engine.text("bus"), phases=1, conductors=2)
        settings["remote_ends"] = (remote,) if remote else ()
        return controlled_element(engine, "regcontrol")[1], settings

    def _capacitor(self, name: str) -> tuple[str, Settings]:
        engine = self._engine
        settings = self._relay(name, _CAPACITOR_NUMBERS, ("voltoverride",))
        settings |= {key: engine.text(key) for key in ("type", "controlsignal")}
        settings["ctphase"] = _phase_choice(engine.text("ctphase"))
        settings["terminal"] = int(engine.number("terminal"))
        phases = engine.dss.CktElement.NumPhases()
        settings["vbus"], settings["vbus_nodes"] = self._bus(engine.text("vbus"), phases, phases)
        _, capacitor = controlled_element(engine, "capcontrol")
        settings["monitored"] = engine.text("element") or capacitor

        engine.activate(capacitor)
        between_phases = engine.text("conn") == "delta" and isinstance(settings["ptphase"], int)
        engine.activate(settings["monitored"])
        monitored = engine.dss.CktElement
        bus = monitored.BusNames()[settings["terminal"] - 1].lower()
        _, nodes = self._bus(bus, monitored.NumPhases(), monitored.NumPhases())
        others = (*nodes[1:], nodes[0]) if between_phases and len(nodes) > 1 else (GROUND,) * len(nodes)
        return capacitor, settings | {"ends": tuple(zip(nodes, others, strict=True))}

    def _relay(self, name: str, numbers: Sequence[str], flags: Sequence[str]) -> Settings:
        engine = self._engine
        return {
            "name": name,
            "control": -1,
            "active": self._free and engine.dss.CktElement.Enabled(),
            "ptphase": _phase_choice(engine.text("ptphase")),
            **{key: engine.number(key) for key in numbers},
            **{key: engine.text(key) == "yes" for key in flags},
        }

    def _gear(self, kind: str, name: str) -> tuple[str, Settings]:
        engine = self._engine
        return engine.text("switchedobj"), {
            "name": name,
            "kind": kind,
            "terminal": int(engine.number("switchedterm")),
            "active": engine.dss.CktElement.Enabled(),
            "amps": engine.number(SWITCHGEAR[kind]) if SWITCHGEAR[kind] else np.nan,
        }

    def _bus(self, text: str, phases: int, conductors: int) -> tuple[str, tuple[int, ...]]:
        """A connection such as 671.2, where the phases default to 1, 2, 3 and the other conductors to the ground."""
        if not text:
            return "", ()
        bus, *given = text.split(".")
        numbers = [*given, *(k + 1 if k < phases else 0 for k in range(len(given), conductors))]
        return bus, tuple(self._node.get(f"{bus}.{number}", GROUND) for number in numbers[:conductors])


def _phase_choice(text: str) -> int | str:
    return int(text) if text.isdigit() else text


def _regulator_on(transformer: Element, settings: Settings) -> Regulator:
    winding = settings["winding"]
    if not transformer.windings[winding - 1].delta:
        settings["remote_ends"] = tuple((node, GROUND) for node, _ in settings["remote_ends"])
    return Regulator(ends=transformer.winding_ends(winding), **settings)


def _regulated_taps(regulators: list[Regulator]) -> list[Control]:
    """A transformer that is regulated on two windings has none, since no one number describes it."""
    windings: dict[int, set[int]] = defaultdict(set)
    for regulator in regulators:
        windings[regulator.element].add(regulator.tapwinding)
    return [Control(element, min(tapped)) for element, tapped in sorted(windings.items()) if len(tapped) == 1]


def _numbered(relays: list[Relay], index: Mapping[int, int]) -> tuple[Relay, ...]:
    return tuple(replace(relay, control=index.get(relay.element, -1)) for relay in relays)
