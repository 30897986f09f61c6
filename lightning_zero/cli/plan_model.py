"""Builds the model for `plan` on the meta device, with LoRA and quantization, and a training step for it."""

from __future__ import annotations

import inspect
import math
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_zero._private_torch import flatten, map_tensors
from lightning_zero.core.patch import class_names
from lightning_zero.planning.trace import first_line

_4_BIT_BLOCK = 64  # weights that share a float32 scale
_USUAL_IMAGE_SIZE = 224
_TARGET_NAMES = "targets", "target", "labels", "y"
_GIVE_AN_EXAMPLE = "Give it an `example_input_array`, as in Lightning: a tensor, or a tuple or dict of its arguments"
_OTHER_WAYS = "give the model as module:callable, or its size as --parameters"


class UnusableModelError(Exception):
    """The model cannot be built or planned for. The message is one line, and is shown to the user."""


def model_of_size(parameters: int) -> nn.Module:
    return nn.ParameterList([torch.empty(parameters, device="meta")])


def llama_of_size(parameters: int) -> nn.Module:
    """Activations need a shape, so scale that of Llama 3 8B to about this many parameters."""
    transformers = _transformers("a sequence for --parameters is traced on a Llama")
    heads = max(4, round(8 * (parameters / 8e9) ** (1 / 3)) * 4)
    width = heads * min(128, max(2, round((parameters / 8e9) ** (1 / 3) * 2048 / heads) * 2))
    vocabulary = max(2, min(128_256, parameters // (4 * width)))
    layers = max(1, round((parameters - 2 * vocabulary * width) / (13 * width**2)))
    per_layer = (parameters - 2 * vocabulary * width) / layers
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=max(8, round((per_layer - 2.5 * width**2) / (3 * width) / 8) * 8),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def build_model(name: str) -> nn.Module:
    """Build the model on the meta device, from `module:callable` or from a Hugging Face name or folder."""
    build = _call if ":" in name and not Path(name).exists() else _from_hugging_face
    try:
        with redirect_stdout(sys.stderr):  # the model's code may print, and stdout may be carrying JSON
            model = build(name)
    except UnusableModelError:
        raise
    except Exception as error:  # the user's code, or transformers, may raise anything
        raise UnusableModelError(f"cannot build {name!r}: {first_line(error)}") from error
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UnusableModelError(f"{name!r} has lazy parameters, whose sizes are unknown before a forward pass")
    if not any(parameter.requires_grad and parameter.numel() for parameter in model.parameters()):
        raise UnusableModelError(f"{name!r} has no parameters to train")
    return model


def _call(name: str) -> nn.Module:
    factory = pkgutil.resolve_name(name)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise UnusableModelError(f"{name!r} must be a function or class that builds the model")
    with torch.device("meta"), _RealSchedules():
        model = factory()
    if not isinstance(model, nn.Module):
        raise UnusableModelError(f"{name!r} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


class _RealSchedules(TorchFunctionMode):
    """Vision models read their rates of stochastic depth from `linspace`, which has no values on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **({"device": "cpu"} if func is torch.linspace else {}) | (kwargs or {}))


def _transformers(reason: str) -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise UnusableModelError(f"{reason}, which needs `pip install transformers`") from None
    return transformers


def _from_hugging_face(name: str) -> nn.Module:
    """Read only the configuration. Its dtype is ignored, so that `--precision` alone decides the weights' dtype."""
    transformers = _transformers(f"{name!r} is taken for a Hugging Face name")
    library = f"transformers {transformers.__version__}"
    model_type = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
    if model_type is not None and model_type not in transformers.CONFIG_MAPPING:
        raise UnusableModelError(f"{library} has no architecture {model_type!r}. Upgrade it, or {_OTHER_WAYS}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if config.architectures and architecture is None:
        print(
            f"{library} has no class {config.architectures[0]!r}, so this counts the base model without a head. For "
            f"all of it, {_OTHER_WAYS}",
            file=sys.stderr,
        )
    with torch.device("meta"):
        model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
    return model.float()


# LoRA and quantization


def _linear_layers(model: nn.Module) -> list[nn.Module]:
    """Those that peft's `target_modules="all-linear"` and bitsandbytes take: all but a language model's head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers = (each for each in model.modules() if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D")
    return [layer for layer in layers if layer is not head]


def _features(layer: Any) -> tuple[int, int]:
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)


def add_adapters(model: nn.Module, rank: int) -> int:
    """Freeze the model, give each linear layer LoRA's two matrices, and return their number of elements."""
    if not (layers := _linear_layers(model)):
        raise UnusableModelError("the model has no linear layers for --lora-rank to adapt")
    model.requires_grad_(False)
    for layer in layers:
        inputs, outputs = _features(layer)
        layer.lora_A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
        layer.lora_B = nn.Parameter(torch.empty(outputs, rank, device="meta"))
        layer.register_forward_hook(_add_adapter)
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _add_adapter(layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    scaling = 2
    return output + F.linear(F.linear(args[0], layer.lora_A), layer.lora_B) * scaling


def quantize(model: nn.Module, bits: int) -> None:
    """Put tensors of the size of bitsandbytes' in place of the weights.

    Floats stand for the codes, since both are sharded, and integers for the scales, since neither is.
    """
    for layer in _linear_layers(model):
        inputs, outputs = _features(layer)
        scales = -(-inputs * outputs // _4_BIT_BLOCK) if bits == 4 else outputs
        parts = {"weight": (-(-inputs * outputs * bits // 16), torch.float16), "scales": (scales, torch.int32)}
        for name, (numel, dtype) in parts.items():
            setattr(layer, name, nn.Parameter(torch.empty(numel, dtype=dtype, device="meta"), requires_grad=False))
        layer.forward = partial(_QuantizedProduct.apply, outputs)


class _QuantizedProduct(torch.autograd.Function):
    """Allocates what bitsandbytes' product does: the dequantized weight in each pass, and nothing in between."""

    @staticmethod
    def forward(ctx: Any, outputs: int, hidden: Tensor) -> Tensor:
        ctx.shape = outputs, hidden.shape[-1]
        return F.linear(hidden, hidden.new_empty(ctx.shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient @ gradient.new_empty(ctx.shape)


# The step


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def network_of(model: nn.Module) -> nn.Module:
    """Return the module to call. A LightningModule often has no `forward`, or one that only passes its arguments on."""
    children = [child for child in model.children() if next(child.parameters(), None) is not None]
    kinds = {each.kind for each in inspect.signature(model.forward).parameters.values()}
    names_no_input = kinds <= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    if getattr(model, "example_input_array", None) is not None or len(children) != 1:
        return model
    is_wrapper = names_no_input or ("LightningModule" in class_names(model) and _is_from_transformers(children[0]))
    return network_of(children[0]) if is_wrapper and not _is_from_transformers(model) else model


def _is_from_transformers(model: nn.Module) -> bool:
    return bool({"PreTrainedModel", "PeftModel"}.intersection(class_names(model)))


def example_batch(model: Any, samples: int, length: int | None) -> Batch:
    """Return the arguments of a forward pass, on the CPU. It is called under fake tensors, so they may be large."""
    zeros = partial(torch.zeros, dtype=next(p.dtype for p in model.parameters() if p.requires_grad), device="cpu")

    def tokens() -> Tensor:
        if length is None:
            raise UnusableModelError("the model takes tokens, so it needs --sequence-length")
        return zeros(samples, length, dtype=torch.int64)

    def resized(tensor: Tensor) -> Tensor:
        is_float = tensor.is_floating_point()
        shape = [samples, *tensor.shape[1:]][: tensor.ndim]
        if length is not None and tensor.ndim == (3 if is_float else 2):  # hidden states, or tokens and masks
            shape[1] = length
        return zeros(shape) if is_float else torch.ones(shape, dtype=tensor.dtype, device="cpu")

    if (example := getattr(model, "example_input_array", None)) is not None:
        example = map_tensors(resized, example)
        if isinstance(example, Mapping):
            return Batch((), example)
        return Batch(tuple(example) if isinstance(example, tuple | list) else (example,), {})
    if _is_from_transformers(model):
        return Batch((), _transformers_arguments(model, partial(zeros, samples), tokens))
    kinds = nn.Embedding, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
    first = next((each for each in model.modules() if isinstance(each, kinds)), None)
    if isinstance(first, nn.Embedding):
        # Without targets, a model like nanoGPT's computes the logits of the last token alone.
        names = [name for name in list(inspect.signature(model.forward).parameters)[1:] if name in _TARGET_NAMES]
        return Batch((tokens(),), {name: tokens() for name in names[:1] if _predicts_tokens(model, first)})
    if isinstance(first, nn.Linear):
        return Batch((zeros(samples, *[length] * (length is not None), first.in_features),), {})
    if isinstance(first, nn.Conv2d) and first.kernel_size == first.stride and length is not None:  # a ViT's patches
        return Batch((zeros(samples, first.in_channels, *(math.isqrt(length) * each for each in first.stride)),), {})
    raise UnusableModelError(f"the model's input is unknown. {_GIVE_AN_EXAMPLE}")


def _predicts_tokens(model: nn.Module, embedding: nn.Embedding) -> bool:
    heads = (each.out_features for each in model.modules() if isinstance(each, nn.Linear))
    return embedding.num_embeddings in heads


def _transformers_arguments(model: Any, zeros: Any, tokens: Any) -> dict[str, Tensor]:
    config = model.config
    name = model.main_input_name
    if name == "input_ids":
        arguments = {name: tokens()}
        if isinstance(end := getattr(config, "eos_token_id", None), int):  # BART and T5 classify at that token
            arguments[name][:, -1] = end
    elif name == "pixel_values":
        size = getattr(config, "image_size", _USUAL_IMAGE_SIZE)
        arguments = {name: zeros(config.num_channels, *([size, size] if isinstance(size, int) else size))}
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper halves its frames
        arguments = {name: zeros(config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise UnusableModelError(f"the size of `{name}` is unknown. Build the model in a function. {_GIVE_AN_EXAMPLE}")
    if "labels" in inspect.signature(model.forward).parameters:
        kind = type(model).__name__
        if model.get_output_embeddings() is not None or kind.endswith("TokenClassification"):
            arguments["labels"] = tokens()
        elif kind.endswith("Classification") and config.num_labels > 1:
            arguments["labels"] = zeros(dtype=torch.int64)
    return arguments


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """The model's own loss, if it returns one, and else the cross-entropy of its first output."""
    outputs = [each for each in flatten(model(*batch.args, **batch.kwargs)) if getattr(each, "requires_grad", False)]
    if not outputs:
        raise UnusableModelError("the model returns no tensor that depends on a parameter that trains")
    if losses := [each for each in outputs if each.ndim == 0]:
        return losses[0]
    logits = outputs[0].reshape(-1, outputs[0].shape[-1])
    return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64, device="cpu"))
