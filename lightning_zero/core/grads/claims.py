"""The claims that `DesyncCheck` compares across ranks before a backward pass or a step, with their error messages."""

from collections.abc import Iterable

from torch.optim import Optimizer

from lightning_zero.comm.sync.consensus import Claim
from lightning_zero.core.grads.buckets import GradBucket


def operation(name: str) -> Claim:
    return Claim(
        name.encode(),
        f"The ranks are out of step: this one has come to {name}, and another to something else. Every rank must run "
        "the same backward passes, optimizer steps, closures and reads of `p.grad`. Decide on skipping a step together "
        "(all-reduce the condition), and use `torch.autograd.grad` for gradients that only one rank wants.",
    )


def may_differ(value: object) -> Claim:
    """A value of which the ranks only want to know whether it is the same on all."""
    return Claim(repr(value).encode(), None)


def no_sync(accumulating: bool) -> Claim:
    return Claim(
        bytes([accumulating]),
        "Some ranks ran this backward pass under `no_sync` and others did not. This stage reduces after every "
        "backward pass, so all ranks must run the same number of them. Use stage 1 where they differ.",
    )


def gradients_kept(buckets: Iterable[GradBucket]) -> Claim:
    return Claim(
        b"".join(bytes(grad_bucket.kept()) for grad_bucket in buckets),
        "Some ranks have cleared gradients that others have kept. Each rank holds a piece of everyone's, so all must "
        'clear them together. To drop a micro-batch on one rank, use stage 1 ("zero1").',
    )


def gradients_bypassed(buckets: Iterable[GradBucket]) -> Claim:
    return Claim(
        bytes(grad_bucket.has_bypassing_terms() for grad_bucket in buckets),
        "The optimizer was asked to step with gradients that differ between ranks: only some have added to theirs, in "
        "a backward pass that is not averaged. Use `torch.autograd.grad` for gradients that only one rank wants.",
    )


def hyperparameters(optimizer: Optimizer) -> Claim:
    values = [[group.get(key) for key in optimizer.defaults] for group in optimizer.param_groups]
    numbers = [[value for value in group if _is_numeric(value)] for group in values]
    return Claim(
        repr(numbers).encode(),
        "The ranks' optimizers differ in learning rate or another setting. Under DDP the replicas would drift apart; "
        "a sharded optimizer cannot follow that. If a scheduler follows a metric, log it with `sync_dist=True`.",
    )


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple | list) else isinstance(value, int | float)
