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
    """Solves the feeder for a batch of snapshots.

    Parameters
    ----------
    feeder : Feeder
    power : array or tensor (..., devices)
        Complex kVA set points, with consumption positive.
    source : number, array or tensor (...), optional
        Multiplies the script's source voltage.
    state : array or tensor (..., controls), optional
        Tap ratios and statuses. By default the base case's. No control moves by itself.
    tolerance : float
        The last step of the iteration, per unit.

    Returns
    -------
    array or tensor (..., nodes)
        Complex volts. If any argument is a tensor, so is this, and it is differentiable in `power` and `source`.

    Raises
    ------
    ConvergenceError
        If some snapshots have no solution. It names them, and holds the others' voltages.
    InputError
        For a wrong shape or type, or a feeder with an element that the power flow does not model.
    """
    if not isinstance(feeder, Feeder):
        raise OperandTypeError(f"feeder must come from pydsse.load_feeder, not be a {type(feeder).__name__}")
    if not 0 < tolerance < 1:
        raise InputError(f"the tolerance is per unit, between 0 and 1, not {tolerance}")
    solver = Solver.of(feeder)
    torch = sys.modules.get("torch")
    voltages: Any
    if torch and any(isinstance(given, torch.Tensor) for given in (power, source, state)):
        from pydsse.physics.flow_layer import solve_tensors

        voltages, solved = solve_tensors(solver, power, source, state, tolerance)
        converged = solved.cpu().numpy()
    else:
        power = as_numbers("power", power)
        solution = solver.solve(power, source, state, tolerance)
        voltages = solution.voltages.reshape(*power.shape[:-1], solver.nodes)
        converged = solution.converged
    if not converged.all():
        raise ConvergenceError(np.flatnonzero(~converged).tolist(), voltages)
    return voltages
