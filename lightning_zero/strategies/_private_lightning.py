"""Every private API of Lightning and torchmetrics that the strategies rely on, and every patch of the Trainer.

Most of the patches are for signals and failures, for which a strategy has no hooks.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torchmetrics.metric
from torch import Tensor
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from lightning_zero.compatibility import Feature

SAVE_BARRIER = "Trainer.save_checkpoint"  # the name of the barrier that follows a save


def trainer_of(module: Any) -> Any:
    """Return the module's Trainer, or None where `module.trainer` would raise."""
    return getattr(module, "_trainer", None)


def backend_of(strategy: Any) -> str:
    return strategy._get_process_group_backend()


def set_start_method(strategy: Any, start_method: str) -> None:
    STRATEGY.attribute(strategy, "_start_method", strategy._trainer_package)
    strategy._start_method = start_method


def real_optimizer(optimizer: Any) -> Any:
    """Return the optimizer behind a `LightningOptimizer` proxy, or the argument if it is no proxy."""
    is_proxy = any(cls.__name__ == "LightningOptimizer" for cls in type(optimizer).__mro__)
    return optimizer.optimizer if is_proxy else optimizer


def is_placeholder(optimizer: Any) -> bool:
    """Whether this is what Lightning makes when `configure_optimizers` returns None."""
    return type(optimizer).__name__ == "_MockOptimizer"


def staying_on_its_device(module: Any) -> AbstractContextManager[None]:
    """Disable the `module.cpu()` at the end of `Strategy.teardown`, which a module that stays sharded cannot do."""
    return replaced(module, "cpu", lambda: module)


def before_moving(module_class: type[Any], first: Callable[[Any], None]) -> None:
    """Call `first(module)` ahead of `LightningModule.to`, for good. `load_from_checkpoint` ends with that call."""
    move = module_class.to

    @functools.wraps(move)
    def to(module: Any, *args: Any, **kwargs: Any) -> Any:
        first(module)
        return move(module, *args, **kwargs)

    module_class.to = to


@contextmanager
def any_launcher_in_notebooks() -> Iterator[None]:
    """Hide the notebook from the Trainer, which there refuses all launchers but fork, even if it launches nothing."""
    with ExitStack() as patches:
        for package in ("pytorch_lightning", "lightning.pytorch"):
            if connector := sys.modules.get(f"{package}.trainer.connectors.accelerator_connector"):
                STRATEGY.resolve(f"{connector.__name__}:_IS_INTERACTIVE")
                patches.enter_context(mock.patch.object(connector, "_IS_INTERACTIVE", False))
        yield


RUN_BARRIER = "run-stage"  # the name of the barrier between Lightning's signal handlers and its loops

STRATEGY = Feature("This strategy")

# What the strategies use or replace: inside Lightning's package, and on a strategy, a module and a Trainer.
_PACKAGE_NAMES = ("core.optimizer:_MockOptimizer", "strategies.ddp:_init_dist_connection")
_STRATEGY_NAMES = ("_get_process_group_backend", "_start_method", "_timeout")
_MODULE_NAMES = ("_trainer",)
_TRAINER_NAMES = (
    "_checkpoint_connector._ckpt_path",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector.resume_start",
    "_signal_connector._sigterm_notifier_fn",
    "_signal_connector._slurm_sigusr_handler_fn",
    "_signal_connector.received_sigterm",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.on_run_end",
)


def check_lightning(strategy: Any) -> None:
    """Check the private names before a run, since some are first used only after a signal or a failure."""
    package = strategy._trainer_package
    module = strategy.lightning_module
    for name in _PACKAGE_NAMES:
        STRATEGY.resolve(f"{package}.{name}")
    trainer = getattr(module, "_trainer", None)
    for owner, names in (strategy, _STRATEGY_NAMES), (module, _MODULE_NAMES), (trainer, _TRAINER_NAMES):
        for name in names if owner is not None else ():
            STRATEGY.attribute(owner, name, package)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Override an attribute on one instance for the duration of the context."""
    own = {key: old for key, old in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(own)


def timeout_of(strategy: Any) -> Any:
    return strategy._timeout


def is_spawned(strategy: Any) -> bool:
    """Whether the ranks are children of a launcher process, which is no rank and in which `fit` returns or raises."""
    return bool(strategy._start_method != "popen")


def start_process_group(strategy: Any, store: object) -> None:
    """Start the process group as `DDPStrategy.setup_distributed` does, but on the given store."""
    connect = importlib.import_module(f"{strategy._trainer_package}.strategies.ddp")._init_dist_connection
    device = strategy.root_device if strategy.root_device.type != "cpu" else None
    backend = strategy._get_process_group_backend()
    connect(strategy.cluster_environment, backend, timeout=strategy._timeout, device_id=device, store=store)


def _after(first: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    return both


@contextmanager
def between_batches(trainer: Any, before_each: Callable[[], None], after_last: Callable[[], None]) -> Iterator[None]:
    """Call back before each training batch and after the last, in place of Lightning's broadcast of SIGTERM."""
    fit = trainer.fit_loop
    epoch = trainer.fit_loop.epoch_loop
    with ExitStack() as undo:
        undo.enter_context(replaced(epoch, "_broadcast_sigterm_tensor", do_nothing))
        undo.enter_context(replaced(epoch, "advance", _after(before_each, epoch.advance)))
        undo.enter_context(replaced(fit, "on_run_end", _after(after_last, fit.on_run_end)))
        yield


@contextmanager
def signal_handlers(trainer: Any, sigterm: Callable[..., None], requeue: Callable[..., None]) -> Iterator[None]:
    """Have Lightning register these in place of its own. It still calls a SIGTERM handler of the user's."""
    connector = trainer._signal_connector
    with replaced(connector, "_sigterm_notifier_fn", sigterm), replaced(connector, "_slurm_sigusr_handler_fn", requeue):
        yield


def replace_save_checkpoint(trainer: Any, save: Callable[..., None]) -> Any:
    """Replace `trainer.save_checkpoint`, and return the instance's earlier override of it, or None.

    This is the one patch that outlasts its run. Users save after `fit`, and in the handler of its exception, and those
    saves need the same guard against a hang. The next run replaces it.
    """
    earlier = vars(trainer).get("save_checkpoint")
    trainer.save_checkpoint = save
    return earlier


def save_and_requeue(trainer: Any, signal_number: int) -> None:
    connector = trainer._signal_connector
    type(connector)._slurm_sigusr_handler_fn(connector, signal_number, None)


def set_received_sigterm(trainer: Any) -> None:
    trainer._signal_connector.received_sigterm = True


def is_accumulating(trainer: Any) -> bool:
    """Whether there are accumulated gradients that no optimizer step has used. Call it between batches."""
    return bool(trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches)


@contextmanager
def around_reading(trainer: Any, wrapper: Callable[..., None]) -> Iterator[None]:
    """Route the Trainer's reading of a checkpoint through `wrapper(read, path, ...)`.

    Every run calls it. `path` is what `ckpt_path` resolved to, or None.
    """
    connector = trainer._checkpoint_connector
    with replaced(connector, "resume_start", functools.partial(wrapper, connector.resume_start)):
        yield


def set_checkpoint_path(trainer: Any, path: object) -> None:
    trainer._checkpoint_connector._ckpt_path = path


def loaded_step(trainer: Any) -> object:
    return trainer._checkpoint_connector._loaded_checkpoint.get("global_step")


def hyperparameters_of(module: Any) -> dict[str, Any]:
    """Return the module's hyperparameters under the keys that a checkpoint has for them."""
    if not module.hparams:
        return {}
    name = getattr(module, "_hparams_name", None)
    return {module.CHECKPOINT_HYPER_PARAMS_NAME: name, module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams)}


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


_DRY_RUN = Feature('"zero_auto"')
_LOOP_NAMES = ("_request_dataloader", "_process_dataloader")
_DRY_RUN_NAMES = (
    "_logger_connector",
    "fit_loop._combined_loader",
    "fit_loop._data_source",
    "lightning_module._on_before_batch_transfer",
    "lightning_module._apply_batch_transfer_handler",
)


def check_dry_run(trainer: Any, package: str) -> None:
    for name in _LOOP_NAMES:
        _DRY_RUN.resolve(f"{package}.loops.fit_loop:{name}")
    for name in _DRY_RUN_NAMES:
        _DRY_RUN.attribute(trainer, name, package)


def training_source(trainer: Any) -> object:
    """Return what leads to the module, the data module or the loaders that the training batches come from."""
    return trainer.fit_loop._data_source


def metrics_holder(trainer: Any) -> object:
    """Return what holds `callback_metrics`. Reading that property may compute metrics, with collectives."""
    return trainer._logger_connector


def pretend_to_have_batches(trainer: Any, count: int) -> None:
    """Give the fit loop, and `trainer.train_dataloader`, a length. Roll the loop back afterwards."""
    loader = SimpleNamespace(iterables=range(count))
    vars(trainer.fit_loop).update(setup_data=do_nothing, max_batches=count, _combined_loader=loader)


def new_training_loader(trainer: Any, package: str) -> Any:
    """Build the `CombinedLoader` as the fit loop does. It changes the user's loaders, so roll those back afterwards."""
    loop = importlib.import_module(f"{package}.loops.fit_loop")
    loader = loop._request_dataloader(training_source(trainer))
    combined = loader if isinstance(loader, loop.CombinedLoader) else loop.CombinedLoader(loader, "max_size_cycle")
    process = functools.partial(loop._process_dataloader, trainer, trainer.state.fn, loop.RunningStage.TRAINING)
    combined.flattened = list(map(process, combined.flattened))
    for each in combined.flattened:
        if isinstance(each, DataLoader):
            each._iterator = None  # the persistent workers of an earlier run must keep their state
    return combined


def transferred(trainer: Any, batch: Any) -> Any:
    """Pass a batch through the precision plugin and the user's hooks, and move it to the device."""
    module = trainer.lightning_module
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return module._apply_batch_transfer_handler(batch, trainer.strategy.root_device)


_AVERAGING = Feature("Averaging the weights of a split model")
_AVERAGING_CALLBACKS = frozenset({"StochasticWeightAveraging", "WeightAveraging"})


def averaged_copies(trainer: Any) -> list[tuple[str, Any]]:
    """Return the name of each callback that averages weights, with its deep copy of the module, if it has one yet."""
    copies = []
    for callback in () if trainer is None else trainer.callbacks:
        for cls in type(callback).__mro__:
            package = cls.__module__.partition(".callbacks.")[0]
            if cls.__name__ in _AVERAGING_CALLBACKS and package in ("pytorch_lightning", "lightning.pytorch"):
                _AVERAGING.attribute(callback, "_average_model", package)
                if (copy := callback._average_model) is not None:
                    copies.append((type(callback).__name__, copy.module if isinstance(copy, AveragedModel) else copy))
    return copies


_METRICS = Feature("A sharded or split model")


@contextmanager
def around_metric_gathers(before: Callable[[], None], step: int) -> Iterator[None]:
    """Call `before` ahead of each all-gather of torchmetrics, and keep the states of only every `step`-th rank.

    A metric with its own `process_group` or `dist_sync_fn` is not affected. The patch is global because metrics are
    built at any time and kept anywhere, and some copy themselves, so configuring each one would miss some.
    """
    names = vars(torchmetrics.metric)
    earlier = _METRICS.resolve("torchmetrics.metric:gather_all_tensors")
    original = getattr(earlier, "unpatched", earlier)  # Fabric's patch has no end of a run, so it may still be there

    def gather(result: Tensor, group: Any = None) -> list[Tensor]:
        if group is not None:
            return original(result, group)
        before()
        return original(result, group)[::step]

    vars(gather)["unpatched"] = original
    names["gather_all_tensors"] = gather
    try:
        yield
    finally:
        names["gather_all_tensors"] = earlier
