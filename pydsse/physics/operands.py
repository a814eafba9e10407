"""Converts and checks the tensors that the current operators are given."""

import numpy as np
import torch
from torch import Tensor

from pydsse.errors import InputError, OperandTypeError
from pydsse.physics.admittance import Admittance, Pattern
from pydsse.physics.solver import as_numbers
from pydsse.physics.tensors import check_complex, require_constant_state

State = Tensor | np.ndarray | None
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
REAL_TYPE = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def converted(y: Admittance, v: Tensor, i: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
    """Y's values and the state, in v's type and on its device."""
    if not isinstance(y, Admittance):
        raise OperandTypeError(f"y must be a pydsse.Admittance, not {type(y).__name__}")
    check_complex("v", v, y.pattern.nodes, "nodes")
    values = y.values
    if not (isinstance(i, Tensor) and isinstance(values, Tensor)):
        name, wrong = ("Y's values", values) if isinstance(i, Tensor) else ("i", i)
        raise OperandTypeError(f"{name} must be a torch tensor, not {type(wrong).__name__}")
    if values.dtype != v.dtype or values.device != v.device:
        values = values.to(v.device, v.dtype)
    return values, None if state is None else _state_for(v, state)


def _state_for(v: Tensor, state: Tensor | np.ndarray) -> Tensor:
    """Broadcast to v's batch."""
    if not isinstance(state, Tensor):
        tracing = torch.compiler.is_compiling()
        state = torch.as_tensor(state if tracing else as_numbers("state", state, real=True).astype(float))
    if state.is_complex():
        raise OperandTypeError(f"state must hold real numbers, not {state.dtype}")
    require_constant_state(state)
    state = state.to(v.device, REAL_TYPE[v.dtype])
    try:
        return state.expand(*v.shape[:-1], -1)
    except RuntimeError:
        raise InputError(
            f"state has shape {tuple(state.shape)}, which does not fit a batch of {tuple(v.shape[:-1])}"
        ) from None


def check_operands(
    pattern: Pattern, values: Tensor | None, v: Tensor, i: Tensor | None, state: Tensor | None
) -> None:
    """All that stands between a caller and the kernel's memory."""
    check_complex("v", v, pattern.nodes, "nodes")
    if i is not None:
        _check_like(v, "i", i, v.shape, v.dtype)
    if values is not None:
        _check_like(v, "Y's values", values, (pattern.entries,), v.dtype)
    if state is not None:
        if not pattern.controls and state.numel():
            raise InputError("this Admittance has no controls; build it from the feeder to use state=")
        _check_like(v, "state", state, (*v.shape[:-1], pattern.controls), REAL_TYPE[v.dtype])


def _check_like(v: Tensor, name: str, other: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if other.dtype is not dtype or other.layout is not torch.strided:
        raise OperandTypeError(
            f"{name} must be a dense {dtype} tensor to go with v, not {other.dtype} ({other.layout})"
        )
    if other.shape != shape:
        raise InputError(f"{name} must have shape {tuple(shape)}, not {tuple(other.shape)}")
    if other.device != v.device:
        raise InputError(f"{name} is on device {other.device}, but v is on {v.device}")


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether a call may skip the registered operator, whose dispatch costs more than a small batch does."""
    if torch.compiler.is_compiling():
        return False
    return _PLAIN.issuperset(map(type, tensors))
