"""Kirchhoff's current law as torch operators: the residual Y·v − i, and its mean modulus."""

from torch import Tensor

from pydsse.physics.admittance import Admittance
from pydsse.physics.fused_loss import mean_residual
from pydsse.physics.operands import State, converted
from pydsse.physics.product import multiply


def current_residual(y: Admittance, v: Tensor, i: Tensor, *, state: State = None) -> Tensor:
    """The current mismatch Y·v − i at every node.

    Parameters
    ----------
    y : Admittance
    v, i : complex tensors (..., nodes)
        Volts, and amperes injected into the network, of one shape, type and device.
    state : tensor or array (..., controls), optional
        Tap ratios and statuses, broadcast over the batch. By default the base case's.

    Returns
    -------
    Tensor
        Amperes, shaped like `v`. It is differentiable in `v`, `i` and `y.values`.

    Raises
    ------
    InputError
        For a wrong shape, type or device, or a `state` that requires a gradient.
    """
    values, states = converted(y, v, i, state)
    return multiply(values, v, i, states, y.pattern.handle, adjoint=False)


def current_loss(
    y: Admittance, v: Tensor, i: Tensor, weight: float | Tensor = 1.0, *, state: State = None
) -> Tensor:
    """weight · mean |Y·v − i| over all snapshots and nodes, with its gradient computed in the same pass.

    Parameters
    ----------
    y : Admittance
    v, i : complex tensors (..., nodes)
        Volts, and amperes injected into the network, of one shape, type and device.
    weight : float or tensor
        A tensor gets a gradient too.
    state : tensor or array (..., controls), optional
        Tap ratios and statuses, broadcast over the batch. By default the base case's.

    Returns
    -------
    Tensor
        A real scalar, which is 0 for an empty batch. It is differentiable in `v`, `i` and `y.values`.

    Raises
    ------
    InputError
        For a wrong shape, type or device, or a `state` that requires a gradient.
    """
    if isinstance(weight, Tensor):
        return weight * current_loss(y, v, i, state=state)
    values, states = converted(y, v, i, state)
    return mean_residual(values, v, i, states, y.pattern, weight)
