"""Gives each data-parallel replica, and each rank inside a region, its own random numbers.

A *fork* seeds the device's default generator from that generator's state and an index. Ending the fork restores the
state, and advances it only if numbers were drawn. Activation checkpointing saves and restores only the default
generators, possibly in the middle of a fork, so the seed alone must identify the running fork.
"""

from __future__ import annotations

import hashlib
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero import _private_torch

_HASH_BYTES = 5  # a seed's low bytes are a hash, and the others are its level
_REMEMBERED = 1024


class Level(IntEnum):
    """What a fork's random numbers differ by, outermost first. The value marks the high bytes of the fork's seed."""

    REPLICA = 0x5A17C0
    CONTEXT = 0x5A17C1
    REGION = 0x5A17C2
    DROPOUT = 0x5A17C3  # of one call, in a block whose other numbers all context-parallel ranks share


class _Fork(NamedTuple):
    """The generator's state just before a fork, and just after it was seeded."""

    outer_state: Tensor
    first_state: Tensor


_forks: dict[int, _Fork] = {}  # the latest ones, by seed


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def is_forked(generator: torch.Generator, level: Level) -> bool:
    return generator.initial_seed() >> 8 * _HASH_BYTES == level


def fork(generator: torch.Generator, level: Level, index: int) -> bool:
    """Start a fork. Return False, and do nothing, if one at this level or an inner one is running already."""
    if any(is_forked(generator, each) for each in Level if each >= level):
        return False
    outer_state = generator.get_state()
    hashed = hashlib.blake2b(outer_state.numpy().data, digest_size=_HASH_BYTES, salt=b"%d,%d" % (level, index))
    seed = level << 8 * _HASH_BYTES | int.from_bytes(hashed.digest())
    _forks.pop(seed, None)
    _forks[seed] = _Fork(outer_state, generator.manual_seed(seed).get_state())
    if len(_forks) > _REMEMBERED:
        del _forks[next(iter(_forks))]
    return True


def end_fork(generator: torch.Generator, level: Level) -> None:
    if not is_forked(generator, level):
        return
    if (found := _forks.get(generator.initial_seed())) is None:
        if _private_torch.in_backward():
            raise RuntimeError(
                "Activation checkpointing cannot draw the same random numbers again, since it starts between a "
                "colwise and a rowwise layer, and too many such layers have run since. Checkpoint both together."
            )
        return
    has_drawn = not torch.equal(generator.get_state(), found.first_state)
    generator.set_state(found.outer_state)
    if has_drawn:
        _move_on(generator)


def _move_on(generator: torch.Generator) -> None:
    if generator.device.type == "cuda":
        generator.set_offset(generator.get_offset() + 4)  # the smallest step allowed; it launches no kernel
    else:
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
