"""Reads lines, transformers, capacitors, reactors, faults and sources, with their primitive admittances."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pydsse.grid.devices import Source
from pydsse.grid.element import Element, Winding
from pydsse.grid.matrices import GROUND
from pydsse.opendss.engine import Engine

SOURCE_KINDS = ("vsource", "isource")
# By OpenDSS's number for a unit: none, mi, kft, km, m, ft, in, cm, mm. Its default line data are for 1,000 ft.
_KM_PER_UNIT = (0.3048, 1.609344, 0.3048, 1.0, 1e-3, 3.048e-4, 2.54e-5, 1e-5, 1e-6)
_KEPT_WHEN_DISABLED = ("line", "capacitor")


def read_sources(engine: Engine, voltages: np.ndarray) -> list[Source]:
    with_ground, sources = np.append(voltages, 0), []
    for kind, name in engine.members(*SOURCE_KINDS):
        nodes, primitive = engine.conductors(), engine.primitive()
        sources.append(
            Source(name, kind, nodes, primitive, primitive @ with_ground[nodes] - engine.currents())
        )
    return sources


def read_elements(engine: Engine) -> tuple[list[Element], list[str]]:
    """The elements, and the names of the nodes that only disabled ones touch. Those follow the engine's nodes.

    This closes and enables things to read them, and so spoils the engine's circuit.
    """
    elements, disabled = [], []
    for kind, name in engine.members(*engine.kinds("TPDClass"), enabled=False):
        if engine.dss.CktElement.Enabled():
            elements.append(_read_element(engine, kind, name))
        elif kind in _KEPT_WHEN_DISABLED:
            disabled.append((kind, name))
    index = {name: k for k, name in enumerate(engine.nodes())}
    count = len(index)
    if disabled:
        elements += _read_disabled(engine, disabled, index)
    return _with_closed_primitives(engine, elements), list(index)[count:]


def capacitor_states(engine: Engine) -> list[float]:
    return engine.numbers("states")


def _read_element(engine: Engine, kind: str, name: str) -> Element:
    active = engine.dss.CktElement
    nodes, phases = engine.conductors().reshape(active.NumTerminals(), -1), active.NumPhases()
    if engine.all_closed():
        closed, conducts = np.ones(nodes.shape, bool), True
    else:
        closed = engine.closed_conductors()
        conducts = bool(closed[:, :phases].any(axis=1).all())
    own = _OWN_FACTS[kind](engine, name.removeprefix(f"{kind}.")) if kind in _OWN_FACTS else {}
    status = own.pop("status", 1) * int(conducts)
    return Element(
        name, kind, phases, nodes, engine.primitive(), closed, status, rated_amps=active.NormalAmps(), **own
    )


def _line_facts(engine: Engine, name: str) -> dict[str, Any]:
    line = engine.dss.Lines
    line.Name(name)
    return {"km": line.Length() * _KM_PER_UNIT[line.Units()], "is_switch": line.IsSwitch()}


def _transformer_facts(engine: Engine, name: str) -> dict[str, Any]:
    unit, windings = engine.dss.Transformers, []
    unit.Name(name)
    for number in range(1, unit.NumWindings() + 1):
        unit.Wdg(number)
        travel = _travel(unit.MinTap(), unit.MaxTap(), unit.NumTaps())
        windings.append(Winding(unit.kV(), unit.kVA(), unit.IsDelta(), unit.Tap(), *travel))
    return _with_magnetising(engine, windings)


def _autotransformer_facts(engine: Engine, name: str) -> dict[str, Any]:
    windings = []
    for number in range(1, int(engine.number("windings")) + 1):
        engine.dss.Properties.Value("wdg", number)
        kv, kva, tap = (engine.number(key) for key in ("kv", "kva", "tap"))
        travel = _travel(*(engine.number(key) for key in ("mintap", "maxtap", "numtaps")))
        windings.append(Winding(kv, kva, engine.text("conn") == "delta", tap, *travel))
    return _with_magnetising(engine, windings)


def _travel(lowest: float, highest: float, steps: float) -> tuple[float, float, float]:
    return lowest, highest, (highest - lowest) / max(steps, 1)


def _with_magnetising(engine: Engine, windings: list[Winding]) -> dict[str, Any]:
    """OpenDSS puts the core across the second winding."""
    if per_unit := complex(engine.number("%noloadloss"), -engine.number("%imag")) / 100:
        phases, second = engine.dss.CktElement.NumPhases(), windings[1]
        volts = 1000 * second.kv / (3**0.5 if phases > 1 and not second.delta else 1)
        windings[1] = second._replace(magnetising=per_unit * 1000 * windings[0].kva / phases / volts**2)
    return {"windings": tuple(windings), "rated_kva": windings[0].kva}


def _capacitor_facts(engine: Engine, name: str) -> dict[str, Any]:
    """The kvar comes from the capacitance, since a script may give either."""
    states, phases = capacitor_states(engine), engine.dss.CktElement.NumPhases()
    kv = engine.number("kv") / (3**0.5 if phases > 1 and engine.text("conn") != "delta" else 1)
    microsiemens = 2 * np.pi * engine.number("basefreq") * sum(engine.numbers("cuf"))
    kvar = round(phases * microsiemens * kv**2 / 1000, 6)
    return {"rated_kva": kvar, "status": int(sum(states)) if in_order(states) else 1}


def in_order(states: list[float]) -> bool:
    """Whether a bank's closed steps are its first ones, so that their count says which they are."""
    return states == sorted(states, reverse=True)


_OWN_FACTS: dict[str, Callable[[Engine, str], dict[str, Any]]] = {
    "line": _line_facts,
    "transformer": _transformer_facts,
    "autotrans": _autotransformer_facts,
    "capacitor": _capacitor_facts,
}


def _read_disabled(engine: Engine, disabled: list[tuple[str, str]], index: dict[str, int]) -> list[Element]:
    """Adds the nodes that only they touch to `index`."""
    for _, name in disabled:
        engine.set_enabled(name, True)
    engine.rebuild_primitives()
    # Enabling an element renumbers the engine's nodes.
    renumbered = np.array([*(index.setdefault(name, len(index)) for name in engine.nodes()), GROUND])
    found = []
    for kind, name in disabled:
        engine.activate(name)
        element = _read_element(engine, kind, name)
        nothing = np.zeros_like(element.primitive)
        found.append(
            replace(element, nodes=renumbered[element.nodes], primitive=nothing, status=0, enabled=False)
        )
    return found


def _with_closed_primitives(engine: Engine, elements: list[Element]) -> list[Element]:
    """Reads Element.when_closed, of every capacitor and of whatever is open or disabled."""
    due = {
        k: 1
        for k, each in enumerate(elements)
        if each.kind == "capacitor" or not each.status or not each.closed.all()
    }
    banks = set()
    for k in due:
        engine.activate(elements[k].name)
        for terminal, conductor in np.argwhere(~elements[k].closed).tolist():
            engine.dss.CktElement.Close(terminal + 1, conductor + 1)
        if elements[k].kind == "capacitor" and in_order(states := capacitor_states(engine)):
            due[k] = len(states)
            banks.add(k)
    samples: dict[int, list[np.ndarray]] = {k: [] for k in due}
    for step in range(max(due.values(), default=0)):
        sampled = [k for k, steps in due.items() if step < steps]
        for k in banks.intersection(sampled):
            engine.run(f"edit {elements[k].name} states={[int(each <= step) for each in range(due[k])]}")
        engine.rebuild_primitives()
        for k in sampled:
            engine.activate(elements[k].name)
            samples[k].append(engine.primitive())
    return [
        replace(each, when_closed=np.array(samples[k])) if k in due else each
        for k, each in enumerate(elements)
    ]
