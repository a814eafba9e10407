"""From a model's record in format 1 to format 2."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pydsse.grid.feeder import Feeder

Record = dict[str, Any]

# By kind of model, what turns its parameters into the present ones. A kind that is not here has the same.
PARAMETER_STEPS: dict[str, Callable[[Record, Feeder], Record]] = {}


def upgrade_model(kind: str, stored: Record, feeder: Feeder) -> Record:
    """`feeder` is the model's own, already upgraded."""
    sensors, parameters = stored["sensors"], stored["parameters"]
    if kind in PARAMETER_STEPS:
        parameters = PARAMETER_STEPS[kind](parameters, feeder)
    snapshots = np.zeros(len(sensors["channels"]), np.int64)  # format 1 knew no means over an interval
    return {"sensors": sensors | {"mean_over_microseconds": snapshots}, "parameters": parameters}
