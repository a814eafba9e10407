"""Puts a feeder into an OpenDSS engine, and solves it tightly at base load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pydsse import limits
from pydsse.errors import FeederError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.opendss import builtin, network, topology
from pydsse.opendss.controls import controlled_element, find_controls
from pydsse.opendss.devices import KINDS, device_names, read_device
from pydsse.opendss.engine import OWN_PREFIX, empty_engine
from pydsse.opendss.engine import Engine as Engine
from pydsse.opendss.libraries import refuse_libraries
from pydsse.opendss.script import ScriptReader

_ADMITTANCE_LOADS = 2  # a value of Solution.LoadModel


@contextmanager
def open_engine(script: str) -> Iterator[Engine]:
    """`script` is a built-in feeder's name, or a path."""
    with empty_engine(script) as engine:
        for command, place in _commands(engine, script):
            refuse_libraries(engine, command, place)
            engine.run(command, place)
        _settle(engine, script)
        yield engine


@contextmanager
def reopen_engine(feeder: Feeder) -> Iterator[Engine]:
    with open_engine(feeder.script) as engine:
        same = engine.nodes() == feeder.nodes and device_names(engine) == feeder.devices
        moved = same and feeder.energised & (
            np.abs(engine.voltages() - feeder.voltages) > 1e-5 * feeder.base_volts
        )
        if not same or np.any(moved):
            raise FeederError(f"{feeder.script} has changed since the feeder was loaded; load it again")
        yield engine


def script_files(script: str) -> list[Path]:
    """A script and every file that it includes or takes data from. Nothing is run."""
    with empty_engine(script) as engine:
        reader = _reader(engine)
    for _ in reader.read(Path(script)):
        pass
    return list(reader.files)


def _commands(engine: Engine, script: str) -> Iterator[tuple[str, str]]:
    if script in builtin.NAMES:
        return ((command, script) for command in builtin.commands(script))
    return _reader(engine).read(Path(script))


def _reader(engine: Engine) -> ScriptReader:
    executive = engine.dss.Executive
    return ScriptReader([executive.Command(k) for k in range(1, executive.NumCommands() + 1)])


def _settle(engine: Engine, script: str) -> None:
    if not engine.dss.Basic.NumCircuits():
        raise FeederError(f"{script} defines no circuit; give the master file, which has 'New Circuit'")
    _disable_what_is_out_of_service(engine)
    engine.run("makebuslist")
    limits.require(engine.dss.Circuit.NumNodes(), limits.NODES, f"nodes in {script}")
    controls = "off" if engine.dss.Solution.ControlMode() == -1 else "static"
    engine.run(f"set mode=snap controlmode={controls} tolerance=1e-10 maxiterations=300 maxcontroliter=200")
    if (
        engine.dss.Solution.LoadModel() == _ADMITTANCE_LOADS
    ):  # the same circuit, but it follows new set points
        engine.run("set loadmodel=powerflow")
        for kind in KINDS:
            engine.run(f"batchedit {kind}..* model=2")
    if not (engine.solve() or (_quiet_dead_islands(engine) and engine.solve())):
        raise FeederError(f"{script}: OpenDSS finds no solution at base load{_suspects(engine)}")
    if not engine.dss.Solution.ControlActionsDone() and controls != "off":
        hunting = some_of(_hunting(engine)) or "its inverter or dispatch controls"
        raise FeederError(f"{script}: the controls never settle at base load; check the bands of {hunting}")


def _disable_what_is_out_of_service(engine: Engine) -> None:
    for name in list(engine.elements("TPCClass")):
        engine.activate(name)
        opened = engine.open_phases()
        if opened.all(axis=1).any():
            engine.run(f"disable {name}")  # an opened device would go on reporting its current
        elif opened.any():
            raise FeederError(f"{name} has only some phases open; model it as one device a phase")
    for name in list(engine.elements("TControlClass")):
        if element := controlled_element(engine, name):
            engine.activate(element)
            if not engine.dss.CktElement.Enabled():
                engine.run(f"disable {name}")


def _hunting(engine: Engine) -> list[str]:
    controls, states = find_controls(engine), []
    for iterations in (1, 2, 3, 4):  # a fixed number could be a whole cycle
        engine.run(f"set maxcontroliter={iterations}")
        engine.solve()
        states.append([control.read(engine) for control in controls])
    return [controls[k].element for k in np.flatnonzero(np.ptp(states, axis=0))]


def _quiet_dead_islands(engine: Engine) -> bool:
    """OpenDSS gives NaN everywhere if a dead island has no ground, or a device in it limits its current."""
    nodes, stamps, driven = engine.nodes(), [], []
    for parent in ("TPDClass", "TPCClass"):
        for name in engine.elements(parent):
            conductors = engine.conductors()
            stamps.append((conductors, conductors, np.abs(engine.primitive())))
            if name.startswith(("vsource.", "isource.")):
                driven += conductors[conductors >= 0].tolist()
    joined = network.assemble((len(nodes), len(nodes)), stamps)
    dead = np.flatnonzero(~topology.joined_to(np.array(driven, int), joined.row, joined.column, len(nodes)))
    for name in device_names(engine):
        engine.activate(name)
        if not name.startswith("load.") and np.isin(engine.conductors(), dead).any():
            generator = name.startswith("generator.")
            if engine.number("model") == 7 if generator else engine.text("limitcurrent") == "yes":
                engine.run(f"disable {name}")
    for k in dead:
        engine.run(f"new reactor.{OWN_PREFIX}{k} phases=1 bus1={nodes[k]} r=1 x=0")
    return bool(len(dead))


def _suspects(engine: Engine) -> str:
    unanchored = []
    for name in (*engine.elements("TPDClass"), *engine.elements("TPCClass")):
        engine.activate(name)
        if name.startswith("load.") and engine.number("model") == 8 and not any(engine.numbers("zipv")):
            return f": {name} has model 8 but no ZIPV"
        if (
            name.startswith("transformer.")
            and "delta" in engine.text("conns")
            and not engine.number("ppm_antifloat")
        ):
            unanchored.append(name)
        if not np.isfinite(engine.primitive()).all():
            return f": {name} has an impedance or a rating of zero"
    voltages = np.append(engine.voltages(), 0)
    if not np.isfinite(voltages).all():
        suspect = f"{some_of(unanchored)} with ppm=0" if unanchored else "a winding or a line"
        return f": its matrix is singular; look for {suspect} and nothing to ground it"
    from_edge = {}
    for name in device_names(engine):
        device = read_device(engine, name)
        if engine.number("model") in (3, 4, 6, 7):
            per_unit = np.abs(voltages[np.array(device.ends)] @ [1, -1]) / device.base_volts
            from_edge[name] = np.abs(
                per_unit[:, None] - [engine.number("vminpu"), engine.number("vmaxpu")]
            ).min()
    if min(from_edge.values(), default=1) < 0.01:
        return f": {min(from_edge, key=from_edge.__getitem__)} sits where its model jumps; move its vminpu or vmaxpu"
    return ": it does not converge; look for a load that the lines cannot carry"
