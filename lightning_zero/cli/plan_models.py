"""The model that `plan` is asked about, on the meta device."""

import pkgutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import nn


class UnusableModelError(Exception):
    """Its message is one line for the user."""


def model_of_size(parameters: int) -> nn.Module:
    return nn.ParameterList([torch.empty(parameters, device="meta")])


def build_model(name: str) -> nn.Module:
    """From `module:callable`, or else from a Hugging Face name or folder."""
    build = _call if ":" in name and not Path(name).exists() else _from_hugging_face
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not spoil the JSON
            model = build(name)
    except UnusableModelError:
        raise
    except Exception as error:  # the user's code, or transformers, may raise anything
        reason = str(error).strip().partition("\n")[0]
        raise UnusableModelError(f"cannot build {name!r}: {type(error).__name__}: {reason}") from error
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UnusableModelError(f"{name!r} has lazy parameters, whose sizes are unknown before a forward pass")
    if not any(parameter.requires_grad and parameter.numel() for parameter in model.parameters()):
        raise UnusableModelError(f"{name!r} has no parameters to train")
    return model


def _call(name: str) -> nn.Module:
    factory = pkgutil.resolve_name(name)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise UnusableModelError(f"{name!r} must be a function or class that builds the model")
    with torch.device("meta"):
        model = factory()
    if not isinstance(model, nn.Module):
        raise UnusableModelError(f"{name!r} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def _from_hugging_face(name: str) -> nn.Module:
    """Only the configuration is read. The weights are float32 whatever it says, so that the precision decides."""
    try:
        import transformers
    except ImportError:
        raise UnusableModelError(
            f"{name!r} is taken for a Hugging Face name, which needs `pip install transformers`"
        ) from None
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = getattr(transformers, config.architectures[0], None) if config.architectures else None
    with torch.device("meta"):
        model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
    return model.float()
