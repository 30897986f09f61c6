"""One rank's model under an algorithm: when its buckets are sent, and when the replicas are made equal again.

An algorithm sees each bucket's gradients or weights as one flat tensor. The classes before `Replica` provide it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero import _private_torch
from lightning_zero.algorithms.base import Algorithm, Payload
from lightning_zero.algorithms.peers import Network
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.streams import Handle
from lightning_zero.comm.sync.consensus import AllReduceMax, on_any_rank, same_everywhere
from lightning_zero.core.engine import Engine
from lightning_zero.core.footprint import state_tensors_of
from lightning_zero.core.grads.buckets import FullGradBucket, GradBucket
from lightning_zero.core.placement import split_of
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError


class FlatCopy:
    """A flat copy of a bucket's tensors, each starting at a multiple of `alignment`, with zeros in between.

    It holds memory only from `read` until `release`.
    """

    def __init__(self, gradients: GradBucket, alignment: int) -> None:
        layouts = [entry.layout for entry in gradients.bucket.entries]
        starts = [0, *accumulate(-(-layout.numel // alignment) * alignment for layout in layouts)]
        ends = [start + layout.numel for start, layout in zip(starts, layouts, strict=False)]
        self.flat = torch.empty(ends[-1], dtype=gradients.bucket.dtype, device=gradients.collectives.device)
        self.views = [layout.view(self.flat, start) for start, layout in zip(starts, layouts, strict=False)]
        self._gaps = [self.flat[end:start] for end, start in zip(ends[:-1], starts[1:], strict=False) if end < start]
        self.release()

    def read(self, tensors: list[Tensor]) -> Tensor:
        if not (storage := self.flat.untyped_storage()).nbytes():
            storage.resize_(self.flat.nbytes)
        _private_torch.foreach_copy_(self.views, tensors)
        if self._gaps:
            _private_torch.foreach_zero_(self._gaps)
        return self.flat

    def write(self, tensors: list[Tensor]) -> None:
        _private_torch.foreach_copy_(tensors, self.views)

    def release(self) -> None:
        self.flat.untyped_storage().resize_(0)


class ExchangedGradBucket(FullGradBucket):
    """A bucket of gradients for which `exchange(flat, state)` replaces the all-reduce."""

    def __init__(
        self, arguments: Sequence[Any], exchange: Callable[[Tensor, dict[str, Any]], Handle], alignment: int
    ) -> None:
        super().__init__(*arguments)
        self._exchange = exchange
        self._state: dict[str, Any] = {}
        self._copy = FlatCopy(self, alignment) if len(self.parameters) > 1 else None

    def reduce(self) -> Handle:
        gradients = [self._conform(position, gradient) for position, gradient in enumerate(self._take_dense())]
        if (copy := self._copy) is None:
            handle = self._exchange(self.bucket.entries[0].layout.flatten(gradients[0]), self._state)
        else:
            handle = self._exchange(copy.read(gradients), self._state)
            handle.then(lambda: copy.write(gradients)).then(copy.release)
        return handle.then(lambda: self._add_reduction(gradients))


class BucketWeights:
    """A bucket's weights, with a flat copy that an algorithm can change.

    To replace the weights, call `read`, change the copy, and call `write`. To keep training while the copy changes,
    call `copy_out` and later `apply_change`. Parameters are written through `.data`, so that a graph that has saved
    them stays valid.
    """

    def __init__(self, gradients: GradBucket, alignment: int) -> None:
        self.optimizer_ids = gradients.bucket.entries[0].optimizer_ids
        self.state: dict[str, Any] = {}  # passed to `Algorithm.exchange`
        self._gradients = gradients
        self._alignment = alignment
        self._when_lent: Tensor | None = None

    @cached_property
    def _copy(self) -> FlatCopy:
        return FlatCopy(self._gradients, self._alignment)

    def _data(self) -> list[Tensor]:
        return [parameter.data for parameter in self._gradients.parameters]

    def read(self) -> Tensor:
        return self._copy.read(self._data())

    def write(self) -> None:
        self._copy.write(self._data())

    def copy_out(self) -> Tensor:
        """Return a copy of the weights, which includes any earlier change that has not been taken back yet."""
        earlier = None if self._when_lent is None else self._copy.flat - self._when_lent
        self._when_lent = self.read().clone()
        return self._copy.flat if earlier is None else self._copy.flat.add_(earlier)

    def apply_change(self) -> None:
        """Add the copy's change to the weights, so that they keep the updates that they got since `copy_out`."""
        if self._when_lent is not None:
            self._copy.flat.sub_(self._when_lent)
            _private_torch.foreach("add_")(self._data(), self._copy.views)
            self._when_lent = None


@contextmanager
def outside_autograd() -> Iterator[None]:
    """Turn off gradients and also inference mode, whose tensors could not be used in later training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Replica:
    """Runs an algorithm on this rank's model.

    In each step, the caller runs `begin_step`, the backward passes, `before_update` for each optimizer, and `end_step`.

    Attributes:
        step: The number of steps that have ended.
        stepped: Whether an optimizer has reached its update in this step, even if a loss scaler then skipped it.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        mesh: Mesh,
        device: torch.device,
        algorithm: Algorithm,
        host_size: int,
    ) -> None:
        if any(map(split_of, module.parameters())):
            raise SetupError(
                "Bagua's algorithms need whole replicas, and `parallelize` has split this model. Use `ZeroStrategy` "
                'or `MoEStrategy`, with `compression="int8"` for a slow network.'
            )
        self.algorithm = algorithm
        self.step = 0
        self.stepped = False
        self.engine = Engine(module, settings, mesh, device, make_grad_bucket=self._make_grad_bucket)
        self.network = Network(self.engine.comm, host_size if algorithm.hierarchical else None, algorithm._alignment)
        self._module = module
        self._weights: list[BucketWeights] = []
        self._mixing: dict[BucketWeights, Handle] = {}
        self._idle: list[Tensor] = []  # parameters in no bucket
        self._arrangement: object = None
        self._begun = self._drifted = self._ever_drifted = False

    @property
    def payload(self) -> Payload | None:
        """What is sent in this step."""
        if self.engine.comm.size == 1:
            return None
        payload = self.algorithm.what_travels(self.step)
        if payload is not None and payload not in get_args(Payload):
            raise ValueError(f"`what_travels` must return one of {get_args(Payload)} or None, not {payload!r}.")
        return payload

    @property
    def is_alone(self) -> bool:
        """Whether this step's gradients stay on this rank."""
        return self.engine.comm.size > 1 and self.payload != "gradients"

    @property
    def keeps_step(self) -> bool:
        """Whether all ranks are at the same batch."""
        return True

    # Buckets

    def _make_grad_bucket(self, *arguments: Any) -> FullGradBucket:
        is_plain = type(self.algorithm).exchange is Algorithm.exchange and self.network.is_flat
        if is_plain or self.engine.comm.size == 1:
            return FullGradBucket(*arguments)
        return ExchangedGradBucket(arguments, self._send, self.algorithm._alignment)

    def _send(self, flat: Tensor, state: dict[str, Any]) -> Handle:
        peers = self.network.peers
        step = self.step
        return self.network.send(flat, lambda values: self.algorithm.exchange(values, peers, step, state))

    def refresh(self) -> None:
        """Catch up with new optimizers, new groups and unfrozen parameters. It is cheap while there are none."""
        if self._arrange() == self._arrangement:
            return
        self._settle()
        self.engine.refresh()
        self._weights = [BucketWeights(gradients, self.algorithm._alignment) for gradients in self.engine.plan.buckets]
        planned = {id(parameter) for gradients in self.engine.plan.buckets for parameter in gradients.parameters}
        self._idle = [parameter for parameter in self._module.parameters() if id(parameter) not in planned]
        self._arrangement = self._arrange()
        if not self.average():
            self._renew_states()

    def _arrange(self) -> object:
        groups = [list(map(id, group["params"])) for each in self.engine.optimizers for group in each.param_groups]
        return groups, [parameter.requires_grad for parameter in self._idle]

    @outside_autograd()
    def _renew_states(self) -> None:
        needs_values = type(self.algorithm).new_state is not Algorithm.new_state and self.engine.comm.size > 1
        for weights in self._weights:
            weights.state = self.algorithm.new_state(self.network.own_slice(weights.read())) if needs_values else {}

    # One step

    def start_at(self, step: int) -> None:
        """Start at the largest `step` of any rank, since ranks whose code skips steps may have counted differently."""
        (self.step,) = AllReduceMax([step], self.engine.comm.device, self.engine.comm.group).read()

    @outside_autograd()
    def begin_step(self) -> None:
        """Call it before each batch. Only the first batch of a step starts an exchange of weights."""
        if self.is_alone or self.algorithm.drifts:
            self.refresh()
        self._note_drift()
        if not self._begun and self.payload == "weights":
            self._mixing = {weights: self._send(weights.copy_out(), weights.state) for weights in self._weights}
        self._begun = True

    @outside_autograd()
    def before_update(self, optimizer: Optimizer) -> None:
        """Apply the exchanged weights to this optimizer's parameters, whose gradients are complete."""
        self.stepped = True
        if self._mixing and optimizer in self.engine.optimizers:
            number = list(self.engine.optimizers).index(optimizer)
            self._take_mix([weights for weights in self._mixing if number in weights.optimizer_ids])

    def any_stepped(self) -> bool:
        """Return whether this batch ends a step, in loops where the user's code may decide that on one rank's data."""
        return self._on_any_rank(self.stepped) if self.is_alone and self.keeps_step else self.stepped

    @outside_autograd()
    def end_step(self) -> None:
        self._take_mix(list(self._mixing))
        if self.payload == "updated_weights":
            self._replace_weights(lambda weights: self._send(weights.read(), weights.state))
        self._note_drift()
        self.step += 1
        self._begun = self.stepped = False

    def _take_mix(self, buckets: Iterable[BucketWeights]) -> None:
        for weights in buckets:
            self._mixing.pop(weights).wait()
            weights.apply_change()

    def _replace_weights(self, send: Callable[[BucketWeights], Handle]) -> None:
        for handle in [send(weights).then(weights.write) for weights in self._weights]:
            handle.wait()

    def _note_drift(self) -> None:
        self._drifted |= self.is_alone or self.algorithm.drifts

    # Synchronizing the ranks

    def barrier(self) -> None:
        """Call it before a collective of the user or of Lightning. Ranks that are in lockstep need do nothing."""

    @outside_autograd()
    def _settle(self) -> None:
        """Wait for everything that is in flight."""
        self._take_mix(list(self._mixing))
        for weights in self._weights:
            for pending in weights.state.values():
                if hasattr(pending, "wait"):
                    pending.wait()

    @outside_autograd()
    def average(self, again: bool = False) -> bool:
        """Average the replicas if they have drifted since the last average, and return whether it did.

        With `again`, average them if they have ever drifted.
        """
        if not (self._has_drifted() or (again and self._ever_drifted)):
            return False
        if self._arrange() != self._arrangement:  # a parameter was unfrozen within the last step
            self._drifted = True
            self.refresh()
            return True
        self._settle()
        self._replace_weights(lambda weights: self.network.send(weights.read(), self.network.peers.average))
        self.engine.broadcast_buffers()
        self._renew_states()
        self._drifted = False
        self._ever_drifted = True
        return True

    @outside_autograd()
    def average_state(self, optimizer: Optimizer) -> None:
        """Average the optimizer's moments, so that the run continues as it would from its checkpoint.

        It skips optimizers other than torch's, whose state is not known to allow that.
        """
        if not self._ever_drifted or state_tensors_of(optimizer) is None:
            return
        comm = self.engine.comm
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        moments = {
            (index, name): value
            for index, parameter in enumerate(parameters)
            for name, value in optimizer.state.get(parameter, {}).items()
            if _is_moment(name, value, parameter)
        }
        if same_everywhere(list(moments), comm.device, comm.group):
            for handle in list(map(self._average_moment, moments.values())):
                handle.wait()

    def _average_moment(self, moment: Tensor) -> Handle:
        flat = moment.contiguous().view(-1)
        return self.network.send(flat, self.network.peers.average).then(lambda: moment.copy_(flat.view_as(moment)))

    def _has_drifted(self) -> bool:
        return self._drifted

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self.engine.comm.device, self.engine.comm.group)

    def abandon(self, exception: BaseException) -> None:
        """Clean up after an exception. It must not wait for the other ranks, which may not have raised."""
        if self._drifted:
            self._retire_comm()

    def _retire_comm(self) -> None:
        """Keep the communication context from being reused, since our collectives would pair up with the next model's.

        A context is never reused while its in-flight queue has a handle, so an empty one is added.
        """
        self.engine.comm.in_flight.add(Handle([], [], self.engine.comm.device), heavy=False)


def _is_moment(name: str, value: object, parameter: Tensor) -> bool:
    """Counters are excluded by name, since for a scalar parameter they have the parameter's shape too."""
    is_dense = isinstance(value, Tensor) and not value.is_sparse and value.shape == parameter.shape
    return is_dense and name not in ("step", "mu_product", "eta", "mu")
