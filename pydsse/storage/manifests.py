"""The manifest of a stored dataset, model or result: its format, its facts and its files' checksums."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydsse.errors import InputError

FORMATS = {"dataset": 2, "model": 2, "tracker": 2, "result": 1, "watch": 1}


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def write_manifest(folder: Path, kind: str, facts: dict[str, Any], checksums: dict[str, int | None]) -> None:
    """`checksums` holds those that are known already. None marks a file that users may edit."""
    files = {
        p.name: checksums[p.name] if p.name in checksums else checksum(p) for p in sorted(folder.iterdir())
    }
    manifest = {"format": FORMATS[kind], **facts, "files": files}
    (folder / f"{kind}.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path, kind: str, verify: bool = True) -> dict[str, Any]:
    path = folder / f"{kind}.json"
    if not path.is_file():
        raise InputError(
            f"{folder} is not a pydsse {kind}: "
            + (f"it has no {path.name}" if folder.exists() else "it does not exist")
        )
    with refusing_damage(path):
        manifest = json.loads(path.read_text(encoding="utf-8"))
        version = manifest["format"] = int(manifest["format"])
        manifest["files"] = dict(manifest["files"])
    if verify and version > FORMATS[kind]:
        raise InputError(
            f"{folder} has {kind} format {version}, and this pydsse reads up to {FORMATS[kind]}; upgrade pydsse"
        )
    return manifest


def verified(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    path = folder / name
    if not path.is_file():
        raise InputError(f"{path} is missing")
    if name not in manifest["files"] or manifest["files"][name] not in (None, checksum(path)):
        raise InputError(f"{path} is damaged: it has changed since it was written")
    return path


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a stored file is decoded, the file is at fault."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged: {type(error).__name__}: {str(error).splitlines()[0][:150] if str(error) else ''}"
        ) from None
