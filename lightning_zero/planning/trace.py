"""Records when a training step allocates and frees its tensors, without running it for real."""

from __future__ import annotations

import gc
import io
import math
import warnings
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_zero import _private_torch
from lightning_zero.activations.offload import LEAST_BYTES
from lightning_zero.activations.options import ActivationOptions
from lightning_zero.core.deferred import is_deferred
from lightning_zero.core.params.wrap_policy import find_blocks
from lightning_zero.core.settings import Settings
from lightning_zero.planning._private_torch import (
    FakeTensor,
    with_harmless_addresses,
    without_fake_tensors_log,
    without_parameters,
)
from lightning_zero.planning.fake_tensors import FakeExecution, ValuesOnRequest, aten, tensors_in
from lightning_zero.planning.rollback import CACHED_FUNCTION, Rollback


class Origin(Enum):
    BLOCK = auto()  # inside one of the model's repeated blocks, in either pass
    WEIGHT_CAST = auto()  # autocast's copy of a parameter
    OTHER = auto()


@dataclass
class Allocation:
    """One storage on the device. It exists from the moment `start` up to, but not including, `stop`."""

    nbytes: int
    origin: Origin
    start: int
    stop: int | None = None  # None if it outlives the step


@dataclass
class Trace:
    """One step of an unsharded model.

    Attributes:
        allocations: All tensors but the model's own, and each gradient only until it has reached its parameter.
        arrivals: By the name of a parameter, the last moment at which it got a gradient.
        backward_start: The first moment of a backward pass.
        sent_bytes: What the model's own collectives send, as tensor and expert parallelism do.
        attention_bytes: The queries, keys, values and outputs of all calls of attention, and their gradients.
        offloaded_bytes: The activations that `offload_activations` has moved to the host.
    """

    allocations: list[Allocation] = field(default_factory=list)
    arrivals: dict[str, int] = field(default_factory=dict)
    length: int = 0
    backward_start: int = 0
    sent_bytes: int = 0
    attention_bytes: int = 0
    offloaded_bytes: int = 0


@contextmanager
def faked(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *others: object,
    shallow: tuple[object, ...] = (),
) -> Iterator[FakeExecution]:
    """A context in which the model is on `device` with fake parameters, and which leaves no trace.

    Args:
        dtype: What the precision casts the model to, if anything.
        others: More objects to roll back.
        shallow: As for `Rollback`.
    """
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise NotImplementedError("a TorchScript module keeps its tensors where they cannot be rolled back")
    execution = FakeExecution()
    with ExitStack() as contexts:
        contexts.enter_context(warnings.catch_warnings(action="ignore"))
        contexts.enter_context(redirect_stdout(io.StringIO()))
        contexts.enter_context(without_fake_tensors_log())
        contexts.enter_context(torch.compiler.set_stance("force_eager"))
        contexts.callback(execution.retire)
        contexts.callback(_clear_caches_of_fakes, execution)
        rollback = contexts.enter_context(Rollback(device, *model.modules(), *others, shallow=shallow))
        fakes = {}
        # A deferred tensor would compute its values at its first use, and keep them.
        without_values = [each for each in (*model.buffers(), *rollback.tensors) if each.is_meta or is_deferred(each)]
        for tensor in {id(each): each for each in (*model.parameters(), *without_values)}.values():
            fake = execution.fake_like(tensor, dtype if dtype and tensor.is_floating_point() else tensor.dtype, device)
            fakes[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
            vars(fakes[id(tensor)]).update(vars(tensor))  # such as its placement, or the scales of its codes
            contexts.callback(setattr, tensor, "grad", tensor.grad)  # a tuple or a closure may still lead to it
        contexts.enter_context(with_harmless_addresses())
        contexts.enter_context(execution)
        # Writes to older tensors are dropped, but a step may divide by a counter that it has just increased.
        counters = {id(each): each.clone() for each in model.buffers() if each.ndim == 0 and not each.is_meta}
        rollback.replace(counters | fakes)
        with without_parameters(model):
            model.to(device=device, dtype=dtype)
        contexts.enter_context(ValuesOnRequest(execution))
        yield execution


def _clear_caches_of_fakes(execution: FakeExecution) -> None:
    """Models keep masks and position embeddings in an `lru_cache`, often one in a library."""
    if not execution.survivors:
        return
    for function in [each for each in gc.get_objects() if type(each) is CACHED_FUNCTION]:
        held = gc.get_referents(function)
        for _ in range(2):  # its table, and a tuple of results
            held += gc.get_referents(*(each for each in held if type(each) in (dict, tuple)))
        if FakeTensor in map(type, held):
            function.cache_clear()


def trace_step(
    execution: FakeExecution,
    model: nn.Module,
    settings: Settings,
    device: torch.device,
    batch: Any,
    step: Callable[[], object],
) -> Trace:
    """Run `step`, a forward and a backward pass on `batch`, with the settings' options for activations."""
    recorder = _Recorder(model, device)
    activations = ActivationOptions(model, replace(settings, offload_activations=False), device)
    with ExitStack() as contexts:
        contexts.enter_context(recorder.recording(execution))
        contexts.callback(activations.remove)
        activations.apply()
        if settings.offload_activations:
            contexts.enter_context(saved_tensors_hooks(recorder.offload, recorder.fetch))
        recorder.add(batch, Origin.OTHER)
        step()
    if not recorder.trace.arrivals:
        raise RuntimeError("no parameter got a gradient")
    return recorder.trace


def first_line(error: Exception) -> str:
    """Describe why the user's code could not be traced."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class _Recorder:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.trace = Trace()
        self._model = model
        self._device = device
        self._weights = {_private_torch.storage_id_of(each) for each in model.parameters()}
        self._live: dict[int, Allocation | None] = {}  # by storage; None for one that is not counted
        self._offloaded: set[int] = set()  # the ids of allocations
        self._block_bounds: list[int] = []  # the numbers of the autograd nodes at which blocks begin and end, in turns
        self._depth = 0
        self._summand: Allocation | None = None

    @contextmanager
    def recording(self, execution: FakeExecution) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, parameter in self._model.named_parameters():
                if parameter.requires_grad:
                    hook = partial(self._on_gradient, name)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            for block in find_blocks(self._model):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._cross_bound, 1)))
                hooks.enter_context(block.register_forward_hook(partial(self._cross_bound, -1), always_call=True))
            hooks.callback(setattr, execution, "observe", execution.observe)
            execution.observe = self._on_operator
            yield
        self._live = {}

    def _on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        trace = self.trace
        self._merge_sum()
        in_backward = _private_torch.in_backward()
        if in_backward and not trace.backward_start:
            trace.backward_start = trace.length
        inputs = tensors_in((args, kwargs))
        known = set(map(_storage_id, inputs))
        is_cast = func is aten._to_copy.default and known <= self._weights
        new = [each for each in tensors_in(result) if _storage_id(each) not in known]
        self.add(new, Origin.WEIGHT_CAST if is_cast else Origin.BLOCK if self._in_block() else Origin.OTHER)
        if func.namespace == "c10d":
            trace.sent_bytes += _sent_bytes(func, _private_torch.named_arguments(func, args, kwargs))
        elif "scaled_dot_product" in func.name() and new:
            trace.attention_bytes += sum(each.nbytes for each in (*inputs[: 1 if in_backward else 3], *new[:3]))
        elif in_backward and func is aten.add.Tensor and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
            is_view = _private_torch.base_of(inputs[0]) is not inputs[0]
            self._summand = None if is_view else self._live.get(_storage_id(inputs[0]))
        trace.length += 1

    def _merge_sum(self) -> None:
        """Autograd adds two gradients in place if it can, but never under a dispatch mode such as ours."""
        if self._summand is not None and self._summand.stop == self.trace.length:
            self._summand.stop -= 1
        self._summand = None

    def add(self, tensors: Any, origin: Origin) -> None:
        for tensor in tensors_in(tensors):
            key = _storage_id(tensor)
            if key and key not in self._live and tensor.device.type == self._device.type:
                storage = tensor.untyped_storage()
                # A batch may be a view of its whole data set, which stays on the host.
                nbytes = storage.nbytes() if self.trace.length else tensor.nbytes
                self._live[key] = allocation = Allocation(nbytes, origin, self.trace.length)
                self.trace.allocations.append(allocation)
                weakref.finalize(storage, self._free, key).atexit = False

    def _free(self, key: int) -> None:
        if (allocation := self._live.pop(key, None)) is not None:
            allocation.stop = self.trace.length

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        self._merge_sum()
        self.trace.arrivals[name] = self.trace.length
        if parameter.grad is not None and (key := _storage_id(parameter.grad)) in self._live:
            self._free(key)
            self._live[key] = None

    def _cross_bound(self, step: int, *_: object) -> None:
        self._depth += step
        if self._depth == max(step, 0) and not _private_torch.in_backward():
            self._block_bounds.append(_private_torch.node_number())

    def _in_block(self) -> bool:
        if (node := _private_torch.running_node()) is None:
            return self._depth > 0
        return bisect_right(self._block_bounds, _private_torch.node_number(node)) % 2 == 1

    def offload(self, tensor: Tensor) -> Any:
        """A pack hook that keeps what `offload_activations` would keep on the device, and else only the form."""
        allocation = self._live.get(_storage_id(tensor))
        if allocation is None or allocation.origin is Origin.WEIGHT_CAST or tensor.nbytes < LEAST_BYTES:
            return tensor.detach()
        if not tensor.is_floating_point():  # the backward pass may read its values
            return tensor.detach()
        if id(allocation) not in self._offloaded:
            self._offloaded.add(id(allocation))
            self.trace.offloaded_bytes += allocation.nbytes
        return partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    def fetch(self, packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed()


class GpuKernels(TorchFunctionMode):
    """Makes a step on the CPU save for its backward pass what a GPU's kernels would.

    The CPU keeps dropout's mask as floats, and under dropout it keeps attention's matrices. Autocast on a GPU computes
    softmax and norms in float32.
    """

    _IN_FLOAT32 = frozenset(
        [F.softmax, F.log_softmax, F.layer_norm, F.group_norm, torch.softmax, Tensor.softmax, Tensor.log_softmax]
    )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            given = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)) | kwargs
            return func(*args[:3], **given | {"dropout_p": 0.0})
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func in self._IN_FLOAT32 and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            return func(args[0].float(), *args[1:], **kwargs)
        return func(*args, **kwargs)


def _storage_id(tensor: Tensor) -> int:
    return _private_torch.storage_id_of(tensor) if tensor.layout is torch.strided else 0


def _sent_bytes(func: Any, arguments: dict[str, Any]) -> int:
    """A rank sends all but one share of the larger buffer, and in an all-reduce twice that."""
    size = dist.ProcessGroup.unbox(arguments["process_group"]).size()
    nbytes = max((sum(each.nbytes for each in tensors_in(value)) for value in arguments.values()), default=0)
    return math.ceil(nbytes * (size - 1) / size) * (2 if "allreduce" in func.name() else 1)
