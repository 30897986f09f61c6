"""Calls a block on this rank's tokens, by the plan from its trial."""

from __future__ import annotations

import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.core.model_parallel import ModelParallel
from lightning_zero.core.patch import ForwardPatch, class_names
from lightning_zero.errors import SetupError
from lightning_zero.moe.stats import is_training_pass
from lightning_zero.parallel.context.attention import (
    Attention,
    Interception,
    dropout,
    handle_recomputations,
    handled_by,
    namespaces_of,
)
from lightning_zero.parallel.context.graph_checks import check_no_weights_are_asked_for
from lightning_zero.parallel.context.runs import BlockPlan, Dims
from lightning_zero.parallel.context.tokens import (
    Shared,
    ToFull,
    TokenDim,
    TokenShard,
    TokenSplit,
    ToLocal,
    as_plain,
)
from lightning_zero.parallel.context.trial import (
    LEAST_TOKENS,
    Arguments,
    Trial,
    UnsplittableError,
    call_with,
    map_arguments,
    users_hooks,
)
from lightning_zero.parallel.tensor.rng import Level, end_fork, fork, generator_of

_UNFILLED_BY = "_lightning_zero_unfilled_by"


class BlockForward(ForwardPatch):
    """The `forward` of a block. The arguments and the mode decide if it splits, so a recomputation agrees."""

    def __init__(self, module: nn.Module, name: str, model_parallel: ModelParallel, is_last: bool) -> None:
        super().__init__(module)
        self.name = name
        self.is_last = is_last
        namespaces = namespaces_of(module)
        self.interceptions = {with_dropout: Interception(namespaces, with_dropout) for with_dropout in (False, True)}
        self._model_parallel = model_parallel
        self._names = _argument_names(module)
        self._dim: int | None = None
        self._plans: dict[Hashable, BlockPlan | None] = {}

    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_applied or self._model_parallel.is_suspended:
            return self.__wrapped__(*args, **kwargs)
        if (call := self._begin(dict(enumerate(args)) | kwargs)) is None:
            return self._unsplit(args, kwargs)
        with call.running():
            output = call_with(self.__wrapped__, call.take_arguments())
        return call.finish(output)

    @torch.compiler.disable
    def _unsplit(self, args: Any, kwargs: Any) -> Any:
        """Every peer computes all tokens. That is slower, and gives the same gradients."""
        args = [as_plain(each) if isinstance(each, Tensor) else each for each in args]
        kwargs = {name: as_plain(each) if isinstance(each, Tensor) else each for name, each in kwargs.items()}
        with handled_by(None):
            output = self.__wrapped__(*args, **kwargs)
        for leaf in _private_torch.flatten(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: handle_recomputations(None))
        return output

    @torch.compiler.disable
    def _begin(self, given: Arguments) -> BlockCall | None:
        """Return None if this call cannot be split."""
        main = next((key for key, value in given.items() if _is_hidden_state(value)), None)
        if main is None and any(map(_is_hidden_state, _private_torch.flatten(given))):
            warnings.warn(
                f"Context parallelism leaves the tokens of a {type(self.module).__name__} whole, since its hidden "
                "state is inside a tuple, list or dict. Pass that as an argument of its own.",
                stacklevel=1,
            )
        if main is None or (arguments := self._without_cache(given)) is None:
            return None
        plan = self._plan_for(arguments, main)
        if plan is None or (plan.keeps_state and not is_training_pass()):
            return None
        split = TokenSplit(self._model_parallel.mesh.context, arguments[main].shape[plan.dim])
        return BlockCall(self, plan, split, arguments)

    def _without_cache(self, arguments: Arguments) -> Arguments | None:
        """transformers makes a key-value cache by default, even in training. Filled, it would hold all tokens."""
        caches = {key: value for key, value in arguments.items() if "Cache" in class_names(value)}
        for cache in caches.values():
            unfilled_by = vars(cache).get(_UNFILLED_BY, set())
            if id(self) in unfilled_by and not _private_torch.in_backward():
                raise RuntimeError(
                    "Under context parallelism, a forward pass with gradients leaves its key-value cache empty, so no "
                    "later pass can go on from it. Fill it under `torch.no_grad()`."
                )
            if not (unfilled_by or torch.is_grad_enabled()):
                return None
            if not unfilled_by and cache.get_seq_length():
                warnings.warn("A pass that goes on from a filled key-value cache is not split by tokens.", stacklevel=1)
                return None
            vars(cache)[_UNFILLED_BY] = unfilled_by | {id(self)}
        return arguments | dict.fromkeys(caches)

    def _plan_for(self, arguments: Arguments, main: int | str) -> BlockPlan | None:
        """A trial runs for each new form of the arguments, and each new longest length: a window may start late."""
        hidden = arguments[main]
        mesh = self._model_parallel.mesh
        dims = [dim for dim in ((1, 0, 2) if self._dim is None else [self._dim]) if dim < hidden.ndim - 1]
        lengths = [hidden.shape[dim] for dim in dims]
        if max(lengths, default=0) < LEAST_TOKENS * mesh.context.size:
            return None
        form = self._form_of(arguments, lengths[0])
        if form in self._plans and ((known := self._plans[form]) is None or lengths[0] <= known.length):
            return known
        trial = Trial(self.module, self.name, self.__wrapped__, self.interceptions[True], mesh, self._names)
        try:
            plan = trial.plan(arguments, main, dims)
        except UnsplittableError as error:
            if self._trains():
                raise
            reason = str(error).partition(". A block may")[0].replace(f"`{self.name}`, ", "")
            warnings.warn(f"{reason}. Since it does not train here, every rank runs it on all tokens.", stacklevel=1)
            self._plans[form] = None
            return None
        if plan is not None:
            self._dim = plan.dim
            self._plans[self._form_of(arguments, plan.length)] = plan
        return plan

    def _form_of(self, arguments: Arguments, length: int) -> Hashable:
        """Describe the mode, and which dimensions of which arguments could be the tokens."""

        def describe(leaf: Any) -> object:
            if isinstance(leaf, Tensor):
                return tuple(size == length for size in leaf.shape)
            return leaf if isinstance(leaf, bool | str | None) else type(leaf)

        forms = ((key, *map(describe, _private_torch.flatten(value))) for key, value in arguments.items())
        return self.module.training, self._trains(), *forms

    def _trains(self) -> bool:
        return is_training_pass() and any(each.requires_grad for each in self.module.parameters())


def _is_hidden_state(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 and not value.is_nested


def _argument_names(module: nn.Module) -> dict[int | str, str]:
    with suppress(TypeError, ValueError):
        return dict(enumerate(list(inspect.signature(type(module).forward).parameters)[1:]))
    return {}


class BlockCall:
    """One call of a block on this rank's tokens. It handles the attention of that call and of its recomputations."""

    def __init__(self, block: BlockForward, plan: BlockPlan, split: TokenSplit, arguments: Arguments) -> None:
        self.split = split
        self.interception = block.interceptions[plan.shares_randomness]
        self._block = weakref.proxy(block)
        self._name = block.name
        self._plan = plan
        self._arguments = arguments  # until they are taken, since autograd keeps this object

    def begin_backward(self) -> None:
        handle_recomputations(self)
        check_no_weights_are_asked_for(self._name)

    @torch.compiler.disable
    def take_arguments(self) -> Arguments:
        plan = self._plan
        arguments, self._arguments = self._arguments, {}
        hidden = arguments[next(iter(plan.arguments))]
        to_local = partial(self._to_local, in_backward=partial(handle_recomputations, None))
        for key, value in arguments.items():
            if key not in plan.arguments and isinstance(value, Tensor) and _needs_sharing(value):
                arguments[key] = Shared.apply(value, self.split.axis)

        def take(full: Tensor, where: TokenDim) -> Tensor:
            """A view serves for a table that all blocks share, such as that of rotary positions."""
            if full is hidden or full.requires_grad or isinstance(full, TokenShard):
                return to_local(full, where)
            return full.narrow(where.dim, self.split.start, self.split.count)

        return map_arguments(arguments, plan.arguments, self.split.length, take)

    def _to_local(self, full: Tensor, where: TokenDim, in_backward: Callable[[], None]) -> Tensor:
        return ToLocal.apply(full, self.split, where, in_backward)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Each peer has other tokens and other heads, so it needs other random numbers for its dropout."""
        generator = generator_of(self.split.axis.device)
        with ExitStack() as afterwards:
            forks = self._block.module.training and not self._plan.shares_randomness
            if forks and fork(generator, Level.CONTEXT, self.split.axis.rank):
                afterwards.callback(end_fork, generator, Level.CONTEXT)
                afterwards.callback(end_fork, generator, Level.REGION)  # after an exception
            for module, dims in self._plan.inside.items():
                if any(dims[1]) and _private_torch.has_backward_hooks(module):
                    raise SetupError(
                        f"A {type(module).__name__} in `{self._name}` has a backward hook, which under context "
                        "parallelism would see only this rank's tokens. Call `register_hook` on its output in a "
                        "forward hook instead."
                    )
                for table, key, is_before in users_hooks(module):
                    afterwards.callback(_put_back, table, key, table[key])
                    table[key] = partial(self._run_hook, table[key], dims[0], None if is_before else dims[1])
            afterwards.enter_context(handled_by(self))
            yield

    @torch.compiler.disable
    def finish(self, output: Any) -> Any:
        dims = self._plan.outputs
        leaves = _private_torch.flatten(output)
        if len(leaves) != len(dims):
            raise SetupError(
                f"Context parallelism cannot split the tokens of `{self._block.name}`, since it returns other values "
                "than in its trial. Return the same ones in every pass, with gradients or without."
            )
        return self._with_all_tokens(output, dims, is_lazy=not self._block.is_last)

    def _with_all_tokens(self, value: Any, dims: Dims, is_lazy: bool = True) -> Any:
        remaining = iter(dims)

        def of(leaf: Any) -> Any:
            where = next(remaining, None)
            if where is None or not isinstance(leaf, Tensor) or leaf.shape[where.dim] % self.split.count:
                return leaf
            return ToFull.apply(leaf, self.split, where, self.begin_backward, is_lazy)

        return _private_torch.map_leaves(of, value)

    def _run_hook(
        self, hook: Callable[..., Any], inputs: Dims, outputs: Dims | None, module: nn.Module, *values: Any
    ) -> Any:
        """Show all tokens to a hook inside the block, such as the one by which transformers collects router logits."""
        if outputs is None:
            shown = self._with_all_tokens(values, inputs)
        else:
            shown = *self._with_all_tokens(values[:-1], inputs), self._with_all_tokens(values[-1], outputs)
        with handled_by(None):
            result = hook(module, *shown)
        for local, full in zip(_private_torch.flatten(values), _private_torch.flatten(shown), strict=True):
            if isinstance(full, TokenShard) and not full.is_inference() and _private_torch.version(full):
                local.copy_(self._to_local(full, full.tokens.where, self.begin_backward))
        shards = [each for each in _private_torch.flatten(shown) if isinstance(each, TokenShard)]
        if result is None and outputs is not None and any(map(_private_torch.has_gradient_hooks, shards)):
            result = shown[-1]  # so that the gradient passes through the tensors that have the hooks
        remaining = iter(inputs if outputs is None else outputs)

        def of(leaf: Any) -> Any:
            where = next(remaining, None)
            return self._to_local(leaf, where, self.begin_backward) if where and isinstance(leaf, Tensor) else leaf

        return _private_torch.map_leaves(of, result)

    def attend(self, attention: Attention) -> Tensor:
        sites = self._plan.is_cross
        if attention.site not in sites:
            if _private_torch.in_backward() and attention.query.shape[-2] != self.split.count:
                return attention.run()  # the recomputation of something before the block
            if any(sites.values()) or attention.key.shape[-2] != self.split.count or not sites:
                raise SetupError(
                    f"Context parallelism cannot split the tokens of `{self._block.name}`, since it calls attention in "
                    "another way than in its trial."
                )
        with self._own_randomness():
            attend = attention.over_other_sequence if sites.get(attention.site) else attention.over_all_tokens
            return attend(self.split)

    def drop_out(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with self._own_randomness():
            return dropout(input, *args, **kwargs)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Where the peers share the block's random numbers, each still needs its own for dropout."""
        generator = generator_of(self.split.axis.device)
        has_forked = self._plan.shares_randomness and fork(generator, Level.DROPOUT, self.split.axis.rank)
        try:
            yield
        finally:
            if has_forked:
                end_fork(generator, Level.DROPOUT)


def _needs_sharing(tensor: Tensor) -> bool:
    is_activation = not isinstance(tensor, nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled()
    return is_activation or isinstance(tensor, TokenShard)


def _put_back(table: dict[int, Any], key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # a hook may remove itself
        table[key] = hook
