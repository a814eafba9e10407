"""The native power flow of one feeder, on NumPy arrays."""

import math
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pydsse.errors import FeederError, InputError, OperandTypeError, some_of
from pydsse.grid.feeder import Feeder
from pydsse.physics.native import extension, on_cpu, sparse_table

TOLERANCE = 1e-8
MAX_ITERATIONS = 300


@dataclass(frozen=True)
class Solution:
    voltages: np.ndarray  # (steps, nodes), NaN where `converged` is false
    converged: np.ndarray
    currents: Any  # (steps, ports), injected; None unless asked for
    drawn: Any  # (steps, devices) kVA; likewise


class Solver:
    """Orders and factors the feeder's matrix once."""

    _cache: ClassVar["weakref.WeakKeyDictionary[Feeder, Solver]"] = weakref.WeakKeyDictionary()

    def __init__(self, feeder: Feeder, root: int = -1) -> None:
        """With a `root` bus, nodes are eliminated strictly from the far ends towards it."""
        branches = feeder.branches
        sources = feeder.sources
        self.nodes = len(feeder.nodes)
        self.devices = len(feeder.devices)
        self.ports = len(feeder.ports)
        self.base_state = feeder.state
        try:
            siemens_per_kva = 1000 / np.bincount(branches.device)[branches.device] / branches.base_volts**2
            # Only consumers go into the factored matrix: a negative conductance could cancel a pivot.
            consumed = np.where(feeder.nominal_power.real > 0, feeder.nominal_power.conj(), 0)
            start = np.append(feeder.voltages, 0)[branches.ends] @ [1, -1]
            self.native = extension.Circuit(
                network=sparse_table(feeder.network, feeder.state),
                bus=feeder.buses.of_node,
                ports=feeder.ports,
                device_count=self.devices,
                laws=branches.laws,
                ends=branches.ends,
                device=branches.device,
                law=branches.law,
                base_volts=branches.base_volts,
                siemens_per_kva=siemens_per_kva,
                nominal=siemens_per_kva * consumed[branches.device],
                start=start,
                sources=sparse_table(sources.admittance, feeder.state),
                scaled=sources.scaled,
                fixed=sources.fixed,
                root=root,
            )
        except (ValueError, IndexError) as error:
            raise InputError(f"the feeder's tables are malformed: {error}") from None
        if feeder.network.shape[0] != self.nodes:
            raise InputError("the feeder's tables are malformed: Y and the nodes differ in size")

    @classmethod
    def of(cls, feeder: Feeder) -> "Solver":
        if feeder not in cls._cache:
            if feeder.unmodelled:
                raise FeederError(
                    f"the native power flow does not model {some_of(feeder.unmodelled)} of {feeder.name}"
                )
            cls._cache[feeder] = cls(feeder)
        return cls._cache[feeder]

    def conditions(
        self, batch: tuple[int, ...], source: Any, state: Any
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Checked, contiguous (steps,) and (steps, controls); None where the base case holds."""
        sources = None if source is None else _spread("source", source, batch).ravel()
        if state is None:
            return sources, None
        state = as_numbers("state", state, real=True)
        if state.shape[-1:] != self.base_state.shape:
            raise InputError(f"state's last axis must hold the feeder's {len(self.base_state)} controls")
        states = _spread("state", state, (*batch, len(self.base_state)))
        if (states == self.base_state).all():
            return sources, None
        return sources, states.reshape(-1, len(self.base_state))

    def solve(
        self,
        power: np.ndarray,
        source: Any = None,
        state: Any = None,
        tolerance: float = TOLERANCE,
        with_currents: bool = False,
    ) -> Solution:
        """`power` is (..., devices). The results have one flat axis of steps."""
        if power.shape[-1:] != (self.devices,):
            raise InputError(
                f"power has shape {power.shape}, but its last axis must hold the {self.devices} devices"
            )
        sources, states = self.conditions(power.shape[:-1], source, state)
        steps = math.prod(power.shape[:-1])
        voltages = np.empty((steps, self.nodes), np.complex128)
        change = np.empty(steps)
        currents = np.empty((steps, self.ports), np.complex128) if with_currents else None
        drawn = np.empty((steps, self.devices), np.complex128) if with_currents else None
        self.native.solve(
            on_cpu(),
            steps,
            power=np.ascontiguousarray(power, np.complex128).reshape(steps, self.devices),
            source=sources,
            state=states,
            tolerance=tolerance,
            max_iterations=MAX_ITERATIONS,
            voltage=voltages,
            change=change,
            current=currents,
            drawn=drawn,
        )
        converged = change <= tolerance
        voltages[~converged] = np.nan
        return Solution(voltages, converged, currents, drawn)


def as_numbers(name: str, value: Any, real: bool = False) -> np.ndarray:
    wanted = f"{name} must hold real numbers" if real else f"{name} must hold numbers"
    try:
        array = np.asarray(value)
    except ValueError:
        raise OperandTypeError(f"{wanted} in rows of one length") from None
    if array.dtype.kind not in ("biuf" if real else "iufc"):
        raise OperandTypeError(f"{wanted}, not {array.dtype}")
    return array


def _spread(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_numbers(name, value, real=True)
    try:
        return np.array(np.broadcast_to(array, shape), np.float64, order="C")
    except ValueError:
        raise InputError(f"{name} has shape {array.shape}, which does not fit {shape}") from None
