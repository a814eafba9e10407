"""From a model's record in format 1 to format 2."""

from typing import Any

import numpy as np

from pydsse.grid.feeder import Feeder

Record = dict[str, Any]


def upgrade_model(kind: str, stored: Record, feeder: Feeder) -> Record:
    """`feeder` is the model's own, already upgraded."""
    sensors, parameters = stored["sensors"], stored["parameters"]
    if kind in ("wls", "bayes"):
        parameters = _upgrade_prior(parameters, sensors, feeder)
    snapshots = np.zeros(len(sensors["channels"]), np.int64)  # format 1 knew no means over an interval
    return {"sensors": sensors | {"mean_over_microseconds": snapshots}, "parameters": parameters}


def _upgrade_prior(old: Record, sensors: Record, feeder: Feeder) -> Record:
    """Format 1 took each step alone, so nothing has a memory. Its source and its controls were one list of variables."""

    def forgetful(count: int, white: float) -> Record:
        return {"memory": np.full(count, 1e-3), "white": np.full(count, white), "burst": np.ones(count)}

    source, controls = np.s_[:3], np.s_[3:, 0]
    step, channels = feeder.control_table.step, len(sensors["channels"])
    quantities = [name.partition(":")[0] for name in sensors["channels"]]
    excess = np.array([old["excess"].get(quantity, 0.0) for quantity in quantities])
    zone = old["timezone"]
    return {
        "devices": {
            "mean": old["mean"],
            "factors": old["factors"],
            "own": old["own"],
            "own_process": forgetful(len(old["mean"]), 0.5),
            "factor_process": forgetful(old["factors"].shape[1], 0.0),
            "by_clock": old["by_clock"],
            "timezone": zone[3:].replace(":", "") if zone.startswith(("UTC+", "UTC-")) else zone,
        },
        "source": {
            "mean": old["free_mean"][source] @ [1, 1j],
            "variance": old["free_variance"][source],
            "process": forgetful(1, 0.0),
            "angle_offset": old["turn"],
        },
        "controls": {
            "usual": feeder.state + step * np.round(old["free_mean"][controls] / step),
            "spread": np.sqrt(old["free_variance"][controls]) / step,
            "change_hours": 1 / np.maximum(old["drift"] / step**2 * ~old["follows"], 1e-2),
            "regulated": old["follows"],
        },
        "lasting": {
            "voltage": old["model_error"] ** 2,
            "angle": old["model_error"] ** 2,
            "power": np.zeros((len(old["mean"]), 2)),
        },
        "meters": {
            "gain": np.ones(channels),
            "offset": np.zeros(channels),
            "noise": np.ones(channels),
            "slow_noise": np.divide(
                excess, sensors["share"], out=np.zeros(channels), where=sensors["share"] > 0
            )
            ** 2,
            "rounding": np.zeros(channels),
            "learned": np.zeros(channels, bool),
        },
        "independent": old["independent"],
    }
