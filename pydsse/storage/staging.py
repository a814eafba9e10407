"""Outputs that appear whole or not at all."""

import errno
import itertools
import os
import re
import shutil
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydsse.errors import InputError
from pydsse.storage.locks import locked
from pydsse.storage.manifests import read_manifest

PathLike = str | os.PathLike[str]
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def home_of(kind: str) -> Path:
    return Path(f"{kind}s")


@dataclass
class Staged:
    """Write to `path`. It is moved to `final` when the work is done."""

    path: Path
    final: Path


def folder_name(name: str) -> str:
    """Safe in any file system. It can be empty."""
    plain = re.sub(r"[^\w-]+", "-", unicodedata.normalize("NFC", name))
    return plain.encode()[:80].decode(errors="ignore").strip("-")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the folder {folder} cannot be made: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not writable")


@contextmanager
def _partial(target: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A hidden file or folder beside the target. It has a lock, so one whose lock is free is a killed command's."""
    make_folder(target.parent)
    stem = f".{folder_name(target.name)}."
    for left in target.parent.glob(f"{stem}????????.partial"):
        with suppress(OSError):
            with locked(left.with_suffix(".lock")):
                _remove(left)
            _remove(left.with_suffix(".lock"))
    path = target.with_name(f"{stem}{uuid.uuid4().hex[:8]}.partial")
    with ExitStack() as stack:
        stack.callback(_remove, path.with_suffix(".lock"))
        with suppress(OSError):  # where nothing can be locked, nothing is cleared either
            stack.enter_context(locked(path.with_suffix(".lock")))
        stack.callback(_remove, path)
        create(path)
        try:
            yield path
        except OSError as error:
            if error.errno in NO_ROOM:
                raise OSError(f"{target} cannot be written: {os.strerror(error.errno)}") from None
            raise


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _ready_to_replace(partial: Path, earlier: Path) -> None:
    """The new output reaches the disk before the earlier one goes, and is no more widely readable."""
    for path in partial.iterdir() if partial.is_dir() else [partial]:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    with suppress(OSError):
        shutil.copymode(earlier, partial)


def check_not_input(out: PathLike, inputs: Iterable[object]) -> None:
    """Refuses an existing output that is an input, holds one, or lies in one. Only paths among `inputs` count."""
    if not (path := Path(out).resolve()).exists():
        return
    for read in (Path(each).expanduser().resolve() for each in inputs if isinstance(each, str | os.PathLike)):
        if read.exists() and (path.samefile(read) or read in path.parents):
            raise InputError(f"{out} is an input; choose another name")
        if read.exists() and path in read.parents:
            raise InputError(f"{out} holds the input {read.name}; choose another name")


def check_folder_is_free(kind: str, out: PathLike | None, force: bool) -> None:
    if out is None or not (path := Path(out).resolve()).exists():
        return
    if path.samefile(".") or os.path.ismount(path):
        raise InputError(f"{out} is the working folder or a mount point; name a new folder inside it")
    if path.is_dir() and not any(path.iterdir()):
        return
    if not force:
        raise InputError(f"{out} exists; choose another --out, or replace it with --force")
    if not (path / f"{kind}.json").is_file():
        raise InputError(f"{out} is not a pydsse {kind}, so it will not be replaced")
    own = {f"{kind}.json", *read_manifest(path, kind, verify=False)["files"]}
    for each in path.iterdir():
        if each.is_dir() or not (each.name in own or each.name.startswith(".")):
            raise InputError(f"{out} also holds {each.name}, which replacing it would delete; move it first")


@contextmanager
def staged_folder(kind: str, out: PathLike | None, name: str, force: bool = False) -> Iterator[Staged]:
    """With no `out`, the folder takes the next free one of name, name-2, name-3... under datasets/ or models/."""
    check_folder_is_free(kind, out, force)
    name = folder_name(name) or kind
    target = home_of(kind) / name if out is None else Path(out)
    with _partial(target.resolve(), Path.mkdir) as partial:
        staged = Staged(partial, target)
        yield staged
        if out is not None:
            check_folder_is_free(kind, out, force)
            _replace_folder(partial, target.resolve(), force)
            return
        for count in itertools.count(2):
            if not os.path.lexists(staged.final) and _claim(partial, staged.final):
                return
            staged.final = target.with_name(f"{name}-{count}")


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
    _ready_to_replace(folder, target)
    earlier = target.with_name(f"{target.name}.replaced-{uuid.uuid4().hex[:8]}")
    try:
        target.rename(earlier)
        folder.rename(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        elif earlier.exists() and not folder.exists():
            earlier.rename(folder)  # hidden, so that it does not look whole while it is deleted


def check_file_is_free(out: PathLike, force: bool) -> None:
    if (path := Path(out).resolve()).exists() and not path.is_file():
        raise InputError(f"{out} is a folder or a device; give a file name")
    if path.exists() and not force:
        raise InputError(f"{out} exists; choose another name, or replace it with --force")


@contextmanager
def staged_file(out: PathLike, force: bool = False) -> Iterator[Path]:
    check_file_is_free(out, force)
    with _partial(target := Path(out).resolve(), Path.touch) as partial:
        yield partial
        with suppress(OSError):  # a link never replaces a file, but some file systems have no links
            os.link(partial, target)
            return
        check_file_is_free(out, force)
        _ready_to_replace(partial, target)
        partial.replace(target)


def stored(kind: str) -> list[Path]:
    """The folders under datasets/ or models/, oldest first."""
    manifests = [
        path for path in home_of(kind).glob(f"*/{kind}.json") if not path.parent.name.startswith(".")
    ]
    return [path.parent for path in sorted(manifests, key=lambda path: (path.stat().st_mtime_ns, path))]
