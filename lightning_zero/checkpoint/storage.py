"""Replaces and removes files and directories, local or remote, so that a killed process leaves no half checkpoint.

fsspec's `rm`, `copy`, `cat` and default `mv` take a name with brackets for a pattern, so we use its calls for single
files. In a directory, only the files that a save has written are ever deleted. Any other is called a stray.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import io
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import fsspec  # type: ignore[import-untyped]
import torch
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

from lightning_zero.core.heap import libc
from lightning_zero.core.offload.stores import evict_after
from lightning_zero.errors import SetupError

METADATA = ".metadata"  # torch's name. A directory is a checkpoint once it has this file.

_REMOVED = ".removed"  # marks a directory that was a checkpoint, and that remains for the sake of its strays
_DATA_FILE = re.compile(r"[0-9a-f]{8}_\d+_\d+\.distcp")
_OTHER_FILE = re.compile(r"\.[0-9a-f]+\.part|[0-9a-f]{8}_\d+_report|[0-9a-f]{8}_begun")
_OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs", "az"})  # there, an upload appears complete or not at all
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

    @property
    def is_object_store(self) -> bool:
        protocols = self.files.protocol
        return not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def child(self, name: str) -> str:
        return f"{self.path}/{name}"

    def is_directory(self) -> bool:
        self.files.invalidate_cache()
        return self.files.isdir(self.path)

    def listing(self) -> dict[str, int]:
        """The size of each entry of this directory, by name."""
        self.files.invalidate_cache()  # other ranks write here
        entries = (entry for entry in self.files.ls(self.path, detail=True) if entry["name"].rstrip("/") != self.path)
        return {entry["name"].rstrip("/").rpartition("/")[2]: self._size_of(entry) for entry in entries}

    def _size_of(self, entry: dict[str, Any]) -> int:
        is_live_link = self.is_local and entry.get("islink") and os.path.exists(entry["name"])
        return os.path.getsize(entry["name"]) if is_live_link else entry["size"]

    def read_all(self, names: Iterable[str]) -> list[bytes]:
        """Read these files of this directory. An object store is asked for many at once."""
        self.files.invalidate_cache()
        paths = list(map(self.child, names))
        contents = self.files.cat_ranges(paths, [None] * len(paths), [None] * len(paths))
        for content in contents:
            if isinstance(content, Exception):  # fsspec returns it
                raise content
        return contents

    def sibling(self, name: str) -> StoragePath:
        head, _, tail = self.url.rpartition(self.name)
        return StoragePath(f"{head}{name}{tail}")

    def beside(self, suffix: str = "part") -> StoragePath:
        """A hidden temporary path next to this one.

        The name is the same each time, so a save replaces what a killed one left. It is a hash, because Lightning would
        take a name with "last" or "ckpt_" in it for a checkpoint.
        """
        return self.sibling(f".{hashlib.sha256(self.name.encode()).hexdigest()[:16]}.{suffix}")


def check_replaceable(target: StoragePath) -> None:
    if (name := _foreign_entry(target)) is not None:
        raise SetupError(f"it is a directory with other things in it, such as `{name}`. Choose another name")


def _foreign_entry(place: StoragePath) -> str | None:
    """If this is a directory that no save has made, name something in it. Other programs write `.metadata` too."""
    names = place.listing() if _is_real_directory(place) else {}
    if any(name == _REMOVED or _DATA_FILE.fullmatch(name) for name in names):
        return None
    return min((name for name in names if not is_ours(name)), default=None)


def is_ours(name: str) -> bool:
    """Whether a sharded save gives its files such a name."""
    return name in (METADATA, _REMOVED) or bool(_DATA_FILE.fullmatch(name) or _OTHER_FILE.fullmatch(name))


def is_link(place: StoragePath) -> bool:
    return place.is_local and os.path.islink(place.path)


def _is_real_directory(place: StoragePath) -> bool:
    return not is_link(place) and place.is_directory()


# Writing


@contextlib.contextmanager
def replacing(target: StoragePath, may_buffer: bool = False) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces the target once it is complete and synced to the disk.

    With `may_buffer`, the file for an object store is built in memory. Its parts are then uploaded in parallel, and
    that needs no permission to read or delete.
    """
    if may_buffer and _takes_one_upload(target):
        yield (buffer := io.BytesIO())
        _make_parent(target)
        target.files.pipe_file(target.path, buffer.getvalue())
        return
    check_replaceable(target)
    partial = target.beside()
    _make_parent(target)
    vacate(partial, target)
    try:
        with open(partial.path, "wb") if target.is_local else target.files.open(partial.path, "wb") as file:
            yield file
        sync(partial, partial.path)
        move_over(partial, target)
    except BaseException:
        with contextlib.suppress(Exception):
            vacate(partial, target)
        raise


def _takes_one_upload(target: StoragePath) -> bool:
    try:
        return target.is_object_store and not target.is_directory()
    except PermissionError:  # a bucket may allow writing, and no listing
        return True


def _make_parent(place: StoragePath) -> None:
    place.files.makedirs(place.path.rpartition("/")[0] or "/", exist_ok=True)


def save_file(checkpoint: Any, target: StoragePath, may_buffer: bool = True) -> None:
    """Save to one file.

    Lightning's own function takes a refused write for a success. It also moves a local file from the temporary folder,
    which across file systems is a copy that can fail midway.
    """
    with replacing(target, may_buffer) as file, os_errors_unmasked():
        torch.save(checkpoint, cast(IO[bytes], _EvictingStream(file)))


class _EvictingStream:
    """Passes bytes on to a file. They may come from offloaded tensors, which must not pile up in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.flush = file.flush

    def write(self, data: bytes) -> int:
        count = self._file.write(data)
        evict_after(len(data))
        return count


@contextlib.contextmanager
def os_errors_unmasked() -> Iterator[None]:
    """Raise the `OSError` of a failed write, which `torch.save` hides behind its failure to close the archive."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


# Renaming


def move_over(new: StoragePath, target: StoragePath) -> None:
    """Rename `new` to `target`, replacing what is there.

    Locally that is atomic, unless a directory is involved and the system cannot swap two names in one step.
    """
    swaps = new.is_directory() or _is_real_directory(target)
    if not target.is_local:
        if swaps:
            vacate(target, target)
        _rename(new, target)
        return
    if not (swaps and os.path.lexists(target.path)):
        os.replace(new.path, target.path)
    elif _exchange(new.path, target.path):
        vacate(new, target)
    else:
        vacate(old := target.beside("old"), target)
        os.rename(target.path, old.path)
        os.rename(new.path, target.path)
        vacate(old, target)
    sync(target, str(Path(target.path).parent))


def _rename(source: StoragePath, target: StoragePath) -> None:
    """Rename a file or a directory. A remote directory moves one file at a time, `.metadata` last."""
    if source.is_local:
        os.rename(source.path, target.path)
    elif source.is_directory():
        target.files.makedirs(target.path, exist_ok=True)
        for name in sorted(source.listing(), key=lambda name: name == METADATA):
            _rename(StoragePath(f"{source}/{name}"), StoragePath(f"{target}/{name}"))
        _remove_if_empty(source)
    else:
        _rename_remote_file(source, target)


def _rename_remote_file(source: StoragePath, target: StoragePath) -> None:
    if source.is_object_store or glob.has_magic(source.path):
        with contextlib.suppress(NotImplementedError):  # one that cannot copy has its own `mv`, which takes no patterns
            source.files.cp_file(source.path, target.path)
            source.files.rm_file(source.path)
            return
    source.files.mv(source.path, target.path)


# Removing


def remove(place: StoragePath) -> None:
    """Remove a checkpoint. If its directory has strays, it remains, and a later save can use it again."""
    if (name := _foreign_entry(place)) is not None:
        _warn(f"{place} was not removed: it is no checkpoint, but a directory with other things, such as `{name}`.")
    elif place.is_local and _is_real_directory(place) and all(map(is_ours, place.listing())):
        # Rename it first, so that `ckpt_path="last"` never finds a half-deleted one.
        vacate(old := place.beside("old"), place)
        os.rename(place.path, old.path)
        vacate(old, place)
    elif strays := erase(place):
        place.files.pipe_file(place.child(_REMOVED), b"")
        _warn(f"{place} was removed, except for what no save had written there, such as `{strays[0]}`.")


def vacate(place: StoragePath, checkpoint: StoragePath) -> None:
    """Free a name that is needed. A directory with strays gets a new name, after the `checkpoint` that it served."""
    if strays := erase(place):
        names = (f"{checkpoint.name}.kept{number or ''}" for number in itertools.count())
        kept = next(each for each in map(checkpoint.sibling, names) if not each.files.exists(each.path))
        _rename(place, kept)
        _warn(f"What no save had written in {checkpoint}, such as `{strays[0]}`, is now in {kept}.")


def erase(place: StoragePath) -> list[str]:
    """Delete a file, or our files in a directory, and the directory too unless it has strays. Return their names."""
    if not _is_real_directory(place):
        if is_link(place) or place.files.exists(place.path):
            place.files.rm_file(place.path)
        return []
    # Without `.metadata`, what is left at any moment is refused on load.
    for name in sorted(filter(is_ours, place.listing()), key=lambda name: name != METADATA):
        place.files.rm_file(place.child(name))
    _remove_if_empty(place)
    return sorted(place.listing()) if place.is_directory() else []


def _remove_if_empty(folder: StoragePath) -> None:
    if not folder.is_object_store:  # it has no directories, and its `rmdir` is for buckets
        with contextlib.suppress(OSError):
            folder.files.rmdir(folder.path)


def _warn(message: str) -> None:
    logging.getLogger(__name__).warning(message)


# Calls to the local system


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
