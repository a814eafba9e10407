"""current_loss beside torch under autograd, and beside code that is differentiated by hand.

The sparse peers get their operands already transposed to (nodes, batch), their fastest layout.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydsse.bench.timing import median_seconds, require_agreement, thread_counts, using_threads
from pydsse.grid.feeder import Feeder
from pydsse.opendss import builtin
from pydsse.physics.admittance import Admittance
from pydsse.physics.current import current_loss
from pydsse.physics.native import extension
from pydsse.progress import Progress, silent

WEIGHT = 1e-3
MAX_DENSE_NODES = 1000  # beyond this, dense is far behind CSR and only wastes time
Runner = Callable[[], tuple[Any, Any]]  # returns the loss, and its gradient as (batch, nodes) or None


def benchmark(
    feeders: Sequence[Feeder], device: torch.device, batches: Sequence[int] = (), progress: Progress = silent
) -> list[dict[str, Any]]:
    feeders = feeders or [builtin.stored("ieee37"), builtin.stored("ieee123")]
    batches = batches or ((1, 256, 8000) if device.type == "cpu" else (1, 256, 8000, 200_000))
    cases = [
        (feeder, batch, threads, backward)
        for feeder, threads, batch, backward in itertools.product(
            feeders, thread_counts(device), batches, (False, True)
        )
        if batch * len(feeder.nodes) <= 70e6
    ]
    rows = []
    for done, (feeder, batch, threads, backward) in enumerate(cases):
        progress("timing the kernel", done, len(cases))
        with using_threads(threads):
            seconds = _time(feeder, batch, backward, device)
        ours = seconds["pydsse"]
        by_hand = min(seconds[name] for name in ("scipy_by_hand", "csr_by_hand") if name in seconds)
        by_torch = min(seconds["torch_csr"], seconds.get("torch_dense", np.inf))
        rows.append(
            {
                "benchmark": "kernel",
                "peers": "torch",
                "feeder": feeder.name,
                "nodes": len(feeder.nodes),
                "batch": batch,
                "pass": "forward+backward" if backward else "forward",
                "threads": threads,
                "instruction_set": extension.instruction_set() if device.type == "cpu" else "cuda",
                "seconds": seconds,
                "ratios": {"vs_torch": by_torch / ours, "vs_by_hand": by_hand / ours},
            }
        )
    progress("timing the kernel", len(cases), len(cases))
    return rows


def _time(feeder: Feeder, batch: int, backward: bool, device: torch.device) -> dict[str, float]:
    noise = torch.randn(
        batch, len(feeder.nodes), dtype=torch.complex128, generator=torch.Generator().manual_seed(0)
    )
    v = noise.add_(torch.tensor(feeder.voltages)).to(device)
    i = torch.tensor(feeder.admittance @ feeder.voltages, device=device).repeat(batch, 1)
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors beta
        runners = _runners(feeder, v, i, backward)

    loss, gradient = runners["pydsse"]()
    for name, runner in runners.items():
        their_loss, their_gradient = runner()
        require_agreement(name, abs(their_loss.item() / loss.item() - 1), 1e-7)
        if backward:
            difference = torch.as_tensor(their_gradient, device=device) - gradient
            require_agreement(name, (difference.norm() / gradient.norm()).item(), 1e-6)

    out, real_v, real_i = (torch.view_as_real(x).ravel() for x in (torch.empty_like(v), v, i))
    floor = (
        (lambda: torch.add(real_v, real_i, out=out)) if backward else (lambda: (real_v.sum(), real_i.sum()))
    )
    return median_seconds({**runners, "floor": floor}, device)


def _runners(feeder: Feeder, v: Tensor, i: Tensor, backward: bool) -> dict[str, Runner]:
    y = feeder.admittance
    adjoint = feeder.admittance.conj().T.tocsr()
    native = Admittance(y).to(v.device)
    csr, csr_adjoint = (
        torch.sparse_csr_tensor(
            torch.tensor(m.indptr), torch.tensor(m.indices), torch.tensor(m.data), m.shape
        ).to(v.device)
        for m in (y, adjoint)
    )
    v_columns = v.T.contiguous()
    i_columns = i.T.contiguous()
    scale = WEIGHT / v.numel()

    def under_autograd(loss_of: Callable[[Tensor], Tensor], voltages: Tensor) -> Runner:
        leaf = voltages.detach().requires_grad_(backward)

        def run() -> tuple[Any, Any]:
            loss = loss_of(leaf)
            if not backward:
                return loss, None
            leaf.grad = None
            loss.backward()
            return loss, leaf.grad if voltages is v or leaf.grad is None else leaf.grad.T

        return run

    def csr_by_hand() -> tuple[Any, Any]:
        r = torch.addmm(i_columns, csr, v_columns, beta=-1)
        modulus = r.real.square().addcmul_(r.imag, r.imag).sqrt_()
        loss = modulus.sum() * scale
        if not backward:
            return loss, None
        factor = modulus.clamp_min_(1e-300).reciprocal_().mul_(scale)
        r.real.mul_(factor)
        r.imag.mul_(factor)
        return loss, (csr_adjoint @ r).T

    def scipy_by_hand() -> tuple[Any, Any]:
        r = y @ v_columns.numpy()
        r -= i_columns.numpy()
        modulus = np.abs(r)
        loss = modulus.sum() * scale
        if not backward:
            return loss, None
        r *= np.divide(scale, np.maximum(modulus, 1e-300, out=modulus), out=modulus)
        return loss, (adjoint @ r).T

    runners = {
        "pydsse": under_autograd(lambda x: current_loss(native, x, i, weight=WEIGHT), v),
        "torch_csr": under_autograd(lambda x: (csr @ x - i_columns).abs().mean() * WEIGHT, v_columns),
        "csr_by_hand": csr_by_hand,
    }
    if len(feeder.nodes) <= MAX_DENSE_NODES:
        transposed = torch.tensor(y.toarray().T, device=v.device)
        runners["torch_dense"] = under_autograd(lambda x: (x @ transposed - i).abs().mean() * WEIGHT, v)
    if v.is_cpu:
        runners["scipy_by_hand"] = scipy_by_hand
    return runners
