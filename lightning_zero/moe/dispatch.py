"""The forward pass of experts that are spread over a team: each row travels to its expert, and the result back."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero._private_torch import in_backward
from lightning_zero.comm import streams
from lightning_zero.core.backward import before_exchange
from lightning_zero.moe.find import expert_count
from lightning_zero.moe.ledger import is_training_pass
from lightning_zero.moe.pairs import Pairs
from lightning_zero.moe.roll import Call, Pass
from lightning_zero.moe.turns import Turn, Turns

_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64)  # calls name them by position
_NEEDS_GRADIENT, _NEGATIVE, _COUNTS = range(3)  # where a call's numbers have these


class Dispatch:
    """Takes the place of an experts module's `forward`. See Note [Experts].

    The module's own `forward` then sees each row that came as a token that chose one local expert, with weight 1.
    """

    def __init__(self, name: str, experts: nn.Module, turns: Turns) -> None:
        self.name, self.experts, self.turns = name, experts, turns
        self._forward, self._count = experts.forward, expert_count(experts)
        self.number = turns.add(self, _COUNTS + self._count)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden, index, weights = self._checked(args, kwargs)
        pairs = Pairs(index, self._count)
        rows = pairs.rows(hidden)
        flag = pairs.bounds.new_full((1,), rows.requires_grad)
        turn = self.turns.take(self._call_with(hidden), torch.cat([flag, pairs.bounds[:1], pairs.bounds.diff()]))
        return pairs.combine(self._round_trip(rows, turn), weights)

    @torch.no_grad()
    def serve(self, turn: Turn) -> None:
        call, device = turn.call, self.turns.team.device
        autocast = torch.autocast(device.type, _DTYPES[call.autocast_dtype], enabled=bool(call.autocast_dtype))
        with autocast, _in_mode(self.experts, bool(call.training)):
            self._round_trip(torch.empty(0, call.width, dtype=_DTYPES[call.dtype], device=device), turn)

    def _round_trip(self, rows: Tensor, turn: Turn) -> Tensor:
        team, numbers = self.turns.team, turn.roll.numbers * torch.tensor(turn.callers, device="cpu").unsqueeze(1)
        needs_gradient, negative = numbers[:, :_COUNTS].amax(0).tolist()
        if negative:
            raise IndexError(f"`{self.name}` got a negative index. For no expert, pass {self._count}.")
        traffic = numbers[:, _COUNTS : _COUNTS + self._count].unflatten(1, (team.size, -1)).sum(2)  # from, to
        route = _Route(self, traffic[team.rank].tolist(), traffic[:, team.rank].tolist())
        if needs_gradient and not rows.requires_grad:  # the others will send gradients back
            rows = rows.detach().requires_grad_()
        if sum(route.sent) < len(rows):
            rows = rows[: sum(route.sent)]
        arrived = _Exchange.apply(rows, route)
        return _Exchange.apply(self._run(arrived, self._local_index(turn, len(arrived))), route.back())

    def _local_index(self, turn: Turn, rows: int) -> Tensor:
        """Rows come rank by rank, and each rank's are sorted by expert."""
        team, own = self.turns.team, self._count // self.turns.team.size
        counts = turn.roll.device_numbers.narrow(1, _COUNTS + team.rank * own, own)
        if not all(turn.callers):
            counts = counts[torch.tensor(turn.callers, device="cpu")]
        return torch.repeat_interleave(counts.flatten().long(), output_size=rows).remainder(own)

    def _run(self, rows: Tensor, index: Tensor) -> Tensor:
        if len(rows):
            return self._forward(rows, index.unsqueeze(1), rows.new_ones(len(rows), 1))
        # Without rows, experts may raise, or leave the graph and so skip the backward exchange.
        return self._run(torch.cat([rows, rows.new_ones(1, rows.shape[1])]), index.new_zeros(1))[:0]

    def _call_with(self, hidden: Tensor) -> Call:
        device = hidden.device.type
        autocast_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        kind = Pass.RECOMPUTATION if in_backward() else Pass.TRAINING if is_training_pass() else Pass.INFERENCE
        return self.turns.call(kind, self.number)._replace(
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
    layer: Dispatch
    sent: list[int]  # rows, by rank
    received: list[int]
    is_return: bool = False

    def back(self) -> _Route:
        return _Route(self.layer, self.received, self.sent, not self.is_return)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        arrived = rows.new_empty(sum(route.received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), route.received, route.sent, route.layer.turns.team.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer = ctx.route.layer
        before_exchange(next(layer.experts.parameters()))
        if ctx.route.is_return and not streams.has_streams(gradient.device):  # it would make the host wait
            layer.turns.check(layer.turns.call(Pass.BACKWARD, layer.number))
        return _Exchange.apply(gradient, ctx.route.back()), None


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


def turns_of(model: nn.Module) -> Turns | None:
    forwards = (vars(module).get("forward") for module in model.modules())
    return next((forward.turns for forward in forwards if isinstance(forward, Dispatch)), None)
