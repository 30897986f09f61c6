"""Runs a block on all tokens and on this rank's, to learn how to split its arguments, or that it cannot be split.

The second run compares what goes into and comes out of every submodule and every attention with the first, and then
goes on with the first run's values. So a mistake shows where it is made, before later layers shrink it; rounding cannot
add up, or tip a router's choice; and the run needs no other peer, which an error could leave waiting.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.sync.consensus import first_failure
from lightning_zero.errors import SetupError
from lightning_zero.moe.layer import MoE
from lightning_zero.moe.stats import RouterStats
from lightning_zero.parallel.context.attention import POSITIONS, Attention, Interception, handled_by
from lightning_zero.parallel.context.tokens import TokenDim, TokenSplit, as_plain
from lightning_zero.parallel.expert.dispatch import Dispatch
from lightning_zero.parallel.tensor.layers import probe
from lightning_zero.parallel.tensor.rng import generator_of
from lightning_zero.parallel.tensor.trial import restored

Arguments = dict[int | str, Any]  # a call's, by position or by name
Dims = list[TokenDim | None]  # for each leaf of a nested value; None if it has no tokens

LEAST_TOKENS = 2  # for each peer. With one, broadcasting hides mistakes, and transformers turns causality off.

_MOST_ATTEMPTS = 24
_TOLERANCES = {2: 0.03, 4: 2e-3, 8: 2e-3}  # by bytes per element, as a fraction of a tensor's largest value
_SERVES_ALL_TOKENS = re.compile("mask|bias|encoder|memory|context|cross|key_value")
_DROPOUTS = "dropout", "dropout_p"
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d
_MIXES = "mixes tokens in another way than by attention, or derives positions from the length of its input"


@dataclass
class BlockPlan:
    """How to call a block on this rank's tokens.

    Attributes:
        length: That of the sequence in the trial.
        arguments: For each argument that has tokens, the dimension, counted from the end.
        is_cross: For each site, whether its keys come from another sequence, which is not split.
        inside: For each submodule, the dimensions of its inputs and of its outputs.
    """

    dim: int
    length: int
    arguments: dict[int | str, int]
    outputs: Dims = field(default_factory=list)
    is_cross: dict[Hashable, bool] = field(default_factory=dict)
    inside: dict[nn.Module, tuple[Dims, Dims]] = field(default_factory=dict)


def map_arguments(
    arguments: Arguments, dims: dict[int | str, int], length: int, take: Callable[[Tensor, TokenDim], Tensor]
) -> Arguments:
    """Apply `take` to the tensors that have this many tokens at their argument's dimension."""

    def of(dim: int, tensor: Tensor) -> Tensor:
        has_tokens = tensor.ndim >= -dim and tensor.shape[dim] == length
        return take(tensor, TokenDim(tensor.ndim + dim)) if has_tokens else tensor

    return arguments | {
        key: _private_torch.map_tensors(lambda tensor, dim=dim: of(dim, tensor), arguments[key])  # type: ignore[misc]
        for key, dim in dims.items()
    }


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    return function(*positional, **{key: value for key, value in arguments.items() if isinstance(key, str)})


class Trial:
    """One block's trial on one call's arguments. All ranks that share the batch make it together."""

    def __init__(
        self, block: nn.Module, name: str, forward: Callable[..., Any], interception: Interception, mesh: Mesh
    ) -> None:
        self.block = block
        self.interception = interception
        self.names = {module: f"{name}.{own}".strip(".") for own, module in block.named_modules()}
        self._forward = forward
        self._mesh = mesh

    def plan(
        self, arguments: Arguments, main: int | str, names: dict[int | str, str], dims: list[int]
    ) -> BlockPlan | None:
        """Return a plan with the hidden state's tokens at one of `dims`, or None if there are too few of them."""
        arguments = _private_torch.map_tensors(lambda tensor: as_plain(tensor).detach(), arguments)
        hidden = arguments[main]
        axis = self._mesh.context
        problems = []
        short = [hidden.shape[dim] for dim in dims if hidden.shape[dim] < LEAST_TOKENS * axis.size]
        for dim in (dim for dim in dims if hidden.shape[dim] not in short):
            full = _FullRun(self, TokenSplit(axis, hidden.shape[dim]), hidden, dim)
            if problem := self._agreed(self._run(full, arguments)):
                raise self._refusal(problem)
            lengths = {each.length for each in full.attentions}
            if lengths and full.split.length not in lengths:
                if lengths & set(short):
                    return None
                problems.append("attends over other tokens than those of its input, as windows or a prefix do")
                continue
            if not lengths and short and dim != dims[0]:
                return None
            self._check_heads(full)
            for choice in _choices(arguments, main, names, dim):
                local = _LocalRun(full, BlockPlan(dim, full.split.length, choice))
                own = map_arguments(arguments, choice, full.split.length, full.split.local)
                if not (problem := self._agreed(self._run(local, own))):
                    return local.plan
                problems.append(problem)
            if not lengths:
                break  # another dimension could only be the batch's
        if problems:
            raise self._refusal(problems[0])
        return None

    def _agreed(self, problem: str | None) -> str | None:
        axis = self._mesh.batch
        agreed = first_failure(problem, axis.device, axis.group)
        return agreed and re.sub(r"^On rank \d+: ", "", agreed)

    def _check_heads(self, full: _FullRun) -> None:
        size = self._mesh.context.size
        if any(each.heads % size for each in full.attentions if each.is_on_itself):
            heads = math.gcd(*(each.heads for each in full.attentions))
            sizes = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
            share = " on each tensor-parallel rank" if self._mesh.tensor.size > 1 else ""
            raise SetupError(
                f"`{self.names[self.block]}` has {heads} attention heads{share}, which `context_parallel_size={size}` "
                f"does not divide. These sizes would: {sizes}."
            )

    def _refusal(self, problem: str) -> SetupError:
        return SetupError(
            f"Context parallelism cannot split the tokens of `{self.names[self.block]}`, "
            f"a {type(self.block).__name__}: it {problem}. A block may mix tokens only through "
            "`scaled_dot_product_attention` or transformers' attention functions, and must get its positions and masks "
            "as arguments. Otherwise use `activation_checkpointing` or `tensor_parallel_size` in place of "
            "`context_parallel_size`."
        )

    @torch.no_grad()
    def _run(self, run: _Run, arguments: Arguments) -> str | None:
        """Return what is wrong, as a clause about the block."""
        generator = generator_of(self._mesh.context.device)
        state = generator.get_state()
        try:
            with restored(self.block), self._observed_by(run), handled_by(run):
                run.end(call_with(self._forward, _private_torch.map_tensors(_writable, arguments)), self._losses())
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, SetupError | torch.OutOfMemoryError):
                raise
            return run.problem or f"{_MIXES}, since it fails on a part of the tokens ({error})"
        finally:
            generator.set_state(state)
            torch.clear_autocast_cache()  # casts that were cached under `no_grad` would get no gradient
        return run.problem

    @contextmanager
    def _observed_by(self, run: _Run) -> Iterator[None]:
        """Make the block deterministic and silent. `restored` takes the new attributes away again."""
        for module, name in self.names.items():
            attributes = vars(module)
            attributes["training"] = False
            if isinstance(module, MoE):
                attributes["_stats"] = RouterStats()
            if isinstance(attributes.get("forward"), Dispatch):  # ranks with other batches are not in this trial
                attributes["forward"] = _without_experts
            if module is not self.block:
                for table, key, _ in _private_torch.foreign_forward_hooks(module):
                    del table[key]
                if "expert" not in name.removeprefix(self.names[self.block]):  # an expert's rows depend on the data
                    module.register_forward_pre_hook(_Observer(run.enter), with_kwargs=True)
                    module.register_forward_hook(_Observer(run.leave))
        dropout = F.dropout
        F.dropout = lambda input, *_, **__: input
        try:
            yield
        finally:
            F.dropout = dropout

    def _losses(self) -> dict[str, Tensor]:
        """The scalar losses that the block's modules keep as attributes."""
        return {
            f"{name}.{key}": value
            for module, name in self.names.items()
            for key, value in vars(module).items()
            if "loss" in key and isinstance(value, Tensor) and value.numel() == 1
        }


def _writable(tensor: Tensor) -> Tensor:
    """A block may write to its hidden state. A mask of tokens by tokens is too large to copy."""
    is_square = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2] and tensor.numel() > 2**20
    return tensor if is_square else tensor.clone()


def _without_experts(*args: Any, **kwargs: Any) -> Tensor:
    hidden, _, weights = (*args, *kwargs.values())
    return hidden * weights.sum(1, keepdim=True).to(hidden.dtype)


class _Observer:
    """A hook that tensor parallelism's own trial knows to be ours, and that ignores that trial's runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        return self._function(*args) if probe.get() is None else None


def _choices(
    arguments: Arguments, main: int | str, names: dict[int | str, str], dim: int
) -> Iterator[dict[int | str, int]]:
    """Yield the ways to split the arguments, the most likely first."""
    hidden = arguments[main]
    length = hidden.shape[dim]
    options: dict[int | str, list[int | None]] = {main: [dim - hidden.ndim]}
    for key, value in arguments.items():
        tensors = [each for each in _private_torch.flatten(value) if isinstance(each, Tensor)]
        places = [(each, at) for each in tensors for at in range(each.ndim) if each.shape[at] == length]
        if key != main and places:
            places.sort(
                key=lambda place: (place[0].ndim != hidden.ndim or place[1] != dim, place[1] != place[0].ndim - 2)
            )
            dims: list[int | None] = list(dict.fromkeys(at - each.ndim for each, at in places))
            is_numbers = any(each.is_floating_point() or each.is_complex() for each, _ in places)
            is_split = is_numbers and not _SERVES_ALL_TOKENS.search(names.get(key, str(key)))
            options[key] = [*dims, None] if is_split else [None, *dims]
    combinations = itertools.product(*(range(len(each)) for each in options.values()))
    for indexes in sorted(itertools.islice(combinations, 10**4), key=sum)[:_MOST_ATTEMPTS]:
        chosen = {key: each[index] for (key, each), index in zip(options.items(), indexes, strict=True)}
        yield {key: at for key, at in chosen.items() if at is not None}


class _Recorded(NamedTuple):
    """A tensor of the full run: its shape, and this rank's tokens along each dimension that could be theirs."""

    shape: torch.Size
    local: dict[TokenDim, Tensor]


class _RecordedAttention(NamedTuple):
    """A call of attention in the full run."""

    length: int
    heads: int
    is_on_itself: bool  # it may be self-attention, since it has as many keys as queries
    inputs: list[_Recorded]
    options: dict[str, Any]
    output: _Recorded
    splits_by_heads: bool


class _Run:
    """What both runs have: the hooks of the submodules, the handler of attention, and the first problem."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.interception = trial.interception
        self.problem: str | None = None
        self._counts: Counter[Hashable] = Counter()

    def _next(self, *event: Hashable) -> Hashable:
        self._counts[event] += 1
        return event, self._counts[event]

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        raise NotImplementedError

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        raise NotImplementedError

    def attend(self, attention: Attention) -> Tensor:
        if probe.get() is not None:
            return attention.run()
        return self._attend(
            attention._replace(options=attention.options | dict.fromkeys(attention.options.keys() & _DROPOUTS, 0.0))
        )

    def _attend(self, attention: Attention) -> Tensor:
        raise NotImplementedError

    def end(self, output: Any, losses: dict[str, Tensor]) -> None:
        raise NotImplementedError


class _FullRun(_Run):
    """The run on all tokens. It keeps only this rank's, which is about the memory of a real pass."""

    def __init__(self, trial: Trial, split: TokenSplit, hidden: Tensor, dim: int) -> None:
        super().__init__(trial)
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

    def _attend(self, attention: Attention) -> Tensor:
        output = attention.run()
        axis = self.split.axis
        splits_by_heads = attention.heads % axis.size == 0
        if splits_by_heads:

            def own_heads(tensor: Tensor) -> Tensor:
                return tensor.chunk(axis.size, -3)[axis.rank]

            splits_by_heads = _is_close(attention.for_local_heads(self.split, own_heads).run(), own_heads(output))
        inputs: Any = [self._record(each) for each in (attention.query, attention.key, attention.value)]
        recorded: Any = self._record(output)
        length = attention.query.shape[-2]
        is_on_itself = attention.key.shape[-2] == length
        self.attentions.append(
            _RecordedAttention(
                length, attention.heads, is_on_itself, inputs, attention.options, recorded, splits_by_heads
            )
        )
        return output

    def end(self, output: Any, losses: dict[str, Tensor]) -> None:
        self.outputs = [(leaf, self._record(leaf)) for leaf in _private_torch.flatten(output)]
        self.losses = losses


class _LocalRun(_Run):
    """The run on this rank's tokens, which fills in `plan`. It never stops early, since split layers communicate."""

    def __init__(self, full: _FullRun, plan: BlockPlan) -> None:
        super().__init__(full.trial)
        self.plan = plan
        self._full = full
        self._attentions = iter(full.attentions)
        self._running = [full.trial.block]

    def _complain(self, problem: str) -> None:
        module = self._running[-1]
        where = "" if module is self.trial.block else f", in `{self.trial.names[module]}`"
        self.problem = self.problem or problem + where

    def _compare(self, tensor: Any, recorded: _Recorded | None) -> TokenDim | None:
        """Return where the tensor has its tokens, and complain unless they are the full run's."""
        if recorded is None or not isinstance(tensor, Tensor):
            return None
        where = next((where for where, local in recorded.local.items() if local.shape == tensor.shape), None)
        if where is not None and _is_numbers(tensor) and not _is_close(tensor, recorded.local[where]):
            self._complain(_MIXES)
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

    def end(self, output: Any, losses: dict[str, Tensor]) -> None:
        leaves = _private_torch.flatten(output)
        if len(leaves) != len(self._full.outputs):
            self._complain(_MIXES)
        for leaf, (full, recorded) in zip(leaves, self._full.outputs, strict=False):
            self.plan.outputs.append(self._compare(leaf, recorded))
            if isinstance(leaf, Tensor) and self.plan.outputs[-1] is None and not _is_same("", leaf, full):
                self._complain(f"returns a tensor of shape {tuple(leaf.shape)} that is computed from several tokens")
        for name, loss in losses.items():
            if not _is_same(name, loss, self._full.losses.get(name)):
                self._complain(f"computes `{name}` from several tokens")


def _is_numbers(tensor: Tensor) -> bool:
    """Indices are not compared, since rounding can tip a router's choice."""
    return tensor.is_floating_point() or tensor.is_complex()


def _is_same(name: str, local: Any, full: Any) -> bool:
    if name in POSITIONS:
        return True
    if not isinstance(local, Tensor):
        return not isinstance(local, int | float | str | None) or local == full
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
    largest = full.abs().masked_fill_(full == -1e4, 0).max()
    return bool((local - full).abs().max() <= _TOLERANCES.get(width, 0.25) * largest)
