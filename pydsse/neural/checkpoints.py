"""Trains a network with checkpoints, so that an interrupted run can be continued."""

import dataclasses
import hashlib
import json
import time
from pathlib import Path
from typing import Any

from pydsse.errors import InputError
from pydsse.neural.settings import Settings
from pydsse.neural.training import Run
from pydsse.physics.tensors import choose_device
from pydsse.progress import Progress
from pydsse.simulation.dataset import Dataset
from pydsse.storage import manifests, staging
from pydsse.storage.records import read_record, write_record

CHECKPOINT_COST = 0.03  # the share of the time that may go to writing checkpoints


def checkpoint_path(dataset: Dataset, kind: str, settings: Settings, seed: int, folder: Path) -> Path:
    """Named after all that decides the run, so that only the same command resumes it."""
    run = json.dumps([dataset.id, kind, dataclasses.asdict(settings), seed])
    return folder / f".{kind}-{hashlib.sha256(run.encode()).hexdigest()[:12]}.checkpoint"


def train_network(
    dataset: Dataset,
    kind: str,
    settings: Settings,
    device: str | None,
    seed: int,
    checkpoint: Path,
    resume: bool,
    progress: Progress,
) -> tuple[Run, dict[str, Any]]:
    chosen = choose_device(device)
    if resume and not checkpoint.is_file():
        raise InputError(
            f"there is no checkpoint of this run in {checkpoint.parent}; repeat the interrupted command exactly, or leave out --resume"
        )
    run = Run(dataset, kind, settings, chosen, seed)
    if resume:
        with manifests.refusing_damage(checkpoint):
            run.restore(read_record(dict, checkpoint))
    due = 0.0

    def save_if_due() -> None:
        nonlocal due
        if (start := time.monotonic()) >= due and not run.diverged:
            with staging.staged_file(checkpoint, force=True) as partial:
                write_record(run.checkpoint(), partial)
            due = start + (time.monotonic() - start) / CHECKPOINT_COST

    run.train(progress, save_if_due)
    facts = {
        "seed": seed,
        "device": chosen.type,
        "settings": dataclasses.asdict(run.model.network.settings),
        "epochs": len(run.record.validation_loss) - 1,
    }
    return run, facts | {"best_epoch": run.record.best_epoch, "history": vars(run.record)}
