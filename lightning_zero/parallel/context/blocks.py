"""Finds a model's blocks, and patches them and the modules around them for context parallelism."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

from lightning_zero import _private_torch
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core.model_parallel import ModelParallel
from lightning_zero.core.params.wrap_policy import find_blocks
from lightning_zero.core.patch import ForwardPatch, class_names, has_forward
from lightning_zero.errors import SetupError
from lightning_zero.moe.layer import MoE
from lightning_zero.parallel.context.attention import (
    current_handler,
    stop_handling,
)
from lightning_zero.parallel.context.calls import BlockCall, BlockForward
from lightning_zero.parallel.context.tokens import (
    SumOverPeers,
    TokenShard,
    as_plain,
)
from lightning_zero.parallel.tensor.input_sync import InputSync, InputSyncForward

_ATTENTION = re.compile("attn|attention|mha", re.IGNORECASE)


def split_tokens(model_parallel: ModelParallel) -> None:
    """Record that the model is context-parallel, or refuse it. `ContextParallel` does the rest, during each run."""
    mesh = model_parallel.mesh
    blocks = _blocks_of(model_parallel.model)
    for name, block in blocks.items():
        _refuse_mixing_in_training(name, block)
        for parameter in block.parameters():
            if not model_parallel.is_placed(parameter):
                model_parallel.keep_replicated(parameter, mesh.world_size)
    model_parallel.peers_may_differ = any(map(_may_route_tokens, blocks.values()))
    kinds = " and ".join(dict.fromkeys(type(block).__name__ for block in blocks.values()))
    model_parallel.notes.append(
        f"Context parallelism splits each sequence over {mesh.context.size} ranks, inside {len(blocks)} x {kinds}."
    )


def _blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the blocks by name. If some lists of them have attention, the others, such as a stem, stay whole."""
    chosen = set(map(_private_torch.uncompiled, find_blocks(model)))
    lists: dict[str, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        parent = name.removesuffix("._orig_mod").rpartition(".")[0]
        if module in chosen and has_forward(module) and not isinstance(module, torch.jit.ScriptModule):
            lists.setdefault(parent, {})[name] = module
    attending = [blocks for blocks in lists.values() if any(map(_seems_to_attend, blocks.values()))]
    if not lists:
        raise SetupError(
            f"`context_parallel_size` splits the tokens inside a model's blocks, and {type(model).__name__} has none. "
            "A block is a module of several layers in an `nn.ModuleList` or `nn.Sequential`."
        )
    return {name: block for blocks in attending or lists.values() for name, block in blocks.items()}


def _seems_to_attend(block: nn.Module) -> bool:
    for name, module in block.named_modules():
        methods = (getattr(each, "__code__", None) for cls in type(module).__mro__ for each in vars(cls).values())
        words = [name, type(module).__name__, *(word for code in methods if code for word in code.co_names)]
        if any(map(_ATTENTION.search, words)):
            return True
    return False


def _refuse_mixing_in_training(name: str, block: nn.Module) -> None:
    """These mix tokens in ways that a trial could miss."""
    for own, module in block.named_modules(prefix=name):
        if "_BatchNorm" in class_names(module):
            raise SetupError(f"Context parallelism cannot split the tokens of `{own}`, whose statistics span them all.")
        if isinstance(module, MoE) and module.capacity_factor is not None:
            raise SetupError(
                f"Context parallelism cannot split the tokens of `{own}`, since they compete for its experts' "
                "capacity. Pass `capacity_factor=None`."
            )


def _may_route_tokens(block: nn.Module) -> bool:
    """Whether it has a list of like modules, of which this rank's tokens may reach only some."""
    lists = (each for each in block.modules() if isinstance(each, nn.ModuleList | nn.ModuleDict))
    return any(len(kinds := [type(child) for child in each.children()]) > len(set(kinds)) for each in lists)


class ContextParallel:
    """The patches of one model. They go on last, so that activation checkpointing keeps only this rank's tokens."""

    def __init__(self, model_parallel: ModelParallel) -> None:
        model = model_parallel.model
        blocks = _blocks_of(model)
        last = {name.removesuffix("._orig_mod").rpartition(".")[0]: name for name in blocks}.values()
        self._patches: list[ForwardPatch] = [
            BlockForward(block, name, model_parallel, is_last=name in last) for name, block in blocks.items()
        ]
        for module in dict.fromkeys(each for block in blocks.values() for each in block.modules()):
            if isinstance(module, MoE):
                self._patches.append(_RouterForward(module.router))
        input_sync = InputSync(model_parallel.mesh)
        self._patches += [_ModelForward(each, model_parallel, input_sync) for each in _callers(model, list(blocks))]
        for patch in self._patches:
            patch.apply()

    def remove(self) -> None:
        stop_handling()
        while self._patches:
            self._patches.pop().remove()


def _callers(model: nn.Module, names: list[str]) -> list[nn.Module]:
    """Return the modules that call the blocks, and the whole models around those."""
    found = []
    for name in names:
        path = name.removesuffix("._orig_mod").split(".")
        around = (model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path))))
        callers = [each for each in around if has_forward(each) and _private_torch.uncompiled(each) is each]
        found += [each for each in callers if each in (callers[0], model) or "PreTrainedModel" in class_names(each)]
    return list(dict.fromkeys(found))


class _ModelForward(ForwardPatch):
    """Checks that the peers have the same input, and returns plain tensors, which one rank may then use alone."""

    def __init__(self, module: nn.Module, model_parallel: ModelParallel, input_sync: InputSync) -> None:
        super().__init__(module)
        self._model_parallel = model_parallel
        self._input_sync = input_sync

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_applied or self._model_parallel.is_suspended:
            return self.__wrapped__(*args, **kwargs)
        return self._synchronized(args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _synchronized(self, args: Any, kwargs: Any) -> Any:
        timeouts = Timeouts(self._model_parallel.rank_timeout)
        is_recomputed = _private_torch.in_backward()
        forward = (
            self.__wrapped__
            if is_recomputed
            else InputSyncForward(self.module, self.__wrapped__, self._input_sync, timeouts)
        )
        return _with_plain_tensors(forward(*args, **kwargs))


@torch.compiler.disable
def _with_plain_tensors(output: Any) -> Any:
    has_shards = any(isinstance(leaf, TokenShard) for leaf in _private_torch.flatten(output))
    return _private_torch.map_tensors(as_plain, output) if has_shards else output


class _RouterForward(ForwardPatch):
    """Makes the load and the losses of one of our routers those of all tokens."""

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        if isinstance(call := current_handler(), BlockCall):
            return self.__wrapped__(*args, lambda term: SumOverPeers.apply(term, call.split.axis, call.begin_backward))
        return self.__wrapped__(*args)
