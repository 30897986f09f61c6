"""Applies tensor, context and expert parallelism to a model in place, in a way that can be suspended and undone.

A split model still shows full tensors where users expect DDP's: hooks convert them in `state_dict()` and
`load_state_dict()`, and `unsplit` and `gathered_on_use` swap them in temporarily. `slice_checks.py` and
`slice_guard.py` catch code that uses a local slice as if it were the full tensor.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh, MeshAxis, group_for_users
from lightning_zero.comm.sync.consensus import same_everywhere
from lightning_zero.core import slice_guard
from lightning_zero.core.deferred import broadcast_buffer, is_deferred
from lightning_zero.core.lazy_tensor import as_tensor, drop_pages, local_slice_of
from lightning_zero.core.placement import PLACEMENT, Placement, Split, split_of
from lightning_zero.core.quantized import is_quantized
from lightning_zero.core.replicas import DIFFERENT_WRITES, check_replicas, checksum
from lightning_zero.core.sharded_param import ShardedParameter, placeholder, providers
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
        is_suspended: The model runs as in one process for now, as it does inside `gathered()`.
        peers_may_differ: Context-parallel ranks may get gradients for different parameters.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, rank_timeout: timedelta | None = None) -> None:
        _private_torch.SPLITTING.check()
        self.mesh = mesh
        self.rank_timeout = rank_timeout
        self.notes: list[str] = []
        self.known_to_user: set[int] = set()  # the ids of the parameters that `placement` was called on
        self.built_sharded = any(parameter.is_meta for parameter in model.parameters())
        self.is_suspended = False
        self.peers_may_differ = False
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
        if type(parameter) is not nn.Parameter and not is_deferred(parameter):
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
            if self.mesh.context.size > 1:
                for shared in (self.mesh.context, self.mesh.batch):
                    shared.connect(device).barrier.rank_timeout = self.rank_timeout
                self.mesh.batch.connect_on_cpu()
        groups: dict[MeshAxis | None, dist.ProcessGroup | None] = {}
        for parameter, placement in self._placements.values():
            axis = None if placement._split is None else placement._split.axis
            if axis not in groups:
                groups[axis] = None if device is None else self._connect(axis, device)
            if placement._split is not None:
                local = _local_slice_of_rank_0(parameter, placement._split, device, is_sender=self.mesh.rank == 0)
                _private_torch.reshape_parameter(parameter, local)
            vars(parameter)[PLACEMENT] = replace(placement, replica_group=groups[axis], _model_parallel=self)
        for (module, name), value in self._wanted.items():
            self._patches.append(_Patch(weakref.ref(module), name, _swap_attribute(module, name, value)))
        self._wanted = {}
        self._handles = hook_state_dict(self.model)

    def _connect(self, axis: MeshAxis | None, device: torch.device) -> dist.ProcessGroup | None:
        """Create the process groups for `axis`, and return that of this rank's replicas."""
        if axis is None:
            return self.mesh.group
        axis.connect(device).barrier.rank_timeout = self.rank_timeout
        if axis is self.mesh.batch:
            axis.connect_on_cpu()  # for the check that its ranks have the same batch
        return group_for_users(axis.partition.across, device)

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
        was_suspended, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = was_suspended
            for owner, name, parameter in owned:
                setattr(owner, name, parameter)
            for (target, patch), value in zip(patches, values, strict=True):
                _swap_attribute(target, patch.name, value)

    @torch.inference_mode(False)
    def undo(self) -> None:
        """Restore the plain model, with the split parameters all-gathered onto the CPU. Every rank must call it."""
        slice_guard.stop()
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


def _local_slice_of_rank_0(parameter: Tensor, split: Split, device: torch.device | None, is_sender: bool) -> Tensor:
    if parameter.is_meta or device is None:
        return split.slice(parameter.data)
    full = broadcast_buffer(parameter, device, is_sender).contiguous()
    dist.broadcast(full, 0)
    return split.slice(full).to(parameter.device)


def _swap_attribute(module: nn.Module | None, name: str, value: object) -> object:
    attributes = {} if module is None else vars(module)
    previous = attributes.pop(name, _ABSENT)
    if value is not _ABSENT:
        attributes[name] = value
    return previous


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
            if torch.overrides.is_tensor_like(state.get(prefix + name)) and parameter.shape != split.full_shape:
                yield prefix + name, parameter, split

    def __deepcopy__(self, memo: Any) -> _Hook:
        return self

    def __reduce__(self) -> Any:
        return type(self), ({},)  # only an unsplit module can be pickled


class _GatherHook(_Hook):
    """Replaces local slices by full tensors in the result of `state_dict()`."""

    @slice_guard.suspended()
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for key, parameter, split in self._split_entries(module, state, prefix):
            if state[key] is parameter or parameter.is_meta:  # `keep_vars`
                continue
            require_all_ranks(split, "`state_dict()`")
            state[key] = split.all_gather(state[key]).to(parameter.device)


class _SliceHook(_Hook):
    """Replaces full tensors by local slices in the input of `load_state_dict()`."""

    @slice_guard.suspended()
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        for key, _, split in self._split_entries(module, state, prefix):
            if (full := as_tensor(state[key])).shape == split.full_shape:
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
        with _replaced(module, {}):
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


def state_dict_with_slices(module: nn.Module) -> dict[str, Any]:
    """`module.state_dict()`, with each split parameter itself in place of its full value.

    The user's hooks and overrides see full tensors. It communicates only for those that they compute with.
    """
    gatherers = [_GatherOnUse(local, split, in_state_dict=True) for local, split in split_parameters(module)]
    with _replaced(module, {id(each.local): each.full for each in gatherers}):
        state = module.state_dict()
    entries = {id(each.full): each.full.detach() if each.is_gathered else each.local for each in gatherers}
    for key, value in state.items():
        state[key] = entries.get(id(value), value)
    return state


@slice_guard.suspended()
def unsplit_copy(module: nn.Module) -> nn.Module:
    """Return a plain deep copy of a sharded or split module, with its parameters on the CPU. Every rank calls it."""
    if slices := split_parameters(module):
        require_all_ranks(slices[0][1], "Saving a module", patient=True)
    full_tensors = {id(parameter): full_copy(parameter) for parameter in module.parameters()}
    with _replaced(module, full_tensors):
        memo = {key: full for old, full in full_tensors.items() for key in (old, id(full))}
        return copy.deepcopy(module, memo)


def full_copy(parameter: nn.Parameter) -> nn.Parameter:
    """Return a plain copy of a sharded or split parameter, on the CPU. Every rank calls it."""
    if is_quantized(parameter):  # its scales are attributes
        return copy.deepcopy(parameter).cpu()  # type: ignore[return-value]
    full = split.all_gather(parameter) if (split := split_of(parameter)) else parameter.detach()
    return nn.Parameter(full.to("cpu", copy=True), parameter.requires_grad)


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

    def __init__(self, local: Tensor, split: Split, in_state_dict: bool = False) -> None:
        self.local = local
        self._in_state_dict = in_state_dict
        self._split = split
        self.full = nn.Parameter(local.new_empty(0), local.requires_grad)
        self.full.data = placeholder(local.new_full((), torch.nan), split.full_shape)
        self.full.__class__ = ShardedParameter
        providers[id(self.full)] = self

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._in_state_dict:
            if function is Tensor.detach:
                return self.full
            require_all_ranks(self._split, "A state-dict hook that computes", patient=True)
        elif function in _FILLS and self._split.dim == 0 and self.full.ndim > 2:
            self._fill_row_by_row(function, args[1:], {k: v for k, v in kwargs.items() if v is not self.full})
            return self.full
        self.full.__class__ = nn.Parameter
        self.full.data = self._split.all_gather(self.local)
        self.full.requires_grad &= not self._in_state_dict  # it may stand for its own `detach()`
        return function(*args, **kwargs)

    def _fill_row_by_row(self, fill: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Every rank draws every row, so that the values do not depend on the split, and keeps only its own."""
        local = self.local.new_zeros(self._split.local_shape)
        rows = {start + i: offset + i for start, offset, length in self._split.spans() for i in range(length)}
        discarded = torch.empty_like(local[0])
        for index in range(len(self.full)):
            fill(local[rows[index]] if index in rows else discarded, *args, **kwargs)
        self.local.copy_(local)

    @property
    def is_gathered(self) -> bool:
        return type(self.full) is nn.Parameter

    def write_back(self) -> None:
        if self.is_gathered:
            self.local.copy_(self._split.slice(self.full.data))
