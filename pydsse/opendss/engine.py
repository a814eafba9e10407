"""A private OpenDSS context, and access to the elements of its circuit."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pydsse.errors import FeederError, PydsseError

OWN_PREFIX = "pydsse_own_"  # of the objects that pydsse adds to a circuit, which are no part of the feeder
_idle_contexts: list[Any] = []  # OpenDSSDirect never frees a context, so they are reused
_LOOSEST = 1e-8
_CONTROLS_HUNT = 485  # OpenDSS's error number for "max control iterations exceeded"


class OpenDSSMissingError(PydsseError):
    def __init__(self) -> None:
        super().__init__("this needs OpenDSS, which is not installed: pip install opendssdirect.py")


class Engine:
    """`dss` is an OpenDSSDirect context. The element methods read its active element."""

    def __init__(self, dss: Any, error_type: type[Exception]) -> None:
        self.dss = dss
        self._error_type, self._failed = error_type, False

    def run(self, command: str, place: str = "OpenDSS") -> None:
        try:
            self.dss.Text.Command(command)
        except self._error_type as error:
            if error.args[0] != _CONTROLS_HUNT:
                raise FeederError(f"{place}: {' '.join(str(error.args[1]).split())}") from None

    def solve(self) -> bool:
        """Where round-off, as in a floating system, keeps a tight tolerance out of reach, this loosens it."""
        if self._attempt():
            return True
        tolerance = self.dss.Solution.Convergence()
        if tolerance < _LOOSEST:
            self.dss.Solution.Convergence(_LOOSEST)
            if self._attempt():
                return True
            self.dss.Solution.Convergence(tolerance)
        return False

    def _attempt(self) -> bool:
        """OpenDSS raises nothing when it fails to converge, or converges on NaN."""
        if self._failed:  # it would start from the failed solution
            self.dss.YMatrix.SolutionInitialized(False)
        self._failed = True
        try:
            self.dss.Solution.Solve()
        except self._error_type as error:
            if error.args[0] != _CONTROLS_HUNT:
                return False
        self._failed = not (self.dss.Solution.Converged() and np.isfinite(self.voltages()).all())
        return not self._failed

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
                    if (self.dss.CktElement.Enabled() or not enabled) and not name.startswith(OWN_PREFIX):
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
def empty_engine(label: str) -> Iterator[Engine]:
    """It cannot start programs or move the working directory, and it writes only to a temporary folder."""
    try:
        from opendssdirect import DSSException
        from opendssdirect import dss as first_context
    except ImportError:
        raise OpenDSSMissingError from None
    first_context.Basic.AllowChangeDir(False)  # or a new context moves the working directory
    try:
        dss = _idle_contexts.pop()
    except IndexError:
        dss = first_context.NewContext()
    for allow in (
        dss.Basic.AllowChangeDir,
        dss.Basic.AllowEditor,
        dss.Basic.AllowForms,
        dss.Basic.AllowDOScmd,
    ):
        allow(False)
    with tempfile.TemporaryDirectory(prefix="pydsse-") as private:
        try:
            dss.Basic.DataPath(private)
            dss.Text.Command("set defaultbasefrequency=60")  # it outlasts a circuit
            yield Engine(dss, DSSException)
        except DSSException as error:
            raise FeederError(f"{label}: {' '.join(str(error.args[1]).split())}") from None
        finally:
            dss.Basic.ClearAll()
            _idle_contexts.append(dss)
