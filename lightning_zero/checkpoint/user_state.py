"""Prepares what the user's own code has put into a checkpoint's dict, if the model is sharded or split."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero.checkpoint.format import KeyPath, rebuilt
from lightning_zero.comm.sync.consensus import fail_together
from lightning_zero.core import slice_guard
from lightning_zero.core.model_parallel import split_parameters, unsplit_copy
from lightning_zero.core.params.sharded import sharded_parameters_of
from lightning_zero.core.slice_checks import check_saved_tensors

_MODEL_STATES = ("state_dict",), ("current_model_state",)  # weight averaging moves the model's own to the second


def with_full_modules(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Replace each sharded or split module, such as a hyperparameter, by a full copy. Every rank calls it."""
    copies: dict[nn.Module, nn.Module] = {}

    def replace(node: Any, _: KeyPath) -> Any:
        if not (isinstance(node, nn.Module) and (split_parameters(node) or sharded_parameters_of(node.parameters()))):
            return node
        if node not in copies:
            copies[node] = unsplit_copy(node)
        return copies[node]

    return rebuilt(checkpoint, replace)


@slice_guard.suspended()
def refuse_local_slices(checkpoint: dict[str, Any], model: nn.Module, device: torch.device) -> None:
    """Raise on every rank if the user's own state has copies of local slices."""
    if not split_parameters(model):
        return
    buffers = dict(model.named_buffers())
    tensors: dict[str, Tensor] = {}

    def note(node: Any, path: KeyPath) -> Any:
        is_ours = path[:1] == ("optimizer_states",) or (path[:1] in _MODEL_STATES and path[-1] not in buffers)
        if type(node) in (Tensor, nn.Parameter) and node.layout == torch.strided and not (is_ours or node.is_meta):
            tensors[".".join(map(str, path))] = node
        return node

    rebuilt(checkpoint, note)
    with fail_together(str, device):
        check_saved_tensors(tensors, model)
