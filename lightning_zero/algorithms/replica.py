"""One rank's model under an algorithm: when its buckets travel, and when the replicas are made equal again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero.algorithms.base import Algorithm, Cargo
from lightning_zero.algorithms.buckets import BucketWeights, ExchangedGradients
from lightning_zero.algorithms.peers import Network
from lightning_zero.comm.agreement import Tally, on_any_rank, same_everywhere
from lightning_zero.comm.transfer import Transfer
from lightning_zero.core.engine import Engine
from lightning_zero.core.footprint import state_tensors_of
from lightning_zero.core.gradients import WholeGradients
from lightning_zero.core.placement import split_of
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError


@contextmanager
def outside_autograd() -> Iterator[None]:
    """Buffers that were made in inference mode could not serve the training that follows."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Replica:
    """A step is `begin_step`, backward passes, `before_update` for each optimizer, and `end_step`.

    Attributes:
        step: The number of steps that have ended.
        stepped: Whether an optimizer has come to its update in this step, even if a loss scaler then skipped it.
    """

    def __init__(
        self, module: nn.Module, settings: Settings, device: torch.device, algorithm: Algorithm, host_size: int
    ) -> None:
        if any(map(split_of, module.parameters())):
            raise SetupError(
                "Bagua's algorithms need whole replicas, and `parallelize` has split this model. Use `ZeroStrategy` "
                'or `MoEStrategy`, with `compression="int8"` for a slow network.'
            )
        self.algorithm, self.step, self.stepped = algorithm, 0, False
        self.engine = Engine(module, settings, device, gradients_for=self._gradients_for)
        self.network = Network(self.engine.channel, host_size if algorithm.hierarchical else None, algorithm._alignment)
        self._module = module
        self._weights: list[BucketWeights] = []
        self._mixing: dict[BucketWeights, Transfer] = {}
        self._idle: list[Tensor] = []  # parameters in no bucket
        self._arrangement: object = None
        self._begun = self._drifted = self._ever_drifted = False

    @property
    def cargo(self) -> Cargo | None:
        """What travels in this step."""
        if self.engine.channel.size == 1:
            return None
        cargo = self.algorithm.what_travels(self.step)
        if cargo is not None and cargo not in get_args(Cargo):
            raise ValueError(f"`what_travels` must return one of {get_args(Cargo)} or None, not {cargo!r}.")
        return cargo

    @property
    def is_alone(self) -> bool:
        """Whether this step's gradients stay on this rank."""
        return self.engine.channel.size > 1 and self.cargo != "gradients"

    @property
    def keeps_step(self) -> bool:
        """Whether all ranks are at the same batch."""
        return True

    # Buckets

    def _gradients_for(self, *arguments: Any) -> WholeGradients:
        is_plain = type(self.algorithm).exchange is Algorithm.exchange and self.network.is_flat
        if is_plain or self.engine.channel.size == 1:
            return WholeGradients(*arguments)
        return ExchangedGradients(arguments, self._send, self.algorithm._alignment)

    def _send(self, flat: Tensor, state: dict[str, Any]) -> Transfer:
        peers, step = self.network.peers, self.step
        return self.network.send(flat, lambda values: self.algorithm.exchange(values, peers, step, state))

    def follow(self) -> None:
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
        needs_values = type(self.algorithm).new_state is not Algorithm.new_state and self.engine.channel.size > 1
        for weights in self._weights:
            weights.state = self.algorithm.new_state(self.network.own_slice(weights.read())) if needs_values else {}

    # One step

    def start_at(self, step: int) -> None:
        """Ranks whose own code skips steps may have counted differently."""
        (self.step,) = Tally([step], self.engine.channel.device, self.engine.channel.group).read()

    @outside_autograd()
    def begin_step(self) -> None:
        """Before each batch. Later ones of a step change nothing."""
        if self.is_alone or self.algorithm.drifts:
            self.follow()
        self._note_drift()
        if not self._begun and self.cargo == "weights":
            self._mixing = {weights: self._send(weights.lend(), weights.state) for weights in self._weights}
        self._begun = True

    @outside_autograd()
    def before_update(self, optimizer: Optimizer) -> None:
        """Its gradients are complete, so its weights can take their mix."""
        self.stepped = True
        if self._mixing and optimizer in self.engine.optimizers:
            number = list(self.engine.optimizers).index(optimizer)
            self._take_mix([weights for weights in self._mixing if number in weights.family])

    def any_stepped(self) -> bool:
        """For loops in which the user's code decides, maybe on one rank's data, whether a batch ends a step."""
        return self._on_any_rank(self.stepped) if self.is_alone and self.keeps_step else self.stepped

    @outside_autograd()
    def end_step(self) -> None:
        self._take_mix(list(self._mixing))
        if self.cargo == "updated_weights":
            self._replace_weights(lambda weights: self._send(weights.read(), weights.state))
        self._note_drift()
        self.step += 1
        self._begun = self.stepped = False

    def _take_mix(self, buckets: Iterable[BucketWeights]) -> None:
        for weights in buckets:
            self._mixing.pop(weights).wait()
            weights.take_back()

    def _replace_weights(self, send: Callable[[BucketWeights], Transfer]) -> None:
        for transfer in [send(weights).then(weights.write) for weights in self._weights]:
            transfer.wait()

    def _note_drift(self) -> None:
        self._drifted |= self.is_alone or self.algorithm.drifts

    # Coming together

    def meet(self) -> None:
        """Before a collective that is not ours. Ranks that keep step have nothing to do."""

    @outside_autograd()
    def _settle(self) -> None:
        """Leave nothing in flight."""
        self._take_mix(list(self._mixing))
        for weights in self._weights:
            for pending in weights.state.values():
                if hasattr(pending, "wait"):
                    pending.wait()

    @outside_autograd()
    def average(self, again: bool = False) -> bool:
        """Make the replicas equal, if they have drifted since the last time (or `again`, if they ever have)."""
        if not (self._has_drifted() or (again and self._ever_drifted)):
            return False
        if self._arrange() != self._arrangement:  # a parameter was unfrozen within the last step
            self._drifted = True
            self.follow()
            return True
        self._settle()
        self._replace_weights(lambda weights: self.network.send(weights.read(), self.network.peers.average))
        self.engine.broadcast_buffers()
        self._renew_states()
        self._drifted, self._ever_drifted = False, True
        return True

    @outside_autograd()
    def average_state(self, optimizer: Optimizer) -> None:
        """So that a run goes on as it would from its checkpoint. Only torch's optimizers are known to allow it."""
        if not self._ever_drifted or state_tensors_of(optimizer) is None:
            return
        channel = self.engine.channel
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        moments = {
            (index, name): value
            for index, parameter in enumerate(parameters)
            for name, value in optimizer.state.get(parameter, {}).items()
            if _is_moment(name, value, parameter)
        }
        if same_everywhere(list(moments), channel.device, channel.group):
            for transfer in list(map(self._average_moment, moments.values())):
                transfer.wait()

    def _average_moment(self, moment: Tensor) -> Transfer:
        flat = moment.contiguous().view(-1)
        return self.network.send(flat, self.network.peers.average).then(lambda: moment.copy_(flat.view_as(moment)))

    def _has_drifted(self) -> bool:
        return self._drifted

    def _on_any_rank(self, flag: bool) -> bool:
        return on_any_rank(flag, self.engine.channel.device, self.engine.channel.group)

    def abandon(self, exception: BaseException) -> None:
        """Only this rank may have raised, so it must not wait for the others."""
        if self._drifted:
            self._retire_channel()

    def _retire_channel(self) -> None:
        """What we have in flight would pair up with the next holder's. With a transfer in its window, it gets none."""
        self.engine.channel.window.add(Transfer([], [], self.engine.channel.device), heavy=False)


def _is_moment(name: str, value: object, parameter: Tensor) -> bool:
    """A scalar parameter's counters have its shape too."""
    is_dense = isinstance(value, Tensor) and not value.is_sparse and value.shape == parameter.shape
    return is_dense and name not in ("step", "mu_product", "eta", "mu")
