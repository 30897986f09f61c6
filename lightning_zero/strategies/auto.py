"""`AutoStrategy`, for both of Lightning's namespaces: it takes the fastest layout that fits the device."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from typing_extensions import override

from lightning_zero.comm.sync.consensus import AllReduceMax
from lightning_zero.core.engine import engines
from lightning_zero.core.footprint import format_bytes, parameter_bytes
from lightning_zero.core.offload import open_store
from lightning_zero.core.params.init import has_meta_tensors
from lightning_zero.core.patch import class_names
from lightning_zero.core.settings import HOST, STAGES, Settings
from lightning_zero.errors import SetupError
from lightning_zero.planning.budget import MARGIN, as_bytes, memory_of_device, memory_of_host, needed_bytes
from lightning_zero.planning.layouts import CHOSEN, advice, code_for, for_activations, layouts, name_of
from lightning_zero.planning.peak import Job, Peak, Update, estimate_peak
from lightning_zero.strategies.arguments import register_with_aliases, require_own_name
from lightning_zero.strategies.dry_run import DryRun
from lightning_zero.strategies.gradient_access import find_gradient_reader
from lightning_zero.strategies.zero import ZeroBase

_CHANGE_THE_BATCH = "tensor_parallel_size", "context_parallel_size"


class _Estimate(NamedTuple):
    """A layout, with the largest peak of any rank, and the memory that this needs."""

    settings: Settings
    peak: Peak
    needed: int


class AutoBase(ZeroBase):
    """What `AutoStrategy` adds to `ZeroStrategy`: the choice of the layout, at the start of each `fit`."""

    strategy_name: ClassVar[str] = "zero_auto"

    def __init__(self, memory: str | int | float | None = None, **kwargs: Any) -> None:
        """Choose the stage, activation checkpointing, the chunked loss and offload by what fits each device.

        Args:
            memory: What a rank may use, such as "24GB", or a number of bytes. By default it is what is free on its GPU,
                or its share of the host's memory.
            **kwargs: Those of `ZeroStrategy`. Any that you give is kept, and the rest are chosen.
        """
        with self._setup_errors():
            self._memory = None if memory is None else as_bytes(memory)
            for name in _CHANGE_THE_BATCH:
                if kwargs.get(name, 1) != 1:
                    raise SetupError(
                        f"AutoStrategy keeps DDP's global batch, which `{name}` would change. Use `ZeroStrategy`; "
                        f"`python -m lightning_zero plan --{name.replace('_', '-')}` ranks its layouts."
                    )
        self._given = kwargs.keys() & CHOSEN
        # Until the choice is made, the model is built and loaded as for stage 3, since it may not fit the device.
        refuses_stage_3 = kwargs.get("compression") and not kwargs.get("shard_size")
        super().__init__(kwargs.pop("stage", 2 if refuses_stage_3 else 3), **kwargs)
        self._base = self._runtime.settings
        self._has_chosen = False

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        require_own_name(cls, AutoBase)
        register_with_aliases(strategy_registry, cls.strategy_name, cls, "The fastest ZeRO layout that fits")

    @override
    def setup(self, trainer: Any) -> None:
        self._end_run()
        self._materialize()
        module = self._module
        if module in engines:  # an earlier run has left it sharded, since it may not fit in full
            self._runtime.settings = engines[module].settings
        elif not any(map(torch.nn.parameter.is_lazy, module.parameters())):  # the set-up refuses those
            with self._setup_errors():
                if trainer.state.fn == "fit":
                    self._runtime.settings = self._choose_for_fit(trainer)
                    self._has_chosen = True
                elif not self._has_chosen or has_meta_tensors(module):
                    self._runtime.settings = self._choose_for_evaluation(trainer)
        super().setup(trainer)

    def _choose_for_evaluation(self, trainer: Any) -> Settings:
        """Take the first layout whose parameters leave half the memory free."""
        memory = self._agreed_memory()
        whole = parameter_bytes(self._module)[0]
        choices = [each for each in self._layouts(trainer, (2, 3)) if self._agree(not self._suits(each)) == [False]]
        for settings in choices:
            share = 1 if settings.stage < 3 else 0 if settings.offload_parameters else 1 / self.world_size
            if self._agree(round(whole * share)) <= [memory // 2]:
                return settings
        return self._base

    def _choose_for_fit(self, trainer: Any) -> Settings:
        """A fine-tuning callback unfreezes layers later, so leave room for all of them if any layout can."""
        dry_run = partial(DryRun, trainer, self._trainer_package)
        if self._agree(any("BaseFinetuning" in class_names(each) for each in trainer.callbacks)) == [True]:
            with suppress(SetupError), _unfrozen(self._module) as names:
                unfrozen = dry_run()
                unfrozen.updates = dict.fromkeys(names, Update()) | unfrozen.updates
                return self._fastest_that_fits(trainer, unfrozen)
        return self._fastest_that_fits(trainer, dry_run())

    def _fastest_that_fits(self, trainer: Any, dry_run: DryRun) -> Settings:
        memory = self._agreed_memory()
        [is_traced] = self._agree(dry_run.trace(for_activations(self._base)) is not None)
        too_large: list[_Estimate] = []
        for estimate in self._estimates(trainer, dry_run, memory, bool(is_traced)):
            if estimate.needed <= (memory if is_traced else memory // 2):
                break
            too_large.append(estimate)
        else:
            if not too_large:  # the arguments allow no layout, and the set-up will say why
                return self._base
            estimate = min(too_large, key=lambda each: each.needed)
            if estimate.needed > memory:
                raise SetupError(_nothing_fits(estimate, memory))
            too_large = []
        self._log(_describe(estimate, too_large, memory))
        if not is_traced and self.is_global_zero:
            warnings.warn(
                f'"zero_auto" could not trace the first batch ({dry_run.failure}). So it has not counted activations, '
                "and has tried to leave half the memory for them. If that is too little, pass "
                "`AutoStrategy(activation_checkpointing=True)`, or a smaller `memory`.",
                stacklevel=1,
            )
        return estimate.settings

    def _estimates(self, trainer: Any, dry_run: DryRun, memory: int, is_traced: bool) -> Iterator[_Estimate]:
        """Yield the layouts that every rank can run, fastest first. All ranks get the same figures."""
        job = Job(
            self._module,
            dry_run.updates,
            self.world_size,
            self.root_device.type,
            trainer.accumulate_grad_batches,
            dry_run.dtype,
            reads_gradients=find_gradient_reader(self._module, trainer) is not None,
            resumes=trainer.ckpt_path is not None,
        )
        # Stage 1 differs from stage 2 only under accumulation, or for code that can see gradients.
        [needs_stage_1] = self._agree(job.accumulation > 1 or job.reads_gradients)
        for settings in self._layouts(trainer, STAGES if needs_stage_1 else (2, 3)):
            if is_traced or for_activations(settings) == for_activations(self._base):
                own = self._own_peak(job, settings, dry_run)
                peak = own or Peak(0, 0, 0, 0, 0)
                is_refused, total, *largest = self._agree(own is None, peak.total, *peak)
                if not is_refused:
                    yield _Estimate(settings, Peak(*largest), needed_bytes(total, memory, job.device_type))

    def _own_peak(self, job: Job, settings: Settings, dry_run: DryRun) -> Peak | None:
        """Return None if this rank cannot run the layout."""
        is_sparse = any(getattr(each, "sparse", False) is True for each in job.model.modules())
        if not self._suits(settings) or (settings.offload_optimizer and (is_sparse or not dry_run.can_offload)):
            return None
        trace = None if dry_run.failure else dry_run.trace(for_activations(settings))
        if trace is None and not dry_run.failure:
            return None
        peak = estimate_peak(job, settings, trace)
        on_host = peak.offloaded if HOST in (settings.offload_optimizer, settings.offload_parameters) else 0
        if job.device_type == "cpu":
            return peak._replace(model_state=peak.model_state + on_host)
        return peak if on_host * (1 + MARGIN) <= memory_of_host() / self.num_processes else None

    def _layouts(self, trainer: Any, stages: tuple[int, ...]) -> list[Settings]:
        folder = os.getcwd() if "://" in trainer.default_root_dir else trainer.default_root_dir
        places = [HOST] * (self.root_device.type != "cpu") + [folder]
        return layouts(self._base, stages, places, self._given)

    def _suits(self, settings: Settings) -> bool:
        if settings.stage < 3 and has_meta_tensors(self._module):
            return False
        try:
            for name in ("offload_optimizer", "offload_parameters"):
                open_store(getattr(settings, name), name, self.root_device)
        except SetupError:
            return False
        return True

    def _agreed_memory(self) -> int:
        return -self._agree(-(self._memory or memory_of_device(self.root_device, self.num_processes)))[0]

    def _agree(self, *values: int) -> list[int]:
        """Return the largest of each value over the ranks."""
        return AllReduceMax(values, self.root_device).read()


@contextmanager
def _unfrozen(module: torch.nn.Module) -> Iterator[list[str]]:
    """Let the frozen parameters train for a while, and yield their names."""
    floats = ((name, each) for name, each in module.named_parameters() if each.is_floating_point())
    frozen = {name: each for name, each in floats if not each.requires_grad}
    try:
        for parameter in frozen.values():
            parameter.requires_grad = True
        yield list(frozen)
    finally:
        for parameter in frozen.values():
            parameter.requires_grad = False


def _describe(chosen: _Estimate, too_large: list[_Estimate], memory: int) -> list[str]:
    peak = chosen.peak
    lines = [
        f'"zero_auto" chose {code_for(chosen.settings)}, which needs {format_bytes(chosen.needed)} of a rank\'s '
        f"{format_bytes(memory)}.",
        f"  That is {format_bytes(peak.model_state)} of model state, {format_bytes(peak.activations)} of activations, "
        f"{format_bytes(peak.buffers)} of buffers, and a margin.",
    ]
    if not too_large:
        return lines
    least = min(too_large, key=lambda each: each.needed)
    return [
        *lines,
        f"  The smallest of the faster layouts, {name_of(least.settings)}, needs {format_bytes(least.needed)}.",
    ]


def _nothing_fits(least: _Estimate, memory: int) -> str:
    return (
        f'"zero_auto" found no layout that fits in a rank\'s {format_bytes(memory)}. The smallest needs '
        f"{format_bytes(least.needed)} with its margin, which is {format_bytes(least.needed - memory)} too much. "
        f"{advice(least.peak)} To try it anyway, pass `strategy={code_for(least.settings)}`."
    )
