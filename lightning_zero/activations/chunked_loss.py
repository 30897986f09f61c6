"""Finds a module's Hugging Face language models, and makes their heads return `LazyLogits` when there are labels."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero.activations._private_torch import class_of
from lightning_zero.activations.formula import HeadCall, Projection
from lightning_zero.activations.logits import LazyLogits, ModelCall
from lightning_zero.activations.saved import VersionWatch
from lightning_zero.core.patch import ForwardPatch, class_names
from lightning_zero.core.placement import full_shape_of, split_of
from lightning_zero.errors import SetupError
from lightning_zero.parallel.tensor.layers import ColwiseGatherOutput


def plan_chunked_loss(module: nn.Module) -> list[ForwardPatch]:
    """Choose the models and the heads to patch, without changing them."""
    running = _Running()
    models: list[ForwardPatch] = []
    heads: dict[nn.Module, ForwardPatch] = {}
    for model in module.modules():
        if (head := _head_of(model)) is None:
            continue
        if not (layers := _layers_onto_vocabulary(head)) or not all(map(_is_plain_linear, layers)):
            raise SetupError(
                f"`chunked_loss` cannot reproduce the loss of {type(model).__name__}: its head, a "
                f"{type(head).__name__}, is not a plain `nn.Linear` or LoRA on one. Keep the head out of quantization, "
                'split it only as "colwise_gather_output", or turn `chunked_loss` off.'
            )
        models.append(LanguageModelForward(model, running))
        heads |= {layer: HeadForward(layer, running) for layer in layers}
    if not models:
        raise SetupError(
            f"`chunked_loss` needs a Hugging Face language model, and {type(module).__name__} has none. That is a "
            "`PreTrainedModel` with output embeddings that takes `labels`, such as one from `AutoModelForCausalLM`. "
            "Turn `chunked_loss` off."
        )
    return [*models, *heads.values()]


def _head_of(model: Any) -> nn.Module | None:
    if "PreTrainedModel" in class_names(model) and "labels" in inspect.signature(model.forward).parameters:
        with suppress(AttributeError, NotImplementedError):
            head = model.get_output_embeddings()
            return head if isinstance(head, nn.Module) else None
    return None


def _layers_onto_vocabulary(head: nn.Module) -> list[nn.Module]:
    """Return the head itself, or the layers in peft's wrapper that have as many outputs."""
    widths = {layer: _outputs_of(layer) for layer in head.modules() if isinstance(layer, nn.Linear)}
    return [layer for layer, width in widths.items() if width == max(widths.values())]


def _outputs_of(layer: nn.Linear) -> int:
    return full_shape_of(layer.weight)[0] if split_of(layer.weight) else layer.out_features


def _is_plain_linear(layer: Any) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    is_plain = class_of(weight) is nn.Parameter or type(weight).__module__.startswith("lightning_zero.")
    is_own = getattr(layer.forward, "__func__", None) is nn.Linear.forward or _split_forward(layer.forward) is not None
    return is_plain and is_own and layer.weight.is_floating_point()


def _split_forward(forward: object) -> ColwiseGatherOutput | None:
    owner = getattr(forward, "__self__", None)
    return owner if isinstance(owner, ColwiseGatherOutput) and len(owner.split.spans()) == 1 else None


@dataclass
class _Running:
    """The outermost call with labels that is under way, which a module's models and heads share."""

    call: ModelCall | None = None


class LanguageModelForward(ForwardPatch):
    """The `forward` of a language model."""

    def __init__(self, module: nn.Module, running: _Running) -> None:
        super().__init__(module)
        self._running = running
        self._labels_position = list(inspect.signature(module.forward).parameters).index("labels")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self._labels_position] if len(args) > self._labels_position else kwargs.get("labels")
        if labels is None or not self.is_applied or self._running.call is not None:
            return self.__wrapped__(*args, **kwargs)
        return self._with_labels(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _with_labels(self, args: Any, kwargs: Any) -> Any:
        call = self._running.call = ModelCall(type(self.module).__name__)
        try:
            outputs = self.__wrapped__(*args, **kwargs)
        finally:
            self._running.call = None
            call.end()
        if not call.head_calls:
            call.refuse("it does not compute its logits by calling the head that it had when the run began")
        return outputs


class HeadForward(ForwardPatch):
    """The `forward` of a linear layer onto the vocabulary."""

    def __init__(self, module: Any, running: _Running) -> None:
        super().__init__(module)
        self.split = split_of(module.weight)
        self._vocabulary = _outputs_of(module)
        self._running = running

    def __call__(self, input: Tensor) -> Tensor:
        if self._running.call is None or not self.is_applied:
            return self.__wrapped__(input)
        return self._lazy_logits(input)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.__wrapped__(hidden) if self.is_applied else self.module.forward(hidden)

    @torch.compiler.disable
    def _lazy_logits(self, hidden: Tensor) -> Tensor:
        layer: Any = self.module
        model_call = self._running.call
        assert model_call is not None
        if (split_forward := _split_forward(self.__wrapped__)) is not None:
            split_forward.check_replicated(hidden)
        weight, bias = (None if each is None else each.view(each.shape) for each in (layer.weight, layer.bias))
        assert weight is not None
        dtype = torch.nn.functional.linear(hidden.new_empty(0, hidden.shape[-1]), weight.detach()[:0]).dtype
        watches = [VersionWatch(each) for each in (hidden, layer.weight, layer.bias) if each is not None]
        call = HeadCall(self, dtype, (weight, bias), lambda: any(watch.has_changed for watch in watches))
        model_call.head_calls.append(call)
        return LazyLogits.of(Projection(call, hidden), self._vocabulary, dtype, model_call)
