"""The public power flow, for NumPy arrays and for torch tensors."""

import sys
from typing import Any

import numpy as np

from pydsse.errors import ConvergenceError, InputError, OperandTypeError
from pydsse.grid.feeder import Feeder
from pydsse.physics.solver import TOLERANCE, Solver, as_numbers


def power_flow(
    feeder: Feeder, power: Any, *, source: Any = None, state: Any = None, tolerance: float = TOLERANCE
) -> Any:
    """Volts (..., nodes) for kVA set points (..., devices), consumption positive.

    `source` (...) multiplies the script's source voltage, and `state` is (..., controls). Any tensor
    among them gives a tensor, differentiable in `power` and `source`; otherwise the result is a NumPy array.
    Raises ConvergenceError, which keeps the other results, if some snapshots have no solution.
    """
    if not isinstance(feeder, Feeder):
        raise OperandTypeError(f"feeder must come from pydsse.load_feeder, not be a {type(feeder).__name__}")
    if not 0 < tolerance < 1:
        raise InputError(f"the tolerance is per unit, between 0 and 1, not {tolerance}")
    solver, torch = Solver.of(feeder), sys.modules.get("torch")
    voltages: Any
    if torch and any(isinstance(given, torch.Tensor) for given in (power, source, state)):
        from pydsse.physics.flow_layer import solve_tensors

        voltages, solved = solve_tensors(solver, power, source, state, tolerance)
        converged = solved.cpu().numpy()
    else:
        power = as_numbers("power", power)
        solution = solver.solve(power, source, state, tolerance)
        voltages, converged = solution.voltages.reshape(*power.shape[:-1], solver.nodes), solution.converged
    if not converged.all():
        raise ConvergenceError(np.flatnonzero(~converged).tolist(), voltages)
    return voltages
