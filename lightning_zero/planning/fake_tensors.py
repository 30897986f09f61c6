"""Runs a model's own code on fake tensors, even where that code looks at values.

torch's `FakeTensorMode` makes every tensor fake, so a router or a test of a mask fails under it, or takes another path
than in training. Here only the parameters start out fake. Indices, masks and other small tensors stay real, and an
operator that turns fake values into those runs on random ones. So a router spreads its tokens about evenly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_zero._private_torch import (
    DispatchMode,
    flatten,
    map_leaves,
    map_tensors,
    named_arguments,
    storage_id_of,
    without_dispatch_modes,
)
from lightning_zero.errors import SetupError
from lightning_zero.planning import _private_torch
from lightning_zero.planning._private_torch import FakeTensor

aten = torch.ops.aten

_MOST_REAL_FLOATS = 2**18
_MOST_REAL_INTEGERS = 2**24
_RECURRENT_KERNELS = "aten::mkldnn_rnn_layer", "aten::_cudnn_rnn"
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class FakeExecution(DispatchMode):
    """A dispatch mode under which no large tensor has memory, no older tensor changes, and no collective is sent.

    Args:
        observe: Gets each operator with its arguments and its result.

    Attributes:
        survivors: The fake results that something still refers to.
    """

    def __init__(self, observe: Callable[[Any, Any, Any, Any], None] = lambda *_: None) -> None:
        super().__init__()
        self.observe = observe
        self.survivors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._fake_mode = _private_torch.new_fake_mode()
        self._generator = torch.Generator().manual_seed(0)
        self._own_storages: set[int] = set()  # of the real tensors that were made under this mode

    def fake_like(self, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self._fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)

    def retire(self) -> None:
        """Make a fake tensor that outlives the trial raise. It would turn all that it meets into fake tensors."""
        _private_torch.replace_dispatch(self._fake_mode, _refuse_leftover)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if any(each not in (Tensor, FakeTensor) for each in types):
            return NotImplemented
        result = self._run(func, args, kwargs)
        self.survivors.update((id(each), each) for each in tensors_in(result) if is_fake(each))
        self.observe(func, args, kwargs, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace == "c10d":
            return self._echo(func, args, kwargs)
        inputs = tensors_in((args, kwargs))
        are_real = not any(map(is_fake, inputs))
        if func.namespace == "profiler" or (are_real and func.is_view):
            result = func(*args, **kwargs)
            return self._own(result) if func is aten.lift_fresh.default else result
        written = _private_torch.written_tensors(func, args, kwargs)
        if not all(map(is_fake, written)):
            return self._write_to_real(func, args, kwargs, written, are_real)
        if func is aten.equal.default and not are_real:
            return True
        if func is aten.index.Tensor:
            args = args[0], [each for index in args[1] for each in self._as_indices(index)]
        try:
            result = self._on_fakes(func, args, kwargs)
        except Exception:  # its result depends on values, or it has no meta kernel
            if written:
                return _private_torch.results_of_write(func, written)
            return map_tensors(self._fake_if_large, self._on_values(func, args, kwargs))
        if func.name() in _RECURRENT_KERNELS:
            return self._with_workspace(func, args, kwargs, result)
        if written or func.is_view or "c10d" in func.namespace:
            return result
        outputs = tensors_in(result)
        if are_real:
            return self._on_values(func, args, kwargs) if all(map(_is_small, outputs)) else result
        if func in (aten.all.default, aten.any.default) and inputs[0].numel() > _MOST_REAL_INTEGERS:
            return self._own(torch.full((), func is aten.all.default, device=outputs[0].device))  # as for `isfinite`
        has_indices = any(_is_discrete(each) and _is_small(each) and each.numel() for each in outputs)
        is_cheap = all(each.numel() <= _MOST_REAL_INTEGERS for each in inputs)
        if has_indices and is_cheap and torch.Tag.nondeterministic_seeded not in func.tags:
            real = iter(flatten(self._on_values(func, args, kwargs)))
            return map_leaves(lambda fake: _real_if_discrete(fake, next(real)), result)
        return result

    def _on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self._fake_mode:
            if func.name() == "aten::_grouped_mm" and args[0].dtype != torch.bfloat16:  # all that its meta kernel takes
                operands = (torch.empty_like(each, dtype=torch.bfloat16) for each in args[:2])
                return torch.empty_like(func(*operands, *args[2:], **kwargs), dtype=args[0].dtype)
            return func(*args, **kwargs)

    def _with_workspace(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """A recurrent kernel keeps its gates for the backward pass in its fourth result, which is empty on fakes."""
        output = result[0].nbytes
        if "cudnn" in func.name():  # four gates and two states for each layer
            nbytes = 6 * output * named_arguments(func, args, kwargs)["num_layers"]
        else:  # as measured
            nbytes = 9 * output + 6 * max(args[0].nbytes, output)
        with self._fake_mode:
            workspace = result[3].new_empty(nbytes)
        return *result[:3], workspace, *result[4:]

    def _on_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors(self.with_values, (args, kwargs))
        return self._own(func(*args, **kwargs))

    def with_values(self, tensor: Tensor) -> Tensor:
        """Zero is a valid index, and a number between 0 and 1 a valid probability."""
        if not is_fake(tensor):
            return tensor
        if _is_discrete(tensor):
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        values = torch.rand(tensor.shape, generator=self._generator, device="cpu")
        return values.to(tensor.device, tensor.dtype)

    def _write_to_real(self, func: Any, args: Any, kwargs: Any, written: list[Tensor], are_real: bool) -> Any:
        are_own = all(not is_fake(each) and storage_id_of(each) in self._own_storages for each in written)
        if are_own and (are_real or all(map(_is_discrete, written))):
            return self._on_values(func, args, kwargs)
        return _private_torch.results_of_write(func, written)

    def _as_indices(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """With indices in place of a mask, the size of the result is known without the indexed tensor's values."""
        is_mask = index is not None and index.dtype == torch.bool and index.ndim > 0
        return self.with_values(index).nonzero().unbind(1) if index is not None and is_mask else (index,)

    def _echo(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Answer a collective as if all ranks had sent what this one does."""
        arguments = named_arguments(func, args, kwargs)
        outputs, inputs = (
            tensors_in([value for name, value in arguments.items() if name.startswith(prefix)])
            for prefix in ("output", "input")
        )
        if inputs and inputs[0].numel() and not is_fake(inputs[0]):
            sent = inputs[0].flatten()
            for output in outputs:
                if not is_fake(output):
                    repeated = sent.repeat(output.numel() // len(sent) + 1)
                    output.copy_(repeated[: output.numel()].view(output.shape))
        return _private_torch.results_of_collective(func, args[0])

    def _fake_if_large(self, tensor: Tensor) -> Tensor:
        return tensor if _is_small(tensor) else self.fake_like(tensor, tensor.dtype, tensor.device)

    def _own(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            with suppress(NotImplementedError):  # a sparse tensor has no storage
                self._own_storages.add(storage_id_of(tensor))
        return result


class ValuesOnRequest(TorchFunctionMode):
    """Gives random values to code that takes a fake tensor out of torch, as a metric from scikit-learn does."""

    def __init__(self, execution: FakeExecution) -> None:
        super().__init__()
        self._execution = execution

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and is_fake(args[0]) != is_fake(args[1]):  # torch would mix up the two kinds
            return None
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            with without_dispatch_modes():
                return func(self._execution.with_values(args[0]), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})


def _refuse_leftover(*_: object, **__: object) -> NoReturn:
    raise SetupError(
        'This tensor has no values: "zero_auto" traced a step on fake tensors, and a cache that it cannot roll back '
        "has kept one. Pass the strategy that its log names, in place of it."
    )


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, Tensor)]


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_REAL_INTEGERS if _is_discrete(tensor) else _MOST_REAL_FLOATS)


def _real_if_discrete(fake: Any, real: Any) -> Any:
    return real if isinstance(fake, Tensor) and _is_discrete(fake) else fake
