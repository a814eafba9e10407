"""A private OpenDSS context with one feeder in it, solved tightly at base load."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pydsse import limits
from pydsse.errors import FeederError, PydsseError
from pydsse.grid import builtin
from pydsse.grid.script import ScriptReader

_CONTROLS_HUNT = 485  # OpenDSS's error number for "max control iterations exceeded"


class OpenDSSMissingError(PydsseError):
    def __init__(self) -> None:
        super().__init__("this needs OpenDSS, which is not installed: pip install opendssdirect.py")


class Engine:
    """`dss` is an OpenDSSDirect context. The element methods read its active element."""

    def __init__(self, dss: Any, error_type: type[Exception]) -> None:
        self.dss = dss
        self._error_type = error_type

    def run(self, command: str, place: str = "OpenDSS") -> None:
        try:
            self.dss.Text.Command(command)
        except self._error_type as error:
            if error.args[0] != _CONTROLS_HUNT:
                raise FeederError(f"{place}: {' '.join(str(error.args[1]).split())}") from None

    def solve(self) -> bool:
        """OpenDSS raises nothing when it fails to converge, or converges on NaN."""
        try:
            self.dss.Solution.Solve()
        except self._error_type as error:
            if error.args[0] != _CONTROLS_HUNT:
                return False
        return self.dss.Solution.Converged() and bool(np.isfinite(self.voltages()).all())

    def voltages(self) -> np.ndarray:
        return as_complex(self.dss.Circuit.YNodeVArray())

    def live_voltages(self) -> np.ndarray:
        """The engine's own array, which follows each solution until the circuit is edited."""
        size = 16 * (self.dss.Circuit.NumNodes() + 1)
        return np.frombuffer(self.dss.dss_ffi.buffer(self.dss.YMatrix.VVector(), size), np.complex128)[1:]

    def nodes(self) -> tuple[str, ...]:
        return tuple(name.lower() for name in self.dss.Circuit.YNodeOrder())

    def elements(self, parent: str, enabled: bool = True) -> Iterator[str]:
        """Activates each element of TPDClass (the network), TPCClass (devices) or TControlClass."""
        for kind in self.dss.Basic.Classes():
            self.dss.Basic.SetActiveClass(kind)
            if self.dss.ActiveClass.Count() and self.dss.ActiveClass.ActiveClassParent() == parent:
                for name in self.dss.ActiveClass.AllNames():
                    self.activate(full := f"{kind}.{name}".lower())
                    if self.dss.CktElement.Enabled() or not enabled:
                        yield full

    def activate(self, name: str) -> None:
        self.dss.Circuit.SetActiveElement(name)

    def text(self, name: str) -> str:
        return self.dss.Properties.Value(name).lower()

    def number(self, name: str) -> float:
        return float(self.text(name))

    def numbers(self, name: str) -> list[float]:
        return [float(word) for word in re.split(r"[][\s,()]+", self.text(name)) if word]

    def conductors(self) -> np.ndarray:
        """The node of each conductor, terminal by terminal. The ground is −1."""
        return np.asarray(self.dss.CktElement.NodeRef(), dtype=np.int64) - 1

    def primitive(self) -> np.ndarray:
        values = as_complex(self.dss.CktElement.YPrim())
        size = round(len(values) ** 0.5)
        return values.reshape(size, size).T  # OpenDSS stores columns

    def currents(self) -> np.ndarray:
        return as_complex(self.dss.CktElement.Currents())

    def open_phases(self) -> np.ndarray:
        """A mask (terminals, phases)."""
        element = self.dss.CktElement
        phases, terminals = range(1, element.NumPhases() + 1), range(1, element.NumTerminals() + 1)
        return np.array([[element.IsOpen(terminal, phase) for phase in phases] for terminal in terminals])


def as_complex(pairs: Any) -> np.ndarray:
    return np.asarray(pairs, dtype=np.float64).view(np.complex128)


@contextmanager
def open_engine(script: str) -> Iterator[Engine]:
    """`script` is a built-in feeder's name, or a path."""
    try:
        from opendssdirect import DSSException
        from opendssdirect import dss as first_context
    except ImportError:
        raise OpenDSSMissingError from None
    first_context.Basic.AllowChangeDir(False)  # or a new context moves the working directory
    dss = first_context.NewContext()
    for allow in (
        dss.Basic.AllowChangeDir,
        dss.Basic.AllowEditor,
        dss.Basic.AllowForms,
        dss.Basic.AllowDOScmd,
    ):
        allow(False)
    engine = Engine(dss, DSSException)
    with tempfile.TemporaryDirectory(prefix="pydsse-") as private:
        try:
            dss.Basic.DataPath(private)
            for command, place in _commands(engine, script):
                engine.run(command, place)
            _settle(engine, script)
            yield engine
        except DSSException as error:
            raise FeederError(f"{script}: {' '.join(str(error.args[1]).split())}") from None
        finally:
            dss.Basic.ClearAll()


def _commands(engine: Engine, script: str) -> Iterator[tuple[str, str]]:
    if script in builtin.NAMES:
        return ((command, script) for command in builtin.commands(script))
    executive = engine.dss.Executive
    known = [executive.Command(k) for k in range(1, executive.NumCommands() + 1)]
    return ScriptReader(known).read(Path(script))


def _settle(engine: Engine, script: str) -> None:
    if not engine.dss.Basic.NumCircuits():
        raise FeederError(f"{script} defines no circuit; give the master file, which has 'New Circuit'")
    limits.require(engine.dss.Circuit.NumNodes(), limits.NODES, f"nodes in {script}")
    for name in list(engine.elements("TPCClass")):
        engine.activate(name)
        opened = engine.open_phases()
        if opened.all(axis=1).any():
            engine.run(f"disable {name}")  # an opened device would go on reporting its current
        elif opened.any():
            raise FeederError(f"{name} has only some phases open; model it as one device a phase")
    controls = "off" if engine.dss.Solution.ControlMode() == -1 else "static"
    engine.run(f"set mode=snap controlmode={controls} tolerance=1e-10 maxiterations=300 maxcontroliter=200")
    if not engine.solve():
        engine.run("set tolerance=1e-8")  # round-off in a floating system can exceed 1e-10
        if not engine.solve():
            raise FeederError(f"{script}: OpenDSS finds no solution at base load{_suspects(engine)}")
    if not engine.dss.Solution.ControlActionsDone() and controls != "off":
        hunting = re.findall(r"Element=([^,]+)", "\n".join(engine.dss.Solution.EventLog()[-1:]))
        raise FeederError(
            f"{script}: the controls never settle at base load ({''.join(hunting) or 'check the bands'})"
        )


def _suspects(engine: Engine) -> str:
    for name in (*engine.elements("TPDClass"), *engine.elements("TPCClass")):
        engine.activate(name)
        if not np.isfinite(engine.primitive()).all():
            return f": {name} has an impedance or a rating of zero"
    voltages = np.abs(engine.voltages())
    if not np.isfinite(voltages).all():
        return ": its matrix is singular; look for a winding or a line with nothing to ground it"
    return ": it does not converge; look for a load that the lines cannot carry"
