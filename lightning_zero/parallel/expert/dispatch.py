"""Splits a model's experts over the expert axis, and sends each row to its expert and the result back."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero._private_torch import hidden_from_transforms, in_backward
from lightning_zero.comm import streams
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core import slice_guard
from lightning_zero.core.model_parallel import ModelParallel
from lightning_zero.core.params.sharded import before_exchange
from lightning_zero.errors import SetupError
from lightning_zero.moe.experts import Experts, HostCounts, TokenPermutation
from lightning_zero.moe.stats import is_training_pass
from lightning_zero.parallel.expert.find import expert_count, find_experts, near_misses, sizes_that_work
from lightning_zero.parallel.expert.schedule import Call, Exchange, ExpertSchedule, Pass


def default_expert_parallel_size(model: nn.Module, data_size: int, per_host: int) -> int:
    """Return the largest valid size that keeps each expert group on one host.

    `per_host` is the number of data-parallel ranks on a host.
    """
    return max(size for size in sizes_that_work(model, data_size) if max(per_host, 1) % size == 0)


def check_expert_parallel_size(model: nn.Module, size: int, data_size: int) -> None:
    if size not in (sizes := sizes_that_work(model, data_size)):
        raise SetupError(
            f"`expert_parallel_size={size}` must divide both the number of data-parallel ranks, {data_size}, and the "
            f"number of experts, {_counts(model)}. These would: {', '.join(map(str, sizes))}."
        )


def split_experts(model_parallel: ModelParallel) -> None:
    """Assign a range of consecutive experts to each rank of the expert axis. It does not communicate."""
    model = model_parallel.model
    mesh = model_parallel.mesh
    check_expert_parallel_size(model, mesh.topology.expert_parallel_size, mesh.replica_size)
    layers = find_experts(model)
    schedule = ExpertSchedule(mesh.expert, Timeouts(model_parallel.rank_timeout))
    for name, experts in layers.items():
        _split(model_parallel, experts)
        model_parallel.patch(experts, "forward", Dispatch(name, experts, schedule))
    model_parallel.notes.append(
        f"Experts: {_counts(model)} in each of {len(layers)} layer{'s' * (len(layers) > 1)}, spread over "
        f"{mesh.expert.size} ranks; each is held by {mesh.world_size // mesh.expert.size}."
    )
    model_parallel.notes += [f"Whole on every rank: {reason}" for reason in near_misses(model)]


def _split(model_parallel: ModelParallel, experts: nn.Module) -> None:
    axis = model_parallel.mesh.expert
    count = expert_count(experts)
    own = count // axis.size
    parts = [[(rank * own, (rank + 1) * own)] for rank in range(axis.size)]
    for parameter in experts.parameters():
        # An expert's gradient already sums its group's batches, so divide by all ranks and not by its replicas.
        model_parallel.split(
            parameter, 0, parts, axis, divisor=model_parallel.mesh.world_size, has_backward_collectives=True
        )
    for module in experts.modules():
        if vars(module).get("num_experts") == count or module is experts:
            model_parallel.patch(module, "num_experts", own)


def _counts(model: nn.Module) -> str:
    return " or ".join(map(str, sorted({expert_count(experts) for experts in find_experts(model).values()})))


_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64)  # a `Call` has indices into this
_NEEDS_GRADIENT, _NEGATIVE, _COUNTS = range(3)  # positions in the `numbers` that a rank sends with its call


class Dispatch:
    """Replaces the `forward` of an experts module (see `find.py`), and runs the original between two all-to-alls.

    The original sees each row that arrives as a token that chose one local expert, with weight 1.
    """

    def __init__(self, name: str, experts: nn.Module, schedule: ExpertSchedule) -> None:
        self.name = name
        self.experts = experts
        self.schedule = schedule
        self._forward = experts.forward
        self._count = expert_count(experts)
        self.number = schedule.add(self, _COUNTS + self._count)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        slice_guard.stop()
        hidden, index, weights = self._checked(args, kwargs)
        permutation = TokenPermutation(index, self._count)
        rows = permutation.rows(hidden)
        with hidden_from_transforms():
            flag = permutation.bounds.new_full((1,), rows.requires_grad)
            numbers = torch.cat([flag, permutation.bounds[:1], permutation.bounds.diff()])
            exchange = self.schedule.take(self._call_with(hidden), numbers)
        return permutation.combine(self._round_trip(rows, exchange), weights)

    @torch.no_grad()
    def serve(self, exchange: Exchange) -> None:
        slice_guard.stop()
        call = exchange.call
        device = self.schedule.axis.device
        autocast = torch.autocast(device.type, _DTYPES[call.autocast_dtype], enabled=bool(call.autocast_dtype))
        with autocast, _in_mode(self.experts, bool(call.training)):
            self._round_trip(torch.empty(0, call.width, dtype=_DTYPES[call.dtype], device=device), exchange)

    def _round_trip(self, rows: Tensor, exchange: Exchange) -> Tensor:
        axis = self.schedule.axis
        numbers = exchange.table.numbers * torch.tensor(exchange.callers, device="cpu").unsqueeze(1)
        needs_gradient, negative = numbers[:, :_COUNTS].amax(0).tolist()
        if negative:
            raise IndexError(f"`{self.name}` got a negative index. For no expert, pass {self._count}.")
        counts = numbers[:, _COUNTS : _COUNTS + self._count].unflatten(1, (axis.size, -1))  # [from, to, local expert]
        traffic = counts.sum(2)
        route = _Route(self, traffic[axis.rank].tolist(), traffic[:, axis.rank].tolist())
        if needs_gradient and not rows.requires_grad:  # the others will send gradients back
            rows = rows.detach().requires_grad_()
        if sum(route.sent) < len(rows):
            rows = rows[: sum(route.sent)]
        arrived = _AllToAll.apply(rows, route)
        results = self._run(arrived, self._local_index(exchange, len(arrived)), counts[:, axis.rank].sum(0).tolist())
        return _AllToAll.apply(results, route.back())

    def _local_index(self, exchange: Exchange, rows: int) -> Tensor:
        """Return the local expert of each arriving row. Rows arrive by rank, and each rank's are sorted by expert."""
        axis = self.schedule.axis
        own = self._count // self.schedule.axis.size
        counts = exchange.table.device_numbers.narrow(1, _COUNTS + axis.rank * own, own)
        if not all(exchange.callers):
            counts = counts[torch.tensor(exchange.callers, device="cpu")]
        return torch.repeat_interleave(counts.flatten().long(), output_size=rows).remainder(own)

    def _run(self, rows: Tensor, index: Tensor, counts: list[int]) -> Tensor:
        if not len(rows):
            # Run a dummy row. With none, the experts may raise, or drop out of the graph and skip the exchange back.
            dummy = torch.cat([rows, rows.new_ones(1, rows.shape[1])])
            return self._run(dummy, index.new_zeros(1), [1, *counts[1:]])[:0]
        arguments = rows, index.unsqueeze(1), rows.new_ones(len(rows), 1)
        if isinstance(self.experts, Experts) and getattr(self._forward, "__func__", None) is Experts.forward:
            return self.experts._run(*arguments, HostCounts(counts))  # they need not read the counts again
        return self._forward(*arguments)

    def _call_with(self, hidden: Tensor) -> Call:
        device = hidden.device.type
        autocast_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        kind = Pass.RECOMPUTATION if in_backward() else Pass.TRAINING if is_training_pass() else Pass.INFERENCE
        return self.schedule.call(kind, self.number)._replace(
            width=hidden.shape[1],
            dtype=_DTYPES.index(hidden.dtype),
            autocast_dtype=_DTYPES.index(autocast_dtype),
            training=int(self.experts.training),
        )

    def _checked(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        if kwargs:
            bound = inspect.signature(self._forward).bind(*args, **kwargs)
            args = (*bound.args, *bound.kwargs.values())
        if len(args) == 3 and all(isinstance(each, Tensor) and each.ndim == 2 for each in args):
            hidden, index, weights = args
            fits = len(hidden) == len(index) and index.shape == weights.shape
            if fits and hidden.dtype in _DTYPES and not index.is_floating_point():
                return hidden, index, weights
        given = ", ".join(f"{a.dtype} {tuple(a.shape)}" if isinstance(a, Tensor) else type(a).__name__ for a in args)
        raise TypeError(
            f"`{self.name}` is spread over the ranks, and must be called with hidden states (tokens, width), an "
            f"integer index (tokens, k) and weights (tokens, k). It got: {given}."
        )


class _Route(NamedTuple):
    """How many rows one all-to-all sends to each rank, and receives from each."""

    layer: Dispatch
    sent: list[int]  # row counts, by rank
    received: list[int]
    is_return: bool = False

    def back(self) -> _Route:
        return _Route(self.layer, self.received, self.sent, not self.is_return)


class _AllToAll(torch.autograd.Function):
    """An all-to-all of rows, whose backward pass sends their gradients the opposite way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        arrived = rows.new_empty(sum(route.received), rows.shape[1])
        with hidden_from_transforms():
            dist.all_to_all_single(
                arrived, rows.contiguous(), route.received, route.sent, route.layer.schedule.axis.group
            )
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer = ctx.route.layer
        before_exchange(next(layer.experts.parameters()))
        # The check is skipped on a GPU, where it would make the host wait for the device.
        if ctx.route.is_return and not streams.has_streams(gradient.device):
            layer.schedule.check(layer.schedule.call(Pass.BACKWARD, layer.number))
        return _AllToAll.apply(gradient, ctx.route.back()), None


@contextmanager
def _in_mode(module: nn.Module, training: bool) -> Iterator[None]:
    changed = list(module.modules()) if module.training != training else []
    modes = [each.training for each in changed]
    for each in changed:
        each.training = training
    try:
        yield
    finally:
        for each, mode in zip(changed, modes, strict=True):
            each.training = mode


def schedule_of(model: nn.Module) -> ExpertSchedule | None:
    forwards = (vars(module).get("forward") for module in model.modules())
    return next((forward.schedule for forward in forwards if isinstance(forward, Dispatch)), None)
