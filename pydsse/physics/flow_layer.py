"""The power flow under autograd. Its gradient is the adjoint fixed point, not the unrolled loop."""

from typing import Any

import torch
from torch import Tensor

from pydsse.errors import InputError
from pydsse.physics.solver import MAX_ITERATIONS, Solver, as_numbers
from pydsse.physics.tensors import check_complex, dense, place_of, pointer


def solve_tensors(
    solver: Solver, power: Any, source: Any, state: Any, tolerance: float
) -> tuple[Tensor, Tensor]:
    """Complex128 voltages (..., nodes), and which snapshots converged. The rest are NaN, with no gradient."""
    if not isinstance(power, Tensor):
        device = (source if isinstance(source, Tensor) else state).device
        power = torch.from_numpy(as_numbers("power", power).astype(complex)).to(device)
    power = power.to(torch.complex128)
    check_complex("power", power, solver.devices, "devices")
    batch = tuple(power.shape[:-1])
    if isinstance(state, Tensor) and state.requires_grad:
        raise InputError("there is no gradient for state; detach it")
    checked = solver.conditions(
        batch, *(x.detach().cpu() if isinstance(x, Tensor) else x for x in (source, state))
    )
    sources, states = (None if x is None else torch.from_numpy(x).to(power.device) for x in checked)
    if isinstance(source, Tensor):
        sources = source.to(power.device, torch.float64).expand(batch).reshape(-1)
    return _PowerFlow.apply(power, sources, states, solver, tolerance)


class _PowerFlow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, power: Tensor, source: Tensor | None, state: Tensor | None, solver: Solver, tolerance: float
    ) -> tuple[Tensor, Tensor]:
        power = dense(power)
        source = None if source is None else dense(source)
        batch = power.shape[:-1]
        voltages = power.new_empty(*batch, solver.nodes)
        change = power.new_empty(batch, dtype=torch.float64)
        solver.native.solve(
            place_of(power),
            batch.numel(),
            power=pointer(power),
            source=pointer(source),
            state=pointer(state),
            tolerance=tolerance,
            max_iterations=MAX_ITERATIONS,
            voltage=pointer(voltages),
            change=pointer(change),
        )
        converged = change <= tolerance
        ctx.all_converged = bool(converged.all())
        if not ctx.all_converged:
            voltages.masked_fill_(~converged[..., None], torch.nan)
        ctx.save_for_backward(power, state, voltages, converged)
        ctx.solver = solver
        ctx.tolerance = tolerance
        return voltages, converged

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        power, state, voltages, converged = ctx.saved_tensors
        grad = dense(grad)
        grad_power = torch.empty_like(power)
        grad_source = power.new_empty(converged.numel(), dtype=torch.float64)
        ctx.solver.native.adjoint(
            place_of(power),
            converged.numel(),
            power=pointer(power),
            state=pointer(state),
            tolerance=ctx.tolerance,
            max_iterations=MAX_ITERATIONS,
            voltage=pointer(voltages),
            grad_voltage=pointer(grad),
            grad_power=pointer(grad_power),
            grad_source=pointer(grad_source),
        )
        if not ctx.all_converged:
            grad_power.masked_fill_(~converged[..., None], 0)
            grad_source.masked_fill_(~converged.reshape(-1), 0)
        return grad_power, grad_source if ctx.needs_input_grad[1] else None, None, None, None
