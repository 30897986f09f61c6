"""The two runs of a trial: one records a block on all tokens, and the other compares it on this rank's.

The second run compares what goes into and comes out of every submodule and every attention with the first, and then
goes on with the first run's values. So a mistake shows where it is made, before later layers shrink it; rounding cannot
add up, or tip a router's choice; and the run needs no other peer, which an error could leave waiting.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_zero import _private_torch
from lightning_zero.parallel.context.attention import POSITIONS, Attention, Interception
from lightning_zero.parallel.context.tokens import TokenDim, TokenSplit
from lightning_zero.parallel.tensor.layers import probe

Dims = list[TokenDim | None]  # for each leaf of a nested value; None if it has no tokens

MIXES = "mixes tokens by code of its own, such as hand-written attention, or derives positions from its input's length"

_TOLERANCES = {2: 0.03, 4: 2e-3, 8: 2e-3}  # by bytes per element, as a fraction of a row's largest value
_SHORTEST_ROW = 16  # the values of a shorter one may all be small by chance
_SMALLEST_ROW = 1e-4  # as a fraction of the tensor's largest value
_DROPOUTS = "dropout", "dropout_p"
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d


@dataclass
class BlockPlan:
    """How to call a block on this rank's tokens.

    Attributes:
        length: That of the sequence in the trial.
        arguments: For each argument that has tokens, the dimension, counted from the end.
        is_cross: For each site, whether its keys come from another sequence, which is not split.
        inside: For each submodule, the dimensions of its inputs and of its outputs.
        shares_randomness: It draws numbers that serve all tokens, as stochastic depth does, so the peers must agree.
        keeps_state: It stores tensors in its modules, as a key-value cache does.
    """

    dim: int
    length: int
    arguments: dict[int | str, int]
    outputs: Dims = field(default_factory=list)
    is_cross: dict[Hashable, bool] = field(default_factory=dict)
    inside: dict[nn.Module, tuple[Dims, Dims]] = field(default_factory=dict)
    shares_randomness: bool = False
    keeps_state: bool = False


class _Recorded(NamedTuple):
    """A tensor of the full run: its shape, and this rank's tokens along each dimension that could be theirs."""

    shape: torch.Size
    local: dict[TokenDim, Tensor]


class _RecordedAttention(NamedTuple):
    """A call of attention in the full run."""

    length: int
    heads: int
    needs_heads: bool  # it may be self-attention, and has dimensions for both the batch and the heads
    inputs: list[_Recorded]
    options: dict[str, Any]
    output: _Recorded
    splits_by_heads: bool


class Run:
    """What both runs have: hooks for the submodules, handlers of attention and dropout, and the first problem."""

    def __init__(self, block: nn.Module, interception: Interception) -> None:
        self.block = block
        self.interception = interception
        self.problem: str | None = None
        self._counts: Counter[Hashable] = Counter()

    def _next(self, *event: Hashable) -> Hashable:
        self._counts[event] += 1
        return event, self._counts[event]

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        raise NotImplementedError

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        raise NotImplementedError

    def draw(self, numbers: Tensor) -> None:
        """Called with the result of each random operator."""
        raise NotImplementedError

    def drop_out(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input

    def attend(self, attention: Attention) -> Tensor:
        options = attention.options | dict.fromkeys(attention.options.keys() & _DROPOUTS, 0.0)
        attention = attention._replace(options=options)
        with _private_torch.without_dispatch_modes():
            return self._attend(attention) if probe.get() is None else attention.run()

    def _attend(self, attention: Attention) -> Tensor:
        raise NotImplementedError

    def end(self, output: Any, state: dict[str, Tensor | None]) -> None:
        """`state` names the tensors that the block has stored. Those that may differ between the peers are None."""
        raise NotImplementedError


class FullRun(Run):
    """The run on all tokens. It keeps only this rank's, which is about the memory of a real pass."""

    def __init__(
        self, block: nn.Module, interception: Interception, split: TokenSplit, hidden: Tensor, dim: int
    ) -> None:
        super().__init__(block, interception)
        self.split = split
        self.values: dict[Hashable, list[_Recorded | None]] = {}
        self.attentions: list[_RecordedAttention] = []
        self._rows = hidden.shape[:-1].numel()
        self._flattened = TokenDim(0, is_batch_first=dim > 0)
        self._known = WeakIdKeyDictionary()

    def _record(self, tensor: Any) -> _Recorded | None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return None
        version = 0 if tensor.is_inference() else _private_torch.version(tensor)
        if tensor.is_inference() or self._known.get(tensor, (None, None))[0] != version:
            dims = [TokenDim(dim) for dim, size in enumerate(tensor.shape) if size == self.split.length]
            dims += [self._flattened] * (tensor.ndim > 0 and self.split.length != len(tensor) == self._rows)
            is_mask = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2] == self.split.length > 2**10
            local = {} if is_mask else {where: self.split.local(tensor, where) for where in dims}
            self._known[tensor] = version, _Recorded(tensor.shape, local)
        return self._known[tensor][1]

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.values[self._next(module, "in")] = list(map(self._record, _private_torch.flatten((args, kwargs))))

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.values[self._next(module, "out")] = list(map(self._record, _private_torch.flatten(output)))

    def draw(self, numbers: Tensor) -> None:
        self.values[self._next("draw")] = [self._record(numbers)]

    def _attend(self, attention: Attention) -> Tensor:
        output = attention.run()
        axis = self.split.axis
        splits_by_heads = True
        if attention.heads % axis.size == 0:

            def own_heads(tensor: Tensor) -> Tensor:
                return tensor.chunk(axis.size, -3)[axis.rank]

            splits_by_heads = _is_close(attention.for_local_heads(self.split, own_heads).run(), own_heads(output))
        inputs: Any = [self._record(each) for each in (attention.query, attention.key, attention.value)]
        recorded: Any = self._record(output)
        length = attention.query.shape[-2]
        needs_heads = attention.key.shape[-2] == length and attention.query.ndim > 3
        self.attentions.append(
            _RecordedAttention(
                length, attention.heads, needs_heads, inputs, attention.options, recorded, splits_by_heads
            )
        )
        return output

    def end(self, output: Any, state: dict[str, Tensor | None]) -> None:
        self.outputs = [(leaf, self._record(leaf)) for leaf in _private_torch.flatten(output)]
        self.state = state
        for leaf, _ in self.outputs:
            fields = () if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", {}).values()
            if is_dataclass(leaf) or any(isinstance(each, Tensor) for each in fields):
                self.problem = f"returns a {type(leaf).__name__}, in place of tensors in a tuple, list or dict"

    @property
    def returns_tokens(self) -> bool:
        return any(recorded is not None and recorded.local for _, recorded in self.outputs)


class LocalRun(Run):
    """The run on this rank's tokens, which fills in `plan`. It never stops early, since split layers communicate."""

    def __init__(self, full: FullRun, plan: BlockPlan, names: Mapping[nn.Module, str]) -> None:
        super().__init__(full.block, full.interception)
        self.plan = plan
        self._names = names
        self._draws_for_each_token = False
        self._full = full
        self._attentions = iter(full.attentions)
        self._running = [full.block]

    def _complain(self, problem: str) -> None:
        module = self._running[-1]
        where = "" if module is self.block else f", in `{self._names[module]}`"
        self.problem = self.problem or problem + where

    def _compare(self, tensor: Any, recorded: _Recorded | None) -> TokenDim | None:
        """Return where the tensor has its tokens, and complain unless they are the full run's."""
        if recorded is None or not isinstance(tensor, Tensor):
            return None
        where = next((where for where, local in recorded.local.items() if local.shape == tensor.shape), None)
        if where is not None and _is_numbers(tensor) and not _is_close(tensor, recorded.local[where]):
            self._complain(MIXES)
        return where

    def _compare_all(self, value: Any, event: Hashable) -> tuple[Dims, list[Any]]:
        leaves = _private_torch.flatten(value)
        recorded = self._full.values.get(event, [])
        if len(recorded) != len(leaves):
            return [], []
        return list(map(self._compare, leaves, recorded)), recorded

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        dims, _ = self._compare_all((args, kwargs), self._next(module, "in"))
        self.plan.inside.setdefault(module, (dims, []))
        self._running.append(module)
        # A convolution that starts at zero, as an adapter may, does not show yet.
        is_convolution = isinstance(module, _CONVOLUTIONS) and math.prod(module.kernel_size) > 1
        if is_convolution and dims and dims[0] is not None and dims[0].dim > 1:
            self._complain("mixes tokens by a convolution")
        elif isinstance(module, nn.RNNBase) and dims and dims[0] is not None and dims[0].dim == int(module.batch_first):
            self._complain("mixes tokens by a recurrence")

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        dims, recorded = self._compare_all(output, self._next(module, "out"))
        self._running.pop()
        self.plan.inside[module] = self.plan.inside[module][0], dims
        if not any(dims):
            return None
        replacements = (
            None if where is None else each.local[where].clone() for where, each in zip(dims, recorded, strict=True)
        )
        return _private_torch.map_leaves(lambda leaf: leaf if (new := next(replacements)) is None else new, output)

    def draw(self, numbers: Tensor) -> None:
        [recorded] = self._full.values.get(self._next("draw"), [None])
        if recorded is not None and recorded.shape == numbers.shape:
            self.plan.shares_randomness = True
        else:
            self._draws_for_each_token = True
        for local in () if recorded is None else recorded.local.values():
            if local.shape == numbers.shape:
                numbers.copy_(local)

    def _attend(self, attention: Attention) -> Tensor:
        split = self._full.split
        where = TokenDim(attention.query.ndim - 2)
        recorded = next(self._attentions, None)
        if recorded is None or self._compare(attention.query, recorded.inputs[0]) != where:
            self._complain("does not attend with one query for each of its tokens")
            return attention.query.new_zeros(*attention.query.shape[:-1], attention.value.shape[-1])
        expected = recorded.output.local[where]
        is_cross = attention.key.shape == recorded.inputs[1].shape
        if self.plan.is_cross.setdefault(attention.site, is_cross) != is_cross:
            self._complain("calls attention from one place both on itself and on another sequence")
        if not all(_is_same(name, value, recorded.options.get(name)) for name, value in attention.options.items()):
            self._complain("derives an attention mask, bias or scale from the length of its input")
        elif is_cross:
            if not _is_close(attention.over_other_sequence(split), expected):
                self._complain("attends to another sequence causally")
        elif any(self._compare(*pair) != where for pair in zip(attention[2:4], recorded.inputs[1:], strict=True)):
            self._complain("attends to other keys than one for each of its tokens")
        elif not recorded.splits_by_heads:
            self._complain("has an attention function whose heads cannot be computed apart")
        return expected.transpose(-3, -2).contiguous().transpose(-3, -2) if expected.ndim > 2 else expected.clone()

    def end(self, output: Any, state: dict[str, Tensor | None]) -> None:
        leaves = _private_torch.flatten(output)
        if len(leaves) != len(self._full.outputs):
            self._complain(MIXES)
        for leaf, (full, recorded) in zip(leaves, self._full.outputs, strict=False):
            self.plan.outputs.append(self._compare(leaf, recorded))
            if isinstance(leaf, Tensor) and self.plan.outputs[-1] is None and not _is_same("", leaf, full):
                self._complain(f"returns a tensor of shape {tuple(leaf.shape)} that is computed from several tokens")
        for name in state | self._full.state:
            if not _is_same(name, state.get(name), self._full.state.get(name)):
                self._complain(f"computes `{name}` from several tokens")
        if self.plan.shares_randomness and self._draws_for_each_token:
            self._complain("draws random numbers both for all tokens together and, other than by dropout, for each")
        self.plan.keeps_state = bool(self._full.state)


def _is_numbers(tensor: Tensor) -> bool:
    """Indices are not compared, since rounding can tip a router's choice."""
    return tensor.is_floating_point() or tensor.is_complex()


def _is_same(name: str, local: Any, full: Any) -> bool:
    if name in POSITIONS:
        return True
    if not isinstance(local, Tensor):
        return not isinstance(local, int | float | str | None) or (not isinstance(full, Tensor) and local == full)
    if not isinstance(full, Tensor) or local.shape != full.shape:
        return False
    return torch.equal(local, full) or (_is_numbers(local) and _is_close(local, full))


def _is_close(local: Tensor, full: Tensor) -> bool:
    """Elementwise, since a shift by one token spoils only the first. A mask's huge values must not hide the rest."""
    if not local.numel():
        return True
    width = 2 if torch.is_autocast_enabled(local.device.type) else local.dtype.to_real().itemsize
    local, full = (
        torch.view_as_real(each.resolve_conj()) if each.is_complex() else each.float() for each in (local, full)
    )
    local, full = (each.nan_to_num().clamp_(min=-1e4) for each in (local, full))
    sizes = full.abs().masked_fill_(full == -1e4, 0)
    scale = sizes.max()
    if full.ndim and full.shape[-1] >= _SHORTEST_ROW:
        scale = sizes.amax(-1, keepdim=True).maximum(_SMALLEST_ROW * scale)
    return bool(((local - full).abs() <= _TOLERANCES.get(width, 0.25) * scale).all())
