"""The power flow under autograd. Its gradient is the adjoint fixed point, not the unrolled loop."""

from typing import Any

import torch
from torch import Tensor

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.physics.impedances import Scaled
from pydsse.physics.solver import MAX_ITERATIONS, Solver, as_numbers
from pydsse.physics.tensors import (
    check_complex,
    dense,
    has_tangent,
    place_of,
    pointer,
    require_constant_state,
)

_ONCE = "power_flow has only first derivatives, in reverse mode; take finite differences of its gradient"


def solve_tensors(
    feeder: Feeder,
    power: Any,
    source: Any,
    state: Any,
    tolerance: float,
    elements: Any = None,
    factors: Any = None,
) -> tuple[Tensor, Tensor]:
    """Complex128 voltages (..., nodes), and which snapshots converged. The rest are NaN, with no gradient."""
    scaled = None
    if factors is not None:
        scaled = Scaled(
            feeder, elements, factors.numpy(force=True) if isinstance(factors, Tensor) else factors
        )
    solver = scaled.solver if scaled else Solver.of(feeder)
    if not isinstance(power, Tensor):
        device = next(given for given in (source, state, factors) if isinstance(given, Tensor)).device
        power = torch.from_numpy(as_numbers("power", power).astype(complex)).to(device)
    power = power.to(torch.complex128)
    check_complex("power", power, solver.devices, "devices")
    batch = tuple(power.shape[:-1])
    if isinstance(state, Tensor):
        require_constant_state(state)
    checked = solver.conditions(
        batch, *(x.detach().cpu() if isinstance(x, Tensor) else x for x in (source, state))
    )
    sources, states = (None if x is None else torch.from_numpy(x).to(power.device) for x in checked)
    if isinstance(source, Tensor):
        sources = source.to(power.device, torch.float64).expand(batch).reshape(-1)
    return _PowerFlow.apply(
        power, sources, factors if isinstance(factors, Tensor) else None, (states, solver, scaled, tolerance)
    )


class _PowerFlow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, power: Tensor, source: Tensor | None, factors: Tensor | None, constants: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        state, solver, _, tolerance = constants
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
        ctx.save_for_backward(power, factors, voltages, converged)
        ctx.constants = constants
        return voltages, converged

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if has_tangent(grad):
            raise InputError(_ONCE)
        if not torch.is_grad_enabled():
            return *_gradients(ctx, grad), None
        # Every input lies behind the voltages, so any second derivative has to pass this node.
        return *_Final.apply(ctx, grad, ctx.saved_tensors[2]), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        raise InputError(_ONCE)


class _Final(torch.autograd.Function):
    """The gradients under create_graph. torch's once_differentiable would let a Hessian pass as zero."""

    @staticmethod
    def forward(ctx: Any, flow: Any, grad: Tensor, voltages: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(flow, grad)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        raise InputError(_ONCE)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """By the power, the source and the impedances' factors."""
    power, factors, voltages, converged = ctx.saved_tensors
    state, solver, scaled, tolerance = ctx.constants
    _, needs_source, needs_factors, _ = ctx.needs_input_grad
    grad = dense(grad)
    grad_power = torch.empty_like(power)
    grad_source = power.new_empty(converged.numel(), dtype=torch.float64)
    multiplier = torch.empty_like(voltages) if needs_factors else None
    solver.native.adjoint(
        place_of(power),
        converged.numel(),
        power=pointer(power),
        state=pointer(state),
        tolerance=tolerance,
        max_iterations=MAX_ITERATIONS,
        voltage=pointer(voltages),
        grad_voltage=pointer(grad),
        grad_power=pointer(grad_power),
        grad_source=pointer(grad_source),
        **({} if multiplier is None else {"multiplier": pointer(multiplier)}),
    )
    if not ctx.all_converged:
        grad_power.masked_fill_(~converged[..., None], 0)
        grad_source.masked_fill_(~converged.reshape(-1), 0)
    grad_factors = None
    if multiplier is not None:
        multipliers, solved = (each[converged].numpy(force=True) for each in (multiplier, voltages))
        states = None if state is None else state[converged.reshape(-1)].numpy(force=True)
        grad_factors = torch.from_numpy(scaled.gradient(multipliers, solved, states)).to(factors)
    return grad_power, grad_source if needs_source else None, grad_factors
