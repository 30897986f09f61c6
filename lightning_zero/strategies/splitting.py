"""The hooks that split a model over the ranks for a run, and join it again."""

from typing import Any

from torch import Tensor, nn

from lightning_zero.comm.mesh import Mesh, Topology
from lightning_zero.core.engine import Engine, engines
from lightning_zero.core.model_parallel import ModelParallel, check_loss, model_parallels_of
from lightning_zero.errors import SetupError
from lightning_zero.parallel import plan_model_parallel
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
        earlier = model_parallels_of(module.parameters())
        if not (earlier or self._may_split()):
            return
        with self._setup_errors():
            mesh = Mesh.of(self._topology_for(module))
            if [model_parallel.mesh for model_parallel in earlier] == [mesh] or (
                not earlier and mesh.topology == Topology()
            ):
                return
            _refuse_averaging(self._trainer, mesh)
            _make_plain(module, earlier)
            model_parallel = plan_model_parallel(module, mesh, self._tensor_plan, self._settings.rank_timeout)
            model_parallel.apply(self.root_device)
        self._log(model_parallel.notes)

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
            for model_parallel in model_parallels_of(module.parameters()):
                if self._gathers_after(model_parallel.built_sharded):
                    model_parallel.undo()
        super().teardown()


def _make_plain(module: nn.Module, model_parallels: list[ModelParallel]) -> None:
    if any(model_parallel.built_sharded for model_parallel in model_parallels):
        raise SetupError(STILL_SHARDED)
    if module in engines:
        let_go(engines[module])
    for model_parallel in model_parallels:
        model_parallel.undo()


def _refuse_averaging(trainer: Any, mesh: Mesh) -> None:
    for callback in trainer.callbacks if trainer is not None and mesh.topology != Topology() else ():
        if not _AVERAGING_CALLBACKS.isdisjoint(cls.__name__ for cls in type(callback).__mro__):
            raise SetupError(
                f"{type(callback).__name__} keeps a whole copy of the model, which is split over the ranks here. "
                'Average saved checkpoints instead, or train with "zero2" or "zero3".'
            )
