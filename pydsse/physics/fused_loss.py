"""The current loss and its gradients in one pass, under autograd and as an operator that torch.compile traces."""

from typing import Any

import torch
from torch import Tensor

from pydsse.physics.admittance import Pattern
from pydsse.physics.operands import REAL_TYPE, check_operands, is_eager
from pydsse.physics.product import multiply, outer
from pydsse.physics.tensors import dense, in_forward_mode, place_of, pointer


def mean_residual(
    values: Tensor, v: Tensor, i: Tensor, state: Tensor | None, pattern: Pattern, weight: float
) -> Tensor:
    """weight · mean |Y·v − i|, by the cheapest route that autograd and the compiler allow."""
    if in_forward_mode():
        return multiply(values, v, i, state, pattern.handle, False).abs().sum() * (weight / max(v.numel(), 1))
    learning = torch.is_grad_enabled()
    for_v = learning and v.requires_grad
    for_i = learning and i.requires_grad
    if not is_eager(values, v, i, state):
        return loss_op(values, v, i, state, pattern.handle, float(weight), for_v, for_i)[0]
    if for_v or for_i or (learning and values.requires_grad):
        return _EagerLoss.apply(values, v, i, (state, pattern, weight, for_v, for_i))
    return _fused(values, v, i, state, pattern, weight, for_v=False, for_i=False)[0]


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
    check_operands(pattern, values, v, i, state)
    values = dense(values)
    v = dense(v)
    i = dense(i)
    state = None if state is None else dense(state)
    size = v.numel()
    batch = size // pattern.nodes if size else 0
    loss = v.new_empty(() if batch == 1 else (batch,), dtype=REAL_TYPE[v.dtype])
    grad_v = torch.empty_like(v) if for_v else None
    grad_i = torch.empty_like(v) if for_i else None
    kernel = pattern.native.loss_double if v.dtype is torch.complex128 else pattern.native.loss_single
    kernel(  # by position, since a small batch would feel the cost of keywords
        place_of(v),
        batch,
        values.data_ptr(),
        v.data_ptr(),
        i.data_ptr(),
        pointer(state),
        weight / (size or 1),
        loss.data_ptr(),
        pointer(grad_v),
        pointer(grad_i),
    )
    return loss if batch == 1 else loss.sum(), grad_v, grad_i


def _recomputed_gradients(ctx: Any, grad: Tensor, handle: int, weight: float) -> list[Tensor | None]:
    """From the residual. Slower than the fused pass, but it serves Y's values and is itself differentiable."""
    values, v, i, state = ctx.saved_tensors[:4]
    needs_values, needs_v, needs_i = ctx.needs_input_grad[:3]
    grad_residual = multiply(values, v, i, state, handle, False).sgn() * (grad * (weight / max(v.numel(), 1)))
    return [
        outer(grad_residual, v, handle) if needs_values else None,
        multiply(values, grad_residual, None, state, handle, True) if needs_v else None,
        -grad_residual if needs_i else None,
    ]


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, v: Tensor, i: Tensor, constants: tuple[Any, ...]) -> Tensor:
        """What has no gradient comes as one tuple, since autograd inspects every argument."""
        state, pattern, weight, for_v, for_i = constants
        loss, grad_v, grad_i = _fused(values, v, i, state, pattern, weight, for_v, for_i)
        ctx.save_for_backward(values, v, i, state)
        ctx.constants = constants
        ctx.gradients = grad_v, grad_i
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, pattern, weight, for_v, for_i = ctx.constants
        # Autograd keeps a gradient without copying it if nothing else holds it, so hand these over once.
        ready = ctx.gradients
        ctx.gradients = None
        if ctx.needs_input_grad[0] or torch.is_grad_enabled() or in_forward_mode():
            return *_recomputed_gradients(ctx, grad, pattern.handle, weight), None
        if ready is None:  # the same pass again, since gradcheck expects the same bits
            values, v, i, state = ctx.saved_tensors
            ready = _fused(values, v, i, state, pattern, weight, for_v, for_i)[1:]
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


def _fake_loss(
    values: Tensor,
    v: Tensor,
    i: Tensor,
    state: Tensor | None,
    handle: int,
    weight: float,
    for_v: bool,
    for_i: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_v = v.new_empty(v.shape if for_v else 0)
    grad_i = v.new_empty(v.shape if for_i else 0)
    return v.new_empty((), dtype=REAL_TYPE[v.dtype]), grad_v, grad_i


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    values, v, i, state, ctx.handle, ctx.weight, ctx.for_v, ctx.for_i = inputs
    _, grad_v, grad_i = output
    ctx.save_for_backward(values, v, i, state, grad_v, grad_i)
    ctx.mark_non_differentiable(grad_v, grad_i)


def _loss_backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    if tuple(ctx.needs_input_grad[:3]) != (False, ctx.for_v, ctx.for_i) or torch.is_grad_enabled():
        grad_values, grad_v, grad_i = _recomputed_gradients(ctx, grad, ctx.handle, ctx.weight)
    else:
        saved_grad_v, saved_grad_i = ctx.saved_tensors[4:]
        grad_values = None
        grad_v = saved_grad_v * grad if ctx.for_v else None
        grad_i = saved_grad_i * grad if ctx.for_i else None
    return grad_values, grad_v, grad_i, None, None, None, None, None


loss_op = torch.library.custom_op("pydsse::current_loss", _loss, mutates_args=())
loss_op.register_fake(_fake_loss)
loss_op.register_autograd(_loss_backward, setup_context=_save_loss)
