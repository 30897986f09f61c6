"""Finds the blocks of a checkpoint's tensors that this rank writes, without gathering or copying those tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.checkpoint.format import KeyPath, rebuilt
from lightning_zero.comm.mesh import Mesh
from lightning_zero.comm.sync.consensus import merge_dicts
from lightning_zero.core import slice_guard
from lightning_zero.core.layout import Bucket, ParamShard, TensorLayout
from lightning_zero.core.lazy_tensor import Block, blocks_of_shard, in_full_tensor
from lightning_zero.core.optim.optimizer import ShardedOptimizer, state_dict_with
from lightning_zero.core.optim.state import StateEntry, is_per_element
from lightning_zero.core.param_info import find_new_params
from lightning_zero.core.params.full_params import deferred_state_dict
from lightning_zero.core.params.sharded import ShardedParameters, sharded_parameters_of
from lightning_zero.core.placement import Split, split_of
from lightning_zero.core.replicas import digest

_NO_VALUES = (
    'With `checkpoint_format="sharded"`, no rank has this tensor whole. `on_save_checkpoint` can rename or drop it. To '
    'compute with it, call `state_dict()` on every rank there, or use `checkpoint_format="full"`.'
)


@dataclass(frozen=True)
class Description:
    """Identifies one full tensor of a checkpoint, and gives its layout."""

    identity: Hashable  # the same on every rank
    layout: TensorLayout


class ShardedPlaceholder(Tensor):
    """The placeholder for a tensor whose blocks several ranks will write. It has a shape and a dtype, but no values."""

    description: Description

    __torch_function__ = _private_torch.disabled_torch_function

    @classmethod
    def of(cls, description: Description) -> ShardedPlaceholder:
        shape, stride, dtype = description.layout
        placeholder = _private_torch.make_wrapper(cls, shape, stride, torch.empty(0, dtype=dtype, device="cpu"))
        placeholder.description = description
        return placeholder

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls.of(args[0].description)
        raise RuntimeError(_NO_VALUES)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedPlaceholder:
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(_NO_VALUES)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor that is spread over the ranks, shape {tuple(self.shape)}, {self.dtype}>"


class LocalShards:
    """Collects this rank's blocks for one save. Every rank makes the same calls.

    Attributes:
        blocks: The blocks that this rank is to write, by the tensor's identity. Exactly one rank writes each element.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.blocks: dict[Hashable, list[Block]] = {}
        self._replicated: dict[Hashable, Hashable] = {}  # the identities of replicated parameters, by address
        self._optimizers = 0

    def describe(self, tensor: Tensor) -> Description:
        """Describe any tensor in this rank's checkpoint. If no other rank is known to have it, this rank writes it."""
        if isinstance(tensor, ShardedPlaceholder):
            return tensor.description
        if (identity := self._replicated.get(_address(tensor))) is None:
            self.blocks[identity := _address(tensor)] = [Block.full(tensor.detach())]
        return Description(identity, TensorLayout.of(tensor))

    # The model

    @slice_guard.suspended()
    def state_dict(self, module: nn.Module, is_synchronized: bool, key: str = "") -> dict[str, Any]:
        """Return the module's state dict, with placeholders for sharded and split parameters.

        With `is_synchronized`, replicated parameters are equal on all ranks, so the ranks share the writing of those
        too. `key` tells the models of one checkpoint apart.
        """
        owners = sharded_parameters_of(module.parameters())
        state = deferred_state_dict(module, owners)
        names = {id(p): f"{key}/{name}" for name, p in module.named_parameters()}
        placeholders: dict[int, ShardedPlaceholder] = {}
        for owner in owners:
            owner.barrier("saving a checkpoint")
            owner.offload.begin_saving()
            placeholders |= self._add_sharded(owner, names)
        placeholders |= self._add_split((p for p in module.parameters() if id(p) not in placeholders), names)
        if is_synchronized:
            infos = find_new_params(module, [])
            self._add_replicated(
                [info.parameter for info in infos if not (info.stays_replicated or id(info.parameter) in placeholders)],
                names,
            )
        for name, value in list(state.items()):
            state[name] = placeholders.get(id(value), value)
        return state

    def _add_sharded(self, owner: ShardedParameters, names: dict[int, str]) -> dict[int, ShardedPlaceholder]:
        placeholders = {}
        for bucket_shard in owner.bucket_shards():
            own = (
                {param_shard.position: param_shard for param_shard in bucket_shard.bucket.param_shards}
                if _writes(bucket_shard.bucket, self._mesh)
                else {}
            )
            for position, (parameter, entry) in enumerate(
                zip(bucket_shard.parameters, bucket_shard.bucket.entries, strict=True)
            ):
                if (name := names.get(id(parameter))) is not None:
                    split = split_of(parameter)
                    param_shard = own.get(position)
                    blocks = (
                        []
                        if param_shard is None
                        else blocks_of_shard(param_shard.of_bucket_shard(bucket_shard.flat), param_shard)
                    )
                    placeholders[id(parameter)] = ShardedPlaceholder.of(self._add(name, entry.layout, blocks, split))
        return placeholders

    def _add_split(self, parameters: Iterable[Tensor], names: dict[int, str]) -> dict[int, ShardedPlaceholder]:
        parts = [(parameter, split) for parameter in parameters if (split := split_of(parameter))]
        placeholders = {}
        for (part, split), fraction in zip(parts, _byte_fractions([part for part, _ in parts]), strict=True):
            replicas = split.axis.partition.across
            writes = replicas.position_of(self._mesh.rank) == int(fraction * replicas.size)
            blocks = [Block.full(part.detach())] if writes else []
            placeholders[id(part)] = ShardedPlaceholder.of(
                self._add(names[id(part)], TensorLayout.of(part), blocks, split)
            )
        return placeholders

    def _add_replicated(self, parameters: list[Tensor], names: dict[int, str]) -> None:
        plain = [parameter for parameter in parameters if is_plain(parameter.data)]
        for parameter, fraction in zip(plain, _byte_fractions(plain), strict=True):
            self._replicated[_address(parameter)] = names[id(parameter)]
            if self._mesh.rank == int(fraction * self._mesh.world_size):
                self.blocks[names[id(parameter)]] = [Block.full(parameter.detach())]

    def _add(self, identity: Hashable, own: TensorLayout, blocks: list[Block], split: Split | None) -> Description:
        self.blocks[identity] = in_full_tensor(blocks, split, once=True)
        full = own if split is None else TensorLayout.of(torch.empty(split.full_shape, dtype=own.dtype, device="meta"))
        return Description(identity, full)

    # The optimizers

    @torch.inference_mode(False)
    @torch.no_grad()
    def optimizer_state(self, optimizer: ShardedOptimizer) -> dict[str, Any]:
        """Return the optimizer's state dict, with placeholders for the sharded state.

        The ranks exchange only descriptions of that state, and its small values, such as step counts.
        """
        shards = optimizer._shards
        self._optimizers = self._optimizers + 1
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        own = {}
        for parameter, bucket, parts, has_all_keys in shards.own_entries():
            if (number := numbers.get(id(parameter))) is not None and _writes(bucket, self._mesh):
                added = [self._add_entry((self._optimizers, number), *part) for part in parts]
                if has_all_keys and any(added):
                    own[number] = {key: value for part in added for key, value in part.items()}
        described = merge_dicts(own, len(parameters), shards.comm.device, shards.comm.group)
        found = {parameters[number]: rebuilt(entry, _placeholder) for number, entry in described.items()}
        found |= shards.unsharded_state()
        in_order = {parameter: found.pop(parameter) for parameter in parameters if parameter in found}
        return state_dict_with(optimizer, defaultdict(dict, in_order | found))

    def _add_entry(self, owner: KeyPath, entry: StateEntry, param_shard: ParamShard, split: Split | None) -> StateEntry:
        def describe(value: Any, path: KeyPath) -> Any:
            if not isinstance(value, Tensor) or _private_torch.is_composite(value):
                return value
            if len(path) == 1 and is_per_element(value, param_shard):
                layout = param_shard.layout._replace(dtype=value.dtype)
                return self._add((*owner, *path), layout, blocks_of_shard(value, param_shard), split)
            if (
                param_shard.is_full and split is None and value.numel() > 1 and is_plain(value)
            ):  # such as a preconditioner
                return self._add((*owner, *path), TensorLayout.of(value), [Block.full(value)], None)
            return value.detach().to("cpu", copy=True)

        return rebuilt(entry, describe)


def is_plain(value: object) -> bool:
    """Whether it is a tensor that blocks can describe."""
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested or value.is_conj() or value.is_neg())
        and value.numel() > 0
    )


def _placeholder(node: Any, _: KeyPath) -> Any:
    return ShardedPlaceholder.of(node) if isinstance(node, Description) else node


def _address(tensor: Tensor) -> Hashable:
    return str(tensor.device), tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def _writes(bucket: Bucket, mesh: Mesh) -> bool:
    """Whether this rank writes its bucket shard. Under hybrid sharding, the ranks that hold it share the buckets."""
    replicas = bucket.entries[0].replicas
    rank = mesh.rank
    bucket_shards = len(bucket.bounds) - 1
    position, size = (rank, mesh.world_size) if replicas is None else (replicas.position_of(rank), replicas.size)
    # The keys of identical blocks are evenly spaced, so without the hash one host could get them all.
    return position // bucket_shards == digest(bucket.key) % (size // bucket_shards)


def _byte_fractions(tensors: list[Tensor]) -> list[float]:
    """Where each tensor's middle lies among all their bytes, in [0, 1). It spreads the writing evenly over ranks."""
    fractions = []
    before = 0
    total = sum(tensor.nbytes for tensor in tensors) + 1
    for tensor in tensors:
        fractions.append((before + tensor.nbytes // 2) / total)
        before += tensor.nbytes
    return fractions
