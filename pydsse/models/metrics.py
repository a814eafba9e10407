"""Errors against the true states, summed chunk by chunk."""

from collections import defaultdict

import numpy as np

from pydsse.estimator.interface import FAILED, Estimate
from pydsse.grid.feeder import Feeder
from pydsse.metering.measure import Snapshots
from pydsse.physics.native import Product

Z95 = 1.959963984540054


class Scorer:
    """Volts and amperes are over all nodes, per unit over the energised ones, and angles leave neutrals out."""

    def __init__(self, feeder: Feeder, admittance: Product) -> None:
        self._feeder = feeder
        self._admittance = admittance
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        self._failed = 0

    def add(self, estimate: Estimate, truth: Snapshots, fallback: np.ndarray) -> None:
        """A failed step is scored as `fallback`, so that failing never improves a figure."""
        feeder = self._feeder
        failed = estimate.code == FAILED
        voltages = (
            np.where(failed[:, None], fallback, estimate.voltages) if failed.any() else estimate.voltages
        )
        self._failed += int(failed.sum())
        live = feeder.energised
        phases = feeder.phase_nodes
        magnitude = np.abs(np.abs(voltages) - np.abs(truth.voltages)) / feeder.base_volts
        errors = {
            "v": np.abs(voltages - truth.voltages),
            "i": np.abs(self._admittance(voltages, truth.state) - truth.injections(feeder)),
            "vmag": magnitude[:, live],
            "vang": np.abs(np.angle(voltages * truth.voltages.conj()))[:, phases],
        }
        if estimate.v_sigma is not None:
            sigma = np.nan_to_num(estimate.v_sigma / feeder.base_volts)
            errors |= {
                "sigma": sigma[:, live],
                "inside": (magnitude <= Z95 * sigma + 1e-9)[:, live].astype(float),
            }
        for name, error in errors.items():
            self._sums[name] += error.size, error.sum(), np.square(error).sum()

    def figures(self) -> dict[str, float | None]:
        mean = {name: float(total / count) for name, (count, total, _) in self._sums.items()}
        rms = {name: float(np.sqrt(squares / count)) for name, (count, _, squares) in self._sums.items()}
        return {
            "v_mae": mean["v"],
            "v_rmse": rms["v"],
            "i_mae": mean["i"],
            "i_rmse": rms["i"],
            "vmag_mae_pu": mean["vmag"],
            "vmag_rmse_pct": 100 * rms["vmag"],
            "vang_mae_rad": mean["vang"],
            "coverage": mean.get("inside"),
            "v_sigma_rms_pct": 100 * rms["sigma"] if "sigma" in rms else None,
            "failed": self._failed,
        }
