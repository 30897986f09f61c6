"""Keeps an autograd function from holding full weights as attributes of its `ctx`, which saved-tensor hooks miss.

bitsandbytes' 4-bit matmul does that. After the layer's forward pass each such view is replaced with a reference, and it
is put back for as long as the function's backward runs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lightning_zero.core.params.manager import ParamManager

_MOST_NODES_AFTER = 4  # casts and reshapes may come between the function and the layer's output


class _Reference(NamedTuple):
    """Stands for a view of a sharded parameter."""

    parameter: Tensor
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


def release_weights_on_ctx(manager: ParamManager, output: object) -> None:
    """Call it with a layer's output, while the layer's unit is still unsharded."""
    node: Any = output.grad_fn if isinstance(output, Tensor) else None
    for _ in range(_MOST_NODES_AFTER):
        if node is None or isinstance(node, BackwardCFunction) or not node.next_functions:
            break
        node = node.next_functions[0][0]
    if not isinstance(node, BackwardCFunction):
        return
    attributes = vars(node)  # the hooks must not hold the node, since the collector cannot see that cycle
    released = {
        name: _map(value, lambda each: _to_reference(manager, each))
        for name, value in attributes.items()
        if any(_is_view(manager, each) for each in _items(value))
    }

    def restore(*_: object) -> None:
        attributes.update({name: _map(value, lambda each: _to_view(manager, each)) for name, value in released.items()})

    if released:
        attributes.update(released)
        node.register_prehook(restore)
        node.register_hook(lambda *_: attributes.update(released))


def _items(value: Any) -> Any:
    return value if type(value) in (tuple, list) else (value,)


def _map(value: Any, function: Any) -> Any:
    return type(value)(map(function, value)) if type(value) in (tuple, list) else function(value)


def _is_view(manager: ParamManager, value: object) -> bool:
    return type(value) is Tensor and manager.locate(value) is not None


def _to_reference(manager: ParamManager, value: Any) -> Any:
    if type(value) is not Tensor or (found := manager.locate(value)) is None:
        return value
    return _Reference(found[0].parameter, tuple(value.shape), value.stride(), found[1])


def _to_view(manager: ParamManager, value: Any) -> Any:
    if type(value) is not _Reference:
        return value
    full = manager.full(value.parameter)
    return full.as_strided(value.shape, value.stride, full.storage_offset() + value.offset)
