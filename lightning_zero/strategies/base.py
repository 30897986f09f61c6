"""What every strategy of ours does the same way."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessException

from lightning_zero.comm.support import check_backend, check_device, check_distributed
from lightning_zero.comm.sync import liveness
from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.comm.sync.store import fresh_store, store_outlives_ranks
from lightning_zero.core.engine import Engine
from lightning_zero.core.settings import Settings
from lightning_zero.errors import SetupError
from lightning_zero.strategies import _private_lightning
from lightning_zero.strategies.resilience import RunGuard

if TYPE_CHECKING:
    from pytorch_lightning.strategies import DDPStrategy
else:
    DDPStrategy = object  # each namespace puts its own behind these mixins


class StrategyBase(DDPStrategy):
    _misconfiguration: ClassVar[type[Exception]]
    _trainer_package: ClassVar[str]
    _callback_class: ClassVar[type[Any]]
    _settings: Settings
    _engine: Engine | None = None
    _run: RunGuard | None = None

    def __repr__(self) -> str:
        # Lightning prints this when it refuses a strategy that was made for its other namespace.
        other = "lightning_zero.pytorch" if self._trainer_package == "pytorch_lightning" else "lightning_zero"
        return (
            f"<{type(self).__name__} for {self._trainer_package}.Trainer; for the other Trainer, import from {other}>"
        )

    @property
    def _trainer(self) -> Any:
        return _private_lightning.trainer_of(self.lightning_module)

    def _may_split(self) -> bool:
        """Whether layers may be split over ranks, before the model is known."""
        return False

    @property
    def _interrupted(self) -> bool:
        """If so, the other ranks may be anywhere."""
        trainer = self._trainer
        return trainer is not None and trainer.interrupted and not getattr(trainer.save_checkpoint, "all_came", False)

    @property
    def _running(self) -> bool:
        return self._trainer is not None and self._trainer.state.status == "running"

    @contextmanager
    def _setup_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            raise self._misconfiguration(str(error)) from error

    def set_world_ranks(self) -> None:
        """The Trainer's constructor calls this once it has chosen the devices."""
        with self._setup_errors():
            check_distributed()
            for device in self.parallel_devices or ():
                check_device(getattr(device, "type", ""))
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        with self._setup_errors():
            check_distributed()
            check_backend(_private_lightning.backend_of(self))
        if store_outlives_ranks() and not dist.is_initialized():
            self.set_world_ranks()
            store = fresh_store(self.global_rank, self.world_size, _private_lightning.timeout_of(self))
            _private_lightning.start_process_group(self, store)
        super().setup_distributed()

    # Signals and failures

    def setup_environment(self) -> None:
        self._close_run()
        with self._setup_errors():
            _private_lightning.check_lightning(self)
        super().setup_environment()
        if self._trainer is not None and dist.is_initialized():
            self._run = RunGuard(self._trainer)

    def _share_signals(self, news: list[int], is_last: bool) -> list[int]:
        """The largest of the ranks' values, before each training batch and after the last. Zeros put signals off.

        The host waits for the device here, exactly as it does for the broadcast of Lightning's that this replaces.
        """
        if dist.get_world_size() == 1:
            return news
        liveness.count()
        return AllReduceMax(news, self.root_device).read()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self._run is not None:
            self._run.report(exception)

    def teardown(self) -> None:
        self._close_run()
        super().teardown()

    def _is_left_by_spawned_ranks(self) -> bool:
        """Lightning runs the exception hooks in their parent, which has only the model as it was before the run."""
        failed = isinstance(sys.exception(), ProcessException | KeyboardInterrupt)
        return failed and _private_lightning.is_spawned(self) and not dist.is_initialized()

    def _close_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    # Lightning's collectives, counted so that a rank that saves alone learns when the others have gone on

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if args == (_private_lightning.RUN_BARRIER,) and self._run is not None:
            self._run.begin_loops()
        liveness.count()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        liveness.count()
        return super().broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if isinstance(tensor, Tensor):
            liveness.count(group)
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        liveness.count(group)
        return super().all_gather(tensor, group, sync_grads)
