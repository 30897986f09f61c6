"""Checks the arguments that all strategies share, and registers the strategies' names with Lightning."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args

from lightning_zero.core.settings import STAGES
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning

StartMethod = Literal["popen", "spawn", "fork", "forkserver"]
Constructor = TypeVar("Constructor", bound=Callable[..., None])


def _by_name(hints: Mapping[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in hints.items() for name in names.split()}


# The arguments of DDP, DeepSpeed, FSDP, `fully_shard` and `ModelParallelStrategy`, as in docs/moving.md. These answers
# hold for all our strategies.
_HINTS = _by_name(
    {
        "bucket_cap_mb": "It is called `bucket_size_mb` here.",
        "reduce_bucket_size allgather_bucket_size": "Use `bucket_size_mb`, which counts MiB and not elements.",
        "model_averaging_period": (
            'It has no equivalent. The nearest is `BaguaStrategy("decentralized", communication_interval=n)`.'
        ),
        "params_buffer_count params_buffer_size max_in_cpu optimizer_buffer_count block_size queue_depth single_submit "
        "overlap_events thread_count pin_memory contiguous_memory_optimization synchronize_checkpoint_boundary": (
            "It is not needed, so leave it out."
        ),
        "partition_activations": "It has no equivalent. The nearest is `ZeroStrategy`'s `offload_activations`.",
        "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale": (
            "Give a `GradScaler` to Lightning's `MixedPrecision` plugin instead."
        ),
        "exclude_frozen_parameters": "Drop them in `on_save_checkpoint` instead, as under DDP.",
        "load_full_weights": "It is not needed: the format of a checkpoint is recognized.",
        "data_parallel_size": "It is not needed: all ranks that do not split a layer are data-parallel.",
        "process_group shard_placement_fn ignored_modules ignored_states ignored_params": (
            "It has no equivalent: the strategy places every parameter, and uses all ranks."
        ),
        "overlap_comm contiguous_gradients reduce_scatter allgather_partitions sub_group_size logging_level "
        "logging_batch_size_per_gpu use_orig_params sync_module_states forward_prefetch backward_prefetch "
        "limit_all_gathers device_id find_unused_parameters gradient_as_bucket_view static_graph": (
            "It is not needed, so leave it out."
        ),
    }
)
# These answers name something that `BaguaStrategy` lacks.
_SHARDING_HINTS = _by_name(
    {
        "stage tensor_parallel_size context_parallel_size reshard_after_forward offload_optimizer "
        "offload_parameters activation_checkpointing offload_activations chunked_loss": "It has the same name there.",
        "offload_optimizer_device offload_params_device remote_device nvme_path": (
            'Give `offload_optimizer` and `offload_parameters` the place itself: "cpu", or a folder on a disk.'
        ),
        "cpu_offload offload_policy": (
            'Use `stage=3, offload_optimizer=True, offload_parameters=True`, which is "zero3_offload".'
        ),
        "cpu_checkpointing": "Use `activation_checkpointing=True, offload_activations=True`.",
        "activation_checkpointing_policy": "Use `activation_checkpointing=True`, or name modules, as in `[Block]`.",
        "sequence_parallel_size ulysses_sequence_parallel_size cp_size": "Use `context_parallel_size`.",
        "expert_parallel_size ep_size": "Use `MoEStrategy(expert_parallel_size=n)`.",
        "ddp_comm_hook ddp_comm_state ddp_comm_wrapper": (
            'DDP\'s hooks do not apply; `reduce_dtype` sends gradients in 16 bits, and `compression="int8"` in 8.'
        ),
        "zero_optimization": 'ZeRO is always on, and `stage` chooses how much is sharded. Without it, use "ddp".',
        "zero_allow_untested_optimizer": "Any optimizer runs, and `optimizer_kind` says how to shard an unknown one.",
        "config": (
            "There is no configuration file. The optimizer and scheduler come from `configure_optimizers`, clipping "
            "and accumulation from the Trainer, and the rest from `stage`, `reduce_dtype`, `shard_size` and "
            "`compression`."
        ),
        "sharding_strategy": (
            'Use `stage=3` for "FULL_SHARD", `stage=2` for "SHARD_GRAD_OP", and `stage=3, shard_size=n` for '
            '"HYBRID_SHARD".'
        ),
        "device_mesh mesh dp_mesh_dims": (
            "Use `shard_size` for hybrid sharding, and `tensor_parallel_size` to split layers."
        ),
        "auto_wrap_policy": "With `stage=3` the blocks are found automatically, or named as in `units=[Block]`.",
        "mixed_precision mp_policy": (
            'Use the Trainer\'s `precision="bf16-true"` with `master_weights=True`, and `reduce_dtype` for gradients.'
        ),
        "param_init_fn": "With `stage=3`, a model on the meta device is initialized by its `reset_parameters()`.",
        "state_dict_type save_distributed_checkpoint": 'Use `checkpoint_format`, which is "full" or "sharded".',
    }
)


def refuse_foreign_arguments(strategy: object, names: Iterable[str], shards: bool) -> None:
    """Raise if any of these unknown arguments belongs to another strategy, and say what takes the place of each."""
    detour = "" if shards else "It keeps full replicas, so this needs `ZeroStrategy`. "
    hints = _HINTS | {name: detour + hint for name, hint in _SHARDING_HINTS.items()}
    if lines := [f"{type(strategy).__name__} has no argument `{n}`. {hints[n]}" for n in names if n in hints]:
        raise SetupError("\n".join(lines))


def explains_unknown_arguments(constructor: Constructor) -> Constructor:
    """Make a constructor raise a helpful error for an unknown keyword argument.

    This keeps `**kwargs` out of its signature, which LightningCLI would fill with all of DDP's arguments.
    """
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        if unknown := [name for name in kwargs if name not in known]:
            with self._setup_errors():
                refuse_foreign_arguments(self, unknown, shards=True)
                raise SetupError(
                    f"{type(self).__name__} has no argument `{unknown[0]}`. Its arguments are {', '.join(known)}."
                )
        constructor(self, *args, **kwargs)

    return cast(Constructor, checked)


def check_launch_arguments(timeout: object, start_method: object) -> None:
    if timeout is not None and not isinstance(timeout, timedelta):
        raise SetupError(f"`timeout` must be a `datetime.timedelta`, not {timeout!r}.")
    if start_method not in get_args(StartMethod):
        raise SetupError(f"`start_method` must be one of {', '.join(get_args(StartMethod))}, not {start_method!r}.")


_START_METHODS = {"_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}


def register_with_aliases(registry: Any, name: str, cls: Any, description: str, **arguments: Any) -> None:
    name = name.lower()  # as the Trainer does before it looks
    registry.register(name, cls, description=description, override=True, **arguments)
    factory = cls if "start_method" in inspect.signature(cls).parameters else partial(_build, cls)
    for suffix, start_method in _START_METHODS.items():
        text = f"{description}, started by {start_method}"
        registry.register(name + suffix, factory, text, override=True, start_method=start_method, **arguments)


def register_stages(registry: Any, cls: type[Any], base: type[Any]) -> None:
    """Register the names of the stages for our own class, and its `strategy_name` for a user's subclass."""
    require_own_name(cls, base)
    if cls.strategy_name != base.strategy_name:
        register_with_aliases(registry, cls.strategy_name, cls, cls.__name__)
        return
    for stage in STAGES:
        register_with_aliases(registry, f"zero{stage}", cls, f"ZeRO stage {stage}", stage=stage)
    for stage in (2, 3):
        offload = {"offload_optimizer": True, "offload_parameters": stage == 3}
        description = f"ZeRO stage {stage}, offloaded to the host's memory"
        register_with_aliases(registry, f"zero{stage}_offload", cls, description, stage=stage, **offload)


def require_own_name(cls: type[Any], base: type[Any]) -> None:
    """Refuse to register a user's subclass under our name. Our own classes have `base` as a direct base."""
    if cls.strategy_name == base.strategy_name and base not in cls.__bases__:
        raise cls._misconfiguration(f'Set `strategy_name = "..."` on {cls.__name__} before you register it.')


def _build(cls: type[Any], start_method: str, **arguments: Any) -> Any:
    """Build a subclass whose constructor takes no `start_method`, and set that afterwards."""
    strategy = cls(**arguments)
    _private_lightning.set_start_method(strategy, start_method)
    return strategy
