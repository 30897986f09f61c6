"""The hooks that split a model over the ranks for a run, and join it again."""

from typing import Any

from torch import Tensor, nn

from lightning_zero.comm.topology import Grid, Topology
from lightning_zero.core.engine import Engine, engines
from lightning_zero.core.parts.loss_check import check_loss
from lightning_zero.core.parts.splitting import Splitting, splittings_of
from lightning_zero.errors import SetupError
from lightning_zero.parallel import plan_splitting
from lightning_zero.strategies.training import STILL_SHARDED, TrainingHooks, let_go

_AVERAGING_CALLBACKS = frozenset({"StochasticWeightAveraging", "WeightAveraging"})


class SplitHooks(TrainingHooks):
    _topology = Topology()
    _tensor_plan: dict[str, str] | None = None
    _backward_passes = 0

    def _topology_for(self, module: nn.Module) -> Topology:
        return self._topology

    def _may_split(self) -> bool:
        return self._topology != Topology()

    @property
    def _evaluates_sharded(self) -> bool:
        return super()._evaluates_sharded or self._may_split()

    def model_to_device(self) -> None:
        self._split_model()
        super().model_to_device()

    def _start_engine(self) -> Engine:
        self._split_model()
        self._backward_passes = 0
        return super()._start_engine()

    def _split_model(self) -> None:
        module = self.lightning_module
        assert module is not None
        earlier = splittings_of(module.parameters())
        if not (earlier or self._may_split()):
            return
        with self._setup_errors():
            grid = Grid.of(self._topology_for(module))
            if [splitting.grid for splitting in earlier] == [grid] or (not earlier and grid.topology == Topology()):
                return
            _refuse_averaging(self._trainer, grid)
            _make_plain(module, earlier)
            splitting = plan_splitting(module, grid, self._tensor_plan, self._settings.rank_timeout)
            splitting.apply(self.root_device)
        self._log(splitting.notes)

    def pre_backward(self, closure_loss: Tensor) -> None:
        self._backward_passes += 1
        if self._backward_passes.bit_count() == 1 and self._may_split():  # ever more rarely, since it walks the graph
            assert self.lightning_module is not None
            check_loss(closure_loss, self.lightning_module)
        super().pre_backward(closure_loss)

    def teardown(self) -> None:
        self._end_run()
        module = self.lightning_module
        if module is not None and module not in engines and not self._interrupted:
            for splitting in splittings_of(module.parameters()):
                if self._gathers_after(splitting.built_sharded):
                    splitting.undo()
        super().teardown()


def _make_plain(module: nn.Module, splittings: list[Splitting]) -> None:
    if any(splitting.built_sharded for splitting in splittings):
        raise SetupError(STILL_SHARDED)
    if module in engines:
        let_go(engines[module])
    for splitting in splittings:
        splitting.undo()


def _refuse_averaging(trainer: Any, grid: Grid) -> None:
    for callback in trainer.callbacks if trainer is not None and grid.topology != Topology() else ():
        if not _AVERAGING_CALLBACKS.isdisjoint(cls.__name__ for cls in type(callback).__mro__):
            raise SetupError(
                f"{type(callback).__name__} keeps a whole copy of the model, which is split over the ranks here. "
                'Average saved checkpoints instead, or train with "zero2" or "zero3".'
            )
