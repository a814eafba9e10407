"""Scores models on a dataset's test split, degraded in the same way for each."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pydsse.errors import InputError
from pydsse.estimator.interface import NO_READINGS, Estimate, Estimator, chunk_steps
from pydsse.metering.degrade import check_gaps, draw_gaps, with_noise
from pydsse.metering.measure import Snapshots, measure
from pydsse.metering.readings import Readings
from pydsse.models.metrics import Scorer
from pydsse.models.store import load_model
from pydsse.physics.native import Product
from pydsse.progress import Progress, silent
from pydsse.simulation.dataset import Dataset, load_dataset
from pydsse.storage import manifests, staging

Row = dict[str, Any]
Observer = Callable[[Row, Estimate, Snapshots], None]
MISSING = (0.0, 0.2, 0.4)


def choose(
    models: Sequence[Estimator | staging.PathLike],
    data: Dataset | staging.PathLike | None,
    device: str | None = None,
) -> tuple[list[Estimator], Dataset]:
    """With no data, the first model's dataset or the newest. With no models, all that were trained on it."""
    loaded = [model if isinstance(model, Estimator) else load_model(model, device) for model in models]
    if data is None and loaded:
        data = _dataset_of(loaded[0])
    dataset = data if isinstance(data, Dataset) else load_dataset(data)
    if not loaded:
        own = [path for path in staging.stored("model") if _fact(path, "model", "dataset_id") == dataset.id]
        loaded = [load_model(path, device) for path in own]
    if not loaded:
        raise InputError(
            f"no model under models/ was trained on {dataset.path}; train one, or name a model or --data"
        )
    for model in loaded:
        if model.feeder.fingerprint != dataset.feeder.fingerprint:
            raise InputError(
                f"{model.path} is a model of another feeder ({model.feeder.name}) than that of {dataset.path} ({dataset.feeder.name})"
            )
    return loaded, dataset


def _fact(folder: Path, kind: str, key: str) -> Any:
    return manifests.read_manifest(folder, kind, verify=False).get(key)


def _dataset_of(model: Estimator) -> Path:
    recorded = (
        [(model.path / model.manifest["dataset"]).resolve()]
        if model.path and "dataset" in model.manifest
        else []
    )
    for path in (*staging.stored("dataset"), *recorded):
        if (path / "dataset.json").is_file() and _fact(path, "dataset", "id") == model.manifest.get(
            "dataset_id"
        ):
            return path
    raise InputError(f"the dataset that {model.path} was trained on is not to be found; name one with --data")


def degraded(dataset: Dataset, missing: float, gaps: str, noise: float | None, seed: int) -> Readings:
    """The test split. A higher ratio hides the same readings and more."""
    readings = dataset.readings[dataset.test]
    sensors, values = readings.sensors, readings.values.copy(order="F")
    if noise is not None:
        sensors, power = sensors.with_power_noise(noise), sensors.channels.of("p", "q")
        noisy = with_noise(
            measure(sensors.channels[power], dataset.truth[dataset.test]),
            sensors[power],
            np.random.default_rng([seed, 1]),
        )
        values[:, power] = np.where(np.isnan(values[:, power]), np.nan, noisy)
    values[draw_gaps(sensors.channels, (len(values),), missing, gaps, np.random.default_rng([seed, 2]))] = (
        np.nan
    )
    return Readings.of_snapshots(readings.time, values, sensors)


def evaluate(
    models: Sequence[Estimator | staging.PathLike] | Estimator | staging.PathLike = (),
    data: Dataset | staging.PathLike | None = None,
    *,
    missing: Sequence[float] = MISSING,
    gaps: str = "reading",
    noise: Sequence[float] = (),
    seed: int = 0,
    progress: Progress = silent,
    observer: Observer | None = None,
) -> list[Row]:
    """A row for each noise level, missing ratio and model. With no noise levels, the stored readings stand."""
    for ratio in missing:
        check_gaps(ratio, gaps)
    if not all(0 <= level <= 1 for level in noise):
        raise InputError(
            f"a noise level is a share between 0 and 1, such as 0.05, not {max(noise, key=lambda x: abs(x - 0.5)):g}"
        )
    if seed < 0:
        raise InputError(f"the seed must not be negative, but it is {seed}")
    loaded, dataset = choose(models if isinstance(models, list | tuple) else [models], data)  # type: ignore[list-item]
    dataset.require_splits()
    feeder, truth, size = dataset.feeder, dataset.truth[dataset.test], chunk_steps(dataset.feeder)
    mean, admittance = (
        dataset.truth.voltages[dataset.history].mean(axis=0),
        Product(feeder.network, feeder.state),
    )

    def training_mean(readings: Readings) -> Iterator[Estimate]:
        for first in range(0, len(readings), size):
            time = readings.time[first : first + size]
            yield Estimate(
                feeder,
                time,
                np.tile(mean, (len(time), 1)),
                np.full(len(time), NO_READINGS),
                truth.state[first : first + size],
            )

    rows: list[Row] = []
    levels: list[float | None] = [*noise] or [None]
    cases = list(itertools.product(levels, missing))
    for level, ratio in cases:
        readings = degraded(dataset, ratio, gaps, level, seed)
        for model in (*loaded, None):
            progress("evaluating", len(rows), len(cases) * (len(loaded) + 1))
            row: Row = {
                "model": model.kind if model else "no-readings",
                "path": str(model.path) if model and model.path else None,
            }
            row |= {"missing": float(ratio), "gaps": gaps, "noise": level}
            scorer = Scorer(feeder, admittance)
            for k, part in enumerate(model.chunks(readings, size) if model else training_mean(readings)):
                scorer.add(part, truth[k * size : (k + 1) * size], mean)
                if observer:
                    observer(row, part, truth[k * size : (k + 1) * size])
            rows.append(row | scorer.figures())
    progress("evaluating", len(rows), len(rows))
    return rows
