"""Where a training epoch's time goes, and what the native current loss gains over plain torch."""

import argparse
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import pydsse
from pydsse.bench.kernel import MAX_DENSE_NODES
from pydsse.bench.timing import median_seconds, require_agreement
from pydsse.grid.feeder import Feeder
from pydsse.neural import objective
from pydsse.neural.settings import DEFAULTS, choose_settings
from pydsse.neural.training import Run
from pydsse.physics.tensors import choose_device
from pydsse.simulation.dataset import Dataset

Loss = Callable[..., Tensor]
Case = tuple[str, str | None, dict[str, Any]]  # the kind, the preset, and other settings
LARGE: list[Case] = [("dt", None, {}), ("pinn", None, {}), ("pinn", "paper", {})]
SMALL: list[Case] = [
    *((kind, None, {}) for kind in DEFAULTS),
    ("pinn", "paper", {}),
    ("dt", None, {"physics": "layer"}),
]
STEPS = 710  # 511 of them train, which is two full batches of the largest size
EPOCH_STEPS = 2578  # that train in a default series
HEADER = (
    "Feeder|Model|Update (ms)|Epoch (s)|Batch|Linear path|Physics|Network|Plain torch (ms)|Gain|Loss alone"
)


def plain_losses(feeder: Feeder, device: torch.device) -> dict[str, Loss]:
    """Stand-ins for current_loss. The controls are frozen, so one Y serves every snapshot."""
    y = feeder.admittance
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors beta
        starts, columns, values = map(torch.tensor, (y.indptr, y.indices, y.data))
        csr = torch.sparse_csr_tensor(starts, columns, values, y.shape).to(device)
    losses: dict[str, Loss] = {"csr": lambda _, v, i, weight, state: weight * (csr @ v.T - i.T).abs().mean()}
    if y.shape[0] <= MAX_DENSE_NODES:
        dense = csr.to_dense().T
        losses["dense"] = lambda _, v, i, weight, state: weight * (v @ dense - i).abs().mean()
    return losses


def profile(dataset: Dataset, case: Case, device: torch.device) -> list[str]:
    kind, preset, given = case
    settings = choose_settings(kind, preset, dataset.is_series, given)
    run, random = Run(dataset, kind, settings, device, seed=0), np.random.default_rng(0)
    network, ends = run.model.network.train(), random.permutation(dataset.fit.stop)[: settings.batch_size]
    batch, y = run.batches(ends, random), pydsse.Admittance(dataset.feeder).to(device)
    coefficients = run.objective.coefficients[ends].requires_grad_()
    currents = torch.from_numpy(dataset.truth[ends].injections(dataset.feeder)).to(device)
    voltages = (
        network.voltages(network(batch.readings, batch.sigma)[0][:, -1], None).detach().requires_grad_()
    )

    def update_with(loss: Loss) -> Callable[[], None]:
        def update() -> None:
            with mock.patch.object(objective, "current_loss", loss):
                run.update(run.batches(ends, random))

        return update

    def alone(loss: Loss) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(loss(y, voltages, currents, 1e-3, state=None), voltages)

    losses: dict[str, Loss] = {"native": pydsse.current_loss}
    parts: dict[str, Callable[[], object]] = {"batch": lambda: run.batches(ends, random)}
    if (path := network.path) is not None:
        parts["path"] = lambda: path.completed(batch.readings, batch.sigma)
    if settings.physics != "none":
        parts["physics"] = lambda: torch.autograd.grad(
            pydsse.current_loss(y, network.voltages(coefficients, None), currents, 1e-3), coefficients
        )
        losses |= plain_losses(dataset.feeder, device)
        values = {name: loss(y, voltages, currents, 1.0, state=None).item() for name, loss in losses.items()}
        for name, value in values.items():
            require_agreement(name, abs(value / values["native"] - 1), 1e-4)
    seconds = median_seconds(
        parts | {name: update_with(loss) for name, loss in losses.items()}, device, rounds=9
    )

    whole = seconds["native"]
    shares = [seconds.get(name, 0) / whole for name in ("batch", "path", "physics")]
    cells = [dataset.feeder.name, ", ".join(filter(None, [kind, preset, *given.values()]))]
    cells += [f"{1e3 * whole:.1f}", f"{whole * np.ceil(EPOCH_STEPS / settings.batch_size):.2f}"]
    cells += [f"{share:.0%}" for share in (*shares, 1 - sum(shares))]
    if settings.physics == "none":
        return [*cells, "", "", ""]
    by_loss = median_seconds({name: alone(loss) for name, loss in losses.items()}, device)
    plain, plain_alone = (
        min(each[name] for name in losses if name != "native") for each in (seconds, by_loss)
    )
    return [*cells, f"{1e3 * plain:.1f}", f"{plain / whole:.2f}×", f"{plain_alone / by_loss['native']:.0f}×"]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", help="cpu or cuda; by default cuda where it works")
    arguments.add_argument(
        "--public-data", default=os.environ.get("PYDSSE_PUBLIC_DATA"), help="holds feeders/, for IEEE 8500"
    )
    given = arguments.parse_args()
    device, feeders = choose_device(given.device), {"ieee123": SMALL}
    if given.public_data:
        feeders[f"{given.public_data}/feeders/ieee/8500-Node/Master-unbal.dss"] = LARGE

    print(f"On {device}, with {torch.get_num_threads()} CPU threads. An epoch is {EPOCH_STEPS:,} steps.")
    print(
        "Physics is the voltages' decoding or power flow, and the current loss, both forward and backward.\n"
    )
    print(f"| {HEADER.replace('|', ' | ')} |\n|{' --- |' * len(HEADER.split('|'))}")
    for feeder, cases in feeders.items():
        with tempfile.TemporaryDirectory() as folder:
            dataset = pydsse.generate(feeder, steps=STEPS, controls="frozen", out=Path(folder) / "dataset")
            for case in cases:
                print(f"| {' | '.join(profile(dataset, case, device))} |", flush=True)


if __name__ == "__main__":
    main()
