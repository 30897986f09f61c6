"""Every private or version-dependent torch API that the core uses, each recorded with the feature that needs it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero.compatibility import Feature, Missing

TRAINING = Feature("Training")
STAGE_3 = Feature("Stage 3")
SPLITTING = Feature("Tensor or expert parallelism")

# Lists of tensors

foreach_copy_ = TRAINING.needs("torch:_foreach_copy_")
foreach_div_ = TRAINING.needs("torch:_foreach_div_")
foreach_mul_ = TRAINING.needs("torch:_foreach_mul_")
foreach_zero_ = TRAINING.needs("torch:_foreach_zero_")
foreach_clamp_min_ = TRAINING.needs("torch:_foreach_clamp_min_")
foreach_clamp_max_ = TRAINING.needs("torch:_foreach_clamp_max_")
foreach_norm = TRAINING.needs("torch:_foreach_norm")
check_and_unscale_ = TRAINING.needs("torch:_amp_foreach_non_finite_check_and_unscale_")
_tree_map_only = TRAINING.needs("torch.utils._pytree:tree_map_only")
map_leaves = TRAINING.needs("torch.utils._pytree:tree_map")
_tree_leaves = TRAINING.needs("torch.utils._pytree:tree_leaves")


def foreach(operation: str) -> Callable[..., Any]:
    return TRAINING.attribute(torch, f"_foreach_{operation}", "torch")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return _tree_map_only(Tensor, function, value)


def flatten(value: Any) -> list[Any]:
    return _tree_leaves(value)


def is_composite(value: Any) -> bool:
    """Whether it is a tensor subclass that consists of other tensors, as torchao's quantized ones do."""
    return hasattr(type(value), "__tensor_flatten__")


def map_plain_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """As `map_tensors`, but a composite tensor is rebuilt from the results for its parts."""

    def of(tensor: Any) -> Tensor:
        if not is_composite(tensor):
            return function(tensor)
        names, context = tensor.__tensor_flatten__()
        parts = {name: of(getattr(tensor, name)) for name in names}
        return type(tensor).__tensor_unflatten__(parts, context, tensor.size(), tensor.stride())

    return of(value) if isinstance(value, Tensor) else map_tensors(of, value)


def composite_on_cpu(like: Tensor, attributes: dict[str, Any]) -> Tensor:
    """Make a composite tensor as unpickling does, without its constructor. So its parts need not be tensors yet."""
    composite = make_wrapper(type(like), like.shape, like.stride(), torch.empty(0, dtype=like.dtype, device="cpu"))
    vars(composite).update(attributes)
    return composite


_serialization_state = TRAINING.needs("torch.serialization:_serialization_tls")


def load_composites_on_cpu() -> None:
    """Call it from a function that is `torch.load`'s `map_location`, which would otherwise refuse composite tensors."""
    _serialization_state.map_location = "cpu"


def plain_tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for leaf in flatten(value):
        if is_composite(leaf):
            found += plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


_profiler_enabled = TRAINING.needs("torch.autograd:_profiler_enabled")


def profiler_range(name: str) -> AbstractContextManager[object]:
    """A range in a running profile. `record_function` alone costs tens of microseconds even without one."""
    return torch.profiler.record_function(name) if _profiler_enabled() else _NOTHING


# Tensor subclasses

disabled_torch_function = TRAINING.needs("torch:_C._disabled_torch_function_impl")
without_torch_function = TRAINING.needs("torch:_C.DisableTorchFunctionSubclass")
_make_wrapper_subclass = TRAINING.needs("torch:Tensor._make_wrapper_subclass")
_make_subclass = TRAINING.needs("torch:Tensor._make_subclass")
_foreach_types = TRAINING.needs("torch.utils._foreach_utils:_foreach_supported_types")


def make_wrapper(
    cls: type[Any], shape: Sequence[int], stride: Sequence[int], like: Tensor, intercept: bool = False
) -> Any:
    """Make a tensor of class `cls` that has a shape but no storage. For `intercept`, see `intercept_operators`."""
    keys = {"_extra_dispatch_keys": _DispatchKeySet(_parse_dispatch_key(_KEY))} if intercept else {}
    return _make_wrapper_subclass(cls, shape, strides=stride, dtype=like.dtype, device=like.device, **keys)


def mark_as_parameter(tensor: Tensor) -> None:
    """Make a tensor of a subclass count as an `nn.Parameter`, as that class's constructor does."""
    vars(tensor)["_is_param"] = True


def unmark_as_parameter(tensor: Tensor) -> bool:
    """Take that mark away, and return whether the tensor had it."""
    return vars(tensor).pop("_is_param", False)


def before_making_subclasses(prepare: Callable[[Any], object]) -> AbstractContextManager[object]:
    """A context in which `prepare` sees each tensor that a subclass is made from. No torch function mode does."""

    def make_subclass(*args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            prepare(argument)
        return _make_subclass(*args, **kwargs)

    return mock.patch.object(Tensor, "_make_subclass", staticmethod(make_subclass))


def allow_foreach(cls: type[Any]) -> None:
    """Let torch's clipping functions pass tensors of this class in one foreach call, not one at a time."""
    if not isinstance(_foreach_types, Missing):  # this runs on import
        _foreach_types.append(cls)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def aliased_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an aten operator writes to, or returns a view of."""
    declared = operator._schema.arguments
    given = named_arguments(operator, args, kwargs)
    return flatten([given.get(argument.name) for argument in declared if argument.alias_info is not None])


# Autograd

_current_graph_task_id = TRAINING.needs("torch:_C._current_graph_task_id")
_current_autograd_node = TRAINING.needs("torch:_C._current_autograd_node")
_queue_callback = TRAINING.needs("torch.autograd:Variable._execution_engine.queue_callback")
_will_engine_execute_node = TRAINING.needs("torch:_C._will_engine_execute_node")
computes_all_gradients = TRAINING.needs("torch.autograd:_is_checkpoint_valid")  # False in `torch.autograd.grad`
TRAINING.needs("torch:Tensor._version")
TRAINING.needs("torch:Tensor._post_accumulate_grad_hooks")


def in_backward() -> bool:
    return _current_graph_task_id() != -1


def running_node() -> Any:
    """Return the autograd node that this thread is executing, or None."""
    return _current_autograd_node()


def will_execute(node: Any) -> bool:
    """Whether the running backward pass runs this node. For the leaves of `torch.autograd.grad`, torch raises."""
    try:
        return _will_engine_execute_node(node)
    except RuntimeError:
        return False


def is_asked_for(node: Any) -> bool:
    """Whether the running pass is a `torch.autograd.grad` for the leaf of this node."""
    try:
        _will_engine_execute_node(node)
    except RuntimeError:
        return True
    return False


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def has_backward_hooks(module: nn.Module) -> bool:
    return any(SPLITTING.attribute(module, name, "torch") for name in ("_backward_pre_hooks", "_backward_hooks"))


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def reattach_gradient_hooks(tensor: Tensor) -> None:
    """After `swap_tensors`, the Python object still lists its hooks, but autograd no longer knows of them."""
    if tensor._backward_hooks:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def call_after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the innermost running backward ends, on the streams of its caller."""
    _queue_callback(callback)


version: Callable[[Tensor], int] = attrgetter("_version")  # not a Python function, since hot paths call it


# Optimizers. A scheduler reads `_opt_called` and `_wrapped_by_lr_sched` only to decide whether to warn.

_profile_hook_step = TRAINING.needs("torch.optim:Optimizer.profile_hook_step")


def without_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(step, "__wrapped__", step) if getattr(step, "hooked", False) else step


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `step` method as torch would, and tell schedulers that it reports its own calls."""
    if isinstance(_profile_hook_step, Missing):  # this runs on import
        return step
    wrapped = _profile_hook_step(step)
    vars(wrapped).update(hooked=True, _wrapped_by_lr_sched=True)
    return wrapped


def tell_schedulers_of_step(optimizer: Optimizer) -> None:
    vars(optimizer)["_opt_called"] = True


def is_scheduler_patch(step: Callable[..., Any]) -> bool:
    return getattr(step, "_wrapped_by_lr_sched", None) is True


# DistributedDataParallel's conventions

TRAINING.needs("torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model")
TRAINING.needs("torch.nn.parallel:DistributedDataParallel._active_ddp_module")


def names_ddp_ignores(module: nn.Module) -> set[str]:
    """Return the parameter and buffer names that the user has told DDP to ignore."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def uncompiled(module: nn.Module) -> nn.Module:
    is_compiled = type(module).__name__ == "OptimizedModule"
    return TRAINING.attribute(module, "_orig_mod", "torch") if is_compiled else module


@contextmanager
def split_compiled_graphs(wrapper: Any) -> Iterator[None]:
    """Have `torch.compile` split its graphs every `wrapper.bucket_bytes_cap` bytes of parameters, as under DDP.

    A single graph would produce all its gradients at once, so no reduction would overlap with the backward pass and no
    gradient would be freed early.
    """
    ddp = nn.parallel.DistributedDataParallel
    previous = ddp._active_ddp_module
    ddp._active_ddp_module = wrapper
    try:
        yield
    finally:
        ddp._active_ddp_module = previous


# The compiler

TRAINING.needs("torch._dynamo.convert_frame:FRAME_COUNTER")
_start_callbacks = TRAINING.needs("torch._dynamo.callback:callback_handler.start_callbacks")


def has_compiled() -> bool:
    """Whether `torch.compile` has been at work in this process."""
    return torch._dynamo.convert_frame.FRAME_COUNTER > 0


def before_each_compilation(callback: Callable[..., None]) -> None:
    if callback not in _start_callbacks:  # `torch.compiler.reset` empties the list
        _start_callbacks.append(callback)


def expect_compilation() -> None:
    """Make `has_compiled` true ahead of a compilation that we have put off. The counter only numbers frames in logs."""
    frames = torch._dynamo.convert_frame
    frames.FRAME_COUNTER = max(frames.FRAME_COUNTER, 1)


STAGE_3.needs("torch._functorch.config:ban_recompute_materialized_backward")


def recompute_casts() -> Callable[[], None]:
    """Make new graphs save a weight for the backward pass, and cast it again there. Return a function that undoes it.

    They would otherwise save autocast's full copy, which no saved-tensor hook can trace back to its weight.
    """
    config = torch._functorch.config  # its `patch` is too slow to call for each unit
    previous, config.ban_recompute_materialized_backward = config.ban_recompute_materialized_backward, False
    return partial(setattr, config, "ban_recompute_materialized_backward", previous)


SPLITTING.needs("torch.nn:Module._compiled_call_impl")
SPLITTING.needs("torch:_C._autograd._get_sequence_nr")
SPLITTING.needs("torch:_C._FunctionBase._sequence_nr")
SPLITTING.needs("torch:ops._c10d_functional.all_reduce")
SPLITTING.needs("torch:ops._c10d_functional.all_gather_into_tensor")
SPLITTING.needs("torch:ops._c10d_functional.wait_tensor")


def compiled_attribute(module: nn.Module) -> str | None:
    """Name the attribute in which `module.compile()` or `torch.compile(module)` has put the compiled function."""
    if type(module).__name__ == "OptimizedModule":
        return "forward"
    return "_compiled_call_impl" if vars(module).get("_compiled_call_impl") else None


def node_number(node: Any = None) -> int:
    """Return an autograd node's place in the order of creation, or that of the next one that this thread creates."""
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def functional_all_reduce(term: Tensor, group_name: str) -> Tensor:
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_reduce(term.contiguous(), "sum", group_name))


def functional_all_gather(part: Tensor, size: int, group_name: str) -> Tensor:
    """Stack the ranks' tensors along a new first dimension."""
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_gather_into_tensor(part.unsqueeze(0).contiguous(), size, group_name))


# Process groups

default_store = TRAINING.needs("torch.distributed.distributed_c10d:_get_default_store")
_broadcast_coalesced = TRAINING.needs("torch.distributed:_broadcast_coalesced")
TRAINING.needs("torch.distributed.distributed_c10d:_world.pg_map")
TRAINING.needs("torch.distributed:ProcessGroup._get_backend")
TRAINING.needs("torch:_C._distributed_c10d.Backend._get_sequence_number_for_group")
TRAINING.needs("torch:_C._distributed_c10d.Backend.Options._timeout")
SPLITTING.needs("torch.distributed:ProcessGroupGloo._Options._devices")
_GlooOptions = SPLITTING.needs("torch.distributed:ProcessGroupGloo._Options")


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    """Return the name of the backend that serves `device`. A group may have one per device type."""
    config = dist.get_backend_config(group)
    backends = dict(entry.split(":") for entry in config.split(",") if ":" in entry)
    return backends.get(device.type, config)


def process_groups() -> list[dist.ProcessGroup]:
    """Return the process groups that this rank belongs to."""
    return list(dist.distributed_c10d._world.pg_map)


TRAINING.needs("torch.distributed.distributed_c10d:_world.group_count")


def new_disjoint_group(groups: Sequence[Sequence[int]], own: int, timeout: timedelta) -> dist.ProcessGroup:
    """Give the result of calling `new_group` for each of the groups, in one call. Every rank must be in one of them.

    torch names groups by a counter, so each rank skips the other groups' numbers. On NCCL all ranks then join one split
    of the world's communicator, where they would join one for each group.
    """
    if os.environ.get("TORCH_DIST_INIT_BARRIER") == "1":  # all ranks then wait under each group's name
        return dist.new_subgroups_by_enumeration(list(map(list, groups)), timeout)[0]
    world = dist.distributed_c10d._world
    first = world.group_count
    world.group_count = first + own
    try:
        return dist.new_group(list(groups[own]), timeout)
    finally:
        world.group_count = first + len(groups)


def collectives_started(group: dist.ProcessGroup, device: torch.device, backend: str) -> int:
    """Return the backend's own count for the group, or 0 if another backend serves it. Gloo's includes sends."""
    if backend_name(group, device) != backend:
        return 0
    return group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]


def abort_all_groups(device: torch.device) -> None:
    """Abort every communicator in one NCCL group call, since one abort alone can block behind another communicator.

    torch's `_abort_process_group` does the same, but also forgets the world, which exception hooks still ask about.
    """
    groups = sorted(process_groups(), key=lambda group: group.group_name, reverse=True)  # one order on all ranks
    backend = groups[-1]._get_backend(device)
    getattr(backend, "_group_start", lambda: None)()
    for group in groups:
        group.abort()
    getattr(backend, "_group_end", lambda: None)()


def new_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta, address: str | None) -> Any:
    """Connect a gloo group that torch does not list, on the interface with this address, or on gloo's own choice."""
    if address is None:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = _GlooOptions()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return dist.constants.default_pg_timeout if options is None else options._timeout


def broadcast_coalesced(group: dist.ProcessGroup, tensors: list[Tensor], buffer_bytes: int) -> None:
    _broadcast_coalesced(group, tensors, buffer_bytes, 0)


def reduce_scatter(output: Tensor, source: Tensor, group: dist.ProcessGroup) -> Any:
    function = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # renamed in torch 2.13
    return function(output, source, group=group, async_op=True)


def all_gather(output: Tensor, source: Tensor, group: dist.ProcessGroup) -> Any:
    function = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13
    return function(output, source, group=group, async_op=True)


# Parameters that tensor or expert parallelism splits

SPLITTING.needs("torch.nn:Module._register_state_dict_hook")


def reshape_parameter(parameter: Tensor, data: Tensor) -> None:
    """Give a parameter data of another shape.

    The detour through another dtype makes autograd drop its `AccumulateGrad` node, which expects the old shape.
    """
    parameter.grad = None
    parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
    parameter.data = data


def foreign_forward_hooks(module: nn.Module) -> list[tuple[dict[int, Any], int, bool]]:
    """List the forward hooks that are not ours: the table of each, its key, and whether it runs before `forward`."""
    tables = [SPLITTING.attribute(module, name, "torch") for name in ("_forward_pre_hooks", "_forward_hooks")]
    return [
        (table, key, table is tables[0])
        for table in tables
        for key, hook in table.items()
        if not type(hook).__module__.startswith("lightning_zero.")
    ]


def hook_state_dict(module: nn.Module, hook: Callable[..., None]) -> Any:
    return module._register_state_dict_hook(hook)


_load_from_state_dict = TRAINING.needs("torch.nn:Module._load_from_state_dict")


def after_each_module_loads(hook: Callable[[nn.Module, Any, str], None]) -> None:
    """Call `hook(module, state, prefix)` whenever any module has loaded its own tensors. torch has no such hook."""

    if isinstance(_load_from_state_dict, Missing):  # this runs on import
        return

    @functools.wraps(_load_from_state_dict)
    def load(module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        _load_from_state_dict(module, state_dict, prefix, *args, **kwargs)
        hook(module, state_dict, prefix)

    nn.Module._load_from_state_dict = load  # type: ignore[assignment,method-assign]


# Sharded parameters

_GRADIENT_HOOKS = [
    STAGE_3.needs("torch:Tensor._backward_hooks"),
    STAGE_3.needs("torch:Tensor._post_accumulate_grad_hooks"),
]

# The functions, as `__torch_function__` receives them, by which autograd and `nn.Module` inspect a parameter without
# reading its values.
METADATA_FUNCTIONS = (
    STAGE_3.needs("torch:_has_compatible_shallow_copy_type"),
    STAGE_3.needs("torch:Tensor._version").__get__,
    STAGE_3.needs("torch:Tensor._base").__get__,
    *(hooks.__get__ for hooks in _GRADIENT_HOOKS),
    *(hooks.__set__ for hooks in _GRADIENT_HOOKS),
)

saved_tensor_hooks_allowed = STAGE_3.needs("torch:_C._autograd._saved_tensors_hooks_is_enabled")
_top_saved_tensor_hooks = STAGE_3.needs("torch:_C._autograd._top_saved_tensors_default_hooks")
_storage_use_count = TRAINING.needs("torch:_C._storage_Use_Count")
TRAINING.needs("torch:UntypedStorage._cdata")
# The `storage_id` of a tensor's storage, without a Python object for it. It raises for a tensor that has no storage.
storage_id_of = STAGE_3.needs("torch:_C._storage_address")


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def storage_users(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata)


def users_of_storages(storages: Sequence[torch.UntypedStorage]) -> list[int]:
    return [_storage_use_count(storage._cdata) for storage in storages]


def innermost_saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return _top_saved_tensor_hooks(False)


def is_checkpoint_hook(pack: Callable[[Tensor], Any]) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def cast_source(tensor: Tensor) -> Tensor | None:
    """Return the leaf that `tensor` was cast from, if autograd recorded such a cast."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


# A dispatch key for the data of sharded parameters, so that C++ code that uses one comes back to Python too. torch
# reserves this key for tensors whose values are made on demand, and uses it for nothing itself.

_KEY = "DeferredInit"
_parse_dispatch_key = TRAINING.needs("torch:_C._parse_dispatch_key")
_DispatchKeySet = TRAINING.needs("torch:_C.DispatchKeySet")
_ExcludeDispatchKeyGuard = TRAINING.needs("torch:_C._ExcludeDispatchKeyGuard")
_DisableTorchDispatch = TRAINING.needs("torch:_C._DisableTorchDispatch")
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


class _KeyCarrier(Tensor):
    """Only the constructor of a wrapper subclass takes extra dispatch keys."""

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def intercept_operators(handler: Callable[..., Any], exempt: Sequence[str]) -> None:
    """Have `handler(operator, *args, **kwargs)` run each operator, except these, on an `intercepted` tensor."""
    if not _libraries:
        _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten"))
        _libraries[0].fallback(handler, _KEY)
        for name in ("_has_compatible_shallow_copy_type", *exempt):
            _libraries[1].impl(name, torch.library.fallthrough_kernel, _KEY)


def intercepted(base: Tensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    """View a tensor's memory with the dispatch key. `p.data = ...` gives `p` the key, or takes it away."""
    carrier = make_wrapper(_KeyCarrier, (), (), base, intercept=True)
    with _DisableTorchDispatch(), without_interception():
        carrier.set_(base.untyped_storage(), base.storage_offset(), shape, stride)
        plain = base.new_empty(0)
        plain.data = carrier
    return plain


def without_interception() -> AbstractContextManager[object]:
    return _ExcludeDispatchKeyGuard(_DispatchKeySet(_parse_dispatch_key(_KEY))) if _libraries else _NOTHING


# Transforms that must not see our own operators

_current_dispatch_mode = TRAINING.needs("torch.utils._python_dispatch:_get_current_dispatch_mode")
_pop_mode_temporarily = TRAINING.needs("torch.utils._python_dispatch:_pop_mode_temporarily")
_functorch_is_active = TRAINING.needs("torch:_C._are_functorch_transforms_active")
_without_functorch = TRAINING.needs("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_NOTHING = nullcontext()


_dispatch_mode = TRAINING.needs("torch.utils._python_dispatch:TorchDispatchMode")
DispatchMode: Any = object if isinstance(_dispatch_mode, Missing) else _dispatch_mode  # it is subclassed on import
without_dispatch_modes = TRAINING.needs("torch.utils._python_dispatch:_disable_current_modes")


def hidden_from_transforms() -> AbstractContextManager[object]:
    """A context for communication in the middle of a forward pass.

    Selective activation checkpointing expects a recomputation to repeat the same operators, and `torch.func` would wrap
    the tensors that we allocate.
    """
    if _functorch_is_active():
        return _without_functorch()
    is_selective = type(_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if is_selective else _NOTHING
