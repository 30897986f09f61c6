"""Refuses, during a step, what an optimizer cannot do on shards although its stated kind says that it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_zero import _private_torch
from lightning_zero.core.optim.step import OptimizerShards


def replayed_closure(shards: OptimizerShards, loss: Any) -> Callable[[], Any]:
    """Stand in for a closure that has run already. That holds for one call, before the weights change."""
    versions = _versions(shards)
    was_called = False

    def closure() -> Any:
        nonlocal was_called
        if was_called:
            _refuse(shards.optimizer, "called its closure a second time in one step, and would get stale gradients")
        if _versions(shards) != versions:
            _refuse(shards.optimizer, "changed the weights before it called its closure, and would get stale gradients")
        was_called = True
        return loss

    return closure


def _versions(shards: OptimizerShards) -> int:
    return sum(_private_torch.version(shard) for bucket in shards.buckets for shard in bucket.shard_tensors)


@contextmanager
def stepping_alone(optimizer: Optimizer) -> Iterator[None]:
    """A context that refuses the step of an inner optimizer, even one that no attribute of the wrapper shows."""

    def check(stepping: Optimizer, *_: Any) -> None:
        if stepping is not optimizer:
            _refuse(optimizer, f"steps an inner {type(stepping).__name__}, whose groups and state are not sharded")

    with register_optimizer_step_pre_hook(check):
        yield


def _refuse(optimizer: Optimizer, deed: str) -> NoReturn:
    raise RuntimeError(
        f'{type(optimizer).__name__} cannot be sharded: it {deed}. Pass `optimizer_kind="global"` to keep it whole.'
    )
