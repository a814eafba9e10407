"""Writes the samples of the present format, and their estimates: python tests/stored/remake.py [--estimates]

Those of format 1, beside this file, came from the version that wrote that format, and are never remade.
--estimates keeps every sample, and renews only the expected numbers, for a deliberate change to an estimator.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pydsse

HERE = Path(__file__).parent
SAMPLES = {1: HERE, 2: HERE / "format2"}
MODELS = {"wls": {}, "bayes": {}, "dt": {"width": 8, "feedforward": 8, "blocks": 1, "rank": 2, "epochs": 2}}
STEPS = 6


def estimates(folder: Path, samples: Path = HERE) -> np.ndarray:
    """The voltages of the dataset's last steps, and their sigmas where the model gives any."""
    readings = pd.read_parquet(samples / "dataset" / "readings.parquet")[-STEPS:]
    result = pydsse.estimate(pydsse.load_model(folder, "cpu"), readings)
    return np.stack([result.voltages, *([] if result.v_sigma is None else [result.v_sigma])])


if __name__ == "__main__":
    if sys.argv[1:] != ["--estimates"]:
        present = SAMPLES[max(SAMPLES)]
        dataset = pydsse.generate("ieee13", steps=36, missing=0.05, out=present / "dataset", force=True)
        for kind, settings in MODELS.items():
            pydsse.train(dataset, kind, device="cpu", out=present / kind, force=True, **settings)
    for samples in SAMPLES.values() if sys.argv[1:] else [present]:
        for kind in MODELS:
            np.save(samples / f"{kind}.npy", estimates(samples / kind, samples))
