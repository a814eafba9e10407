"""Puts a feeder into an OpenDSS engine, and solves it tightly at base load."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pydsse import limits
from pydsse.errors import FeederError, PydsseWarning, some_of
from pydsse.grid import topology
from pydsse.grid.feeder import Feeder
from pydsse.grid.matrices import GROUND, Block, Entries
from pydsse.opendss import builtin, diagnosis
from pydsse.opendss.controls import controlled_element
from pydsse.opendss.devices import DEVICE_KINDS, NATIVE_KINDS
from pydsse.opendss.engine import CONTROL_ITERATIONS, ITERATIONS, OWN_PREFIX, Engine, empty_engine
from pydsse.opendss.libraries import refuse_libraries
from pydsse.opendss.network import SOURCE_KINDS
from pydsse.opendss.script import Command, ScriptReader

_SNAPSHOT = 0  # a value of Solution.Mode
_ADMITTANCE_LOADS = 2  # a value of Solution.LoadModel
_ONLY_FOR_MAPS = ("buscoords", "latlongcoords", "setbusxy", "interpolate", "rotate")


@contextmanager
def open_engine(script: str, check: bool = False) -> Iterator[Engine]:
    """The circuit of a built-in's name or a script's path, solved. Raises FeederError if that fails.

    With `check`, it warns if the solution is not the one that the script itself ended with.
    """
    with empty_engine(script) as engine:
        own_solution = _voltages_by_node(engine) if run_script(engine, script) and check else {}
        own_tolerance = engine.dss.Solution.Convergence()
        _settle(engine, script)
        if own_solution:
            _warn_if_moved(engine, script, own_solution, own_tolerance)
        yield engine


@contextmanager
def reopen_engine(feeder: Feeder) -> Iterator[Engine]:
    """The circuit that a feeder was read from. Raises FeederError if either has changed since."""
    if not feeder.script:
        raise FeederError(
            f"this needs OpenDSS, and no script has the changes to {feeder.name}; use frozen controls"
        )
    with open_engine(feeder.script) as engine:
        if not _is_circuit_of(engine, feeder):
            raise FeederError(f"{feeder.script} has changed since the feeder was loaded; load it again")
        yield engine


def run_script(engine: Engine, script: str, map_memory: bool = True) -> bool:
    """Runs the model's commands. Returns whether they end with a settled solution of the circuit as it stands."""
    commands: Iterator[Command]
    if script in builtin.NAMES:
        commands = (Command("", text, script) for text in builtin.commands(script))
    else:
        commands = _reader(engine, map_memory).read(Path(script))
    solved = False
    for command in commands:
        refuse_libraries(engine, command.text, command.place)
        try:
            _run(engine, command)
        except FeederError as error:
            raise FeederError(f"{error}{diagnosis.remedy(engine, str(error))}") from None
        solved = command.verb == "solve" or (solved and command.verb in _ONLY_FOR_MAPS)
    if not engine.dss.Basic.NumCircuits():
        raise FeederError(f"{script} defines no circuit; give the master file, which has 'New Circuit'")
    return solved and engine.dss.Solution.Converged() and engine.dss.Solution.ControlActionsDone()


def script_files(script: str) -> list[Path]:
    """A script and every file that it includes or takes data from. Nothing is run."""
    with empty_engine(script) as engine:
        reader = _reader(engine)
    for _ in reader.read(Path(script)):
        pass
    return list(reader.files)


def _reader(engine: Engine, map_memory: bool = True) -> ScriptReader:
    executive = engine.dss.Executive
    return ScriptReader([executive.Command(k) for k in range(1, executive.NumCommands() + 1)], map_memory)


def _run(engine: Engine, command: Command) -> None:
    if command.verb not in ("solve", "allocateloads") or not engine.dss.Basic.NumCircuits():
        return engine.run(command.text, command.place)
    _to_snapshot_mode(engine)
    return engine.in_rounds(lambda: engine.run(command.text, command.place))


def _to_snapshot_mode(engine: Engine) -> None:
    """A new mode returns every enabled control to its normal state, which would close what the script opened."""
    if engine.dss.Solution.Mode() == _SNAPSHOT:
        return
    controls = [name for _, name in engine.members(*engine.kinds("TControlClass"))]
    for name in controls:
        engine.set_enabled(name, False)
    engine.run("set mode=snap")
    for name in controls:
        engine.set_enabled(name, True)


def _settle(engine: Engine, script: str) -> None:
    solution = engine.dss.Solution
    _disable_what_is_out_of_service(engine)
    engine.run("makebuslist")
    limits.require(engine.dss.Circuit.NumNodes(), limits.NODES, f"nodes in {script}")
    _to_snapshot_mode(engine)
    controls = "off" if engine.controls_are_off() else "static"
    # Ten digits take under three times the iterations of the four that a script usually asks for.
    iterations = max(ITERATIONS, 3 * solution.MaxIterations())
    engine.run(f"set controlmode={controls} tolerance=1e-10 maxiterations={iterations}")
    solution.MaxControlIterations(CONTROL_ITERATIONS)
    if solution.LoadModel() == _ADMITTANCE_LOADS:
        engine.run("set loadmodel=powerflow")  # the same circuit, but one that follows new set points
        for kind in NATIVE_KINDS:
            engine.run(f"batchedit {kind}..* model=2")
    solved = engine.solve() or (_quiet_dead_islands(engine) and engine.solve())
    if not solved:
        raise FeederError(
            f"{script}: OpenDSS finds no solution at base load{diagnosis.why_no_solution(engine)}"
        )
    if not solution.ControlActionsDone() and controls != "off":
        hunting = some_of(diagnosis.hunting_elements(engine)) or "its inverter or dispatch controls"
        raise FeederError(f"{script}: the controls never settle at base load; check the bands of {hunting}")


def _disable_what_is_out_of_service(engine: Engine) -> None:
    for _, name in engine.members(*engine.kinds("TPCClass")):
        if engine.all_closed():
            continue
        opened = engine.open_phases()
        if opened.all(axis=1).any():
            engine.set_enabled(name, False)  # an opened device would go on reporting its current
        elif opened.any():
            raise FeederError(f"{name} has only some phases open; model it as one device a phase")
    for kind, name in engine.members("regcontrol", "capcontrol"):
        engine.activate(controlled_element(engine, kind)[1])
        if not engine.dss.CktElement.Enabled():
            engine.set_enabled(name, False)


def _quiet_dead_islands(engine: Engine) -> bool:
    """OpenDSS gives NaN everywhere if a dead island has no ground, or a device in it limits its current."""
    nodes, blocks, driven = engine.nodes(), [], []
    for kind, _ in engine.members(*engine.kinds("TPDClass"), *engine.kinds("TPCClass")):
        conductors = engine.conductors()
        blocks.append(Block(conductors, conductors, engine.primitive()))
        if kind in SOURCE_KINDS:
            driven += conductors[conductors != GROUND].tolist()
    joined = Entries.of(blocks)
    dead = np.flatnonzero(~topology.joined_to(np.array(driven, int), joined.row, joined.column, len(nodes)))
    for kind, name in engine.members("generator", "pvsystem", "storage"):
        limited = engine.number("model") == 7 if kind == "generator" else engine.text("limitcurrent") == "yes"
        if limited and np.isin(engine.conductors(), dead).any():
            engine.set_enabled(name, False)
    for k in dead:
        engine.run(f"new reactor.{OWN_PREFIX}{k} phases=1 bus1={nodes[k]} r=1 x=0")
    return bool(len(dead))


def _voltages_by_node(engine: Engine) -> dict[str, complex]:
    return dict(zip(engine.nodes(), engine.voltages().tolist(), strict=True))


def _warn_if_moved(engine: Engine, script: str, before: dict[str, complex], tolerance: float) -> None:
    nodes, after = engine.nodes(), np.abs(engine.voltages())
    own = np.abs([before.get(node, np.nan) for node in nodes])
    level = np.maximum(own, after)
    # A neutral or a dead node is near 0 V, where a share means nothing.
    share = np.nan_to_num(np.abs(after - own) / np.maximum(level, 100))
    if share.max() > max(1e-3, 10 * tolerance):
        k = share.argmax()
        warnings.warn(
            f"{script} itself ends with {own[k]:,.1f} V at {nodes[k]}, and pydsse's base case has {after[k]:,.1f} V; "
            "a tighter solution, or static controls, moved it",
            PydsseWarning,
            stacklevel=2,
        )


def _is_circuit_of(engine: Engine, feeder: Feeder) -> bool:
    nodes = engine.nodes()
    own = slice(len(nodes))  # a control of a disabled line may have added dead nodes
    if nodes != feeder.nodes[own] or feeder.energised[len(nodes) :].any():
        return False
    moved = np.abs(engine.voltages() - feeder.voltages[own]) > 1e-5 * feeder.base_volts[own]
    devices = tuple(name for _, name in engine.members(*DEVICE_KINDS))
    return devices == feeder.devices and not (moved & feeder.energised[own]).any()
