"""What this rank has of a checkpoint's tensors. Nothing is gathered or copied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.checkpoint.trees import Path, rebuilt
from lightning_zero.comm.agreement import gather_objects
from lightning_zero.core.blocks import Block, blocks_of_piece, in_whole
from lightning_zero.core.layout import Bucket, Geometry, Piece
from lightning_zero.core.optimizer import ShardedOptimizer, state_dict_with
from lightning_zero.core.placement import Split, split_of
from lightning_zero.core.slots import find_new_slots
from lightning_zero.core.state import Entry, is_per_element
from lightning_zero.core.units.keeper import Keeper
from lightning_zero.core.units.whole import deferred_state_dict, providers_of

_NO_VALUES = (
    'With `checkpoint_format="sharded"`, no rank has this tensor whole. `on_save_checkpoint` can rename or drop it. To '
    'compute with it, call `state_dict()` on every rank there, or use `checkpoint_format="full"`.'
)


@dataclass(frozen=True)
class Description:
    identity: Hashable  # the same on every rank
    geometry: Geometry


class SpreadTensor(Tensor):
    """Stands in a checkpoint's dict for a tensor whose blocks several ranks will write."""

    description: Description

    __torch_function__ = _private_torch.disabled_torch_function

    @classmethod
    def of(cls, description: Description) -> SpreadTensor:
        shape, stride, dtype = description.geometry
        spread = _private_torch.make_wrapper(cls, shape, stride, torch.empty(0, dtype=dtype, device="cpu"))
        spread.description = description
        return spread

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls.of(args[0].description)
        raise RuntimeError(_NO_VALUES)

    def __deepcopy__(self, memo: dict[int, Any]) -> SpreadTensor:
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError(_NO_VALUES)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<tensor that is spread over the ranks, shape {tuple(self.shape)}, {self.dtype}>"


class Pieces:
    """For one save. Every rank makes the same calls.

    Attributes:
        blocks: Those that this rank is to write, by identity. Of each element, exactly one rank has a block.
    """

    def __init__(self) -> None:
        self.blocks: dict[Hashable, list[Block]] = {}
        self._common: dict[Hashable, Hashable] = {}  # the identities of whole parameters, by address
        self._optimizers = 0

    def describe(self, tensor: Tensor) -> Description:
        """Of any tensor in this rank's checkpoint. If no other rank is known to have it, this one writes it."""
        if isinstance(tensor, SpreadTensor):
            return tensor.description
        if (identity := self._common.get(_address(tensor))) is None:
            self.blocks[identity := _address(tensor)] = [Block.whole(tensor.detach())]
        return Description(identity, Geometry.of(tensor))

    # The model

    def state_dict(self, module: nn.Module, is_synchronized: bool) -> dict[str, Any]:
        """If the ranks' whole parameters are known to be equal, they share the writing of those too."""
        accesses = providers_of(module.parameters())
        state, names = deferred_state_dict(module, accesses), {id(p): name for name, p in module.named_parameters()}
        spread: dict[int, SpreadTensor] = {}
        for access in accesses:
            access.keeper.meet("saving a checkpoint")
            spread |= self._add_kept(access.keeper, names)
        spread |= self._add_parts((p for p in module.parameters() if id(p) not in spread), names)
        if is_synchronized:
            slots = find_new_slots(module, [])
            self._add_common([s.parameter for s in slots if not (s.stays_whole or id(s.parameter) in spread)], names)
        for name, value in list(state.items()):
            state[name] = spread.get(id(value), value)
        return state

    def _add_kept(self, keeper: Keeper, names: dict[int, str]) -> dict[int, SpreadTensor]:
        spread = {}
        for chunk in (chunk for unit in keeper.units for chunk in unit.chunks):
            own = {piece.position: piece for piece in chunk.bucket.pieces} if _writes(chunk.bucket) else {}
            for position, (parameter, member) in enumerate(zip(chunk.parameters, chunk.bucket.members, strict=True)):
                if (name := names.get(id(parameter))) is not None:
                    split, piece = split_of(parameter), own.get(position)
                    blocks = [] if piece is None else blocks_of_piece(piece.of_chunk(chunk.flat), piece)
                    spread[id(parameter)] = SpreadTensor.of(self._add(name, member.geometry, blocks, split))
        return spread

    def _add_parts(self, parameters: Iterable[Tensor], names: dict[int, str]) -> dict[int, SpreadTensor]:
        parts, spread = [(parameter, split) for parameter in parameters if (split := split_of(parameter))], {}
        for (part, split), turn in zip(parts, _turns([part for part, _ in parts]), strict=True):
            replicas = split.team.partition.across
            writes = replicas.position_of(dist.get_rank()) == int(turn * replicas.size)
            blocks = [Block.whole(part.detach())] if writes else []
            spread[id(part)] = SpreadTensor.of(self._add(names[id(part)], Geometry.of(part), blocks, split))
        return spread

    def _add_common(self, parameters: list[Tensor], names: dict[int, str]) -> None:
        plain = [parameter for parameter in parameters if is_plain(parameter.data)]
        for parameter, turn in zip(plain, _turns(plain), strict=True):
            self._common[_address(parameter)] = names[id(parameter)]
            if dist.get_rank() == int(turn * dist.get_world_size()):
                self.blocks[names[id(parameter)]] = [Block.whole(parameter.detach())]

    def _add(self, identity: Hashable, own: Geometry, blocks: list[Block], split: Split | None) -> Description:
        self.blocks[identity] = in_whole(blocks, split, once=True)
        whole = own if split is None else Geometry.of(torch.empty(split.whole_shape, dtype=own.dtype, device="meta"))
        return Description(identity, whole)

    # The optimizers

    @torch.inference_mode(False)
    @torch.no_grad()
    def optimizer_state(self, optimizer: ShardedOptimizer) -> dict[str, Any]:
        """The ranks exchange which state there is, and its small values, such as step counts."""
        shards, self._optimizers = optimizer._shards, self._optimizers + 1
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        own = {
            numbers[id(parameter)]: self._add_entry((self._optimizers, numbers[id(parameter)]), entry, piece, split)
            for parameter, bucket, piece, split, entry in shards.own_entries()
            if entry and id(parameter) in numbers and _writes(bucket)
        }
        described: dict[int, Entry] = {}
        for theirs in reversed(gather_objects(own, shards.channel.device, shards.channel.group)):
            described |= theirs
        found = {parameters[number]: rebuilt(entry, _stand_in) for number, entry in described.items()}
        found |= shards.unsharded_state()
        in_order = {parameter: found.pop(parameter) for parameter in parameters if parameter in found}
        return state_dict_with(optimizer, defaultdict(dict, in_order | found))

    def _add_entry(self, owner: Path, entry: Entry, piece: Piece, split: Split | None) -> Entry:
        def describe(value: Any, path: Path) -> Any:
            if not isinstance(value, Tensor):
                return value
            if len(path) == 1 and is_per_element(value, piece):
                geometry = piece.geometry._replace(dtype=value.dtype)
                return self._add((*owner, *path), geometry, blocks_of_piece(value, piece), split)
            if piece.is_whole and split is None and value.numel() > 1 and is_plain(value):  # such as a preconditioner
                return self._add((*owner, *path), Geometry.of(value), [Block.whole(value)], None)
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


def _stand_in(node: Any, _: Path) -> Any:
    return SpreadTensor.of(node) if isinstance(node, Description) else node


def _address(tensor: Tensor) -> Hashable:
    return str(tensor.device), tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def _writes(bucket: Bucket) -> bool:
    """With `shard_size`, several ranks hold the same chunk. They take turns."""
    replicas, rank, chunks = bucket.members[0].replicas, dist.get_rank(), len(bucket.bounds) - 1
    position, size = (rank, dist.get_world_size()) if replicas is None else (replicas.position_of(rank), replicas.size)
    return position // chunks == bucket.key % (size // chunks)


def _turns(tensors: list[Tensor]) -> list[float]:
    """Where each one's middle lies among all their bytes, from 0 to below 1."""
    turns, before, total = [], 0, sum(tensor.nbytes for tensor in tensors) + 1
    for tensor in tensors:
        turns.append((before + tensor.nbytes // 2) / total)
        before += tensor.nbytes
    return turns
