"""Trains a model of any kind, and stores it."""

import os
from typing import Any

from pydsse import storage
from pydsse.data.dataset import Dataset, load_dataset
from pydsse.errors import InputError, TrainingError
from pydsse.estimators.base import Estimator
from pydsse.estimators.networks.settings import choose_settings
from pydsse.estimators.store import estimator_class, load_model, write_model
from pydsse.progress import Progress, silent


def train(
    dataset: Dataset | storage.PathLike | None = None,
    model: str = "dt",
    *,
    preset: str | None = None,
    device: str | None = None,
    seed: int = 0,
    out: storage.PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> Estimator:
    """`settings` are fields of estimators.networks.settings.Settings. With no dataset, it takes the newest."""
    estimator_class(model)
    if seed < 0:
        raise InputError(f"the seed must not be negative, but it is {seed}")
    dataset = dataset if isinstance(dataset, Dataset) else load_dataset(dataset)
    dataset.require_splits()
    chosen = choose_settings(model, preset, dataset.is_series, settings)

    from pydsse.training.resumable import checkpoint_path, train_network

    with storage.staged_folder("model", out, f"{dataset.path.resolve().name}-{model}", force) as staged:
        checkpoint = checkpoint_path(dataset, model, chosen, seed, staged.path.parent)
        run, facts = train_network(dataset, model, chosen, device, seed, checkpoint, resume, progress)
        origin = {"dataset_id": dataset.id, "dataset": os.path.relpath(dataset.path.resolve(), staged.path)}
        write_model(run.model, staged.path, origin | {"preset": preset or "default"} | facts)
    checkpoint.unlink(missing_ok=True)
    if run.diverged:
        raise TrainingError(
            f"training diverged in epoch {facts['epochs'] + 1}; try a lower --learning-rate. "
            f"The best checkpoint, of epoch {facts['best_epoch']}, is kept in {staged.final}"
        )
    return load_model(staged.final, device)
