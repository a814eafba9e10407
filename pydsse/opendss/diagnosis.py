"""Finds why OpenDSS refuses or cannot solve a script. Each answer is a clause that says what to change."""

import re

import numpy as np

from pydsse.errors import nearest, some_of
from pydsse.opendss.controls import controlled_element, read_state
from pydsse.opendss.devices import read_devices
from pydsse.opendss.engine import Engine

# What older versions of OpenDSS called something, and what it is now.
_RENAMED = {
    "kvarlimit": "kvarMax",
    "pctpmpp": "%Pmpp",
    "vv_refreactivepower": "RefReactivePower=VARMAX or RefReactivePower=VARAVAL",
    "pvsystem2": "PVSystem",
    "storage2": "Storage",
    "invcontrol2": "InvControl",
    "storagecontroller2": "StorageController",
}
_REFUSED_NAME = re.compile(
    r'Unknown parameter "([^"]*)"|Object Type "([^"]*)" not found|"([^"]*)" was deprecated'
)


def remedy(engine: Engine, message: str) -> str:
    """For OpenDSS's message about a command that it has just refused."""
    if not (found := _REFUSED_NAME.search(message)):
        return ""
    name = "".join(found.groups("")).lower()
    if name in _RENAMED:
        return f"; {name} is a name from an older OpenDSS: write {_RENAMED[name]} in its place"
    if found[1] and "for object" in message:
        known = [each.lower() for each in engine.dss.Element.AllPropertyNames()]
        return f"; correct or remove it{nearest(name, known)}"
    return ""


def why_no_source(engine: Engine) -> str:
    hertz = engine.dss.Solution.Frequency()
    for _, name in engine.members("vsource"):
        if (own := engine.number("frequency")) != hertz:
            return (
                f": {name} is at {own:g} Hz and the circuit at {hertz:g} Hz; put Set DefaultBaseFrequency={hertz:g} "
                "before New Circuit, and give the source that frequency"
            )
    return ""


def hunting_elements(engine: Engine) -> list[str]:
    """The transformers and capacitors whose controls go on moving them."""
    moved = []
    for kind, _ in engine.members("regcontrol", "capcontrol"):
        winding = int(engine.number("tapwinding")) if kind == "regcontrol" else 0
        moved.append((*controlled_element(engine, kind), winding))
    states = []
    for iterations in (1, 2, 3, 4):  # a fixed number could be a whole cycle
        engine.run(f"set maxcontroliter={iterations}")
        engine.solve()
        states.append([read_state(engine, *each) for each in moved])
    return list(dict.fromkeys(moved[k][1] for k in np.flatnonzero(np.ptp(states, axis=0))))


def why_no_solution(engine: Engine) -> str:
    unanchored = []
    for kind, name in engine.members(*engine.kinds("TPDClass"), *engine.kinds("TPCClass")):
        if kind == "load" and engine.number("model") == 8 and not any(engine.numbers("zipv")):
            return f": {name} has model 8 but no ZIPV"
        if kind == "transformer" and "delta" in engine.text("conns") and not engine.number("ppm_antifloat"):
            unanchored.append(name)
        if not np.isfinite(engine.primitive()).all():
            return f": {name} has an impedance or a rating of zero"
    if not np.isfinite(engine.voltages()).all():
        suspect = f"{some_of(unanchored)} with ppm=0" if unanchored else "a winding or a line"
        return f": its matrix is singular; look for {suspect} and nothing to ground it"
    if name := _device_at_a_jump(engine):
        return f": {name} sits where its model jumps; move its vminpu or vmaxpu"
    return ": it does not converge; look for a load that the lines cannot carry, or raise MaxIterations"


def _device_at_a_jump(engine: Engine) -> str:
    voltages, from_edge = np.append(engine.voltages(), 0), {}
    for device in read_devices(engine):
        engine.activate(device.name)
        if device.kind in ("load", "generator") and engine.number("model") in (3, 4, 6, 7):
            per_unit = np.abs(voltages[np.array(device.ends)] @ [1, -1]) / device.base_volts
            edges = [engine.number("vminpu"), engine.number("vmaxpu")]
            from_edge[device.name] = np.abs(per_unit[:, None] - edges).min()
    closest = min(from_edge, key=from_edge.__getitem__, default="")
    return closest if closest and from_edge[closest] < 0.01 else ""
