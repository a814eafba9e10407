"""The public power flow, for NumPy arrays and for torch tensors."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pydsse.errors import ConvergenceError, InputError, OperandTypeError, nearest, some_of
from pydsse.grid.feeder import Feeder
from pydsse.physics.impedances import Scaled
from pydsse.physics.solver import TOLERANCE, Solver, as_numbers


def power_flow(
    feeder: Feeder,
    power: Any,
    *,
    source: Any = None,
    state: Any = None,
    impedance: Any = None,
    tolerance: float = TOLERANCE,
) -> Any:
    """Solves the feeder for a batch of snapshots.

    Parameters
    ----------
    feeder : Feeder
    power : array or tensor (..., devices)
        Complex kVA set points, with consumption positive. A DataFrame's columns are matched by name.
    source : number, array or tensor (...), optional
        Multiplies the script's source voltage.
    state : array or tensor (..., controls), optional
        Tap ratios and statuses. By default the base case's. No control moves by itself.
    impedance : mapping, or array or tensor (elements,), optional
        Factors of the elements' series impedances, real or complex, for the whole batch. A mapping is by name.
    tolerance : float
        The last step of the iteration, per unit.

    Returns
    -------
    array or tensor (..., nodes)
        Complex volts. If any argument is a tensor, so is this, and it is differentiable once, in reverse mode, in
        `power`, `source` and `impedance`.

    Raises
    ------
    ConvergenceError
        If some snapshots have no solution. It names them, and holds the others' voltages.
    InputError
        For a wrong shape, type or name, a feeder with an element that the power flow does not model, or a
        derivative that it does not give.
    """
    if not isinstance(feeder, Feeder):
        raise OperandTypeError(f"feeder must come from pydsse.load_feeder, not be a {type(feeder).__name__}")
    if not 0 < tolerance < 1:
        raise InputError(f"the tolerance is per unit, between 0 and 1, not {tolerance}")
    power = _by_name("power", power, feeder.devices)
    state = _by_name("state", state, feeder.controls)
    elements, factors = _factors(feeder, impedance)
    torch = sys.modules.get("torch")
    voltages: Any
    if torch and any(isinstance(given, torch.Tensor) for given in (power, source, state, factors)):
        from pydsse.physics.flow_layer import solve_tensors

        voltages, solved = solve_tensors(feeder, power, source, state, tolerance, elements, factors)
        converged = solved.cpu().numpy()
    else:
        solver = Solver.of(feeder) if factors is None else Scaled(feeder, elements, factors).solver
        power = as_numbers("power", power)
        solution = solver.solve(power, source, state, tolerance)
        voltages = solution.voltages.reshape(*power.shape[:-1], solver.nodes)
        converged = solution.converged
    if not converged.all():
        raise ConvergenceError(np.flatnonzero(~converged).tolist(), voltages)
    return voltages


def _labels(given: Any) -> list[Any] | None:
    """A DataFrame's columns or a Series' index, unless those only count from 0."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(given, pandas.DataFrame | pandas.Series)):
        return None
    labels = given.axes[-1].tolist()
    return None if labels == list(range(len(labels))) else labels


def _by_name(what: str, given: Any, names: Sequence[str]) -> Any:
    """In the order of `names`. A label is one of those in any case, or what follows its first dot, if that is unique."""
    if (labels := _labels(given)) is None:
        return given
    short = [name.partition(".")[2] for name in names]
    repeats = Counter(short)
    whole = {part: name for part, name in zip(short, names, strict=True) if repeats[part] == 1}
    whole.update(zip(names, names, strict=True))
    column: dict[str, int] = {}
    for k, label in enumerate(str(each).strip().lower() for each in labels):
        if label not in whole:
            raise InputError(
                f"{what} has the label {labels[k]!r}, which the feeder lacks{nearest(label, names)}; "
                "to go by position, pass its to_numpy()"
            )
        if column.setdefault(whole[label], k) != k:
            raise InputError(f"{what} has {whole[label]} twice")
    if missing := [name for name in names if name not in column]:
        raise InputError(f"{what} lacks {some_of(missing)}")
    return given.to_numpy()[..., [column[name] for name in names]]


def _factors(feeder: Feeder, impedance: Any) -> tuple[Any, Any]:
    """The elements, and their factors as one array or tensor."""
    if impedance is None:
        return None, None
    if not isinstance(impedance, Mapping) and _labels(impedance) is None:
        return np.arange(len(feeder.elements)), impedance
    named = list(impedance.items())
    elements = np.array([feeder.elements.index(str(name)) for name, _ in named], int)
    if len(set(elements.tolist())) < len(elements):
        raise InputError("impedance names an element twice")
    factors = [factor for _, factor in named]
    if wide := [name for name, factor in named if len(getattr(factor, "shape", ()))]:
        raise InputError(
            f"an impedance's factor is one number for the whole batch, unlike that of {some_of(wide)}"
        )
    torch = sys.modules.get("torch")
    if torch and (tensors := [each for each in factors if isinstance(each, torch.Tensor)]):
        device = tensors[0].device
        exact = [each if isinstance(each, torch.Tensor) else np.asarray(each) for each in factors]
        return elements, torch.stack([torch.as_tensor(each, device=device) for each in exact])
    return elements, factors
