"""Nested dataclasses of arrays and plain values as one safetensors file, which holds no code."""

import dataclasses
import json
import typing
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

Record = TypeVar("Record")
_hints = cache(typing.get_type_hints)


def write_record(record: Any, path: Path) -> None:
    """`record` is a dataclass or a dict of these, tuples, arrays and what JSON can hold."""
    arrays: dict[str, np.ndarray] = {}

    def flatten(value: Any, key: str) -> Any:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {name: flatten(item, f"{key}/{name}") for name, item in value.items()}
        if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
            return [flatten(item, f"{key}/{k}") for k, item in enumerate(value)]
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype.kind == "U":
            labels, codes = np.unique(value, return_inverse=True)
            arrays[key] = codes.astype(np.min_scalar_type(len(labels)))
            return {"$array": key, "labels": labels.tolist()}
        is_complex = np.iscomplexobj(value)
        arrays[key] = np.array(np.stack([value.real, value.imag], -1) if is_complex else value, order="C")
        return {"$array": key, "complex": is_complex}

    layout = json.dumps(flatten(record, ""))
    path.write_bytes(safetensors.numpy.save(arrays, metadata={"layout": layout}))


def read_record(kind: type[Record], path: Path) -> Record:
    """`kind` is the dataclass that was written, or dict for plain dicts and tuples."""
    with safetensors.safe_open(path, framework="numpy") as file:

        def rebuild(value: Any, hint: Any) -> Any:
            if isinstance(value, list):
                if not value or not isinstance(value[0], list | dict):
                    return tuple(value)
                item_hint = next(iter(typing.get_args(hint)), None)
                return tuple(rebuild(item, item_hint) for item in value)
            if not isinstance(value, dict):
                return value
            if "$array" in value:
                return _decoded(file.get_tensor(value["$array"]), value)
            if isinstance(hint, type) and dataclasses.is_dataclass(hint):
                hints = _hints(hint)
                return hint(**{name: rebuild(item, hints[name]) for name, item in value.items()})
            return {name: rebuild(item, None) for name, item in value.items()}

        return rebuild(json.loads(file.metadata()["layout"]), kind)


def _decoded(array: np.ndarray, description: dict[str, Any]) -> np.ndarray:
    if "labels" in description:
        return np.array(description["labels"], str)[array]
    if description["complex"]:
        return array.view(np.result_type(array, 1j)).squeeze(-1)
    return array
