"""Applies tensor and expert parallelism to a model in place, in a way that can be suspended and undone.

A split model still shows full tensors where users expect DDP's: hooks convert them in `state_dict()` and
`load_state_dict()`, and `unsplit` and `gathered_on_use` swap them in temporarily. `check_loss` catches a loss that uses
a local slice as if it were the full tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh, MeshAxis
from lightning_zero.comm.sync.consensus import same_everywhere
from lightning_zero.comm.sync.timeouts import RANK_TIMEOUT
from lightning_zero.core.lazy_tensor import drop_pages, local_slice_of
from lightning_zero.core.placement import PLACEMENT, Placement, Split, split_of
from lightning_zero.core.replicas import DIFFERENT_WRITES, check_replicas, checksum
from lightning_zero.core.sharded_param import ShardedParameter, providers
from lightning_zero.errors import SetupError

_ABSENT = object()


class _Patch(NamedTuple):
    """A module attribute that was replaced, with the value to restore."""

    module: weakref.ref[nn.Module]  # weak: parameters refer to `ModelParallel`, and must not keep the model alive
    name: str
    original: object


class ModelParallel:
    """The splits and attribute patches that spread one model over the ranks.

    They are only recorded until `apply` is called, so that an error in between leaves the model as it was.

    Attributes:
        notes: Lines for the start-up report.
        rank_timeout: How long a layer may wait for ranks that may never come.
        built_sharded: The model was on the meta device, so its full weights have never been in memory.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, rank_timeout: timedelta = RANK_TIMEOUT) -> None:
        _private_torch.SPLITTING.check()
        self.mesh = mesh
        self.rank_timeout = rank_timeout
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

    # Recording the changes

    def split(
        self,
        parameter: Tensor,
        dim: int,
        ranges_by_rank: Sequence[Sequence[tuple[int, int]]],
        axis: MeshAxis,
        divisor: int,
        has_backward_collectives: bool = False,
    ) -> None:
        """Record that rank i of `axis` keeps the index ranges `ranges_by_rank[i]` along `dim`.

        Args:
            divisor: What the sum of the replicas' gradients is divided by.
            has_backward_collectives: The ranks of the axis have different batches, and the layer calls
                `before_exchange` (`params/sharded.py`) before each of its collectives.
        """
        if type(parameter) is not nn.Parameter:
            raise SetupError(
                f"`{self._names[id(parameter)]}` is a {type(parameter).__name__}, and only plain parameters can be "
                "split. Split the model before it is sharded, and leave quantized and lazy layers out."
            )
        split = Split(tuple(parameter.shape), dim % parameter.ndim, tuple(map(tuple, ranges_by_rank)), axis)
        replica_size = self.mesh.world_size // axis.size
        self._place(
            parameter, Placement(split.dim, axis.size, None, replica_size, split, divisor, has_backward_collectives)
        )

    def keep_replicated(self, parameter: Tensor, divisor: int) -> None:
        """Leave the parameter unsplit, but divide its summed gradient by `divisor` in place of the world size."""
        self._place(parameter, Placement(None, 1, None, self.mesh.world_size, _divisor=divisor))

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

    # Applying and undoing them

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(self, device: torch.device | None) -> None:
        """Slice rank 0's values, and patch the modules. Every rank must call it.

        The values are broadcast on `device`. Pass None if there are no other ranks.
        """
        if device is not None:
            check_replicas(self.model, self.mesh, device, with_buffers=False, anywhere=True)
        groups: dict[MeshAxis | None, dist.ProcessGroup | None] = {}
        for parameter, placement in self._placements.values():
            axis = None if placement._split is None else placement._split.axis
            if axis not in groups:
                groups[axis] = None if device is None else self._connect(axis, device)
            if placement._split is not None:
                _private_torch.reshape_parameter(parameter, _local_slice_of_rank_0(parameter, placement._split, device))
            vars(parameter)[PLACEMENT] = replace(placement, replica_group=groups[axis], _model_parallel=self)
        for (module, name), value in self._wanted.items():
            self._patches.append(_Patch(weakref.ref(module), name, _swap_attribute(module, name, value)))
        self._wanted = {}
        self._handles = hook_state_dict(self.model)

    def _connect(self, axis: MeshAxis | None, device: torch.device) -> dist.ProcessGroup | None:
        """Create the process groups for `axis`, and return that of this rank's replicas."""
        if axis is None:
            return self.mesh.group
        return MeshAxis(axis.connect(device).partition.across, self.mesh.rank).connect(device).group

    @contextmanager
    def suspended(self, module: nn.Module, full_tensors: dict[int, nn.Parameter]) -> Iterator[None]:
        """Temporarily undo the patches in `module`, and swap in `full_tensors` for the parameters with those ids."""
        inside = set(module.modules())
        patches = [(target, patch) for patch in self._patches if (target := patch.module()) in inside]
        values = [
            _swap_attribute(target, patch.name, patch.original) for target, patch in patches if target is not None
        ]
        owned = [
            (owner, name, parameter)
            for owner in inside
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if id(parameter) in full_tensors
        ]
        for owner, name, parameter in owned:
            setattr(owner, name, full_tensors[id(parameter)])
        try:
            yield
        finally:
            for owner, name, parameter in owned:
                setattr(owner, name, parameter)
            for (target, patch), value in zip(patches, values, strict=True):
                _swap_attribute(target, patch.name, value)

    @torch.inference_mode(False)
    def undo(self) -> None:
        """Restore the plain model, with the split parameters all-gathered onto the CPU. Every rank must call it."""
        for parameter, placement in self._placements.values():
            if placement._split is not None:
                _private_torch.reshape_parameter(parameter, placement._split.all_gather(parameter).cpu())
            del vars(parameter)[PLACEMENT]
        for patch in self._patches:
            _swap_attribute(patch.module(), patch.name, patch.original)
        for handle in self._handles:
            handle.remove()
        self._placements = {}
        self._patches = []
        self._handles = []


def model_parallels_of(parameters: Iterable[Tensor]) -> list[ModelParallel]:
    placements = (vars(parameter).get(PLACEMENT) for parameter in parameters)
    return list(dict.fromkeys(placement._model_parallel for placement in placements if placement is not None))


def split_parameters(module: nn.Module) -> list[tuple[nn.Parameter, Split]]:
    return [(parameter, split) for parameter in module.parameters() if (split := split_of(parameter))]


def _local_slice_of_rank_0(parameter: Tensor, split: Split, device: torch.device | None) -> Tensor:
    if parameter.is_meta or device is None:
        return split.slice(parameter.data)
    full = parameter.data.to(device).contiguous()
    dist.broadcast(full, 0)
    return split.slice(full).to(parameter.device)


def _swap_attribute(module: nn.Module | None, name: str, value: object) -> object:
    attributes = {} if module is None else vars(module)
    previous = attributes.pop(name, _ABSENT)
    if value is not _ABSENT:
        attributes[name] = value
    return previous


_deferring = ContextVar("deferring", default=False)


@contextmanager
def deferring_gathers() -> Iterator[None]:
    """Let `state_dict()` list the split parameters themselves, and not communicate."""
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def require_all_ranks(split: Split, what: str, patient: bool = False) -> None:
    way_out = "Call it on every rank, and then use the result on one."
    split.axis.barrier(what, "each holds a part of some parameters", way_out, patient)


def hook_state_dict(model: nn.Module) -> list[RemovableHandle]:
    handles = []
    for module in model.modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        if splits := {name: split for name, parameter in own if (split := split_of(parameter))}:
            handles.append(_private_torch.hook_state_dict(module, _GatherHook(splits)))
            handles.append(module.register_load_state_dict_pre_hook(_SliceHook(splits)))
    return handles


class _Hook:
    """The base of the state-dict hooks. It holds no parameter, so that it also works on a deep copy of the module."""

    def __init__(self, splits: dict[str, Split]) -> None:
        self._splits = splits

    def _split_entries(
        self, module: nn.Module, state: dict[str, Any], prefix: str
    ) -> Iterator[tuple[str, Tensor, Split]]:
        for name, split in self._splits.items():
            parameter = getattr(module, name)
            if isinstance(state.get(prefix + name), Tensor) and parameter.shape != split.full_shape:
                yield prefix + name, parameter, split

    def __deepcopy__(self, memo: Any) -> _Hook:
        return self

    def __reduce__(self) -> Any:
        return type(self), ({},)  # only an unsplit module can be pickled


class _GatherHook(_Hook):
    """Replaces local slices by full tensors in the result of `state_dict()`."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for key, parameter, split in self._split_entries(module, state, prefix):
            if state[key] is parameter or parameter.is_meta:  # `keep_vars`
                continue
            if _deferring.get() and split_of(parameter):
                state[key] = parameter
            else:
                require_all_ranks(split, "`state_dict()`")
                state[key] = split.all_gather(state[key]).to(parameter.device)


class _SliceHook(_Hook):
    """Replaces full tensors by local slices in the input of `load_state_dict()`."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        for key, _, split in self._split_entries(module, state, prefix):
            if (full := state[key]).shape == split.full_shape:
                state[key] = local_slice_of(full, split)
                drop_pages(full)
            else:
                del state[key]
                reports[-1].append(f"size mismatch for {key}: {tuple(full.shape)} is not {split.full_shape}.")


# These initializers read no values and treat all rows alike, so they can run one row at a time.
_FILLS = frozenset(
    [Tensor.normal_, Tensor.uniform_, Tensor.zero_, Tensor.fill_, nn.init.normal_, nn.init.uniform_, nn.init.constant_]
)


@contextmanager
def unsplit(module: nn.Module) -> Iterator[None]:
    """Temporarily give the module its full parameters and its original layers.

    On exit the values are copied back to the local slices, so all ranks must have made the same writes.
    """
    slices = split_parameters(module)
    if not slices:
        yield
        return
    require_all_ranks(slices[0][1], "`gathered()`")
    with torch.inference_mode(False):
        full_tensors = {
            id(local): nn.Parameter(split.all_gather(local).to(local.device), local.requires_grad)
            for local, split in slices
        }
    for full in full_tensors.values():
        if full.requires_grad:
            full.register_post_accumulate_grad_hook(_refuse_gradient)
    with _replaced(module, full_tensors):
        yield
    if not same_everywhere(checksum(full_tensors.values()), slices[0][1].axis.device):
        raise RuntimeError(DIFFERENT_WRITES)
    for local, split in slices:
        local.data.copy_(split.slice(full_tensors[id(local)].data))


@contextmanager
def gathered_on_use(module: nn.Module) -> Iterator[None]:
    """Like `unsplit`, but all-gather a parameter only when it is used. All ranks must run the same initializers."""
    gatherers = {id(local): _GatherOnUse(local, split) for local, split in split_parameters(module)}
    with _replaced(module, {key: gatherer.full for key, gatherer in gatherers.items()}):
        yield
    for gatherer in gatherers.values():
        gatherer.write_back()


@contextmanager
def _replaced(module: nn.Module, full_tensors: dict[int, nn.Parameter]) -> Iterator[None]:
    with ExitStack() as stack:
        for model_parallel in model_parallels_of(module.parameters()):
            stack.enter_context(model_parallel.suspended(module, full_tensors))
        yield


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError("A split parameter cannot be trained inside `gathered()`. Run that forward pass outside it.")


class _GatherOnUse:
    """Provides the full form of one split parameter, and all-gathers it when its values are first needed."""

    def __init__(self, local: Tensor, split: Split) -> None:
        self._local = local
        self._split = split
        self.full = nn.Parameter(local.new_full((), torch.nan).expand(split.full_shape), local.requires_grad)
        self.full.__class__ = ShardedParameter
        providers[id(self.full)] = self

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function in _FILLS and self._split.dim == 0 and self.full.ndim > 2:
            self._fill_row_by_row(function, args[1:], {k: v for k, v in kwargs.items() if v is not self.full})
            return self.full
        self.full.__class__ = nn.Parameter
        self.full.data = self._split.all_gather(self._local)
        return function(*args, **kwargs)

    def _fill_row_by_row(self, fill: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Every rank draws every row, so that the values do not depend on the split, and keeps only its own."""
        local = self._local.new_zeros(self._split.local_shape)
        rows = {start + i: offset + i for start, offset, length in self._split.spans() for i in range(length)}
        discarded = torch.empty_like(local[0])
        for index in range(len(self.full)):
            fill(local[rows[index]] if index in rows else discarded, *args, **kwargs)
        self._local.copy_(local)

    def write_back(self) -> None:
        if type(self.full) is nn.Parameter:
            self._local.copy_(self._split.slice(self.full.data))


def check_loss(loss: Tensor, model: nn.Module) -> None:
    """Raise if the loss depends directly on a local slice.

    A split layer's output reaches the loss through a collective, which is a custom autograd function. So the search
    stops at those, and any split parameter that it still reaches was used directly.
    """
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or isinstance(node, BackwardCFunction):
            continue
        seen.add(node)
        if split_of(local := getattr(node, "variable", None)):
            name = next((name for name, parameter in model.named_parameters() if parameter is local), "A parameter")
            raise RuntimeError(
                f"`{name}` is split over ranks, and the loss uses it, or an activation inside its layer, directly. "
                "Each rank would count only its own part. Use the optimizer's `weight_decay` in place of a penalty, "
                "skip parameters whose `placement(p).split_dim` is set, or leave that layer whole."
            )
        pending += (child for child, _ in node.next_functions)
