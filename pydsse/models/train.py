"""Trains a model of any kind, and stores it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydsse.errors import InputError, TrainingError
from pydsse.estimator.interface import Estimator
from pydsse.grid.feeder import Feeder
from pydsse.metering.degrade import check_gaps, draw_gaps
from pydsse.metering.readings import Readings
from pydsse.models.store import check_kind, load_model, write_model
from pydsse.neural.settings import DEFAULTS, choose_settings
from pydsse.opendss.loading import as_feeder
from pydsse.progress import Progress, silent
from pydsse.simulation.dataset import Dataset, load_dataset
from pydsse.storage import staging
from pydsse.tables.cells import Source
from pydsse.tables.layout import Layout
from pydsse.tables.plausibility import read_plausible


def train(
    dataset: Dataset | staging.PathLike | None = None,
    model: str = "dt",
    *,
    feeder: Feeder | staging.PathLike | None = None,
    readings: Source | Sequence[Source] | None = None,
    sensors: Source | None = None,
    layout: Layout | None = None,
    controls: str | None = None,
    preset: str | None = None,
    device: str | None = None,
    seed: int = 0,
    out: staging.PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    progress: Progress = silent,
    **settings: Any,
) -> Estimator:
    """From a dataset, by default the newest. wls and bayes can take a feeder and its meter history instead.

    `settings` are a network's: the fields of estimators.networks.settings.Settings.
    """
    check_kind(model)
    is_network, from_meters = model in DEFAULTS, feeder is not None or readings is not None
    for_networks = [
        name
        for name, value in (settings | {"preset": preset, "resume": resume}).items()
        if value and name != "missing"
    ]
    for wrong, message in (
        (seed < 0, f"the seed must not be negative, but it is {seed}"),
        (
            is_network and from_meters,
            f"{model} learns from a dataset's true voltages; meter history trains wls or bayes",
        ),
        (
            from_meters and (feeder is None or readings is None or dataset),
            "give a dataset, or else both a feeder and its readings",
        ),
        (
            not from_meters and (sensors is not None or controls),
            "a dataset brings its own sensors and controls",
        ),
        (controls not in (None, "live", "frozen"), f"the controls are live or frozen, not {controls!r}"),
        (
            not is_network and for_networks,
            f"{', '.join(for_networks).replace('_', ' ')}: only a network takes this, and {model} is none",
        ),
    ):
        if wrong:
            raise InputError(message)
    staging.check_folder_is_free("model", out, force)

    if feeder is not None and readings is not None:
        history = read_plausible(readings, as_feeder(feeder), sensors, layout)
        with staging.staged_folder(
            "model", out, f"{history.sensors.channels.feeder.name}-{model}", force
        ) as staged:
            write_model(
                _fitted(model, history, controls != "frozen", settings, seed, progress),
                staged.path,
                {"steps": len(history)},
            )
        return load_model(staged.final)

    dataset = dataset if isinstance(dataset, Dataset) else load_dataset(dataset)
    dataset.require_splits()
    with staging.staged_folder("model", out, f"{dataset.path.resolve().name}-{model}", force) as staged:
        facts = {
            "dataset_id": dataset.id,
            "dataset": os.path.relpath(dataset.path.resolve(), staged.path),
            "steps": dataset.history.stop,
        }
        if is_network:
            from pydsse.neural.checkpoints import checkpoint_path, train_network

            chosen = choose_settings(model, preset, dataset.is_series, settings)
            checkpoint = checkpoint_path(dataset, model, chosen, seed, staged.path.parent)
            run, record = train_network(dataset, model, chosen, device, seed, checkpoint, resume, progress)
            write_model(run.model, staged.path, facts | {"preset": preset or "default"} | record)
        else:
            live = dataset.manifest["controls"] == "live"
            write_model(
                _fitted(model, dataset.readings[dataset.history], live, settings, seed, progress),
                staged.path,
                facts,
            )
    if is_network:
        checkpoint.unlink(missing_ok=True)
        if run.diverged:
            raise TrainingError(
                f"training diverged in epoch {record['epochs'] + 1}; try a lower --learning-rate. "
                f"The best checkpoint, of epoch {record['best_epoch']}, is kept in {staged.final}"
            )
    return load_model(staged.final, device)


def _fitted(
    kind: str, history: Readings, live: bool, settings: dict[str, Any], seed: int, progress: Progress
) -> Estimator:
    from pydsse.estimator.fitting import fit_prior

    if missing := settings.get("missing"):
        check_gaps(missing, "reading")
        hidden = draw_gaps(
            history.sensors.channels, (len(history),), missing, "reading", np.random.default_rng(seed)
        )
        history = Readings.of_snapshots(
            history.time, np.where(hidden, np.nan, history.values), history.sensors
        )
    return fit_prior(kind, history, progress, live)
