"""Simulate one rank of a larger job in this process, and record its collectives."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

from lightning_zero.comm.loopback import free_port
from lightning_zero.launch import become_rank, check_world_size
from lightning_zero.strategies._private_lightning import any_launcher_in_notebooks
from lightning_zero.testing._private_torch import fake_process_group, observe_collectives

# For each c10d operator: the name that we record, and the argument whose elements `Collective.numel` counts.
_OPERATORS: dict[str, tuple[str, str | None]] = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
}

# The operators whose output an older fake backend does not write, with their output and input arguments. A newer one
# still leaves out what an all-to-all receives beyond what it sends.
_UNWRITTEN_OUTPUTS = {
    "_reduce_scatter_base_": ("output_tensor", "input_tensor"),
    "alltoall_base_": ("output", "input"),
}
_IS_OLDER_BACKEND = torch.__version__ < "2.13"


class Collective(NamedTuple):
    name: str
    numel: int
    dtype: torch.dtype | None


@dataclass
class Record:
    """The collectives that this rank issued, in order."""

    collectives: list[Collective] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [collective.name for collective in self.collectives]

    def clear(self) -> None:
        self.collectives.clear()


@contextlib.contextmanager
def mock_backend(world_size: int = 2, rank: int = 0) -> Iterator[Record]:
    """Make this process rank ``rank`` of ``world_size``, with peers that don't exist.

    A ``Trainer`` with ``devices=world_size`` launches nothing. Collectives return at once and are recorded; the
    values that they leave behind mean nothing.
    """
    _check_arguments(world_size, rank)
    record = Record()

    def observe(operator: str, arguments: dict[str, Any]) -> None:
        record.collectives.append(_describe(operator, arguments))
        is_uneven = operator == "alltoall_base_" and arguments["output"].shape != arguments["input"].shape
        if (_IS_OLDER_BACKEND or is_uneven) and operator in _UNWRITTEN_OUTPUTS:
            _initialize_output(*(arguments[name].detach() for name in _UNWRITTEN_OUTPUTS[operator]))

    with (
        _process_settings_restored(),
        fake_process_group(world_size, rank),
        observe_collectives(_OPERATORS, observe),
        _object_broadcasts_from_self(),
        any_launcher_in_notebooks(),
    ):
        become_rank(rank, world_size, free_port())
        yield record


def _check_arguments(world_size: int, rank: int) -> None:
    check_world_size(world_size)
    if not isinstance(rank, int) or not 0 <= rank < world_size:
        raise ValueError(f"`rank` must be an integer from 0 to {world_size - 1}, not {rank!r}.")
    if not dist.is_available():
        raise RuntimeError("`mock_backend` needs a build of torch with `torch.distributed`.")
    if dist.is_initialized():
        raise RuntimeError(
            "`mock_backend` cannot start while a process group exists."
            " Call `torch.distributed.destroy_process_group()` first."
        )


def _describe(operator: str, arguments: dict[str, Any]) -> Collective:
    name, buffer = _OPERATORS[operator]
    tensors = [] if buffer is None else _flatten(arguments[buffer])
    return Collective(name, sum(tensor.numel() for tensor in tensors), tensors[0].dtype if tensors else None)


def _initialize_output(output: torch.Tensor, source: torch.Tensor) -> None:
    """Fill the output from the input, since uninitialized memory may hold NaN and fail a test at random."""
    values = source.new_zeros(output.numel())  # a tensor of its own, since the two may overlap
    values[: source.numel()] = source.flatten()[: output.numel()]
    output.copy_(values.view(output.shape))


def _flatten(nested: torch.Tensor | list[Any]) -> list[torch.Tensor]:
    return [nested] if isinstance(nested, torch.Tensor) else [tensor for item in nested for tensor in _flatten(item)]


@contextlib.contextmanager
def _process_settings_restored() -> Iterator[None]:
    # torch replaces `sys.excepthook` to prefix tracebacks with the rank, and Lightning lowers the thread count.
    with (
        mock.patch.dict(os.environ),
        mock.patch.dict(vars(rank_zero_only)),
        mock.patch.object(sys, "excepthook", sys.excepthook),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield


def _object_broadcasts_from_self() -> contextlib.AbstractContextManager[object]:
    """Make this rank the source of every object broadcast. As a receiver it would unpickle uninitialized memory."""
    broadcast = dist.broadcast_object_list

    def keep_objects(
        object_list: list[Any], src: object = None, group: Any = None, device: Any = None, group_src: object = None
    ) -> None:
        broadcast(object_list, src=dist.get_rank(), group=group, device=device)

    return mock.patch.object(dist, "broadcast_object_list", keep_objects)
