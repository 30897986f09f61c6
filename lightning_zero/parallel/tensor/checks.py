"""Checks on a split layer's first call, for mistakes that would change the result without an error."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import MeshAxis
from lightning_zero.comm.sync.consensus import is_fake_backend, same_everywhere
from lightning_zero.core.placement import Split
from lightning_zero.errors import SetupError

_KERNEL_NOISE = 0.02  # as a fraction of the largest value: some GPU kernels add in no fixed order
_OPAQUE_NODES = ("Checkpoint", "Compiled")  # they do not show which of their inputs an output depends on


class FirstCalls:
    """Runs the expensive checks only on each layer's first call.

    `replicated_parameters` maps the id of each parameter that no plan mentions to its name. With None, these checks are
    skipped. The rowwise layers in `after_constants` may depend on leaves whose gradients nothing reads.
    """

    def __init__(
        self, axis: MeshAxis, replicated_parameters: Mapping[int, str] | None, after_constants: Container[str] = ()
    ) -> None:
        self._after_constants = after_constants
        self._axis = axis
        self._replicated_parameters = replicated_parameters
        self._done: set[tuple[str, object]] = set()

    def _is_first(self, name: str, check: object) -> bool:
        is_first = (name, check) not in self._done
        self._done.add((name, check))
        return is_first and self._replicated_parameters is not None

    def check_replicated(self, name: str, training: bool, x: Tensor) -> None:
        if self._is_first(name, training) and not is_fake_backend() and not _same_on_peers(x, self._axis):
            raise SetupError(
                f"`{name}` is split over ranks that must give it the same input, but they do not. They need the same "
                "batch, and the same random numbers: seed by `Topology.data_parallel_rank`. Between a colwise layer "
                "and its rowwise layer, random numbers differ by rank, so draw those for whole activations earlier."
            )

    def check_split(self, name: str, x: Tensor, split: Split) -> None:
        if x.shape[-1] != (width := split.local_shape[split.dim]):
            raise SetupError(
                f"`{name}` is rowwise, so it takes this rank's {width} features, but it got {x.shape[-1]}. Make the "
                'layers that feed it "colwise", or make it "rowwise_split_input".'
            )
        if x.grad_fn is not None and self._is_first(name, "gradients"):
            self._check_gradients(name, x)

    def _check_gradients(self, name: str, x: Tensor) -> None:
        """Refuse a replicated tensor that enters a region other than by a colwise layer.

        It would get only this rank's term of its gradient.
        """
        assert self._replicated_parameters is not None
        pending: list[Any] = [x.grad_fn]
        seen = set()
        parameters = []
        has_activation = False
        while pending:
            node = pending.pop()
            if node is None or node in seen or hasattr(node, "opens_region") or node.name().startswith(_OPAQUE_NODES):
                continue
            seen.add(node)
            if hasattr(node, "closes_region"):
                has_activation = True
            elif (leaf := getattr(node, "variable", None)) is None:
                pending += (child for child, _ in node.next_functions)
            elif id(leaf) in self._replicated_parameters:
                parameters.append(self._replicated_parameters[id(leaf)])
            elif not _private_torch.in_backward():  # in a recomputation, even split inputs are leaves
                has_activation |= not (isinstance(leaf, torch.nn.Parameter) or name in self._after_constants)
        if parameters or has_activation:
            raise SetupError(_partial_gradient(name, None if has_activation else parameters[0]))


def _partial_gradient(layer: str, parameter: str | None) -> str:
    what = "a whole activation" if parameter is None else f"`{parameter}`, which is whole,"
    remedy = f'If it serves only there, add "{parameter}": "replicated_with_grad_allreduce" to the plan. '
    return (
        f"The split input of `{layer}` depends on {what} by a path with no colwise layer on it. Each rank would get "
        f'only a part of that gradient. {remedy if parameter else ""}The styles "colwise_gather_output" and '
        '"rowwise_split_input" keep activations whole, and suit any layer.'
    )


@torch.no_grad()
def _same_on_peers(x: Tensor, axis: MeshAxis) -> bool:
    if not same_everywhere(x.shape, axis.device, axis.group):
        return False
    own = x.float().nan_to_num(0, 0, 0) if x.is_floating_point() else x.long()
    largest = own.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(largest, dist.ReduceOp.MAX, axis.group)
    allowed = _KERNEL_NOISE * largest.abs().max() if x.is_floating_point() and x.numel() else 0
    verdict = (largest - own > allowed).any().long()
    dist.all_reduce(verdict, dist.ReduceOp.MAX, axis.group)
    return not verdict
