"""The module inside Fabric's own wrapper, where "ddp" has a `DistributedDataParallel`.

Fabric tells a strategy little of the loop, so this is where a backward pass is known to belong to training: as under
DDP, by the forward pass that came before it.
"""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.activations.logits import LazyLogits
from lightning_zero.api import is_in_gathered
from lightning_zero.comm.mesh import Topology
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.core.engine import Engine
from lightning_zero.errors import RanksAbsentError
from lightning_zero.runtime import Runtime, topology_of
from lightning_zero.strategies.fabric.copies import Replica

_BROADCASTS = "it broadcasts the model's buffers as under DDP"
_WAY_OUT = "Run it on every rank, or call `model.module` on one."


class ModelsView(Protocol):
    """A Fabric's `Models`, as a wrapper sees them."""

    batches_differ: bool

    def begin_forward(self, wrapper: ShardedModule) -> None: ...

    def wait_for_all(self, what: str, reason: str, way_out: str) -> None: ...


class ShardedModule(nn.Module):
    """Has DDP's `module` and `no_sync`. Once its model has been set up again, it only passes calls on.

    Attributes:
        runtime: None from then on, and in a copy, which has a `Replica` instead.
    """

    def __init__(self, module: nn.Module, runtime: Runtime, models: ModelsView) -> None:
        super().__init__()
        assert runtime.engine is not None
        self.module = module
        self.runtime: Runtime | None = runtime
        self.bucket_bytes_cap = max(runtime.engine.plan.bucket_bytes, 2**20)  # the least that the compiler accepts
        self.passes = _Passes(runtime.engine, models.batches_differ)
        self._models: ModelsView | None = models  # a pickle leaves it out
        self._replica: Replica | None = None
        weakref.finalize(self, runtime.remove_patches).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        if self._replica is None:
            is_split = topology_of(self.module) != Topology()
            replica = Replica(is_split, self.passes.engine.has_buffers, self.passes.are_buffers_due)
        else:
            replica = self._replica.for_copy()
        return super().__getstate__() | {"runtime": None, "passes": None, "_replica": replica}

    def no_sync(self) -> AbstractContextManager[None]:
        if self._replica is not None:
            return self._replica.no_sync()
        return nullcontext() if self.runtime is None else self.passes.engine.no_sync()

    @torch.compiler.disable(recursive=False)  # Fabric compiles this wrapper, and only the module is worth tracing
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        contexts, module, args, kwargs = self._enter(args, kwargs)
        try:
            output = module(*args, **kwargs)
        except RanksAbsentError as error:
            error.add_note("Of several models, a rank that waits for others serves only the one that it used last.")
            raise
        finally:
            _close(contexts)
        return self._leave(output)

    @torch.compiler.disable
    def _enter(self, args: Any, kwargs: Any) -> tuple[ExitStack, nn.Module, Any, Any]:
        module = self.module
        device = self.passes.engine.comm.device if self._replica is None else _device_of(module)
        args, kwargs = _on_device((args, kwargs), device)
        with ExitStack() as contexts:
            if self._replica is not None:
                module = contexts.enter_context(self._replica.forward_pass(module, self._wait_for_all))
            elif self.runtime is not None and self._models is not None:
                if not is_in_gathered.get():
                    self._models.begin_forward(self)
                    contexts.enter_context(self.runtime.forward_pass(module, (args, kwargs)))
                self.passes.begin_forward(evaluates=not (module.training or torch.is_grad_enabled()))
                contexts.enter_context(_private_torch.split_compiled_graphs(self))
            return contexts.pop_all(), module, args, kwargs

    def _wait_for_all(self) -> None:
        if self._models is not None:
            self._models.wait_for_all("This forward pass", _BROADCASTS, _WAY_OUT)

    @torch.compiler.disable
    def _leave(self, output: Any) -> Any:
        if self.runtime is not None and self.runtime.settings.chunked_loss:
            apply_to_collection(output, LazyLogits, LazyLogits.expect_wrapper)
        return output


@torch.compiler.disable
def _close(contexts: ExitStack) -> None:
    contexts.close()


def _device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def _on_device(inputs: Any, device: torch.device) -> Any:
    """DDP moves its inputs to its GPU, and programs rely on that."""
    leaves = () if device.type == "cpu" else _private_torch.flatten(inputs)
    if any(isinstance(leaf, Tensor) and leaf.device != device for leaf in leaves):
        return _private_torch.map_tensors(lambda tensor: tensor.to(device), inputs)
    return inputs


class _Passes:
    """Decides, as DDP does, which backward passes are reduced, and before which forward passes buffers are sent.

    DDP reduces one backward pass after a forward pass. Any further one stays on its rank, and the step checks it.

    Args:
        batches_differ: If not, DDP would have a single rank, and reducing every backward pass gives its result.
    """

    def __init__(self, engine: Engine, batches_differ: bool) -> None:
        self.engine = engine
        self._is_reduction_due = False  # a forward pass outside `no_sync` has had no backward pass yet
        self.are_buffers_due = True
        self._sync_point = engine.comm.new_sync_point()
        this = weakref.ref(self)  # a cycle would keep a dropped model's memory until the next garbage collection

        def end_reduction() -> None:
            if (passes := this()) is not None:
                passes._is_reduction_due = False
                passes.engine.listening = not batches_differ

        engine.after_reduction = end_reduction
        engine.listening = False

    def begin_forward(self, evaluates: bool) -> None:
        engine = self.engine
        trains = torch.is_grad_enabled()
        if engine.has_buffers and not is_in_gathered.get():
            if self.are_buffers_due:
                self._broadcast_buffers(evaluates)
            self.are_buffers_due = trains and engine.syncing
        if trains:
            self._is_reduction_due |= engine.syncing
            engine.forward_syncs = self._is_reduction_due
            engine.listening = True

    def end_step(self) -> None:
        """From here to the next forward pass, gradients stay on their rank, as for a saliency map on rank 0."""
        self.engine.listening = self._is_reduction_due

    def _broadcast_buffers(self, evaluates: bool) -> None:
        comm = self.engine.comm
        if self.engine.parameters.is_sharded:
            try:
                self.engine.parameters.barrier("the broadcast of buffers")
            except RuntimeError as error:
                error.add_note(_explain("some are elsewhere"))
                raise
        elif comm.size > 1:
            # A rank that evaluates alone would hang in the broadcast. It waits here instead, where it can give up.
            self._sync_point.enter(comm.group)
            arrival = AllReduceMax([0], comm.device, comm.group)
            if evaluates:
                self._sync_point.wait_for(arrival.work, comm.group, comm.device, "A forward pass", None, _explain)
            arrival.discard()
        self.engine.broadcast_buffers()


def _explain(absence: str) -> str:
    return f"This forward pass needs every rank, since {_BROADCASTS}, but {absence}. {_WAY_OUT}"
