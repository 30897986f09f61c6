"""Resumes on hosts that share no file system, where only one host has the file that rank 0 wrote."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_zero.comm.sync.consensus import first_failure, gather_objects
from lightning_zero.errors import SetupError

CHUNK_BYTES = 64 * 2**20


class FoundCheckpoint(NamedTuple):
    """What one rank resolves `ckpt_path` to. Each looks for "last" and "hpc" by itself, and may find nothing."""

    path: str | None
    size: int | None  # in bytes, or None if the path is not a local file
    host: int


class ResumePath:
    """Makes every rank resume from the same checkpoint. Under DDP, a rank that finds no file starts afresh.

    Attributes:
        source: The path on the rank that has the file, or None if no rank has anything to resume from.
    """

    def __init__(self, path: Any, host: int, device: torch.device) -> None:
        size = os.path.getsize(path) if path and os.path.isfile(path) else None
        found = gather_objects(FoundCheckpoint(str(path) if path else None, size, host), device)
        self._found = found
        self._device = device
        self._rank = max(range(len(found)), key=lambda r: (found[r].size is not None, found[r].path is not None))
        self.source = found[self._rank].path

    def local_copy(self, folder: str) -> contextlib.AbstractContextManager[str | None]:
        """A context with the path of a temporary copy in `folder`, or None if this rank needs none."""
        return _own_copy(self._found, self._rank, self._device, folder)

    def require_same_step(self, own_step: object) -> None:
        steps = gather_objects(own_step, self._device)
        if odd := next((rank for rank, step in enumerate(steps) if step != steps[0]), None):
            raise SetupError(
                f"The ranks found different checkpoints: on rank 0, {self._found[0].path} is from step {steps[0]}, and "
                f"on rank {odd}, {self._found[odd].path} is from step {steps[odd]}. Remove the one that you do not "
                "want: a host that has no file gets a copy."
            )


@contextlib.contextmanager
def _own_copy(found: list[FoundCheckpoint], source: int, device: torch.device, folder: str) -> Iterator[str | None]:
    """The path of a temporary copy of the source's file, if this rank lacks it. Each such host receives it once."""
    rank = dist.get_rank()
    (path, size, _) = found[source]
    lacking = [r for r, each in enumerate(found) if each.size is None and each.path in (None, path)]
    if path is None or size is None or not lacking:
        yield None
        return
    receivers = {found[r].host: r for r in reversed(lacking)}
    with contextlib.ExitStack() as files:
        errors = _Errors()
        file: IO[bytes] | None = None
        with errors:
            if rank == source:
                file = files.enter_context(open(path, "rb"))
            elif rank in receivers.values():
                file = files.enter_context(_temporary_file(folder))
        _broadcast(file, size, source, device, errors)
        if failure := first_failure(errors.first, device):
            raise SetupError(f"{path} could not be copied to a host that lacks it. {failure}")
        names = gather_objects(file and file.name, device)
        yield names[receivers[found[rank].host]] if rank in lacking else None
        first_failure(None, device)  # a barrier, so that every rank has opened the copy before it is deleted


class _Errors:
    """Suppresses `OSError`s and keeps the first, since a rank that left the broadcast would hang the others."""

    first: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError):
            self.first = self.first or str(error)
        return isinstance(error, OSError)


def _broadcast(file: IO[bytes] | None, size: int, source: int, device: torch.device, errors: _Errors) -> None:
    buffer = torch.empty(min(size, CHUNK_BYTES), dtype=torch.uint8)
    for start in range(0, size, CHUNK_BYTES):
        chunk = buffer[: size - start]
        if file is not None and dist.get_rank() == source:
            with errors:
                file.readinto(chunk.numpy())  # type: ignore[attr-defined]
        dist.broadcast(sent := chunk.to(device), source)
        if file is not None and dist.get_rank() != source:
            with errors:
                file.write(chunk.copy_(sent).numpy().data)
                file.flush()


@contextlib.contextmanager
def _temporary_file(folder: str) -> Iterator[IO[bytes]]:
    """Open a temporary file, if possible in the Trainer's `folder`, where there is room for checkpoints.

    It is deleted on exit. A reader's memory mapping of it stays valid.
    """
    descriptor, path = tempfile.mkstemp(".received", ".", folder if os.path.isdir(folder) else None)
    os.close(descriptor)
    try:
        with open(path, "wb") as file:
            yield file
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
            os.remove(path)
