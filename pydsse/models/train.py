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
    """Trains a model on a dataset, or on a feeder's meter history, and stores it.

    Parameters
    ----------
    dataset : Dataset or path, optional
        By default the newest under datasets/, unless `feeder` and `readings` are given.
    model : str
        A network ("dt", "pinn", "mlp", "lstm" or "transformer"), or "wls" or "bayes".
    feeder : Feeder or path, optional
    readings : path, DataFrame, or a list of them, optional
    sensors : path or DataFrame, optional
        For wls and bayes, in place of a dataset: a feeder, its meter history, and the meters' accuracy.
    layout : Layout, optional
        How to read tables whose units, times or columns are not the usual ones.
    controls : str, optional
        With meter history, "frozen" says that unreported taps and capacitors never move.
    preset : str, optional
        "paper" gives a network its paper's settings.
    device : str, optional
        Where a network trains: cpu, cuda or cuda:N. By default CUDA where it works.
    seed : int
    out : path, optional
        The model's folder. By default the next free name under models/.
    force : bool
        Replace the model in `out`.
    resume : bool
        Continue the same call from its last checkpoint.
    progress : callable
        Called as progress(task, done, total).
    **settings
        A network's sizes and training, which docs/networks.md lists. Every model takes `missing`,
        the share of the readings to hide while it learns.

    Returns
    -------
    model
        As `load_model` gives it. Its `path` is the folder.

    Raises
    ------
    InputError
        If the data cannot be used, the options do not go together, or `out` exists.
    PydsseError
        If training diverges. The best checkpoint is still stored.
    """
    check_kind(model)
    is_network = model in DEFAULTS
    from_meters = feeder is not None or readings is not None
    for_networks = [
        name
        for name, value in (settings | {"preset": preset, "resume": resume}).items()
        if value and name != "missing"
    ]
    if seed < 0:
        raise InputError(f"the seed must not be negative, but it is {seed}")
    if is_network and from_meters:
        raise InputError(f"{model} learns from a dataset's true voltages; meter history trains wls or bayes")
    if from_meters and (feeder is None or readings is None or dataset):
        raise InputError("give a dataset, or else both a feeder and its readings")
    if not from_meters and (sensors is not None or controls):
        raise InputError("a dataset brings its own sensors and controls")
    if controls not in (None, "live", "frozen"):
        raise InputError(f"the controls are live or frozen, not {controls!r}")
    if not is_network and for_networks:
        raise InputError(
            f"{', '.join(for_networks).replace('_', ' ')}: only a network takes this, and {model} is none"
        )
    staging.check_folder_is_free("model", out, force)

    if feeder is not None and readings is not None:
        history = read_plausible(readings, as_feeder(feeder), sensors, layout)
        with staging.staged_folder(
            "model", out, f"{history.sensors.channels.feeder.name}-{model}", force
        ) as staged:
            write_model(
                _fitted(model, history, controls != "frozen", settings, seed, progress),
                staged.path,
                history_facts(history),
            )
        return load_model(staged.final)

    dataset = dataset if isinstance(dataset, Dataset) else load_dataset(dataset)
    dataset.require_splits()
    with staging.staged_folder("model", out, f"{dataset.path.resolve().name}-{model}", force) as staged:
        facts = {
            "dataset_id": dataset.id,
            "dataset": os.path.relpath(dataset.path.resolve(), staged.path),
            **history_facts(dataset.readings[dataset.history]),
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


def history_facts(history: Readings) -> dict[str, Any]:
    """For a model's manifest. `validate` tests a model as it is only on other times than these."""
    return {"steps": len(history), "trained_on": [history.time[0].isoformat(), history.time[-1].isoformat()]}


def _fitted(
    kind: str, history: Readings, live: bool, settings: dict[str, Any], seed: int, progress: Progress
) -> Estimator:
    from pydsse.estimator.classical import ClassicalEstimator

    if missing := settings.get("missing"):
        check_gaps(missing, "reading")
        hidden = draw_gaps(
            history.sensors.channels, (len(history),), missing, "reading", np.random.default_rng(seed)
        )
        history = Readings.of_snapshots(
            history.time, np.where(hidden, np.nan, history.values), history.sensors
        )
    return ClassicalEstimator.fitted(kind, history, progress, live)
