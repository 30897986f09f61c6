"""Records the global state that a computation depends on, so that it can be repeated later."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_zero.parallel.tensor.rng import generator_of


class RandomState:
    """The state of torch's default generators, and of Python's and numpy's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = {each: each.get_state() for each in {torch.default_generator, generator_of(device)}}
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    @contextmanager
    def restored(self) -> Iterator[None]:
        current = RandomState(self._device)
        self._set()
        try:
            yield
        finally:
            current._set()

    def has_advanced(self) -> bool:
        if random.getstate() != self._python or pickle.dumps(np.random.get_state()) != pickle.dumps(self._numpy):
            return True
        return not all(torch.equal(each.get_state(), state) for each, state in self._torch.items())

    def _set(self) -> None:
        for generator, state in self._torch.items():
            generator.set_state(state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


class Modes:
    """Whether autograd records, and the contexts that choose dtypes and kernels."""

    def __init__(self, device: torch.device) -> None:
        self._records = torch.is_grad_enabled()
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in {"cpu", device.type}
        }
        self._attention = _attention_backends()
        self._default_device = torch.get_default_device()

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as contexts:
            if self._records and torch.is_inference_mode_enabled():
                contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.set_grad_enabled(self._records))
            for kind, (dtype, is_enabled) in self._autocast.items():
                if is_enabled or torch.is_autocast_enabled(kind):
                    contexts.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            if self._attention != _attention_backends():
                contexts.enter_context(sdpa_kernel(self._attention))
            if self._default_device != torch.get_default_device():
                contexts.enter_context(self._default_device)
            yield


def _attention_backends() -> list[SDPBackend]:
    flags = torch.backends.cuda
    enabled = {
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
    }
    return [backend for backend, is_enabled in enabled.items() if is_enabled]
