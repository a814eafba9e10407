"""Finds the models and the dataset that a comparison means, where they are not named."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydsse.errors import InputError
from pydsse.estimator.interface import Estimator
from pydsse.models.store import load_model
from pydsse.simulation.dataset import Dataset, load_dataset
from pydsse.storage import manifests, staging


def models_and_dataset(
    models: Sequence[Estimator | staging.PathLike],
    data: Dataset | staging.PathLike | None,
    device: str | None = None,
) -> tuple[list[Estimator], Dataset]:
    """With no data, the first model's dataset or the newest. With no models, all that were trained on it."""
    loaded = [model if isinstance(model, Estimator) else load_model(model, device) for model in models]
    if data is None and loaded:
        data = dataset_of(loaded[0])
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


def dataset_of(model: Estimator) -> Path:
    candidates = staging.stored("dataset")
    if model.path and "dataset" in model.manifest:
        candidates.append((model.path / model.manifest["dataset"]).resolve())
    wanted = model.manifest.get("dataset_id")
    for path in candidates:
        if (path / "dataset.json").is_file() and _fact(path, "dataset", "id") == wanted:
            return path
    raise InputError(f"the dataset that {model.path} was trained on is not to be found; name one with --data")
