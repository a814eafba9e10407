"""Outputs that appear whole or not at all, and the manifests of stored datasets and models."""

import itertools
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydsse.errors import InputError

FORMATS = {"dataset": 1, "model": 1}
PathLike = str | os.PathLike[str]


def home_of(kind: str) -> Path:
    return Path(f"{kind}s")


@dataclass
class Staged:
    """Write to `path`. It is moved to `final` when the work is done."""

    path: Path
    final: Path


def _beside(target: Path) -> Path:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder of {target} cannot be made: {error.strerror}") from None
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"{target.parent} is not writable")
    return target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")


def check_folder_is_free(kind: str, out: PathLike | None, force: bool) -> None:
    if out is None or not (path := Path(out)).exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not force:
        raise InputError(f"{out} exists; choose another --out, or replace it with --force")
    if not (path / f"{kind}.json").is_file():
        raise InputError(f"{out} is not a pydsse {kind}, so --force will not replace it")
    own = {f"{kind}.json", *read_manifest(path, kind, verify=False)["files"]}
    if others := [
        each.name for each in path.iterdir() if each.name not in own and not each.name.startswith(".")
    ]:
        raise InputError(f"{out} also holds {others[0]}, which --force would delete; move it first")


@contextmanager
def staged_folder(kind: str, out: PathLike | None, name: str, force: bool = False) -> Iterator[Staged]:
    """With no `out`, the folder takes the next free one of name, name-2, name-3... under datasets/ or models/."""
    check_folder_is_free(kind, out, force)
    name = re.sub(r"[^\w-]+", "-", name)[:80].strip("-") or kind
    target = home_of(kind) / name if out is None else Path(out)
    staged = Staged(_beside(target.resolve()), target)
    staged.path.mkdir()
    try:
        yield staged
        if out is not None:
            check_folder_is_free(kind, out, force)
            _replace_folder(staged.path, target.resolve(), force)
            return
        for count in itertools.count(2):
            if not os.path.lexists(staged.final) and _claim(staged.path, staged.final):
                return
            staged.final = target.with_name(f"{name}-{count}")
    finally:
        shutil.rmtree(staged.path, ignore_errors=True)


def _claim(folder: Path, target: Path) -> bool:
    """A rename never replaces a folder that holds files, so two commands cannot take one name."""
    try:
        folder.rename(target)
    except OSError:
        if not target.exists():
            raise
        return False
    return True


def _replace_folder(folder: Path, target: Path, force: bool) -> None:
    if _claim(folder, target):
        return
    if not force and any(target.iterdir()):
        raise InputError(f"another command has just written {target}")
    earlier = target.rename(target.with_name(f"{target.name}.replaced-{uuid.uuid4().hex[:8]}"))
    try:
        folder.rename(target)
    except BaseException:
        if not target.exists():
            earlier.rename(target)
        raise
    shutil.rmtree(earlier)


def check_file_is_free(out: PathLike, force: bool) -> None:
    if Path(out).is_dir():
        raise InputError(f"{out} is a folder; give a file name")
    if Path(out).exists() and not force:
        raise InputError(f"{out} exists; choose another name, or replace it with --force")


@contextmanager
def staged_file(out: PathLike, force: bool = False) -> Iterator[Path]:
    check_file_is_free(out, force)
    partial = _beside(Path(out).resolve())
    try:
        yield partial
        check_file_is_free(out, force)
        partial.replace(Path(out).resolve())
    finally:
        partial.unlink(missing_ok=True)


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
        version, _ = int(manifest["format"]), dict(manifest["files"])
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


def stored(kind: str) -> list[Path]:
    """The folders under datasets/ or models/, oldest first."""
    manifests = [
        path for path in home_of(kind).glob(f"*/{kind}.json") if not path.parent.name.startswith(".")
    ]
    return [path.parent for path in sorted(manifests, key=lambda path: (path.stat().st_mtime_ns, path))]
