"""Check that a strategy trains a module as DDP does, and describe each tensor that differs."""

from __future__ import annotations

import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning import seed_everything
from torch import nn

from lightning_zero.checkpoint.reader import ShardedCheckpoint
from lightning_zero.checkpoint.storage import StoragePath
from lightning_zero.launch import dumps
from lightning_zero.strategies.base import StrategyBase
from lightning_zero.testing._spawn import spawn

_NAMESPACES = ("pytorch_lightning", "lightning.pytorch")
_DEFAULT_STEPS = 4
_LINES_SHOWN = 20
_REENTRANT_BACKWARD_ERROR = "Expected to mark a variable ready only once"


@dataclass(frozen=True)
class _Experiment:
    pickled_inputs: bytes  # unpickled for each run, so that the runs share no callback or data state
    strategy: Any
    registrations: dict[str, dict[str, Any]]
    seed: int
    tolerance: Tolerance
    folder: Path
    reference: str = "ddp_find_unused_parameters_true"


class _Run(NamedTuple):
    weights: dict[str, Any]
    checkpoint: Path
    parameter_names: list[list[str]]  # for each optimizer, in the order of its state
    ranks_per_batch: int


def assert_same_as_ddp(
    module: nn.Module | Callable[[], nn.Module],
    strategy: Any = "zero2",
    world_size: int = 2,
    *,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = 600.0,
    **trainer_arguments: Any,
) -> None:
    """Train under DDP and under ``strategy`` on real ranks, and compare every rank's weights and the checkpoints.

    The ranks of a tensor- or context-parallel group share their batches, so DDP then runs on one rank for each group.

    Args:
        module: A ``LightningModule`` of ``pytorch_lightning`` or ``lightning.pytorch``, or a function that builds
            one. It is never changed.
        strategy: A registered name, a strategy, or a function that builds one.
        world_size: The number of ranks.
        train_dataloaders: For ``Trainer.fit``.
        val_dataloaders: For ``Trainer.fit``.
        datamodule: For ``Trainer.fit``.
        seed: Both runs start from it.
        rtol: By default 1e-4, or 2e-2 for 16-bit tensors.
        atol: By default 1e-5, or 2e-3 for 16-bit tensors. For optimizer state, it is multiplied by that state's
            largest value if that is below 1.
        timeout: Seconds for both runs together.
        trainer_arguments: For ``Trainer``. By default it takes four steps on the CPU. With
            ``accelerator="cuda"`` the ranks use NCCL, and one GPU is enough for them all.

    Raises:
        AssertionError: The results differ. The message names each tensor, its rank and the size of the difference.
        RuntimeError: Training failed.
    """
    _check_arguments(module, strategy, trainer_arguments)
    data = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
    inputs = dumps((module, data, _with_defaults(trainer_arguments)), "the module, data and arguments")
    with tempfile.TemporaryDirectory(prefix="lightning-zero-") as folder:
        experiment = _Experiment(inputs, strategy, _registrations(strategy), seed, Tolerance(rtol, atol), Path(folder))
        backend = "nccl" if trainer_arguments.get("accelerator") in ("cuda", "gpu") else "gloo"
        lines, ddp_size = _run_both(experiment, world_size, backend, timeout)
    if lines:
        rest = [f"... and {len(lines) - _LINES_SHOWN} more"] if len(lines) > _LINES_SHOWN else []
        if ddp_size < world_size:
            rest.append(
                f"DDP ran on {ddp_size} of the {world_size} ranks, one for each different batch. A split model "
                "draws other random numbers, so compare without dropout."
            )
        name = repr(strategy) if isinstance(strategy, str) else "The strategy"
        raise AssertionError("\n  ".join([f"{name} does not give DDP's result:", *lines[:_LINES_SHOWN], *rest]))


def _check_arguments(module: object, strategy: object, trainer_arguments: dict[str, Any]) -> None:
    if not callable(module):
        raise TypeError(f"`module` must be a LightningModule or a function that builds one, not {module!r}.")
    if isinstance(strategy, str) and any(method in strategy for method in ("_spawn", "_fork", "_notebook")):
        raise ValueError(f"The ranks are already running, so {strategy!r} cannot start them. Use its plain name.")
    if fixed := sorted({"devices", "num_nodes"} & trainer_arguments.keys()):
        raise TypeError(f"Pass `world_size` instead of `{fixed[0]}`.")


def _with_defaults(trainer_arguments: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    if "max_epochs" not in trainer_arguments:
        defaults["max_steps"] = _DEFAULT_STEPS
    if "callbacks" in trainer_arguments:  # some refuse to run without a logger, checkpoints or a progress bar
        del defaults["enable_progress_bar"]
    else:
        defaults.update(logger=False, enable_checkpointing=False)
    return defaults | trainer_arguments


def _registrations(strategy: object) -> dict[str, dict[str, Any]]:
    """Copy the name's registry entries for the ranks, which may not have run the code that registered it."""
    if not isinstance(strategy, str):
        return {}
    registries = {name: sys.modules[name].strategies.StrategyRegistry for name in _NAMESPACES if name in sys.modules}
    return {name: {strategy: registry[strategy]} for name, registry in registries.items() if strategy in registry}


def _run_both(experiment: _Experiment, world_size: int, backend: str, timeout: float | None) -> tuple[list[str], int]:
    """Return the differences, and the number of ranks that DDP ran on."""
    start = time.monotonic()
    outcomes = _launch(_run_strategy, experiment, world_size, backend, timeout)
    ddp_size = world_size
    if isinstance(first := outcomes[0], _Run):
        ddp_size = world_size // first.ranks_per_batch
        time_left = None if timeout is None else max(1.0, timeout - (time.monotonic() - start))
        outcomes = _launch(_run_reference, experiment, ddp_size, backend, time_left, dict(enumerate(outcomes)))
    return [line for lines in outcomes for line in lines], ddp_size


def _launch(
    body: Callable[..., Any], experiment: _Experiment, world_size: int, backend: str, timeout: float | None, *args: Any
) -> list[Any]:
    try:
        return spawn(body, world_size, args=(experiment, *args), backend=backend, timeout=timeout)
    except RuntimeError as error:
        if _REENTRANT_BACKWARD_ERROR not in str(error):
            raise
    # `find_unused_parameters=True` fails under reentrant activation checkpointing, so retry against plain DDP.
    experiment = replace(experiment, reference="ddp")
    return spawn(body, world_size, args=(experiment, *args), backend=backend, timeout=timeout)


def _run_strategy(rank: int, experiment: _Experiment) -> list[str] | _Run:
    """Train under the strategy. Return the differences from DDP, or the run itself if DDP needs fewer ranks."""
    actual = _train(experiment, experiment.strategy, experiment.folder / "strategy")
    return actual if actual.ranks_per_batch > 1 else _run_reference(rank, experiment, {rank: actual})


def _run_reference(rank: int, experiment: _Experiment, runs: Mapping[int, _Run]) -> list[str]:
    """Train under DDP, and compare with those of the strategy's `runs`, by rank, that had this rank's batches."""
    expected = _train(experiment, experiment.reference, experiment.folder / "reference")
    lines = [
        line
        for their_rank, actual in runs.items()
        if their_rank // actual.ranks_per_batch == rank
        for line in differences(f"rank {their_rank}, weights", actual.weights, expected.weights, experiment.tolerance)
    ]
    if rank == 0:
        lines += _checkpoint_differences(runs[0], expected, experiment.tolerance, include_weights=not lines)
    return lines


def _train(experiment: _Experiment, strategy: Any, folder: Path) -> _Run:
    source, data, trainer_arguments = pickle.loads(experiment.pickled_inputs)
    # Seed after unpickling: in the first run, unpickling imports modules, which may draw random numbers.
    seed_everything(experiment.seed, workers=True, verbose=False)
    module = source if isinstance(source, nn.Module) else source()
    lightning = _namespace_of(module)
    lightning.strategies.StrategyRegistry.update(experiment.registrations.get(lightning.__name__, {}))
    trainer_arguments.setdefault("default_root_dir", folder)
    trainer_arguments["devices"] = dist.get_world_size()
    trainer = lightning.Trainer(strategy=strategy() if callable(strategy) else strategy, **trainer_arguments)
    trainer.fit(module, **data)
    if trainer.global_step == 0:
        raise ValueError("Training took no optimizer step, so there is nothing to compare.")
    checkpoint = folder / "result.ckpt"
    trainer.save_checkpoint(checkpoint, weights_only=False)
    names = [_parameter_names(module, each) for each in trainer.optimizers]
    # The size is not read from the sampler's arguments: a strategy that gets those wrong must fail.
    size = trainer.strategy._shared_batches.size if isinstance(trainer.strategy, StrategyBase) else 1
    return _Run(module.state_dict(), checkpoint, names, size)


def _namespace_of(module: object) -> ModuleType:
    # Search the submodules too, because `torch.compile` wraps the LightningModule.
    for candidate in module.modules() if isinstance(module, nn.Module) else ():
        for name in _NAMESPACES:
            if name in sys.modules and isinstance(candidate, sys.modules[name].LightningModule):
                return sys.modules[name]
    raise TypeError(f"Expected a LightningModule, and got a {type(module).__name__}.")


def _parameter_names(module: nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    names = {parameter: name for name, parameter in module.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [names.get(parameter, f"parameter {index}") for index, parameter in enumerate(parameters)]


def _read(checkpoint: Path) -> dict[str, Any]:
    if checkpoint.is_dir():
        return ShardedCheckpoint(StoragePath(checkpoint)).load(weights_only=False)
    return torch.load(checkpoint, map_location="cpu", weights_only=False)


def _checkpoint_differences(actual: _Run, expected: _Run, tolerance: Tolerance, include_weights: bool) -> Iterator[str]:
    ours, ddps = (_read(run.checkpoint) for run in (actual, expected))
    for key in ("global_step", "state_dict") if include_weights else ("global_step",):
        yield from differences(f"rank 0, checkpoint's {key}", ours.get(key), ddps[key], tolerance)
    states = dict(enumerate(ours.get("optimizer_states", [])))
    for index, (state, names) in enumerate(zip(ddps["optimizer_states"], expected.parameter_names, strict=True)):
        label = f"rank 0, checkpoint's optimizer {index}"
        yield from optimizer_differences(label, states.get(index, {}), state, names, tolerance)


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None
    atol: float | None
    atol_scale: float = 1.0

    def of(self, dtype: torch.dtype) -> tuple[float, float]:
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0, 0.0
        # Wide enough for gradients that were summed in another order.
        rtol, atol = (1e-4, 1e-5) if dtype.itemsize >= 4 else (2e-2, 2e-3)
        return rtol if self.rtol is None else self.rtol, (atol if self.atol is None else self.atol) * self.atol_scale


def differences(label: str, actual: Any, expected: Any, tolerance: Tolerance) -> Iterator[str]:
    """Yield a line for each difference, recursing into the mappings and sequences of a state dict."""
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        yield from _tensor_differences(label, actual, expected, tolerance)
    elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
        yield from _key_differences(label, actual, expected)
        for key in filter(actual.__contains__, expected):
            yield from differences(f"{label}[{key!r}]", actual[key], expected[key], tolerance)
    elif isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        yield from differences(label, dict(enumerate(actual)), dict(enumerate(expected)), tolerance)
    elif isinstance(actual, float) and isinstance(expected, float):
        pair = torch.tensor([actual, expected], dtype=torch.float64)
        yield from _tensor_differences(label, pair[0], pair[1], tolerance)
    elif type(actual) is not type(expected) or (isinstance(expected, int | str) and actual != expected):
        yield f"{label}: is {actual!r}, under DDP {expected!r}"


def optimizer_differences(
    label: str, actual: dict[str, Any], expected: dict[str, Any], parameter_names: list[str], tolerance: Tolerance
) -> Iterator[str]:
    actual_state, expected_state = (_by_entry(side.get("state", {}), parameter_names) for side in (actual, expected))
    yield from _key_differences(label, actual_state, expected_state)
    for entry in filter(actual_state.__contains__, expected_state):
        # Scale `atol` down: Adam's squared gradients can be so small that the weights' `atol` would accept anything.
        scale = min(1.0, max(map(_magnitude, expected_state[entry].values())))
        scaled = replace(tolerance, atol_scale=scale)
        yield from differences(f"{label}[{entry!r}]", actual_state[entry], expected_state[entry], scaled)
    yield from differences(label, {**actual, "state": None}, {**expected, "state": None}, tolerance)


def _by_entry(state: dict[Any, Any], parameter_names: list[str]) -> dict[str, dict[Any, Any]]:
    """Turn ``{index: {"exp_avg": tensor}}`` into ``{"exp_avg": {parameter name: tensor}}``."""
    names = dict(enumerate(parameter_names))
    entries: dict[str, dict[Any, Any]] = {}
    for index, values in state.items():
        for entry, value in values.items() if isinstance(values, Mapping) else [("state", values)]:
            entries.setdefault(entry, {})[names.get(index, index)] = value
    return entries


def _magnitude(value: Any) -> float:
    return float(_comparable(value).abs().max()) if isinstance(value, torch.Tensor) and value.numel() else 0.0


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def _key_differences(label: str, actual: Mapping[Any, Any], expected: Mapping[Any, Any]) -> Iterator[str]:
    yield from (f"{label}[{key!r}]: is missing" for key in expected if key not in actual)
    yield from (f"{label}[{key!r}]: does not exist under DDP" for key in actual if key not in expected)


def _tensor_differences(
    label: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> Iterator[str]:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        yield f"{label}: is {actual.dtype} {list(actual.shape)}, under DDP {expected.dtype} {list(expected.shape)}"
        return
    rtol, atol = tolerance.of(expected.dtype)
    actual = _comparable(actual)
    expected = _comparable(expected)
    differs = ~torch.isclose(actual, expected, rtol=rtol, atol=atol)
    if expected.isnan().any():
        yield f"{label}: holds NaN under DDP, so there is nothing to compare with"
    elif differs.any():
        yield (
            f"{label}: {int(differs.sum())} of {differs.numel()} elements differ, by up to"
            f" {float((actual - expected)[differs].abs().max()):.3g} (rtol={rtol:g}, atol={atol:.3g})"
        )
