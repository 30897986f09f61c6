"""Intercepts a block's calls of attention, and runs them on all tokens and some of the heads.

Three functions are replaced while a block runs or is recomputed: `scaled_dot_product_attention`, the function behind
`nn.MultiheadAttention`, and the lookup in transformers' attention interface. A `TorchFunctionMode` would miss a
recomputation that starts inside the block, and then attend within this rank's tokens only.
"""

from __future__ import annotations

import inspect
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_zero import _private_torch
from lightning_zero.errors import SetupError
from lightning_zero.parallel.context.tokens import HeadsToTokens, ToFull, TokenDim, TokenSplit, TokensToHeads

POSITIONS = ("position_ids", "cache_position")  # flash attention finds packed sequences by these
_PER_HEAD = ("s_aux", "sinks")  # attention sinks, which have no dimension for tokens
_SDPA_OPTIONS = "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
_sdpa = F.scaled_dot_product_attention
dropout = F.dropout
_multi_head = F.multi_head_attention_forward
_MULTI_HEAD_NAMES = list(inspect.signature(_multi_head).parameters)


class Attention(NamedTuple):
    """One intercepted call. Its tensors, and the result of `function`, have the shape (..., heads, tokens, width)."""

    site: Hashable
    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any]  # masks, and all other arguments
    function: Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

    @property
    def heads(self) -> int:
        return self.query.shape[-3] if self.query.ndim > 2 else 1

    def run(self) -> Tensor:
        with handled_by(None):
            return self.function(self.query, self.key, self.value, self.options)

    def for_local_heads(self, split: TokenSplit, take: Callable[[Tensor], Tensor]) -> Attention:
        """Return the call for this rank's heads. `take` gives those of a query, key or value."""
        size = split.axis.size
        own = self.heads // size

        def of_option(name: str, value: Any) -> Any:
            dim = -1 if name in _PER_HEAD else -3
            has_heads = isinstance(value, Tensor) and value.ndim >= -dim and value.shape[dim] == self.heads
            return value.narrow(dim, split.axis.rank * own, own) if has_heads else value

        def of_key(tensor: Tensor) -> Tensor:
            """Grouped keys that are too few for the peers are repeated."""
            copies = size // math.gcd(tensor.shape[-3], size)
            return take(tensor.repeat_interleave(copies, -3) if copies > 1 else tensor)

        options = {name: of_option(name, value) for name, value in self.options.items()}
        return self._replace(query=take(self.query), key=of_key(self.key), value=of_key(self.value), options=options)

    def over_all_tokens(self, split: TokenSplit) -> Tensor:
        """Run self-attention, whose keys are split like its queries."""
        if self.heads % split.axis.size:  # the trial allows that only without a dimension for the heads
            where = TokenDim(self.query.ndim - 2)
            query, key, value = (ToFull.apply(each, split, where, lambda: None, False) for each in self[1:4])
            return self._replace(query=query, key=key, value=value).run().narrow(-2, split.start, split.count)
        call = self.for_local_heads(split, lambda tensor: TokensToHeads.apply(tensor, split))
        for name in POSITIONS:
            if isinstance(positions := call.options.get(name), Tensor) and positions.shape[-1] == split.count:
                call.options[name] = split.gather(positions, TokenDim(positions.ndim - 1))
        return HeadsToTokens.apply(call.run(), split)

    def over_other_sequence(self, split: TokenSplit) -> Tensor:
        """Run cross-attention, whose keys every peer has. Only the masks' rows need to be split."""

        def rows_of(value: Any) -> Any:
            has_rows = isinstance(value, Tensor) and value.ndim > 1 and value.shape[-2] == split.length
            return value.narrow(-2, split.start, split.count) if has_rows else value

        return self._replace(options={name: rows_of(value) for name, value in self.options.items()}).run()


class Handler(Protocol):
    """What takes a block's calls of attention, and those of dropout if its `interception` includes them."""

    @property
    def interception(self) -> Interception: ...

    def attend(self, attention: Attention) -> Tensor: ...

    def drop_out(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...


def namespaces_of(block: nn.Module) -> list[dict[str, Any]]:
    """Return the globals through which the block's code can reach an attention function."""
    names = {cls.__module__ for module in block.modules() for cls in type(module).__mro__}
    found = [vars(F), *(vars(sys.modules[name]) for name in sorted(names) if name in sys.modules)]
    found += [getattr(type(module).forward, "__globals__", {}) for module in block.modules()]
    return list({id(each): each for each in found}.values())


class Interception:
    """The replacements in some namespaces. They are found once, since each call of a block makes and undoes them."""

    def __init__(self, namespaces: list[dict[str, Any]], with_dropout: bool) -> None:
        stop_handling()
        replacements: dict[int, Any] = {id(_sdpa): _scaled_dot_product, id(_multi_head): _multi_head_attention}
        replacements |= {id(dropout): _drop_out} if with_dropout else {}
        self._swaps: list[tuple[dict[str, Any], str, Any, Any]] = []
        interfaces = {}
        for namespace in namespaces:
            for name, value in namespace.items():
                if id(value) in replacements:
                    self._swaps.append((namespace, name, value, replacements[id(value)]))
                elif type(value).__name__ == "AttentionInterface":
                    interfaces[id(value)] = value
        for interface in interfaces.values():
            look_up = partial(type(interface).get_interface, interface)
            self._swaps.append((vars(interface), "get_interface", None, partial(_get_interface, look_up)))

    def install(self) -> None:
        for namespace, name, _, replacement in self._swaps:
            namespace[name] = replacement
        self._had_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # in evaluation it would skip the functions above

    def uninstall(self) -> None:
        for namespace, name, original, _ in self._swaps:
            namespace[name] = original
            if original is None:
                del namespace[name]
        torch.backends.mha.set_fastpath_enabled(self._had_fast_path)


class _Active(NamedTuple):
    """The handler that gets the calls of one thread, perhaps only during a backward pass."""

    handler: Handler
    thread: int
    is_for_backward: bool


_active: _Active | None = None
_masks = threading.local()


def _activate(new: _Active | None) -> _Active | None:
    global _active
    old, _active = _active, new
    if old is not None:
        old.handler.interception.uninstall()
    if new is not None:
        new.handler.interception.install()
    return old


def stop_handling() -> None:
    """A backward pass that has failed leaves its handler behind."""
    _activate(None)


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    previous = _activate(None if handler is None else _Active(handler, threading.get_ident(), False))
    try:
        yield
    finally:
        is_left_over = previous is not None and previous.is_for_backward and not _private_torch.in_backward()
        _activate(None if is_left_over else previous)


def handle_recomputations(handler: Handler | None) -> None:
    """From within a backward pass: give this handler the calls until another is named, or until the pass ends."""
    _activate(None if handler is None else _Active(handler, threading.get_ident(), True))
    if handler is not None:
        _private_torch.call_after_backward(partial(_end_recomputations, handler))


def _end_recomputations(handler: Handler) -> None:
    if _active is not None and _active.handler is handler and _private_torch.running_node() is None:
        _activate(None)


def current_handler() -> Any:
    active = _active
    if active is None or active.thread != threading.get_ident():
        return None
    return active.handler if _private_torch.in_backward() or not active.is_for_backward else None


def _attend(attention: Attention) -> Tensor:
    handler = current_handler()
    return attention.run() if handler is None else handler.attend(attention)


# torch


@torch.compiler.disable
def _scaled_dot_product(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    site, masks = vars(_masks).pop("pending", None) or (_calling_site(), {})
    options = dict(zip(_SDPA_OPTIONS, args, strict=False)) | kwargs | masks
    return _attend(Attention(site, query, key, value, options, _run_sdpa))


@torch.compiler.disable
def _drop_out(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    handler = current_handler()
    return (dropout if handler is None else handler.drop_out)(input, *args, **kwargs)


def _run_sdpa(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    return _sdpa(query, key, value, **options)


def _calling_site() -> Hashable:
    """The line, and the nearest module on the stack, since several modules may share a helper function."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith("torch._dynamo"):
        frame = frame.f_back
    line = frame.f_code.co_filename, frame.f_lineno
    for _ in range(3):
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            return id(owner), line
        frame = frame.f_back or frame
    return None, line


@torch.compiler.disable
def _multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """torch checks the masks against this rank's tokens, so they go round it. The weights are not computed."""
    given = dict(zip(_MULTI_HEAD_NAMES, args, strict=False)) | kwargs
    if current_handler() is None:
        return _multi_head(**given)
    mask = given.get("attn_mask")
    padding = given.get("key_padding_mask")
    is_causal = bool(given.get("is_causal")) and padding is None and not given.get("need_weights", True)
    dtype = given["query"].dtype
    terms = []
    if mask is not None and not is_causal:
        terms.append(_additive(mask.unflatten(0, (-1, given["num_heads"])) if mask.ndim == 3 else mask, dtype))
    if padding is not None:
        terms.append(_additive(padding.view(-1, 1, 1, padding.shape[-1]), dtype))
    merged = sum(terms[1:], terms[0]) if terms else None
    site = id(given["out_proj_weight"]), given["query"] is given["key"]
    _masks.pending = site, {"attn_mask": merged, "is_causal": is_causal}
    try:
        weights = UnavailableAttentionWeights() if given.get("need_weights", True) else None
        given.update(attn_mask=None, key_padding_mask=None, is_causal=False, need_weights=False)
        return _multi_head(**given)[0], weights
    finally:
        _masks.pending = None


class UnavailableAttentionWeights:
    """What `nn.MultiheadAttention` returns in place of its weights. Code that checks for None must not skip them."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise SetupError(
            "Under context parallelism, `nn.MultiheadAttention` has no attention weights, since each rank has only "
            "some heads. Compute them inside `with lightning_zero.gathered(model):`."
        )

    __getitem__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)


# transformers


def _get_interface(look_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return partial(_hugging_face_attention, look_up(*args, **kwargs))


@torch.compiler.disable
def _hugging_face_attention(
    function: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if current_handler() is None:
        return function(module, query, key, value, *args, **kwargs)
    numbered = {f"argument {number}": each for number, each in enumerate(args)}
    sinks = {"sinks": module.sinks} if isinstance(getattr(module, "sinks", None), Tensor) else {}

    def run(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        own = {name: options[name] for name in sinks}
        if hasattr(module, "num_key_value_groups"):
            own["num_key_value_groups"] = query.shape[1] // key.shape[1]
        positional = [options[name] for name in numbered]
        named = {name: options[name] for name in kwargs}
        return function(_WithAttributes(module, own), query, key, value, *positional, **named)[0].transpose(1, 2)

    output = _attend(Attention(id(module), query, key, value, numbered | kwargs | sinks, run))
    return output.transpose(1, 2).contiguous(), None


class _WithAttributes:
    """An attention module as its function must see it, with the attributes that depend on the heads replaced."""

    def __init__(self, module: nn.Module, attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)
