"""Scores models on a dataset's test split, degraded in the same way for each."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pydsse.errors import InputError
from pydsse.estimator.interface import NO_READINGS, Estimate, Estimator, chunk_steps
from pydsse.metering.degrade import check_gaps, draw_gaps, with_noise
from pydsse.metering.measure import Snapshots, measure
from pydsse.metering.readings import Readings
from pydsse.models.metrics import Scorer
from pydsse.models.selection import models_and_dataset
from pydsse.physics.native import Product
from pydsse.progress import Progress, silent
from pydsse.simulation.dataset import Dataset
from pydsse.storage import staging

Row = dict[str, Any]
Observer = Callable[[Row, Estimate, Snapshots], None]
MISSING = (0.0, 0.2, 0.4)


def degraded(dataset: Dataset, missing: float, gaps: str, noise: float | None, seed: int) -> Readings:
    """The test split. A higher ratio hides the same readings and more."""
    readings = dataset.readings[dataset.test]
    sensors = readings.sensors
    values = readings.values.copy(order="F")
    if noise is not None:
        sensors = sensors.with_power_noise(noise)
        power = sensors.channels.of("p", "q")
        noisy = with_noise(
            measure(sensors.channels[power], dataset.truth[dataset.test]),
            sensors[power],
            np.random.default_rng([seed, 1]),
        )
        values[:, power] = np.where(np.isnan(values[:, power]), np.nan, noisy)
    hidden = draw_gaps(sensors.channels, (len(values),), missing, gaps, np.random.default_rng([seed, 2]))
    values[hidden] = np.nan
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
    """Scores models against the true voltages of a dataset's last 20%, degraded in the same way for each.

    Parameters
    ----------
    models : model, path, or a list of them
        By default every model under models/ that was trained on the dataset.
    data : Dataset or path, optional
        By default the first model's dataset, or the newest.
    missing : sequence of float
        The shares of the readings to hide.
    gaps : str
        How they are hidden: each "reading" alone, a "meter"'s together, or a meter in an "outage".
    noise : sequence of float
        Shares of noise on P and Q. With none, the stored readings stand.
    seed : int
        For the gaps and the noise.
    progress : callable
        Called as progress(task, done, total).
    observer : callable, optional
        Called as observer(case, estimate, truth) for each chunk of steps.

    Returns
    -------
    list of dict
        A row for each noise level, missing share and model, and for "no-readings", the history's mean.
        docs/datasets.md lists the keys.

    Raises
    ------
    InputError
        If no model or dataset is found, a model is of another feeder, or an option is out of range.
    """
    for ratio in missing:
        check_gaps(ratio, gaps)
    for share in noise:
        if not 0 <= share <= 1:
            raise InputError(f"a noise level is a share between 0 and 1, such as 0.05, not {share:g}")
    if seed < 0:
        raise InputError(f"the seed must not be negative, but it is {seed}")
    if isinstance(models, Estimator | str | os.PathLike):
        models = [models]
    loaded, dataset = models_and_dataset(models, data)
    dataset.require_splits()
    feeder = dataset.feeder
    truth = dataset.truth[dataset.test]
    size = chunk_steps(dataset.feeder)
    mean = dataset.truth.voltages[dataset.history].mean(axis=0)
    admittance = Product(feeder.network, feeder.state)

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
                "missing": float(ratio),
                "gaps": gaps,
                "noise": level,
            }
            scorer = Scorer(feeder, admittance)
            for k, part in enumerate(model.chunks(readings, size) if model else training_mean(readings)):
                true_part = truth[k * size : (k + 1) * size]
                scorer.add(part, true_part, mean)
                if observer:
                    observer(row, part, true_part)
            rows.append(row | scorer.figures())
    progress("evaluating", len(rows), len(rows))
    return rows
