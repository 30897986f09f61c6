"""Applies `activation_checkpointing`, `offload_activations` and `chunked_loss` to a model, and removes them again."""

from __future__ import annotations

from collections import Counter
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_zero.activations import _private_torch
from lightning_zero.activations.checkpointing import CheckpointedForward, plan_checkpointing
from lightning_zero.activations.chunked_loss import LanguageModelForward, plan_chunked_loss
from lightning_zero.activations.offload import ActivationOffload, OffloadHooks
from lightning_zero.comm import streams
from lightning_zero.core.patch import ForwardPatch
from lightning_zero.core.settings import Settings


class ActivationOptions:
    """The changes that the settings ask for in one model.

    They are only planned until `apply` is called, so that an error in between leaves the model as it was.

    Attributes:
        notes: Lines for the start-up report.
    """

    def __init__(self, module: nn.Module, settings: Settings, device: torch.device) -> None:
        self._patches: list[ForwardPatch] = []
        self._handles: list[RemovableHandle] = []
        if settings.activation_checkpointing or settings.offload_activations or settings.chunked_loss:
            _private_torch.check(module)
        if settings.chunked_loss:
            self._patches += plan_chunked_loss(module)
        if choice := settings.activation_checkpointing:
            self._patches += plan_checkpointing(module, [choice] if isinstance(choice, type) else choice, device)
        offloads = settings.offload_activations and streams.has_streams(device)
        self._offload = ActivationOffload(device) if offloads else None
        self.notes = self._describe(settings)

    def apply(self) -> None:
        for patch in self._patches:
            patch.apply()

    def offload_in_calls_of(self, module: nn.Module) -> None:
        """Call this in a plain loop, in place of entering `in_step`."""
        if self._offload is not None:
            self._handles = OffloadHooks(self._offload).register(module)

    def in_step(self) -> AbstractContextManager[None]:
        return nullcontext() if self._offload is None else self._offload.saving()

    def remove(self) -> None:
        while self._patches:
            self._patches.pop().remove()
        while self._handles:
            self._handles.pop().remove()
        if self._offload is not None:
            self._offload.settle()

    def _describe(self, settings: Settings) -> list[str]:
        lines = []
        if blocks := self._count(CheckpointedForward):
            counts = ", ".join(f"{count} x {name}" for name, count in blocks.items())
            lines.append(f"Activation checkpointing recomputes {counts}.")
        if self._offload is not None:
            lines.append("Saved activations wait in the host's memory.")
        elif settings.offload_activations:
            lines.append("`offload_activations` has no effect on the CPU, where they are in the host's memory anyway.")
        if models := self._count(LanguageModelForward):
            lines.append(f"The loss of {' and '.join(models)} is computed in chunks whenever it gets `labels`.")
        return lines

    def _count(self, kind: type[ForwardPatch]) -> Counter[str]:
        return Counter(type(patch.module).__name__ for patch in self._patches if isinstance(patch, kind))
