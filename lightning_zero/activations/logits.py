"""The tensor that a language model's head returns in place of its logits.

During the model's forward pass it records what is done to it in a formula (`formula.py`), until `F.cross_entropy` takes
it. So the model's own code shifts the labels, caps the logits and adds other losses, and an operation that a formula
cannot express is seen and refused. After that pass, any use of its values computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import EllipsisType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_zero import _private_torch
from lightning_zero.activations.context import Modes
from lightning_zero.activations.cross_entropy import Options, cross_entropy
from lightning_zero.activations.formula import (
    Chunks,
    Elementwise,
    Formula,
    HeadCall,
    Layout,
    evaluate,
    operands_of,
    projections_of,
    refuse_double_backward,
    with_tokens,
)
from lightning_zero.core.model_parallel import require_all_ranks
from lightning_zero.errors import SetupError


@dataclass
class ModelCall:
    """One forward pass of a language model with labels."""

    name: str
    is_running: bool = True
    head_calls: list[HeadCall] = field(default_factory=list)

    def end(self) -> None:
        self.is_running = False
        for call in self.head_calls:
            call.views = None

    def refuse(self, reason: str) -> NoReturn:
        raise SetupError(
            f"`chunked_loss` cannot reproduce the loss of {self.name}: {reason}. Turn `chunked_loss` off, or call this "
            "model without `labels` and compute the loss from its logits."
        )


def _functions(owners: Sequence[Any], names: str) -> frozenset[Any]:
    return frozenset(getattr(owner, name) for owner in owners for name in names.split() if hasattr(owner, name))


_PROPERTIES = "shape dtype device layout ndim nbytes itemsize requires_grad is_leaf is_cpu is_cuda is_meta is_sparse"
_NEEDS_NO_VALUES = frozenset(getattr(Tensor, name).__get__ for name in f"{_PROPERTIES} is_nested".split()) | _functions(
    [Tensor, torch], "size dim numel element_size is_floating_point is_complex is_contiguous __len__ __hash__"
)
_CONVERSIONS = _functions([Tensor], "to type_as float double half bfloat16")
_RESHAPES = _functions([Tensor, torch], "view reshape flatten squeeze unsqueeze")
_ELEMENTWISE = _functions(
    [Tensor, torch],
    "add sub mul div true_divide neg tanh sigmoid clamp clip "
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__",
) | {F.tanh, F.sigmoid}
_IN_PLACE = {
    function: getattr(torch, name)
    for name in ("add", "sub", "mul", "div", "tanh", "clamp")
    for function in _functions([Tensor], f"{name}_ __i{name.replace('div', 'truediv')}__")
}
_GRADIENT_HOOKS = _functions([Tensor], "register_hook retain_grad")


class LazyLogits(Tensor):
    """Logits that have a shape and a formula, and get values only if something reads them."""

    _formula: Formula
    _call: ModelCall
    _modes: Modes
    _whole: Tensor | None
    _has_aliases: bool
    _expected: frozenset[Any] = frozenset()  # see `expect_wrapper`

    @staticmethod
    def of(formula: Formula, vocabulary: int, dtype: torch.dtype, call: ModelCall) -> LazyLogits:
        hidden = projections_of(formula)[0].hidden
        like = hidden.new_empty(0, dtype=dtype)
        shape = (*hidden.shape[:-1], vocabulary)
        logits = _Logits.apply(Layout.of(formula, vocabulary), shape, like, *operands_of(formula, uses_views=False))
        vars(logits).update(_formula=formula, _call=call, _modes=Modes(like.device), _whole=None, _has_aliases=False)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serve C++ code, which autograd has by now connected to `_Logits`."""
        args, kwargs = _replace_lazy(lambda each: each._computed(func).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def expect_wrapper(self) -> LazyLogits:
        """Stay lazy through Fabric's wrapper, which casts each output once and then hooks its gradient."""
        self._expected = frozenset([Tensor.to, Tensor.register_hook])
        return self

    def _pass_wrapper(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._expected = frozenset()
        if function is Tensor.register_hook:  # Fabric checks how backward was called, and does so for the loss too
            return None
        if (result := _converted(function, args, kwargs)) is None:
            return _run(function, args, kwargs)
        vars(result).update(_modes=self._modes, _expected=frozenset([Tensor.register_hook] * self.requires_grad))
        return result

    def _computed(self, function: Any) -> Tensor:
        if self._call.is_running:
            name = getattr(function, "__name__", function)
            self._call.refuse(
                f"its forward pass, or a hook in it, applies `{name}` to the logits in a way that needs all"
            )
        if self._whole is None:
            projections = projections_of(self._formula)
            if any(each.call.is_stale() for each in projections):
                raise RuntimeError(
                    "With `chunked_loss`, logits are computed when they are first used, and the head's weights or its "
                    "input have changed since the forward pass. Use them, or take `logits.detach()`, before the "
                    "optimizer's step."
                )
            if (split := projections[0].call.head.split) is not None:
                require_all_ranks(split, "Using logits under `chunked_loss`")
            with self._modes.restored():
                values = {each: each.call.head.logits(each.hidden) for each in projections}
                self._whole = evaluate(self._formula, values)
        return self._whole

    def _derived(self, formula: Formula, dtype: torch.dtype) -> LazyLogits:
        return LazyLogits.of(formula, self.shape[-1], dtype, self._call)

    def _probe(self) -> Tensor:
        """Return a tensor without elements, on which an operation shows the dtype of its result."""
        return torch.empty(0, self.shape[-1], dtype=self.dtype, device=self.device)


class _Logits(torch.autograd.Function):
    """Connects lazy logits to the graph, for the uses that bypass their class, such as another autograd function."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, shape: tuple[int, ...], like: Tensor, *operands: Any) -> Tensor:
        ctx.layout = layout
        ctx.hidden = [each.detach() for each in operands[::3]]  # not saved, since this node hardly ever runs
        return _private_torch.make_wrapper(LazyLogits, shape, torch.empty(shape, device="meta").stride(), like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refuse_double_backward()
        layout = ctx.layout
        pairs = zip(projections_of(layout.formula), ctx.hidden, strict=True)
        operands = [each for projection, hidden in pairs for each in (hidden, *projection.call.parameters)]
        chunks = Chunks(layout, operands, ctx.needs_input_grad[3:])
        gradient = gradient.reshape(-1, layout.vocabulary)[:, layout.columns]
        for rows in chunks.rows():
            chunks.run(rows, partial(lambda rows, _: gradient[rows], rows))
        return None, None, None, *chunks.gradients()


def _replace_lazy(function: Callable[[LazyLogits], Any], value: Any) -> Any:
    return _private_torch.map_tensors(lambda each: function(each) if isinstance(each, LazyLogits) else each, value)


@torch.compiler.disable
def _run(function: Any, args: Any, kwargs: Any) -> Any:
    if function in _NEEDS_NO_VALUES:
        with _private_torch.without_torch_function():
            return function(*args, **kwargs)
    if args and isinstance(args[0], LazyLogits) and function in args[0]._expected:
        return args[0]._pass_wrapper(function, args, kwargs)
    if function in _GRADIENT_HOOKS:
        raise RuntimeError(
            "With `chunked_loss`, the gradient of a model's own loss does not pass through its logits. Call the model "
            "without `labels` and compute the loss from its logits, or turn `chunked_loss` off."
        )
    lazy = [each for each in _private_torch.flatten((args, kwargs)) if isinstance(each, LazyLogits)]
    is_recorded = bool(lazy) and all(each._call.is_running for each in lazy)
    if is_recorded and (result := _record(function, lazy, args, kwargs)) is not None:
        return result
    args, kwargs = _replace_lazy(lambda each: each._computed(function), (args, kwargs))
    return function(*args, **kwargs)


def _record(function: Any, lazy: list[LazyLogits], args: Any, kwargs: Any) -> Tensor | None:
    """Return the result without computing the logits, or None if that is impossible."""
    logits = lazy[0]
    if function is F.cross_entropy:
        return _cross_entropy(*args, **kwargs)
    if function is Tensor.contiguous:
        return logits
    if function is Tensor.clone:
        return logits._derived(logits._formula, logits.dtype)
    if function in _CONVERSIONS:
        return _converted(function, args, kwargs)
    if function in _ELEMENTWISE:
        return _elementwise(function, lazy, args, kwargs)
    if function in _IN_PLACE and args[0] is logits and not logits._has_aliases:
        result = _elementwise(_IN_PLACE[function], lazy, args, kwargs)
        if result is not None and result.dtype != logits.dtype:
            result = _converted(Tensor.to, (result, logits.dtype), {})
        logits._formula = logits._formula if result is None else result._formula
        return result
    if function in _RESHAPES and len(lazy) == 1 and args and args[0] is logits:
        shape = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args[1:], **kwargs).shape
        if shape[-1:] == logits.shape[-1:]:
            return _view(logits, lambda hidden: hidden.reshape(*shape[:-1], hidden.shape[-1]))
    if function is Tensor.__getitem__ and len(lazy) == 1 and args[0] is logits and _keeps_columns(args[1], logits.ndim):
        return _view(logits, lambda hidden: hidden[args[1]])
    return None


def _view(logits: LazyLogits, select: Callable[[Tensor], Tensor]) -> LazyLogits:
    view = logits._derived(with_tokens(logits._formula, select), logits.dtype)
    logits._has_aliases = view._has_aliases = True
    return view


def _keeps_columns(index: Any, ndim: int) -> bool:
    """Whether an index selects only among the tokens."""
    items = index if isinstance(index, tuple) else (index,)
    if not items or not all(isinstance(item, int | slice | Tensor | EllipsisType) for item in items):
        return False
    used = sum(item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items)
    reaches_columns = used >= ndim or any(item is Ellipsis for item in items)
    return not reaches_columns or (isinstance(items[-1], slice) and items[-1] == slice(None))


def _converted(function: Any, args: Any, kwargs: Any) -> Any:
    probes, named_probes = _replace_lazy(LazyLogits._probe, (args, kwargs))
    result = function(*probes, **named_probes)
    if not isinstance(logits := args[0], LazyLogits):
        return result  # another tensor takes the logits' dtype
    if result.device != logits.device or not result.is_floating_point():
        return None
    if result is probes[0]:
        return logits
    return logits._derived(Elementwise(Tensor.to, (logits._formula, result.dtype)), result.dtype)


def _elementwise(function: Any, lazy: list[LazyLogits], args: Any, kwargs: Any) -> LazyLogits | None:
    logits = lazy[0]
    splits = [projection.call.head.split for each in lazy for projection in projections_of(each._formula)]
    cuts = {None if split is None else (split.ranges_by_rank, split.axis) for split in splits}
    constants = [each for each in args if isinstance(each, Tensor) and not isinstance(each, LazyLogits)]
    if (
        any(isinstance(each, Tensor) for each in kwargs.values())
        or len(cuts) > 1
        or any(each.shape != logits.shape for each in lazy)
        or not all(_is_same_for_all_tokens(each, logits) for each in constants)
    ):
        return None
    function = partial(function, **kwargs)
    args = [each.flatten() if any(each is constant for constant in constants) and each.ndim else each for each in args]
    dtype = function(*_replace_lazy(LazyLogits._probe, args)).dtype
    return logits._derived(Elementwise(function, tuple(_replace_lazy(lambda each: each._formula, args))), dtype)


def _is_same_for_all_tokens(constant: Tensor, logits: Tensor) -> bool:
    is_row = constant.ndim <= logits.ndim and all(size == 1 for size in constant.shape[:-1])
    return is_row and not constant.requires_grad


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    is_plain = weight is None and size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    if not (is_plain and isinstance(input, LazyLogits) and input.ndim == 2 and target.ndim == 1):
        return None
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"Expected labels of the type Long, but found {target.dtype}.")
    if len(target) != len(input):
        raise ValueError(f"Expected input batch_size ({len(input)}) to match target batch_size ({len(target)}).")
    options = Options(ignore_index, reduction, label_smoothing)
    loss = cross_entropy(input._formula, input.shape[1], target.long(), options)
    return loss if torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)
