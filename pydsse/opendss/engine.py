"""A private OpenDSS context, and access to the elements of its circuit."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pydsse.errors import FeederError, PydsseError

OWN_PREFIX = "pydsse_own_"  # of the objects that pydsse adds to a circuit, which are no part of the feeder
_idle_contexts: list[Any] = []  # OpenDSSDirect never frees a context, so they are reused
ITERATIONS, CONTROL_ITERATIONS = 300, 200  # the most in one call to OpenDSS
_LOOSEST = 1e-8
_CONTROLS_HUNT = 485  # OpenDSS's error number for "max control iterations exceeded"
_SERIES_MATRIX = 2  # an option of Solution.BuildYMatrix
_CONTROLS_OFF = -1  # a value of Solution.ControlMode


class OpenDSSMissingError(PydsseError):
    def __init__(self) -> None:
        super().__init__("this needs OpenDSS, which is not installed: pip install opendssdirect.py")


class Engine:
    """`dss` is an OpenDSSDirect context. The element methods read its active element."""

    def __init__(self, dss: Any, error_type: type[Exception]) -> None:
        self.dss = dss
        self._error_type = error_type
        self._failed = False

    def run(self, command: str, place: str = "OpenDSS") -> None:
        """Raises FeederError, with the place, if OpenDSS refuses the command."""
        try:
            self.dss.Text.Command(command)
        except self._error_type as error:
            if error.args[0] != _CONTROLS_HUNT:
                raise _refusal(place, error) from None

    def in_rounds(self, solving: Callable[[], object]) -> None:
        """Spends the iterations that the script allows a round at a time, since Python handles no signal within one."""
        solution = self.dss.Solution
        iterations, control_iterations = solution.MaxIterations(), solution.MaxControlIterations()
        more = max((iterations - 1) // ITERATIONS, (control_iterations - 1) // CONTROL_ITERATIONS)
        if more < 1:
            solving()
            return
        solution.MaxIterations(min(iterations, ITERATIONS))
        solution.MaxControlIterations(min(control_iterations, CONTROL_ITERATIONS))
        try:
            solving()
            for _ in range(more):
                if (solution.Converged() and solution.ControlActionsDone()) or not np.isfinite(
                    self.voltages()
                ).all():
                    break
                solving()
        finally:
            _forget_error(self.dss)
            solution.MaxIterations(iterations)
            solution.MaxControlIterations(control_iterations)

    def rebuild_primitives(self) -> None:
        """After an edit, each is stale until this or a solution."""
        self.dss.Solution.BuildYMatrix(_SERIES_MATRIX, True)

    def controls_are_off(self) -> bool:
        return self.dss.Solution.ControlMode() == _CONTROLS_OFF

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
            self.in_rounds(self.dss.Solution.Solve)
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

    def kinds(self, parent: str) -> list[str]:
        """The classes in TPDClass (the network), TPCClass (devices and sources) or TControlClass."""
        found = []
        for kind in self.dss.Basic.Classes():
            self.dss.Basic.SetActiveClass(kind)
            if self.dss.ActiveClass.ActiveClassParent() == parent:
                found.append(kind.lower())
        return found

    def members(self, *kinds: str, enabled: bool = True) -> Iterator[tuple[str, str]]:
        """Activates each element of these classes, and yields its class and its full name.

        `enabled=False` includes those that are disabled.
        """
        for kind in kinds:
            for name in self.names(kind):
                self.activate(full := f"{kind}.{name}")
                if not enabled or self.dss.CktElement.Enabled():
                    yield kind, full

    def names(self, kind: str) -> list[str]:
        """Of a class's objects, without the class."""
        self.dss.Basic.SetActiveClass(kind)
        names = self.dss.ActiveClass.AllNames() if self.dss.ActiveClass.Count() else []
        return [name.lower() for name in names if not name.startswith(OWN_PREFIX)]

    def activate(self, name: str) -> None:
        self.dss.Circuit.SetActiveElement(name)

    def set_enabled(self, name: str, enabled: bool) -> None:
        """The commands of that name also edit the element, after which a control sets its switch anew."""
        self.activate(name)
        self.dss.CktElement.Enabled(enabled)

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

    def all_closed(self) -> bool:
        element = self.dss.CktElement
        return not any(element.IsOpen(terminal + 1, 0) for terminal in range(element.NumTerminals()))

    def closed_conductors(self) -> np.ndarray:
        """A mask (terminals, conductors)."""
        element = self.dss.CktElement
        terminals, conductors = range(1, element.NumTerminals() + 1), range(1, element.NumConductors() + 1)
        return np.array([[not element.IsOpen(terminal, k) for k in conductors] for terminal in terminals])

    def open_phases(self) -> np.ndarray:
        """A mask (terminals, phases)."""
        return ~self.closed_conductors()[:, : self.dss.CktElement.NumPhases()]


def split_node(name: str) -> tuple[str, int]:
    """A node's bus and number, from OpenDSS's name for it."""
    bus, _, number = name.rpartition(".")
    return bus, int(number)


def _forget_error(dss: Any) -> None:
    """A signal can come before a call's error is raised, which the next call would then raise in its place."""
    dss.Error.Number()


def _refusal(place: str, error: Exception) -> FeederError:
    return FeederError(f"{place}: {' '.join(str(error.args[1]).split())}")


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
            raise _refusal(label, error) from None
        finally:
            _forget_error(dss)
            dss.Basic.ClearAll()
            _idle_contexts.append(dss)
