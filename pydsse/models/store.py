"""The table of estimators, and models on disk."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from pydsse.errors import InputError
from pydsse.estimator.interface import Estimator
from pydsse.grid.feeder import Feeder
from pydsse.metering.channels import parse_channels
from pydsse.metering.sensors import Sensors
from pydsse.migrations.stored import read_stored_feeder, read_stored_model
from pydsse.storage import manifests, staging
from pydsse.storage.records import write_record

_NEURAL = "pydsse.neural.estimator:NeuralEstimator"
_CLASSICAL = "pydsse.estimator.classical:ClassicalEstimator"
KINDS = {
    "dt": _NEURAL,
    "pinn": _NEURAL,
    "mlp": _NEURAL,
    "lstm": _NEURAL,
    "transformer": _NEURAL,
    "wls": _CLASSICAL,
    "bayes": _CLASSICAL,
}


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise InputError(f"the model is one of {', '.join(KINDS)}, not {kind!r}")


def estimator_class(kind: str) -> type[Estimator]:
    """Imported on demand, so that the classical estimators never load torch."""
    check_kind(kind)
    module, name = KINDS[kind].split(":")
    return getattr(importlib.import_module(module), name)


def sensors_record(sensors: Sensors) -> dict[str, Any]:
    return {
        "channels": sensors.channels.names,
        "absolute": sensors.absolute,
        "share": sensors.share,
        "mean_over_microseconds": sensors.mean_over.astype(np.int64),
    }


def sensors_from(record: dict[str, Any], feeder: Feeder) -> Sensors:
    channels = parse_channels(feeder, record["channels"])
    absolute, share, mean_over = (
        np.reshape(record[key], len(channels)) for key in ("absolute", "share", "mean_over_microseconds")
    )
    return Sensors(channels, absolute, share, mean_over.astype("m8[us]"))


def write_model(model: Estimator, folder: Path, facts: dict[str, Any]) -> None:
    sensors = sensors_record(model.sensors)
    write_record({"sensors": sensors, "parameters": model.parameters()}, folder / "model.safetensors")
    write_record(model.feeder.portable(), folder / "feeder.safetensors")
    identity = {"model": model.kind, "feeder": model.feeder.name, "fingerprint": model.feeder.fingerprint}
    manifests.write_manifest(folder, "model", identity | facts, {})


def load_model(path: staging.PathLike, device: str | None = None) -> Estimator:
    """Opens a model's folder of any format so far, with a network on `device`. Raises InputError if it is damaged."""
    folder = Path(path)
    manifest = manifests.read_manifest(folder, "model")
    feeder = read_stored_feeder(folder, manifest)
    file = manifests.verified(folder, manifest, "model.safetensors")
    with manifests.refusing_damage(file):
        stored = read_stored_model(file, manifest, feeder)
        sensors = sensors_from(stored["sensors"], feeder)
        model = estimator_class(manifest["model"]).restored(manifest["model"], sensors, stored["parameters"])
    model.path, model.manifest = folder, manifest
    model.use_device(device)
    return model
