"""Resuming on hosts that share no file system: only one of them has the file that rank 0 wrote."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_zero.comm.sync.consensus import first_failure, gather_objects
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning

CHUNK_BYTES = 64 * 2**20


class FoundCheckpoint(NamedTuple):
    """What one rank makes of `ckpt_path`. Each looks for "last" and "hpc" by itself, and may find nothing."""

    path: str | None
    size: int | None  # of a local file
    host: int


def read_together(trainer: Any, read: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
    """Have every rank resume from the same step, or raise on all. Under DDP, those that find no file start afresh."""
    device = trainer.strategy.root_device
    size = os.path.getsize(path) if path and os.path.isfile(path) else None
    found = gather_objects(FoundCheckpoint(str(path) if path else None, size, trainer.node_rank), device)
    source = max(range(len(found)), key=lambda rank: (found[rank].size is not None, found[rank].path is not None))
    with _own_copy(found, source, device, trainer.default_root_dir) as copy:
        read(copy or path or found[source].path, *args, **kwargs)
    if copy:
        _private_lightning.set_checkpoint_path(trainer, found[source].path)
    if found[source].path:
        _require_one_step(gather_objects(_private_lightning.loaded_step(trainer), device), found)


def _require_one_step(steps: list[object], found: list[FoundCheckpoint]) -> None:
    if odd := next((rank for rank, step in enumerate(steps) if step != steps[0]), None):
        raise SetupError(
            f"The ranks found different checkpoints: on rank 0, {found[0].path} is from step {steps[0]}, and on rank "
            f"{odd}, {found[odd].path} is from step {steps[odd]}. Remove the one that you do not want: a host that "
            "has no file gets a copy."
        )


@contextlib.contextmanager
def _own_copy(found: list[FoundCheckpoint], source: int, device: torch.device, folder: str) -> Iterator[str | None]:
    """The path of a temporary copy of the source's file, if this rank lacks it. Each such host receives it once."""
    rank, (path, size, _) = dist.get_rank(), found[source]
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
        first_failure(None, device)  # every rank has opened it


class _Errors:
    """Keeps the first error in its blocks, since a rank that left the transfer would hang the others."""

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
    """In the Trainer's folder, where there is room for checkpoints. A reader's mapping outlives the name."""
    descriptor, path = tempfile.mkstemp(".received", ".", folder if os.path.isdir(folder) else None)
    os.close(descriptor)
    try:
        with open(path, "wb") as file:
            yield file
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
            os.remove(path)
