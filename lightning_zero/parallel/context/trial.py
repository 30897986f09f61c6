"""Tries a block on one call's arguments, to learn how to split them by tokens, or that the block cannot be split."""

from __future__ import annotations

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.sync.consensus import first_failure
from lightning_zero.errors import SetupError
from lightning_zero.moe.layer import MoE
from lightning_zero.moe.stats import RouterStats
from lightning_zero.parallel.context.attention import Interception, handled_by
from lightning_zero.parallel.context.runs import MIXES, BlockPlan, FullRun, LocalRun, Run
from lightning_zero.parallel.context.tokens import TokenDim, TokenSplit, as_plain
from lightning_zero.parallel.expert.dispatch import Dispatch
from lightning_zero.parallel.tensor.layers import probe
from lightning_zero.parallel.tensor.rng import generator_of
from lightning_zero.parallel.tensor.trial import restored

Arguments = dict[int | str, Any]  # a call's, by position or by name

LEAST_TOKENS = 2  # for each peer. With one, broadcasting hides mistakes, and transformers turns causality off.

_MOST_ATTEMPTS = 24
_SERVES_ALL_TOKENS = re.compile("mask|bias|encoder|memory|context|cross|key_value")
_ROUTED_EXPERT = re.compile(r"\.(local_|routed_)?experts?(\.|_\d|$)")
_LAYERS_WITH_DROPOUT = re.compile("attention|rnn|lstm|gru")  # operators that count as random, but return activations
_SMALL_TOKENS = 1e-3


class UnsplittableError(SetupError):
    """The block would compute something else on a part of the tokens."""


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
    """One block's trial. All ranks that share the batch make it together, and reach the same verdict.

    Args:
        argument_names: Those of the positional arguments, which hint at how to split them.
    """

    def __init__(
        self,
        block: nn.Module,
        name: str,
        forward: Callable[..., Any],
        interception: Interception,
        mesh: Mesh,
        argument_names: dict[int | str, str],
    ) -> None:
        self._block = block
        self._name = name
        self._names = {module: f"{name}.{own}".strip(".") for own, module in block.named_modules()}
        self._forward = forward
        self._interception = interception
        self._mesh = mesh
        self._argument_names = argument_names
        self._evaluates = False

    def plan(self, arguments: Arguments, main: int | str, dims: list[int]) -> BlockPlan | None:
        """Return a plan with the tokens of `arguments[main]` at one of `dims`. None if too few, or if it pools them."""
        with _private_torch.without_dispatch_modes():
            arguments = _private_torch.map_tensors(lambda tensor: as_plain(tensor).detach(), arguments)
            arguments = arguments | {main: _noise_like(arguments[main])}
            plan = self._plan(arguments, main, dims)
            if plan is None or plan.is_cross or not plan.shares_randomness:
                return plan
            self._evaluates = True  # stochastic depth may have skipped all of the block
            plan = self._plan(arguments, main, dims)
            return plan and replace(plan, shares_randomness=True)

    def _plan(self, given: Arguments, main: int | str, dims: list[int]) -> BlockPlan | None:
        hidden = given[main]
        axis = self._mesh.context
        problems = []
        short = [hidden.shape[dim] for dim in dims if hidden.shape[dim] < LEAST_TOKENS * axis.size]
        for dim in (dim for dim in dims if hidden.shape[dim] not in short):
            split = TokenSplit(axis, hidden.shape[dim])
            arguments = _private_torch.map_tensors(lambda tensor, length=split.length: _varied(tensor, length), given)  # type: ignore[misc]
            full = FullRun(self._block, self._interception, split, hidden, dim)
            self._run(full, arguments)
            if problem := self._agreed(full.problem):
                raise self._refusal(problem)
            lengths = {each.length for each in full.attentions}
            if lengths & set(short) or not (lengths or full.returns_tokens):
                return None
            if lengths and split.length not in lengths:
                problems.append("attends over other tokens than those of its input, as windows or a prefix do")
                continue
            self._check_heads(full)
            for choice in _choices(arguments, main, self._argument_names, dim):
                local = LocalRun(full, BlockPlan(dim, split.length, choice), self._names)
                if not (problem := self._agreed(self._problem_of(local, arguments, split))):
                    may_be_the_batch = not lengths and short and dim != dims[0]
                    return None if may_be_the_batch else local.plan
                problems.append(problem)
            if not lengths:
                break  # another dimension could only be the batch's
        if problems:
            raise self._refusal(problems[0])
        return None

    def _problem_of(self, run: LocalRun, arguments: Arguments, split: TokenSplit) -> str | None:
        """Return what is wrong, as a clause about the block."""
        try:
            self._run(run, map_arguments(arguments, run.plan.arguments, split.length, split.local))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, SetupError | torch.OutOfMemoryError):
                raise
            return run.problem or f"{MIXES}, since it fails on a part of the tokens ({error})"
        return run.problem

    def _agreed(self, problem: str | None) -> str | None:
        axis = self._mesh.batch
        agreed = first_failure(problem, axis.device, axis.group)
        return agreed and re.sub(r"^On rank \d+: ", "", agreed)

    def _check_heads(self, full: FullRun) -> None:
        size = self._mesh.context.size
        if any(each.heads % size for each in full.attentions if each.needs_heads):
            heads = math.gcd(*(each.heads for each in full.attentions))
            sizes = ", ".join(str(each) for each in range(1, heads + 1) if heads % each == 0)
            share = " on each tensor-parallel rank" if self._mesh.tensor.size > 1 else ""
            raise SetupError(
                f"`{self._name}` has {heads} attention heads{share}, which `context_parallel_size={size}` "
                f"does not divide. These sizes would: {sizes}."
            )

    def _refusal(self, problem: str) -> UnsplittableError:
        return UnsplittableError(
            f"Context parallelism cannot split the tokens of `{self._name}`, "
            f"a {type(self._block).__name__}: it {problem}. A block may mix tokens only through "
            "`scaled_dot_product_attention` or transformers' attention functions, and must get its positions and masks "
            "as arguments. Otherwise use `activation_checkpointing` or `tensor_parallel_size` in place of "
            "`context_parallel_size`."
        )

    @torch.no_grad()
    def _run(self, run: Run, arguments: Arguments) -> None:
        arguments = _private_torch.map_tensors(_writable, arguments)
        leaves = _private_torch.flatten(arguments)
        python_state = random.getstate()
        generators = {
            each: each.get_state() for each in (torch.default_generator, generator_of(self._mesh.batch.device))
        }
        stored = {name: (tensor, tensor.clone()) for name, tensor in self._stored().items()}
        try:
            with restored(self._block), handled_by(run):
                self._observe(run)
                with _RandomOperators(run):
                    output = call_with(self._forward, arguments)
                if random.getstate() != python_state:
                    run.draw(torch.empty(()))
                run.end(output, self._written(stored))
            if list(map(id, leaves)) != list(map(id, _private_torch.flatten(arguments))):
                run.problem = "writes to a list or dict among its arguments, in place of returning those values"
        finally:
            random.setstate(python_state)
            for generator, state in generators.items():
                generator.set_state(state)
            for tensor, values in stored.values():
                if not _is_unchanged(tensor, values):
                    tensor.data.copy_(values)
            torch.clear_autocast_cache()  # casts that were cached under `no_grad` would get no gradient

    def _observe(self, run: Run) -> None:
        """Report to `run`, and to nobody else. `restored` takes the new attributes and hooks away again."""
        for module, name in self._names.items():
            attributes = vars(module)
            attributes["training"] &= not self._evaluates
            if isinstance(module, MoE):
                attributes["_stats"] = RouterStats()
            if isinstance(attributes.get("forward"), Dispatch):  # ranks with other batches are not in this trial
                attributes["forward"] = _without_experts
            if module is not self._block:
                for table, key, _ in users_hooks(module):
                    del table[key]
                if not _ROUTED_EXPERT.search(name.removeprefix(self._name)):  # its rows depend on the data
                    module.register_forward_pre_hook(_Observer(run.enter), with_kwargs=True)
                    module.register_forward_hook(_Observer(run.leave))

    def _stored(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": value
            for module, name in self._names.items()
            for key, value in (*vars(module).items(), *module.named_buffers(recurse=False))
            if type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)
        }

    def _written(self, before: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor | None]:
        """See `Run.end`. An activation that is merely assigned to an attribute does not outlast the step."""
        buffers = set(map(id, self._block.buffers()))
        written: dict[str, Tensor | None] = {}
        for name, tensor in self._stored().items():
            old, values = before.get(name, (None, None))
            if tensor is not old or not _is_unchanged(tensor, values):
                lasts = tensor is old or id(tensor) in buffers or ("loss" in name and tensor.numel() == 1)
                written[name] = tensor.clone() if lasts else None
        return written


def users_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int, bool]]:
    """Like `foreign_forward_hooks`, without those by which `weight_norm` and `prune` compute a weight."""
    hooks = _private_torch.foreign_forward_hooks(module)
    return [each for each in hooks if not type(each[0][each[1]]).__module__.startswith("torch.nn.utils.")]


def _is_unchanged(tensor: Tensor, values: Any) -> bool:
    return tensor.shape == values.shape and bool(((tensor == values) | (tensor.isnan() & values.isnan())).all())


def _noise_like(hidden: Tensor) -> Tensor:
    """Equal tokens, as in an example input, would hide mixing. In the small rows, even a faint effect shows."""
    generator = torch.Generator(hidden.device).manual_seed(0)
    noise = torch.randn(hidden.shape, generator=generator, device=hidden.device, dtype=hidden.dtype)
    is_small = torch.rand(*hidden.shape[:-1], 1, generator=generator, device=hidden.device) < 0.5
    return torch.where(is_small, noise * _SMALL_TOKENS, noise)


def _varied(tensor: Tensor, length: int) -> Tensor:
    """A mask of all ones would pass for any part of itself, so its last token gets another value."""
    if length not in tensor.shape or tensor.is_nested or not tensor.numel():
        return tensor
    first = tensor[(0,) * tensor.ndim]
    is_index = not (tensor.is_floating_point() or tensor.dtype == torch.bool or first == 1)
    if is_index or not (tensor == first).all():
        return tensor
    varied = tensor.clone(memory_format=torch.contiguous_format)
    dim = max(dim for dim, size in enumerate(tensor.shape) if size == length)
    varied.select(dim, -1).fill_(~first if tensor.dtype == torch.bool else first - 1)
    return varied


class _RandomOperators(_private_torch.DispatchMode):
    """Shows a run the random numbers that its block draws."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_dropout.default:
            self._run.draw(torch.ones_like(args[0]))
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in func.tags and not _LAYERS_WITH_DROPOUT.search(func.name())
        if is_random and isinstance(result, Tensor) and probe.get() is None:
            self._run.draw(result)
        return result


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
