"""Splits tensors along their tokens, and gathers them again, with the gradients of Note [Gradients]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.collectives import even_bounds
from lightning_zero.comm.mesh import MeshAxis, all_reduce_activation


class TokenDim(NamedTuple):
    """Where a tensor has its tokens. The dimension may be flattened with the batch, before the tokens or after them."""

    dim: int
    is_batch_first: bool = True

    def tokens_first(self, tensor: Tensor, count: int) -> Tensor:
        """View the tensor as (tokens, ...)."""
        sizes = (-1, count) if self.is_batch_first else (count, -1)
        return tensor.unflatten(self.dim, sizes).movedim(self.dim + self.is_batch_first, 0)

    def restored(self, rows: Tensor) -> Tensor:
        """The inverse of `tokens_first`, for any number of tokens."""
        return rows.movedim(0, self.dim + self.is_batch_first).flatten(self.dim, self.dim + 1)


@dataclass(frozen=True)
class TokenSplit:
    """A sequence of this length, in consecutive ranges for the peers. Their sizes differ by at most one token."""

    axis: MeshAxis
    length: int

    @cached_property
    def counts(self) -> list[int]:
        return [stop - start for start, stop in pairwise(even_bounds(self.length, self.axis.size))]

    @property
    def start(self) -> int:
        return self.length * self.axis.rank // self.axis.size

    @property
    def count(self) -> int:
        return self.counts[self.axis.rank]

    def local(self, full: Tensor, where: TokenDim) -> Tensor:
        """Copy this rank's tokens. A view would keep all the others alive."""
        rows = where.tokens_first(full, self.length).narrow(0, self.start, self.count)
        return where.restored(rows).clone(memory_format=torch.contiguous_format)

    def gather(self, local: Tensor, where: TokenDim) -> Tensor:
        rows = where.tokens_first(local, self.count)
        padded = rows.new_empty(self.axis.size, max(self.counts), *rows.shape[1:])
        own = padded[self.axis.rank]
        own[: self.count] = rows
        with _private_torch.hidden_from_transforms():
            _private_torch.all_gather(_as_bytes(padded), _as_bytes(own), self.axis.group).wait()
        if self.length % self.axis.size:
            return where.restored(
                torch.cat([part[:count] for part, count in zip(padded, self.counts, strict=True)])
            ).contiguous()
        return where.restored(padded.flatten(0, 1)).contiguous()

    def reduce_scatter(self, full: Tensor, where: TokenDim) -> Tensor:
        terms = self.to_owners(where.tokens_first(full, self.length))
        return where.restored(terms.sum(0))

    def to_owners(self, rows: Tensor) -> Tensor:
        """Send each of all tokens' rows to its owner. The result has the shape (peers, local tokens, ...)."""
        received = rows.new_empty(self.axis.size, self.count, *rows.shape[1:])
        self._all_to_all(received.flatten(0, 1), rows.contiguous(), [self.count] * self.axis.size, self.counts)
        return received

    def from_owners(self, parts: Tensor) -> Tensor:
        """The inverse of `to_owners`."""
        received = parts.new_empty(self.length, *parts.shape[2:])
        self._all_to_all(received, parts.contiguous().flatten(0, 1), self.counts, [self.count] * self.axis.size)
        return received

    def _all_to_all(self, received: Tensor, sent: Tensor, received_rows: list[int], sent_rows: list[int]) -> None:
        with _private_torch.hidden_from_transforms(), _private_torch.profiler_range("lightning_zero::all_to_all"):
            dist.all_to_all_single(received, sent, received_rows, sent_rows, self.axis.group)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)  # gloo lacks some dtypes


class _Tokens:
    """The values behind a `TokenShard` and its aliases. Once gathered, `full` counts, since it may be written to."""

    def __init__(self, local: Tensor, split: TokenSplit, where: TokenDim, is_gradient: bool) -> None:
        self.local = local
        self.split = split
        self.where = where
        self.is_gradient = is_gradient
        self.full: Tensor | None = None

    def gathered(self, peers_come: bool) -> Tensor:
        if self.full is None:
            if not (peers_come or _private_torch.in_backward()):
                reason = "each holds some of its tokens"
                self.split.axis.barrier("A use of an activation from inside the blocks", reason, "Use it on all ranks.")
            self.full = self.split.gather(self.local, self.where)
            if self.is_gradient:
                self.full.div_(self.split.axis.size)
        return self.full


class TokenShard(Tensor):
    """An activation, or its gradient, that has the full shape and this rank's tokens.

    The next block takes those as they are. Any other use gathers it, so code between the blocks sees what it would in
    one process.
    """

    tokens: _Tokens
    __torch_function__ = _private_torch.disabled_torch_function

    @classmethod
    def of(cls, tokens: _Tokens) -> TokenShard:
        shape = list(tokens.local.shape)
        shape[tokens.where.dim] = shape[tokens.where.dim] // tokens.split.count * tokens.split.length
        shard = _private_torch.make_wrapper(cls, shape, torch.empty(shape, device="meta").stride(), tokens.local)
        shard.tokens = tokens
        return shard

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0].tokens)
        args, kwargs = _private_torch.map_tensors(_values_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These would bypass the dispatcher.

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        return self.view_as(self).contiguous(memory_format=memory_format)

    def data_ptr(self) -> int:
        return _values_of(self).data_ptr()

    def tolist(self) -> Any:
        return _values_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _values_of(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _values_of(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<activation whose tokens are spread over the ranks, shape {tuple(self.shape)}, {self.dtype}>"


def _values_of(tensor: Tensor, peers_come: bool = False) -> Tensor:
    return tensor.tokens.gathered(peers_come) if isinstance(tensor, TokenShard) else tensor


def _is_still_split(tensor: Tensor, split: TokenSplit, where: TokenDim) -> bool:
    tokens = tensor.tokens if isinstance(tensor, TokenShard) else None
    return tokens is not None and tokens.full is None and (tokens.split, tokens.where) == (split, where)


def as_plain(tensor: Tensor) -> Tensor:
    """Gather a `TokenShard` at a place to which all peers are known to come."""
    if not isinstance(tensor, TokenShard):
        return tensor
    tensor.tokens.gathered(peers_come=True)
    return tensor.view_as(tensor)


def _first_order(backward: Callable[[Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    def checked(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Context parallelism has no second derivatives, so `create_graph=True` cannot pass through its blocks. "
                "Use `activation_checkpointing` in place of `context_parallel_size`."
            )
        return backward(ctx, gradient)

    return checked


class ToLocal(torch.autograd.Function):
    """Takes this rank's tokens from a full tensor or a `TokenShard`. `in_backward` is called with each gradient."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, split: TokenSplit, where: TokenDim, in_backward: Callable[[], None]) -> Tensor:
        ctx.job = split, where, in_backward, _is_still_split(full, split, where)
        if ctx.job[-1]:
            return full.tokens.local.detach()  # type: ignore[attr-defined]
        return split.local(_values_of(full, peers_come=True), where)

    @staticmethod
    @_first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        split, where, in_backward, was_split = ctx.job
        in_backward()
        tokens = _Tokens(gradient, split, where, is_gradient=True)
        return TokenShard.of(tokens) if was_split else tokens.gathered(peers_come=True), None, None, None


class ToFull(torch.autograd.Function):
    """The inverse of `ToLocal`. If it `is_lazy`, the result is a `TokenShard`."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, split: TokenSplit, where: TokenDim, in_backward: Callable[[], None], is_lazy: bool
    ) -> Tensor:
        ctx.job = split, where, in_backward
        tokens = _Tokens(local.detach(), split, where, is_gradient=False)
        return TokenShard.of(tokens) if is_lazy else tokens.gathered(peers_come=True).detach()

    @staticmethod
    @_first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        split, where, in_backward = ctx.job
        in_backward()
        if _is_still_split(gradient, split, where):
            return gradient.tokens.local, None, None, None, None  # type: ignore[attr-defined]
        return split.reduce_scatter(_values_of(gradient), where), None, None, None, None


class Shared(torch.autograd.Function):
    """Passes on a tensor that serves all tokens, and averages the peers' gradients, so that each has the true one."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, axis: MeshAxis) -> Tensor:
        ctx.axis = axis
        return _values_of(full, peers_come=True).detach()

    @staticmethod
    @_first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return all_reduce_activation(gradient, ctx.axis, overwrite=False).div_(ctx.axis.size), None


class SumOverPeers(torch.autograd.Function):
    """Completes a sum over tokens."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, axis: MeshAxis, in_backward: Callable[[], None]) -> Tensor:
        ctx.job = axis, in_backward
        return all_reduce_activation(term, axis, overwrite=False)

    @staticmethod
    @_first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        axis, in_backward = ctx.job
        in_backward()
        return all_reduce_activation(gradient, axis, overwrite=False), None, None


class TokensToHeads(torch.autograd.Function):
    """From (..., heads, local tokens, width) to (..., this rank's heads, all tokens, width)."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, split: TokenSplit) -> Tensor:
        ctx.split = split
        parts = local.unflatten(-3, (split.axis.size, -1)).movedim((-4, -2), (0, 1))
        return split.from_owners(parts).movedim(0, -2).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return HeadsToTokens.apply(gradient, ctx.split), None


class HeadsToTokens(torch.autograd.Function):
    """The inverse of `TokensToHeads`. In memory the heads lie inside the tokens, as the output projection wants."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, split: TokenSplit) -> Tensor:
        ctx.split = split
        parts = split.to_owners(heads.movedim(-2, 0))
        return parts.movedim((1, 0), (-4, -3)).flatten(-3, -2).transpose(-3, -2).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return TokensToHeads.apply(gradient, ctx.split), None
