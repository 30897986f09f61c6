"""Gives full parameters to the user, for `gathered()` blocks and for state dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_zero.core import slice_guard
from lightning_zero.core.model_parallel import require_all_ranks, state_dict_with_slices
from lightning_zero.core.offload import Offload
from lightning_zero.core.params.manager import ParamManager
from lightning_zero.core.params.overlap import wait_for_gathers
from lightning_zero.core.params.sharded import ShardedParameters, sharded_parameters_of
from lightning_zero.core.placement import split_of
from lightning_zero.core.replicas import DIFFERENT_WRITES, checksum, digest
from lightning_zero.core.sharded_param import is_sharded

Selection = Callable[[str, Any], bool]  # whether to keep an entry of a state dict


@contextmanager
def summon_full_params(owner: ShardedParameters, parameters: Iterable[Tensor]) -> Iterator[None]:
    manager = owner.manager
    modules = [module for module in manager.modules_of(parameters) if not module.pins]
    if not modules:  # nested in another such block, which some ranks may do without the others, so no barrier
        yield
        return
    _barrier_on(manager, "`gathered()`", sorted(module.name for module in modules), patient=False)
    with ExitStack() as pins:
        pins.callback(manager.reshard)
        for unit in dict.fromkeys(module.unit for module in modules):
            copies = unit.start_all_gather().wait()
            if unit.copies is None:
                manager.install(unit, copies)
            unit.refresh(copies, only_rounded=True)
        del copies
        for module in modules:
            module.pin()
            pins.callback(module.unpin)
        common = [each.parameter for module in modules for each in module.locations if not split_of(each.parameter)]
        before = checksum(common)
        yield
        after = checksum(common)
    if not manager.barrier("the end of `gathered()`", 0 if after == before else after).unanimous:
        raise RuntimeError(DIFFERENT_WRITES)


def deferred_state_dict(model: nn.Module, owners: Iterable[ShardedParameters]) -> dict[str, Any]:
    """`model.state_dict()` without communication: sharded and split parameters appear as they are, not gathered."""
    wait_for_gathers()
    with ExitStack() as deferrals:
        for owner in owners:
            deferrals.enter_context(owner.access.deferring_detach())
        return state_dict_with_slices(model)


@slice_guard.suspended()
def gather_state_dict(
    model: nn.Module, keep: bool, patient: bool, call: str, copy: bool = False, select: Selection | None = None
) -> dict[str, Any]:
    """`model.state_dict()`, with sharded and split parameters gathered to the CPU a few at a time.

    Ranks that don't `keep` them get meta tensors. With `copy`, all other tensors are copied to the CPU too. The sharded
    parameters that `select` rejects are left out, and so are never gathered.
    """
    owners = sharded_parameters_of(model.parameters())
    state = deferred_state_dict(model, owners)
    for name, value in list(state.items()):
        if select is not None and is_sharded(value) and not split_of(value) and not select(name, value):
            del state[name]
    full_tensors: dict[int, Tensor] = {}
    listed = {id(value) for value in state.values()}

    def collect(parameter: Tensor, values: Tensor, offload: Offload | None = None) -> None:
        if id(parameter) in listed:
            full = split.all_gather(values) if (split := split_of(parameter)) else values
            if keep and not copy and offload is not None and offload.is_active:
                full_tensors[id(parameter)] = offload.copy_for_saving(full)
            else:
                full_tensors[id(parameter)] = full.to("cpu" if keep else "meta", copy=split is None)

    for owner in owners:
        manager = owner.manager
        if units := manager.units_of(state.values()):
            _barrier_on(manager, call, [unit.name for unit in units], patient)
            owner.offload.begin_saving()
        for unsharded in (each for unit in units for each in unit.start_all_gather().wait()):
            for parameter, view in zip(unsharded.bucket_shard.parameters, unsharded.views, strict=True):
                collect(parameter, view, owner.offload)
        if units:
            owner.offload.check()
    parts = {id(value): (value, split) for value in state.values() if (split := split_of(value))}
    for number, (part, split) in enumerate(parts[key] for key in list(parts) if key not in full_tensors):
        if number == 0:
            require_all_ranks(split, call, patient)
        collect(part, part)
    copies: dict[object, Tensor] = {}  # so that tied tensors stay tied
    for name, value in list(state.items()):
        if id(value) in full_tensors:
            state[name] = full_tensors[id(value)]
        elif copy and isinstance(value, Tensor):
            key = name if value.is_sparse else (value.data_ptr(), value.shape, value.stride(), value.dtype)
            state[name] = copies[key] = copies[key] if key in copies else value.to("cpu", copy=True)
    return state


def _barrier_on(manager: ParamManager, what: str, names: list[str], patient: bool) -> None:
    limit = None if patient else manager.prefetcher.limit
    if not manager.barrier(what, digest(names), limit).unanimous:
        raise RuntimeError(f"The ranks came to {what} for different modules. Use the same one on every rank.")
