"""The product Y·x − offset and its gradients, under autograd and as operators that torch.compile traces."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pydsse.physics.admittance import Pattern
from pydsse.physics.operands import check_operands, is_eager
from pydsse.physics.tensors import dense, in_forward_mode, place_of, pointer


def _product(
    values: Tensor, x: Tensor, offset: Tensor | None, state: Tensor | None, handle: int, adjoint: bool
) -> Tensor:
    pattern = Pattern.find(handle)
    check_operands(pattern, values, x, offset, state)
    values = dense(values)
    x = dense(x)
    offset = None if offset is None else dense(offset)
    state = None if state is None else dense(state)
    out = x.new_empty(x.shape)
    kernel = pattern.native.product_double if x.dtype is torch.complex128 else pattern.native.product_single
    batch = x.numel() // max(pattern.nodes, 1)
    kernel(
        place_of(x),
        batch,
        adjoint,
        values.data_ptr(),
        x.data_ptr(),
        pointer(offset),
        pointer(state),
        out.data_ptr(),
    )
    return out


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, x, _, state, ctx.handle, ctx.adjoint = inputs
    ctx.save_for_backward(values, x if values.requires_grad else None, state)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, x, state = ctx.saved_tensors
    needs_values, needs_x, needs_offset = ctx.needs_input_grad[:3]
    left, right = (x, grad) if ctx.adjoint else (grad, x)
    grad_values = outer(left, right, ctx.handle) if needs_values else None
    grad_x = multiply(values, grad, None, state, ctx.handle, not ctx.adjoint) if needs_x else None
    grad_offset = -grad if needs_offset else None
    return grad_values, grad_x, grad_offset, None, None, None


class _EagerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _product(*inputs)
        _save_product(ctx, inputs, output)
        ctx.pattern = Pattern.find(ctx.handle)  # it must outlive the caller's Admittance
        if in_forward_mode():
            ctx.save_for_forward(inputs[0], inputs[1], inputs[3])
        return output

    backward = staticmethod(_product_backward)

    @staticmethod
    def jvp(ctx: Any, of_values: Tensor, of_x: Tensor, of_offset: Tensor | None, *_: Any) -> Tensor:
        values, x, state = ctx.saved_tensors
        tangent = multiply(values, of_x, of_offset, state, ctx.handle, ctx.adjoint)
        return tangent + multiply(of_values, x, None, None, ctx.handle, ctx.adjoint)


def multiply(
    values: Tensor, x: Tensor, offset: Tensor | None, state: Tensor | None, handle: int, adjoint: bool
) -> Tensor:
    """Y·x − offset under autograd. With `adjoint`, Y's conjugate transpose takes its place."""
    operator = _EagerProduct.apply if is_eager(values, x, offset, state) or in_forward_mode() else product_op
    return operator(values, x, offset, state, handle, adjoint)


def outer(left: Tensor, right: Tensor, handle: int) -> Tensor:
    """`_outer` under autograd. A registered operator would drop the tangents of forward mode."""
    if not in_forward_mode():
        return outer_op(left, right, handle)
    left, of_left = forward_ad.unpack_dual(left)
    right, of_right = forward_ad.unpack_dual(right)
    pairs = [pair for pair in ((of_left, right), (left, of_right)) if all(each is not None for each in pair)]
    primal = outer_op(left, right, handle)
    return forward_ad.make_dual(primal, sum(outer_op(*pair, handle) for pair in pairs)) if pairs else primal


def _outer(left: Tensor, right: Tensor, handle: int) -> Tensor:
    """For each entry of Y, the batch's sum of left[row] · conj(right[column])."""
    pattern = Pattern.find(handle)
    check_operands(pattern, None, left, right, None)
    left = dense(left)
    right = dense(right)
    place = place_of(left)
    _, _, threads = place
    sums = left.new_zeros(threads, pattern.entries)
    kernel = pattern.native.outer_double if left.dtype is torch.complex128 else pattern.native.outer_single
    kernel(place, left.numel() // max(pattern.nodes, 1), left.data_ptr(), right.data_ptr(), sums.data_ptr())
    return sums.sum(0)


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.handle = inputs[2]


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return (
        multiply(grad, right, None, None, ctx.handle, False),
        multiply(grad, left, None, None, ctx.handle, True),
        None,
    )


product_op = torch.library.custom_op("pydsse::product", _product, mutates_args=())
product_op.register_fake(lambda values, x, *_: x.new_empty(x.shape))
product_op.register_autograd(_product_backward, setup_context=_save_product)

outer_op = torch.library.custom_op("pydsse::outer", _outer, mutates_args=())
outer_op.register_fake(lambda left, right, handle: left.new_empty(Pattern.find(int(handle)).entries))
outer_op.register_autograd(_outer_backward, setup_context=_save_outer)
