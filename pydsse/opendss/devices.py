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
    phases, delta = engine.dss.CktElement.NumPhases(), engine.text("conn") == "delta"
    ends = _branch_ends(engine, phases, delta)
    base_volts = 1000 * engine.number("kv") / (3**0.5 if phases in (2, 3) and not delta else 1)
    model = int(engine.number("model"))
    minimum, maximum = engine.number("vminpu"), engine.number("vmaxpu")
    if not base_volts > 0:
        raise FeederError(f"{name} has no voltage rating; give it a kV")
    minimum = max(minimum, 1e-6)

    if kind == "load":
        cvr = (engine.number("cvrwatts"), engine.number("cvrvars")) if model == 4 else ()
        zipv = tuple(engine.numbers("zipv")) if model == 8 else ()
        law = _load_law(model, engine.number("vlowpu"), minimum, maximum, cvr, zipv)
        gain = _load_multiplier(engine, name)
        fixed_q = model in (6, 7)
        modelled = True
    else:
        generator = kind == "generator"
        limited = not generator and engine.text("limitcurrent") == "yes"
        law = laws.source_law(model, minimum, maximum, limited, delta and phases == 1)
        variable = generator and engine.text("status") == "variable"
        gain = -engine.dss.Solution.GenMult() if variable else -1.0
        fixed_q = generator and model in (4, 5)
        known = (1, 2, 4, 5, 7) if generator else (1, 2)
        modelled = model in known and engine.text("balanced") == "no"
    q_gain = float(np.sign(gain) or 1) if fixed_q else gain
    power = complex(gain * _kilowatts(engine, kind, name), q_gain * engine.number("kvar"))
    if kind == "generator" and engine.text("dispmode") != "default":
        drawn = abs(sum(engine.dss.CktElement.Powers()[::2]))
        if drawn < 1e-3 * abs(power.real):  # it is not dispatched, and OpenDSS leaves it a trickle
            power = complex(1e-4 * engine.number("kw"))
    rated_kva = np.nan if kind == "load" else engine.number("kva")
    return Device(name, kind, power, fixed_q, ends, base_volts, law, modelled, rated_kva)


def _measured_device(engine: Engine, kind: str, name: str) -> Device:
    phases, is_machine = engine.dss.CktElement.NumPhases(), kind == "indmach012"
    delta = is_machine and engine.text("conn") == "delta" and engine.dss.CktElement.NumConductors() > 1
    volts = 1000 * engine.number("kv") if is_machine else engine.number("vrated")
    return Device(
        name,
        kind,
        power=complex(as_complex(engine.dss.CktElement.Powers()).sum()),
        fixed_q=False,
        ends=_branch_ends(engine, phases, delta),
        base_volts=volts / (3**0.5 if phases > 1 and not delta else 1),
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


def _load_multiplier(engine: Engine, name: str) -> float:
    solution = engine.dss.Solution
    growth = 1.0
    if solution.Year():
        if engine.text("growth"):
            raise FeederError(f"{name} follows a growth shape; put the grown kW in the script and set year=0")
        growth = (1 + solution.PctGrowth() / 100) ** (solution.Year() - 1)
    return growth * (solution.LoadMult() if engine.text("status") == "variable" else 1.0)
