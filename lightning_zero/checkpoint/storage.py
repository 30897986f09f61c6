"""Replaces and removes files and directories, local or remote, so that a killed process leaves no half checkpoint."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec  # type: ignore[import-untyped]
import torch
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

from lightning_zero.core.heap import libc
from lightning_zero.errors import SetupError

METADATA = ".metadata"  # torch's name. A directory is a checkpoint once it has this file.

_OURS = re.compile(r"\.metadata|\.[0-9a-f]+\.part|[0-9a-f]{8}_\d+_(\d+\.distcp|report)|[0-9a-f]{8}_begun")
# Linux: AT_FDCWD and RENAME_EXCHANGE
_CURRENT_DIRECTORY = -100
_EXCHANGE = 2


class StoragePath:
    """A file or directory on any file system that fsspec knows. `url` means the same in another process."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.files, path = fsspec.core.url_to_fs(os.fspath(url))
        self.is_local = isinstance(self.files, LocalFileSystem)
        self.path: str = path.rstrip("/")
        self.url = self.path if self.is_local else os.fspath(url).rstrip("/")

    def __str__(self) -> str:
        return self.url

    def child(self, name: str) -> str:
        return f"{self.path}/{name}"

    def is_directory(self) -> bool:
        self.files.invalidate_cache()
        return self.files.isdir(self.path)

    def listing(self) -> dict[str, int]:
        """The size of each entry of this directory, by name."""
        self.files.invalidate_cache()  # other ranks write here
        entries = (entry for entry in self.files.ls(self.path, detail=True) if entry["name"].rstrip("/") != self.path)
        return {
            # For a symbolic link, take the size of its target.
            entry["name"].rstrip("/").rpartition("/")[2]: (
                os.path.getsize(entry["name"]) if self.is_local and entry.get("islink") else entry["size"]
            )
            for entry in entries
        }

    def beside(self, suffix: str = "part") -> StoragePath:
        """A hidden temporary path next to this one.

        The name is the same each time, so a save replaces what a killed one left. It is a hash, because Lightning would
        take a name with "last" or "ckpt_" in it for a checkpoint.
        """
        name = self.path.rpartition("/")[2]
        head, _, tail = self.url.rpartition(name)
        return StoragePath(f"{head}.{hashlib.sha256(name.encode()).hexdigest()[:16]}.{suffix}{tail}")


def check_replaceable(target: StoragePath) -> None:
    names = target.listing() if target.is_directory() and not is_link(target) else {}
    if foreign := sorted(name for name in names if not is_ours(name)):
        raise SetupError(f"it is a directory with other things in it, such as `{foreign[0]}`. Choose another name")


def is_ours(name: str) -> bool:
    """Whether a sharded save gives its files such a name."""
    return _OURS.fullmatch(name) is not None


def is_link(place: StoragePath) -> bool:
    return place.is_local and os.path.islink(place.path)


@contextlib.contextmanager
def replacing(target: StoragePath) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces the target once it is complete and synced to the disk."""
    check_replaceable(target)
    partial = target.beside()
    target.files.makedirs(target.path.rpartition("/")[0] or "/", exist_ok=True)
    erase(partial)
    try:
        with open(partial.path, "wb") if target.is_local else target.files.open(partial.path, "wb") as file:
            yield file
        sync(partial, partial.path)
        move_over(partial, target)
    except BaseException:
        with contextlib.suppress(Exception):
            erase(partial)
        raise


def save_file(checkpoint: Any, target: StoragePath) -> None:
    """Save to one file. Unlike Lightning, it does not build the file in memory first."""
    with replacing(target) as file, os_errors_unmasked():
        torch.save(checkpoint, file)


@contextlib.contextmanager
def os_errors_unmasked() -> Iterator[None]:
    """Raise the `OSError` of a failed write, which `torch.save` hides behind its failure to close the archive."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def move_over(new: StoragePath, target: StoragePath) -> None:
    """Rename `new` to `target`, replacing what is there.

    Locally that is atomic, unless a directory is involved and the system cannot swap two names in one step.
    """
    swaps = new.is_directory() or (target.is_directory() and not is_link(target))
    if not target.is_local:
        if swaps:
            erase(target)
        target.files.mv(new.path, target.path, recursive=swaps)
        return
    if not (swaps and os.path.lexists(target.path)):
        os.replace(new.path, target.path)
    elif _exchange(new.path, target.path):
        erase(new)
    else:
        erase(old := target.beside("old"))
        os.rename(target.path, old.path)
        os.rename(new.path, target.path)
        erase(old)
    sync(target, str(Path(target.path).parent))


def remove(place: StoragePath) -> None:
    """Remove a checkpoint. A local directory is renamed first, so that nobody resumes from a half-deleted one."""
    if place.is_local and place.is_directory() and not is_link(place):
        erase(old := place.beside("old"))
        os.rename(place.path, old.path)
        place = old
    erase(place)


def erase(place: StoragePath) -> None:
    if is_link(place) or not place.is_directory():
        if is_link(place) or place.files.exists(place.path):
            place.files.rm_file(place.path)
    elif place.is_local:
        shutil.rmtree(place.path)
    else:
        place.files.rm(place.path, recursive=True)


def sync(place: StoragePath, path: str) -> None:
    """Flush a local file or directory to the disk, so that a power cut cannot keep a rename and lose the data."""
    if not place.is_local:
        return
    is_directory = os.path.isdir(path)
    with contextlib.suppress(*([OSError] if is_directory else [])):  # not every system can sync a directory
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(first: str, second: str) -> bool:
    rename = getattr(libc(), "renameat2", None)
    paths = _CURRENT_DIRECTORY, os.fsencode(first), _CURRENT_DIRECTORY, os.fsencode(second)
    return rename is not None and rename(*paths, _EXCHANGE) == 0
