"""Reads the feeder and the model's record of a stored folder, whatever its format."""

from pathlib import Path
from typing import Any

from pydsse.errors import InputError
from pydsse.grid.feeder import Feeder
from pydsse.grid.validation import validate
from pydsse.storage import manifests
from pydsse.storage.records import read_record


def read_stored_feeder(folder: Path, manifest: dict[str, Any]) -> Feeder:
    """Of a dataset or a model. Raises InputError if the file is damaged, or is not the manifest's feeder."""
    path = manifests.verified(folder, manifest, "feeder.safetensors")
    with manifests.refusing_damage(path):
        if manifest["format"] == 1:
            from pydsse.migrations.format1_feeder import upgrade_feeder

            feeder = upgrade_feeder(read_record(dict, path))
        else:
            feeder = read_record(Feeder, path)
        validate(feeder)
        if feeder.fingerprint != manifest["fingerprint"]:
            raise InputError(f"{path} is not the feeder that {folder} was made from")
    return feeder


def read_stored_model(path: Path, manifest: dict[str, Any], feeder: Feeder) -> dict[str, Any]:
    """The "sensors" and the "parameters" in a model's file, as the present format has them."""
    stored = read_record(dict, path)
    if manifest["format"] == 1:
        from pydsse.migrations.format1_model import upgrade_model

        return upgrade_model(manifest["model"], stored, feeder)
    return stored
