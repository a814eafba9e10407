"""Nested dataclasses of arrays and plain values as one safetensors file, which holds no code."""

import dataclasses
import json
import typing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

Record = TypeVar("Record")


def write_record(record: Any, path: Path) -> None:
    arrays: dict[str, np.ndarray] = {}

    def flatten(value: Any, key: str) -> Any:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {name: flatten(item, f"{key}/{name}") for name, item in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        is_complex = np.iscomplexobj(value)
        arrays[key] = np.array(np.stack([value.real, value.imag], -1) if is_complex else value, order="C")
        return {"$array": key, "complex": is_complex}

    layout = json.dumps(flatten(record, ""))
    path.write_bytes(safetensors.numpy.save(arrays, metadata={"layout": layout}))


def read_record(kind: type[Record], path: Path) -> Record:
    with safetensors.safe_open(path, framework="numpy") as file:

        def rebuild(value: Any, hint: Any) -> Any:
            if isinstance(value, list):
                return tuple(value)
            if not isinstance(value, dict):
                return value
            if "$array" in value:
                array = file.get_tensor(value["$array"])
                return array[..., 0] + 1j * array[..., 1] if value["complex"] else array
            if isinstance(hint, type) and dataclasses.is_dataclass(hint):
                hints = typing.get_type_hints(hint)
                return hint(**{name: rebuild(item, hints[name]) for name, item in value.items()})
            return {name: rebuild(item, None) for name, item in value.items()}

        return rebuild(json.loads(file.metadata()["layout"]), kind)
