"""The two public feeders' time series, and the meter history that a utility would have of them."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from study import Study

from pydsse.simulation.dataset import Dataset

SERIES = {"smartds-p1u": (8640, None), "iowa240": (2160, "loads-2017.csv.gz")}  # first step, profiles
METER_NOISE = 0.01


def add_arguments(arguments: argparse.ArgumentParser) -> None:
    public = os.environ.get("PYDSSE_PUBLIC_DATA")
    arguments.add_argument("--feeders", nargs="+", choices=SERIES, default=list(SERIES))
    arguments.add_argument("--steps", type=int, default=3580)
    arguments.add_argument(
        "--public-data", type=Path, default=public, required=not public, help="holds feeders/"
    )


def series(
    study: Study,
    public: Path,
    name: str,
    steps: int,
    case: str = "",
    script: Path | None = None,
    **changes: Any,
) -> Dataset:
    """Frozen controls and a still source, unless `changes` says otherwise. Each `case` has its own folder."""
    folder, (start, profiles) = public / "feeders" / name, SERIES[name]
    options = {"start": start, "controls": "frozen", "source_drift": 0} | changes
    return study.dataset(
        f"{name}-{steps}{case}",
        script or folder / "Master.dss",
        steps=steps,
        profiles=profiles and folder / profiles,
        sensors=folder / "sensors.csv",
        **options,
    )


def meter_history(dataset: Dataset, seed: int) -> dict[str, Any]:
    """What a utility has from earlier meter reads: the live channels, and every load's P and Q. No true voltage."""
    feeder, frame = dataset.feeder, dataset.readings[dataset.history].to_frame()
    drawn, loads = (
        dataset.truth.drawn[dataset.history][:, feeder.loads],
        np.array(feeder.devices)[feeder.loads],
    )
    power = np.hstack([drawn.real, drawn.imag])
    power *= 1 + METER_NOISE * np.random.default_rng([seed, 3]).standard_normal(power.shape)
    meters = pd.DataFrame(power, frame.index, [f"{part}:{load}" for part in "pq" for load in loads])
    meters = meters.drop(columns=frame.columns, errors="ignore")
    sigmas = pd.DataFrame({"channel": meters.columns, "sigma": f"{METER_NOISE:.0%}"})
    sensors = pd.concat([pd.read_csv(dataset.path / "sensors.csv", dtype=str), sigmas])
    return {"feeder": feeder, "readings": frame.join(meters), "sensors": sensors}
