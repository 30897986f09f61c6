"""The `Algorithm` interface, which decides what is sent in each step and how one bucket of it is exchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from lightning_zero.algorithms.peers import Peers
from lightning_zero.comm.streams import Pending
from lightning_zero.errors import SetupError

Payload = Literal["gradients", "weights", "updated_weights"]


class Algorithm:
    """The base class of every algorithm. By default it averages gradients exactly.

    Its methods must make the same decisions on every rank.

    Attributes:
        hierarchical: Whether each host first averages exactly. `exchange` then runs between hosts, on a slice.
        drifts: Set it if `exchange` leaves ranks with different gradients. Replicas are then averaged before
            validation, checkpoints and the end of `fit`, as they are after any step that sent no gradients.
    """

    hierarchical: bool = False
    drifts: bool = False
    _alignment = 1  # each tensor in a bucket starts at a multiple of this many elements

    def prepare(self, optimizers: Sequence[Optimizer], peers: Peers) -> None:
        """Called before training, and when the optimizers are replaced. Raise if they or the peers are unsuitable."""

    def what_travels(self, step: int) -> Payload | None:
        """Return what is sent in this optimizer step, which is counted from 0.

        "gradients" are sent during backward. "weights" are sent during forward and backward, and the optimizer updates
        the result. "updated_weights" are sent after the update. With None, each rank steps alone.
        """
        return "gradients"

    def new_state(self, values: Tensor) -> dict[str, Any]:
        """Return a fresh `state` for a bucket of weights. It is called whenever the replicas have been made equal."""
        return {}

    def exchange(self, values: Tensor, peers: Peers, step: int, state: dict[str, Any]) -> Pending | None:
        """Replace one bucket's real, 1-D `values` in place. Return something to `wait()` for, or None if it is done.

        `state` belongs to the bucket, and is not saved in checkpoints. It is reset when the buckets are laid out again,
        and for weights also when the replicas are averaged. Any value in it that has a `wait()` is waited for first.
        """
        return peers.average(values)


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SetupError(f"`{name}` must be True or False, not {value!r}.")
    return value


def check_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SetupError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return value


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SetupError(f"`{name}` must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
