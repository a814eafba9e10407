"""Writes the samples of the stored formats, and their estimates: python tests/stored/remake.py [--estimates]

Remaking the samples ends the check that earlier files still open. --estimates keeps them, and renews only the
expected numbers, for a deliberate change to an estimator.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pydsse

HERE = Path(__file__).parent
MODELS = {"wls": {}, "bayes": {}, "dt": {"width": 8, "feedforward": 8, "blocks": 1, "rank": 2, "epochs": 2}}
STEPS = 6


def estimates(folder: Path) -> np.ndarray:
    """The voltages of the dataset's last steps, and their sigmas where the model gives any."""
    readings = pd.read_parquet(HERE / "dataset" / "readings.parquet")[-STEPS:]
    result = pydsse.estimate(pydsse.load_model(folder, "cpu"), readings)
    return np.stack([result.voltages, *([] if result.v_sigma is None else [result.v_sigma])])


if __name__ == "__main__":
    if sys.argv[1:] != ["--estimates"]:
        dataset = pydsse.generate("ieee13", steps=36, missing=0.05, out=HERE / "dataset", force=True)
        for kind, settings in MODELS.items():
            pydsse.train(dataset, kind, device="cpu", out=HERE / kind, force=True, **settings)
    for kind in MODELS:
        np.save(HERE / f"{kind}.npy", estimates(HERE / kind))
