"""Kirchhoff's current law as torch operators: the residual Y·v − i, and its mean modulus.

The operators are registered with torch.library, which is what torch.compile traces. The dispatcher
costs more than a small batch does, so eager calls on plain tensors reach the same functions directly.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydsse.errors import InputError, OperandTypeError
from pydsse.physics.admittance import Admittance, Pattern
from pydsse.physics.solver import as_numbers
from pydsse.physics.tensors import check_complex, dense, place_of, pointer

State = Tensor | np.ndarray | None
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def current_residual(y: Admittance, v: Tensor, i: Tensor, *, state: State = None) -> Tensor:
    """Y·v − i in amperes, for complex tensors (..., nodes). `state` is (..., controls)."""
    values, states = _operands(y, v, i, state)
    return _multiply(values, v, i, states, y.pattern.handle, False)


def current_loss(
    y: Admittance, v: Tensor, i: Tensor, weight: float | Tensor = 1.0, *, state: State = None
) -> Tensor:
    """weight · mean |Y·v − i|, with its gradient computed in the same pass. It is 0 for an empty batch."""
    if isinstance(weight, Tensor):
        return weight * current_loss(y, v, i, state=state)
    values, states = _operands(y, v, i, state)
    learning = torch.is_grad_enabled()
    wanted = learning and v.requires_grad, learning and i.requires_grad
    if not _is_eager(values, v, i, states):
        return loss_op(values, v, i, states, y.pattern.handle, float(weight), *wanted)[0]
    if wanted[0] or wanted[1] or (learning and values.requires_grad):
        return _EagerLoss.apply(values, v, i, (states, y.pattern, weight, *wanted))
    return _fused(values, v, i, states, y.pattern, weight, False, False)[0]


def _operands(y: Admittance, v: Tensor, i: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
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
    if state.requires_grad:
        raise InputError("there is no gradient for state; detach it")
    state = state.to(v.device, _REAL[v.dtype])
    try:
        return state.expand(*v.shape[:-1], -1)
    except RuntimeError:
        raise InputError(
            f"state has shape {tuple(state.shape)}, which does not fit a batch of {tuple(v.shape[:-1])}"
        ) from None


def _check(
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
        _check_like(v, "state", state, (*v.shape[:-1], pattern.controls), _REAL[v.dtype])


def _check_like(v: Tensor, name: str, other: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if other.dtype is not dtype or other.layout is not torch.strided:
        raise OperandTypeError(
            f"{name} must be a dense {dtype} tensor to go with v, not {other.dtype} ({other.layout})"
        )
    if other.shape != shape:
        raise InputError(f"{name} must have shape {tuple(shape)}, not {tuple(other.shape)}")
    if other.device != v.device:
        raise InputError(f"{name} is on device {other.device}, but v is on {v.device}")


def _is_eager(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return False
    return _PLAIN.issuperset(map(type, tensors))


def _product(
    values: Tensor, x: Tensor, offset: Tensor | None, state: Tensor | None, handle: int, adjoint: bool
) -> Tensor:
    """Y·x − offset, or the same with Y's conjugate transpose."""
    pattern = Pattern.find(handle)
    _check(pattern, values, x, offset, state)
    inputs = [None if tensor is None else dense(tensor) for tensor in (values, x, offset, state)]
    out = x.new_empty(x.shape)
    kernel = pattern.native.product_double if x.dtype is torch.complex128 else pattern.native.product_single
    kernel(place_of(x), x.numel() // max(pattern.nodes, 1), adjoint, *map(pointer, inputs), out.data_ptr())
    return out


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, x, _, state, ctx.handle, ctx.adjoint = inputs
    ctx.save_for_backward(values, x if values.requires_grad else None, state)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, x, state = ctx.saved_tensors
    needs_values, needs_x, needs_offset = ctx.needs_input_grad[:3]
    return (
        outer_op(*((x, grad) if ctx.adjoint else (grad, x)), ctx.handle) if needs_values else None,
        _multiply(values, grad, None, state, ctx.handle, not ctx.adjoint) if needs_x else None,
        -grad if needs_offset else None,
        *(None, None, None),
    )


class _EagerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _product(*inputs)
        _save_product(ctx, inputs, output)
        ctx.pattern = Pattern.find(ctx.handle)  # it must outlive the caller's Admittance
        return output

    backward = staticmethod(_product_backward)


def _multiply(values: Tensor, x: Tensor, offset: Tensor | None, state: Tensor | None, *rest: Any) -> Tensor:
    operands = values, x, offset, state
    return (_EagerProduct.apply if _is_eager(*operands) else product_op)(*operands, *rest)


def _outer(left: Tensor, right: Tensor, handle: int) -> Tensor:
    """For each entry of Y, the batch's sum of left[row] · conj(right[column])."""
    pattern = Pattern.find(handle)
    _check(pattern, None, left, right, None)
    left, right, place = dense(left), dense(right), place_of(left)
    sums = left.new_zeros(place[2], pattern.entries)
    kernel = pattern.native.outer_double if left.dtype is torch.complex128 else pattern.native.outer_single
    kernel(place, left.numel() // max(pattern.nodes, 1), left.data_ptr(), right.data_ptr(), sums.data_ptr())
    return sums.sum(0)


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.handle = inputs[2]


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return (
        _multiply(grad, right, None, None, ctx.handle, False),
        _multiply(grad, left, None, None, ctx.handle, True),
        None,
    )


def _fused(
    values: Tensor,
    v: Tensor,
    i: Tensor,
    state: Tensor | None,
    pattern: Pattern,
    weight: float,
    for_v: bool,
    for_i: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, and the gradients that are asked for."""
    _check(pattern, values, v, i, state)
    values, v, i, state = dense(values), dense(v), dense(i), None if state is None else dense(state)
    size = v.numel()
    batch = size // pattern.nodes if size else 0
    loss = v.new_empty(() if batch == 1 else (batch,), dtype=_REAL[v.dtype])
    grad_v, grad_i = torch.empty_like(v) if for_v else None, torch.empty_like(v) if for_i else None
    kernel = pattern.native.loss_double if v.dtype is torch.complex128 else pattern.native.loss_single
    inputs = values.data_ptr(), v.data_ptr(), i.data_ptr(), pointer(state)
    kernel(
        place_of(v), batch, *inputs, weight / (size or 1), loss.data_ptr(), pointer(grad_v), pointer(grad_i)
    )
    return loss if batch == 1 else loss.sum(), grad_v, grad_i


def _recomputed_gradients(ctx: Any, grad: Tensor, handle: int, weight: float) -> list[Tensor | None]:
    """From the residual. Slower than the fused pass, but it serves Y's values and is itself differentiable."""
    values, v, i, state = ctx.saved_tensors[:4]
    needs_values, needs_v, needs_i = ctx.needs_input_grad[:3]
    pull = _multiply(values, v, i, state, handle, False).sgn() * (grad * (weight / max(v.numel(), 1)))
    return [
        outer_op(pull, v, handle) if needs_values else None,
        _multiply(values, pull, None, state, handle, True) if needs_v else None,
        -pull if needs_i else None,
    ]


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, v: Tensor, i: Tensor, rest: tuple[Any, ...]) -> Tensor:
        loss, *ctx.ready = _fused(values, v, i, *rest)
        ctx.save_for_backward(values, v, i, rest[0])
        ctx.rest = rest
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd keeps a gradient without copying it if nothing else holds it, so hand these over once.
        ready, ctx.ready = ctx.ready, None
        if ctx.needs_input_grad[0] or torch.is_grad_enabled():
            return *_recomputed_gradients(ctx, grad, ctx.rest[1].handle, ctx.rest[2]), None
        if ready is None:  # the same pass again, since gradcheck expects the same bits
            values, v, i, _ = ctx.saved_tensors
            ready = _fused(values, v, i, *ctx.rest)[1:]
        if not grad.is_cpu or grad.item() != 1.0:
            for gradient in ready:
                if gradient is not None:
                    torch.view_as_real(gradient).mul_(grad)
        return None, *ready, None


def _loss(
    values: Tensor,
    v: Tensor,
    i: Tensor,
    state: Tensor | None,
    handle: int,
    weight: float,
    for_v: bool,
    for_i: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    loss, *gradients = _fused(values, v, i, state, Pattern.find(handle), weight, for_v, for_i)
    grad_v, grad_i = (v.new_empty(0) if gradient is None else gradient for gradient in gradients)
    return loss, grad_v, grad_i


def _fake_loss(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    v, wanted = inputs[1], inputs[6:]
    grad_v, grad_i = (v.new_empty(v.shape if each else 0) for each in wanted)
    return v.new_empty((), dtype=_REAL[v.dtype]), grad_v, grad_i


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.handle, ctx.weight, *ctx.has = inputs[4:]


def _loss_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    if tuple(ctx.needs_input_grad[:3]) != (False, *ctx.has) or torch.is_grad_enabled():
        gradients = _recomputed_gradients(ctx, grad, ctx.handle, ctx.weight)
    else:
        gradients = [
            None,
            *(
                ready * grad if has else None
                for ready, has in zip(ctx.saved_tensors[4:], ctx.has, strict=True)
            ),
        ]
    return *gradients, *[None] * 5


product_op = torch.library.custom_op("pydsse::product", _product, mutates_args=())
product_op.register_fake(lambda values, x, *_: x.new_empty(x.shape))
product_op.register_autograd(_product_backward, setup_context=_save_product)

outer_op = torch.library.custom_op("pydsse::outer", _outer, mutates_args=())
outer_op.register_fake(lambda left, right, handle: left.new_empty(Pattern.find(int(handle)).entries))
outer_op.register_autograd(_outer_backward, setup_context=_save_outer)

loss_op = torch.library.custom_op("pydsse::current_loss", _loss, mutates_args=())
loss_op.register_fake(_fake_loss)
loss_op.register_autograd(_loss_backward, setup_context=_save_loss)
