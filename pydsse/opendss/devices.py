"""Reads loads, generators, PV and storage: their set points, branches and voltage laws."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pydsse.errors import FeederError
from pydsse.grid import laws
from pydsse.grid.feeder import Branches
from pydsse.opendss.engine import Engine

KINDS = ("load", "generator", "pvsystem", "storage")
_load_law = cache(laws.load_law)


@dataclass(frozen=True)
class Device:
    name: str
    power: complex  # the kVA set point, consumption positive
    fixed_q: bool  # its kvar ignores multipliers and shapes
    ends: list[tuple[int, int]]  # the ground is −1
    base_volts: float
    law: laws.Law
    modelled: bool


def device_names(engine: Engine) -> tuple[str, ...]:
    return tuple(name for name in engine.elements("TPCClass") if name.split(".")[0] in KINDS)


def read_devices(engine: Engine) -> list[Device]:
    return [read_device(engine, name) for name in device_names(engine)]


def read_device(engine: Engine, name: str) -> Device:
    engine.activate(name)
    kind = name.split(".")[0]
    phases, delta = engine.dss.CktElement.NumPhases(), engine.text("conn") == "delta"
    nodes = engine.conductors().tolist()
    ends = [(nodes[k], nodes[(k + 1) % len(nodes)] if delta else nodes[-1]) for k in range(phases)]
    base_volts = 1000 * engine.number("kv") / (3**0.5 if phases in (2, 3) and not delta else 1)
    model, minimum, maximum = int(engine.number("model")), engine.number("vminpu"), engine.number("vmaxpu")
    if not base_volts > 0:
        raise FeederError(f"{name} has no voltage rating; give it a kV")
    minimum = max(minimum, 1e-6)

    if kind == "load":
        cvr = (engine.number("cvrwatts"), engine.number("cvrvars")) if model == 4 else ()
        zipv = tuple(engine.numbers("zipv")) if model == 8 else ()
        law = _load_law(model, engine.number("vlowpu"), minimum, maximum, cvr, zipv)
        gain, fixed_q, modelled = _load_multiplier(engine, name), model in (6, 7), True
    else:
        generator = kind == "generator"
        limited = not generator and engine.text("limitcurrent") == "yes"
        law = laws.source_law(model, minimum, maximum, limited, delta and phases == 1)
        variable = generator and engine.text("status") == "variable"
        gain, fixed_q = -engine.dss.Solution.GenMult() if variable else -1.0, generator and model in (4, 5)
        known = (1, 2, 4, 5, 7) if generator else (1, 2)
        modelled = model in known and engine.text("balanced") == "no"
    gains = (gain, float(np.sign(gain) or 1) if fixed_q else gain)
    power = complex(gains[0] * _kilowatts(engine, name), gains[1] * engine.number("kvar"))
    if kind == "generator" and engine.text("dispmode") != "default":
        drawn = abs(sum(engine.dss.CktElement.Powers()[::2]))
        if drawn < 1e-3 * abs(power.real):  # it is not dispatched, and OpenDSS leaves it a trickle
            power = complex(1e-4 * engine.number("kw"))
    return Device(name, power, fixed_q, ends, base_volts, law, modelled)


def _kilowatts(engine: Engine, name: str) -> float:
    kind, short = name.split(".", 1)
    if kind != "pvsystem":
        return engine.number("kw")
    engine.dss.PVsystems.Name(short)
    return engine.dss.PVsystems.kW()  # after its efficiency, cut-in and limits


def _load_multiplier(engine: Engine, name: str) -> float:
    solution = engine.dss.Solution
    growth = 1.0
    if solution.Year():
        if engine.text("growth"):
            raise FeederError(f"{name} follows a growth shape; put the grown kW in the script and set year=0")
        growth = (1 + solution.PctGrowth() / 100) ** (solution.Year() - 1)
    return growth * (solution.LoadMult() if engine.text("status") == "variable" else 1.0)


def branches_of(devices: list[Device], node_count: int) -> Branches:
    known = {law: k for k, law in enumerate(dict.fromkeys(device.law for device in devices))}
    owner = np.repeat(np.arange(len(devices)), [len(device.ends) for device in devices])
    ends = np.array([pair for device in devices for pair in device.ends], dtype=np.int64).reshape(-1, 2)
    return Branches(
        device=owner,
        ends=np.where(ends < 0, node_count, ends),
        base_volts=np.array([device.base_volts for device in devices])[owner],
        law=np.array([known[device.law] for device in devices], dtype=np.int64)[owner],
        laws=np.array(list(known), dtype=np.float64).reshape(-1, laws.LAW_SIZE),
    )
