"""Reads loads, generators, PV, storage and machines: their set points, branches and voltage laws."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid import laws
from pydsse.grid.devices import Device
from pydsse.grid.matrices import GROUND
from pydsse.opendss.engine import Engine, as_complex

NATIVE_KINDS = ("load", "generator", "storage", "pvsystem")
# These have one terminal and no native model, so they count as the P and Q that they draw in the base case.
MEASURED_KINDS = ("indmach012", "vccs")
DEVICE_KINDS = (*NATIVE_KINDS, *MEASURED_KINDS)
_VARIABLE = 0  # a value of Loads.Status
_LOWEST_EDGE = 1e-6  # the laws divide by vminpu
_load_law = cache(laws.load_law)


def read_devices(engine: Engine) -> list[Device]:
    return [read_device(engine, kind, name) for kind, name in engine.members(*DEVICE_KINDS)]


def read_drawn_power(
    engine: Engine, names: Sequence[str], voltages: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each device's kVA at the engine's voltages, and the nodes of its conductors."""
    with_ground, drawn, nodes = np.append(voltages, 0), np.zeros(len(names), np.complex128), []
    for k, name in enumerate(names):
        engine.activate(name)
        nodes.append(engine.conductors())
        drawn[k] = np.vdot(engine.currents(), with_ground[nodes[-1]]) / 1000
    return drawn, nodes


def read_device(engine: Engine, kind: str, name: str) -> Device:
    """Of the active element."""
    if kind in MEASURED_KINDS:
        return _measured_device(engine, kind, name)
    return _load(engine, name) if kind == "load" else _producer(engine, kind, name)


def _load(engine: Engine, name: str) -> Device:
    load = engine.dss.Loads  # several times as fast as the properties' text, and loads are many
    load.Name(name.removeprefix("load."))
    phases, delta, model = engine.dss.CktElement.NumPhases(), load.IsDelta(), int(load.Model())
    cvr = (load.CVRwatts(), load.CVRvars()) if model == 4 else ()
    zipv = tuple(engine.numbers("zipv")) if model == 8 else ()
    law = _load_law(
        model, engine.number("vlowpu"), max(load.Vminpu(), _LOWEST_EDGE), load.Vmaxpu(), cvr, zipv
    )
    gain = _growth(engine, name) * (engine.dss.Solution.LoadMult() if load.Status() == _VARIABLE else 1.0)
    fixed_q = model in (6, 7)
    power = _set_point(load.kW(), load.kvar(), gain, fixed_q)
    base_volts = _branch_volts(name, load.kV(), phases, delta)
    return Device(name, "load", power, fixed_q, _branch_ends(engine, phases, delta), base_volts, law, True)


def _producer(engine: Engine, kind: str, name: str) -> Device:
    """A generator, PV or storage."""
    phases, delta = engine.dss.CktElement.NumPhases(), engine.text("conn") == "delta"
    model, generator = int(engine.number("model")), kind == "generator"
    band = max(engine.number("vminpu"), _LOWEST_EDGE), engine.number("vmaxpu")
    limited = not generator and engine.text("limitcurrent") == "yes"
    variable = generator and engine.text("status") == "variable"
    gain = -engine.dss.Solution.GenMult() if variable else -1.0
    fixed_q = generator and model in (4, 5)
    power = _set_point(_kilowatts(engine, kind, name), engine.number("kvar"), gain, fixed_q)
    if generator and engine.text("dispmode") != "default":
        drawn = abs(sum(engine.dss.CktElement.Powers()[::2]))
        if drawn < 1e-3 * abs(power.real):  # it is not dispatched, and OpenDSS leaves it a trickle
            power = complex(1e-4 * engine.number("kw"))
    return Device(
        name,
        kind,
        power,
        fixed_q,
        ends=_branch_ends(engine, phases, delta),
        base_volts=_branch_volts(name, engine.number("kv"), phases, delta),
        law=laws.source_law(model, *band, limited, delta and phases == 1),
        modelled=model in ((1, 2, 4, 5, 7) if generator else (1, 2)) and engine.text("balanced") == "no",
        rated_kva=engine.number("kva"),
    )


def _set_point(kw: float, kvar: float, gain: float, fixed_q: bool) -> complex:
    """A fixed Q takes only the sign of the gain."""
    return complex(gain * kw, (float(np.sign(gain) or 1) if fixed_q else gain) * kvar)


def _branch_volts(name: str, kv: float, phases: int, delta: bool) -> float:
    if not kv > 0:
        raise FeederError(f"{name} has no voltage rating; give it a kV")
    return 1000 * kv / (3**0.5 if phases in (2, 3) and not delta else 1)


def _measured_device(engine: Engine, kind: str, name: str) -> Device:
    phases, is_machine = engine.dss.CktElement.NumPhases(), kind == "indmach012"
    delta = is_machine and engine.text("conn") == "delta" and engine.dss.CktElement.NumConductors() > 1
    kv = engine.number("kv") if is_machine else engine.number("vrated") / 1000
    return Device(
        name,
        kind,
        power=complex(as_complex(engine.dss.CktElement.Powers()).sum()),
        fixed_q=False,
        ends=_branch_ends(engine, phases, delta),
        base_volts=_branch_volts(name, kv, phases, delta),
        law=laws.CONSTANT_POWER,
        modelled=False,
        rated_kva=engine.number("kva") if is_machine else engine.number("prated") / 1000,
    )


def _branch_ends(engine: Engine, phases: int, delta: bool) -> list[tuple[int, int]]:
    nodes = engine.conductors().tolist()
    if delta:
        return [(nodes[k], nodes[(k + 1) % len(nodes)]) for k in range(phases)]
    return [(node, nodes[-1] if len(nodes) > phases else GROUND) for node in nodes[:phases]]


def _kilowatts(engine: Engine, kind: str, name: str) -> float:
    if kind != "pvsystem":
        return engine.number("kw")
    engine.dss.PVsystems.Name(name.removeprefix("pvsystem."))
    return engine.dss.PVsystems.kW()  # after its efficiency, cut-in and limits


def _growth(engine: Engine, name: str) -> float:
    solution = engine.dss.Solution
    if not solution.Year():
        return 1.0
    if engine.text("growth"):
        raise FeederError(f"{name} follows a growth shape; put the grown kW in the script and set year=0")
    return (1 + solution.PctGrowth() / 100) ** (solution.Year() - 1)
