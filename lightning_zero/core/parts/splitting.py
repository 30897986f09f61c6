"""The changes that spread one model over the ranks. They can be suspended and undone."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.topology import Grid, Team
from lightning_zero.core.parts.state_dict import hook_state_dict
from lightning_zero.core.placement import PLACEMENT, Placement, Split, split_of
from lightning_zero.core.replicas import check_replicas
from lightning_zero.core.settings import RANK_TIMEOUT
from lightning_zero.errors import SetupError

_ABSENT = object()


class _Patch(NamedTuple):
    module: weakref.ref[nn.Module]  # parameters refer to the splitting, and must not keep their model alive
    name: str
    original: object


class Splitting:
    """First it collects what to change, so that a refusal leaves the model as it was. `apply` then changes it.

    Attributes:
        notes: Lines for the start-up report.
        rank_timeout: How long a layer may wait for ranks that may never come.
        built_sharded: The model was on the meta device, so it has never been whole.
    """

    def __init__(self, model: nn.Module, grid: Grid, rank_timeout: timedelta = RANK_TIMEOUT) -> None:
        _private_torch.SPLITTING.check()
        self.grid, self.rank_timeout = grid, rank_timeout
        self.notes: list[str] = []
        self.built_sharded = any(parameter.is_meta for parameter in model.parameters())
        self._model = weakref.ref(model)
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._placements: dict[int, tuple[Tensor, Placement]] = {}
        self._wanted: dict[tuple[nn.Module, str], object] = {}
        self._patches: list[_Patch] = []
        self._handles: list[Any] = []

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    # Collecting

    def split(
        self,
        parameter: Tensor,
        dim: int,
        parts: Sequence[Sequence[tuple[int, int]]],
        team: Team,
        divisor: int,
        gates_backward: bool = False,
    ) -> None:
        """Leave the team's rank i with the index ranges `parts[i]`.

        Args:
            divisor: What the sum of the replicas' gradients is divided by.
            gates_backward: The team's ranks have different batches, and the layer calls `before_exchange`.
        """
        if type(parameter) is not nn.Parameter:
            raise SetupError(
                f"`{self._names[id(parameter)]}` is a {type(parameter).__name__}, and only plain parameters can be "
                "split. Split the model before it is sharded, and leave quantized and lazy layers out."
            )
        split = Split(tuple(parameter.shape), dim % parameter.ndim, tuple(map(tuple, parts)), team)
        replica_size = self.grid.world_size // team.size
        self._place(parameter, Placement(split.dim, team.size, None, replica_size, split, divisor, gates_backward))

    def keep_whole(self, parameter: Tensor, divisor: int) -> None:
        """Divide the sum of all ranks' gradients by `divisor`, and not by their number."""
        self._place(parameter, Placement(None, 1, None, self.grid.world_size, _divisor=divisor))

    def patch(self, module: nn.Module, name: str, value: object) -> None:
        """Set a plain attribute, such as `forward` or a size, for as long as the module is split."""
        self._wanted[module, name] = value

    def is_placed(self, parameter: Tensor) -> bool:
        return id(parameter) in self._placements

    def _place(self, parameter: Tensor, placement: Placement) -> None:
        if self._placements.setdefault(id(parameter), (parameter, placement))[1] != placement:
            raise SetupError(
                f"`{self._names[id(parameter)]}` is shared by layers that would split it in different ways. Split "
                "them alike, or leave them all whole."
            )

    # Changing

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(self, device: torch.device | None) -> None:
        """Cut rank 0's values, which travel over `device`. Every rank calls it. With None there are no other ranks."""
        if device is not None:
            check_replicas(self.model, device, with_buffers=False, anywhere=True)
        groups: dict[Team | None, dist.ProcessGroup | None] = {}
        for parameter, placement in self._placements.values():
            team = None if placement._split is None else placement._split.team
            if team not in groups:
                groups[team] = None if device is None else self._connect(team, device)
            if placement._split is not None:
                _private_torch.reshape_parameter(parameter, _part_of_rank_0(parameter, placement._split, device))
            vars(parameter)[PLACEMENT] = replace(placement, replica_group=groups[team], _splitting=self)
        for (module, name), value in self._wanted.items():
            self._patches.append(_Patch(weakref.ref(module), name, _exchange(module, name, value)))
        self._wanted, self._handles = {}, hook_state_dict(self.model)

    def _connect(self, team: Team | None, device: torch.device) -> dist.ProcessGroup | None:
        """Return the group of the replicas."""
        if team is None:
            return dist.group.WORLD
        return Team(team.connect(device).partition.across, self.grid.rank).connect(device).group

    @contextmanager
    def suspended(self, module: nn.Module, wholes: dict[int, nn.Parameter]) -> Iterator[None]:
        """Inside, `module` is plain, and has `wholes` in place of the parameters with those ids."""
        inside = set(module.modules())
        patches = [(target, patch) for patch in self._patches if (target := patch.module()) in inside]
        values = [_exchange(target, patch.name, patch.original) for target, patch in patches if target is not None]
        owned = [
            (owner, name, parameter)
            for owner in inside
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if id(parameter) in wholes
        ]
        for owner, name, parameter in owned:
            setattr(owner, name, wholes[id(parameter)])
        try:
            yield
        finally:
            for owner, name, parameter in owned:
                setattr(owner, name, parameter)
            for (target, patch), value in zip(patches, values, strict=True):
                _exchange(target, patch.name, value)

    @torch.inference_mode(False)
    def undo(self) -> None:
        """Leave a plain model, with the joined parameters on the CPU. Every rank calls it."""
        for parameter, placement in self._placements.values():
            if placement._split is not None:
                _private_torch.reshape_parameter(parameter, placement._split.join(parameter).cpu())
            del vars(parameter)[PLACEMENT]
        for patch in self._patches:
            _exchange(patch.module(), patch.name, patch.original)
        for handle in self._handles:
            handle.remove()
        self._placements, self._patches, self._handles = {}, [], []


def splittings_of(parameters: Iterable[Tensor]) -> list[Splitting]:
    placements = (vars(parameter).get(PLACEMENT) for parameter in parameters)
    return list(dict.fromkeys(placement._splitting for placement in placements if placement is not None))


def split_parameters(module: nn.Module) -> list[tuple[nn.Parameter, Split]]:
    return [(parameter, split) for parameter in module.parameters() if (split := split_of(parameter))]


def _part_of_rank_0(parameter: Tensor, split: Split, device: torch.device | None) -> Tensor:
    if parameter.is_meta or device is None:
        return split.cut(parameter.data)
    whole = parameter.data.to(device).contiguous()
    dist.broadcast(whole, 0)
    return split.cut(whole).to(parameter.device)


def _exchange(module: nn.Module | None, name: str, value: object) -> object:
    attributes = {} if module is None else vars(module)
    previous = attributes.pop(name, _ABSENT)
    if value is not _ABSENT:
        attributes[name] = value
    return previous
