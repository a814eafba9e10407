"""State estimation for unbalanced power distribution feeders."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydsse.data.dataset import load_dataset as load_dataset
    from pydsse.data.generate import generate as generate
    from pydsse.errors import ConvergenceError as ConvergenceError
    from pydsse.errors import InputError as InputError
    from pydsse.errors import PydsseError as PydsseError
    from pydsse.errors import PydsseWarning as PydsseWarning
    from pydsse.estimation import estimate as estimate
    from pydsse.estimators.store import load_model as load_model
    from pydsse.evaluation.sweep import evaluate as evaluate
    from pydsse.fleets.run import fleet as fleet
    from pydsse.grid.feeder import Feeder as Feeder
    from pydsse.job import estimate_to_files as estimate_to_files
    from pydsse.loading import load_feeder as load_feeder
    from pydsse.metering.layout import Layout as Layout
    from pydsse.physics.admittance import Admittance as Admittance
    from pydsse.physics.current import current_loss as current_loss
    from pydsse.physics.current import current_residual as current_residual
    from pydsse.physics.flow import power_flow as power_flow
    from pydsse.results.tables import to_frame as to_frame
    from pydsse.training.train import train as train

# Each name is imported on first use, so that nothing loads torch or OpenDSS without need.
_HOMES = {
    "data.dataset": ("load_dataset",),
    "data.generate": ("generate",),
    "errors": ("ConvergenceError", "InputError", "PydsseError", "PydsseWarning"),
    "estimation": ("estimate",),
    "estimators.store": ("load_model",),
    "evaluation.sweep": ("evaluate",),
    "fleets.run": ("fleet",),
    "grid.feeder": ("Feeder",),
    "job": ("estimate_to_files",),
    "loading": ("load_feeder",),
    "metering.layout": ("Layout",),
    "physics.admittance": ("Admittance",),
    "physics.current": ("current_loss", "current_residual"),
    "physics.flow": ("power_flow",),
    "results.tables": ("to_frame",),
    "training.train": ("train",),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"pydsse.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'pydsse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
