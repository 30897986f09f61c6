"""Model parallelism: splits a model's experts (`expert/`), its other layers (`tensor/`) and its tokens (`context/`).

Each only records which local slice of a parameter a rank keeps, and which `forward` methods to replace, in a
`ModelParallel`. The core then reduces, shards and saves by those placements.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

from torch import nn

from lightning_zero.comm.mesh import Mesh
from lightning_zero.core.model_parallel import ModelParallel
from lightning_zero.parallel.context.blocks import split_tokens
from lightning_zero.parallel.expert.dispatch import split_experts
from lightning_zero.parallel.tensor.parallelize import split_layers


def plan_model_parallel(
    model: nn.Module, mesh: Mesh, tensor_plan: Mapping[str, str] | None, rank_timeout: timedelta | None = None
) -> ModelParallel:
    """Collect the splits that the mesh calls for, without changing the model or communicating."""
    model_parallel = ModelParallel(model, mesh, rank_timeout)
    if mesh.topology.expert_parallel_size > 1:
        split_experts(model_parallel)
    if mesh.topology.tensor_parallel_size > 1:
        split_layers(model_parallel, tensor_plan)
    if mesh.topology.context_parallel_size > 1:
        split_tokens(model_parallel)
    return model_parallel
