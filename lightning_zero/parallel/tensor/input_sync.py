"""Checks that peers have the same batch, and gives them the same random state.

This happens before each step or outermost forward pass. Batches are compared by checksums of their shapes and values.
"""

from __future__ import annotations

import dataclasses
import random
import re
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.mesh import Mesh, MeshAxis
from lightning_zero.comm.sync.consensus import gather_objects
from lightning_zero.comm.sync.timeouts import Timeouts
from lightning_zero.core import slice_guard
from lightning_zero.core.replicas import digest
from lightning_zero.errors import RanksAbsentError, SetupError
from lightning_zero.parallel.tensor.compiled import begin_pass
from lightning_zero.parallel.tensor.rng import Level, end_fork, fork, generator_of, is_forked

_is_synced = ContextVar("is_synced", default=False)

_ALL_CALL = "Call it on every rank, or on one inside `with lightning_zero.gathered(model):`, which all enter."
_SAMPLER_HINT = "Give your sampler `num_replicas=topology.data_parallel_size, rank=topology.data_parallel_rank`."
_PLAN_HINT = (
    "This model's layers are split over ranks. If it runs unsplit, its tensor-parallel plan does not suit this "
    "configuration: between a colwise layer and its rowwise layer, a rank has only some features or heads. Pass a "
    "`tensor_parallel_plan` that leaves the failing block whole."
)


class InputSync:
    """Synchronizes the peers of one model. `sampler_hint` is the advice in the error for different batches."""

    def __init__(self, mesh: Mesh, sampler_hint: str = _SAMPLER_HINT) -> None:
        self._mesh = mesh
        self._sampler_hint = sampler_hint
        self._counts: Counter[Hashable] = Counter()
        self._epoch = 0

    def __deepcopy__(self, memo: Any) -> InputSync:
        return self

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def begin_epoch(self, epoch: int) -> None:
        """Restart the batch count of every series, if the epoch has changed."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._counts.clear()

    @contextmanager
    def around(
        self, what: str, batch: Any, trains: bool, series: Hashable, limit: timedelta | None = None
    ) -> Iterator[None]:
        """Synchronize the peers unless an enclosing call has, and in training give each replica its own random numbers.

        Shapes are compared for every batch. Values are compared only for batches 1, 2, 4, 8... of a `series`, since
        reading them blocks the host.
        """
        mesh = self._mesh
        generator = generator_of(mesh.batch.device)
        inside_region = is_forked(generator, Level.REGION) or is_forked(generator, Level.CONTEXT)
        if not (_is_synced.get() or inside_region):
            count = self._counts[series] = self._counts[series] + 1
            self._check_and_share(what, batch, count.bit_count() == 1, limit)
            begin_pass()
        has_forked = trains and mesh.data_size > 1 and fork(generator, Level.REPLICA, mesh.data_rank)
        token = _is_synced.set(True)
        try:
            yield
        finally:
            _is_synced.reset(token)
            if not inside_region:
                end_fork(generator, Level.REGION)  # after an exception
            if has_forked:
                end_fork(generator, Level.REPLICA)

    @torch.compiler.disable
    def _check_and_share(self, what: str, batch: Any, compares_values: bool, limit: timedelta | None) -> None:
        axis = self._mesh.batch
        generators = list(dict.fromkeys([torch.default_generator, generator_of(axis.device)]))
        call = digest((what, torch.is_grad_enabled(), compares_values))
        values = value_checksum(batch) if compares_values else 0
        header = torch.tensor([call, shape_checksum(batch), values], device="cpu").view(torch.uint8)
        fields = [header, *(generator.get_state() for generator in generators)]
        messages = [each.split(list(map(len, fields))) for each in self._all_gather(torch.cat(fields), what, limit)]
        self._compare(what, [message[0].view(torch.int64).tolist() for message in messages])
        for generator, state in zip(generators, messages[0][1:], strict=True):
            generator.set_state(state.clone())  # `set_state` ignores a view's offset

    def _all_gather(self, message: Tensor, what: str, limit: timedelta | None) -> list[Tensor]:
        def explain(absence: str) -> str:
            return f"{self._needs_all(what)}, but {absence}. {_ALL_CALL}"

        return self._mesh.batch.all_gather_on_cpu(message, what, limit, explain)

    def _compare(self, what: str, headers: list[list[int]]) -> None:
        if len({header[0] for header in headers}) > 1:
            raise RanksAbsentError(f"{self._needs_all(what)}, but one of them is in another call. {_ALL_CALL}")
        if any(header != headers[0] for header in headers):
            raise SetupError(
                f"{self._needs_all(what)}, with the same batch, but they got different batches. {self._sampler_hint} "
                "Seed any shuffling or augmentation of your own by that same rank, and not by the global one."
            )

    def _needs_all(self, what: str) -> str:
        ranks = ", ".join(map(str, self._mesh.batch.partition.group_of(self._mesh.rank)))
        held = "layers" if self._mesh.tensor.size > 1 else "tokens"
        return f"{what} needs ranks {ranks}, which each hold a part of the {held}"


_stop_guarding = torch.compiler.disable(slice_guard.stop)  # before a compiled block can see the parameters' class


class InputSyncForward:
    """Wraps a model's `forward` to synchronize the peers, unless an enclosing step or model has done so already."""

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], input_sync: InputSync, timeouts: Timeouts
    ) -> None:
        self._model = model
        self._input_sync = input_sync
        self._timeouts = timeouts
        self.__wrapped__ = forward  # `generate` reads its signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _stop_guarding()
        model = self._model
        _refuse_attention_weights(model, kwargs)
        mesh = self._input_sync.mesh
        limit = self._timeouts.for_forward(torch.is_grad_enabled(), waits_for_rank_0=mesh.batch.rank > 0)
        what = f"A forward pass of {type(model).__name__}"
        with self._input_sync.around(what, (args, kwargs), model.training, (what, model.training), limit):
            try:
                return self.__wrapped__(*args, **kwargs)
            except RuntimeError as error:
                if mesh.tensor.size > 1:
                    _point_at_the_plan(error)
                raise


def _point_at_the_plan(error: RuntimeError) -> None:
    """Add a hint about the plan to a shape error.

    Hugging Face's plans, and blocks that take a cache, get no trial (`trial.py`). A plan that does not suit them shows
    only as torch's own error.
    """
    is_about_shapes = type(error) is RuntimeError and re.search(r"\b(size|shape)", str(error))
    if is_about_shapes and _PLAN_HINT not in getattr(error, "__notes__", ()):
        error.add_note(_PLAN_HINT)


def _refuse_attention_weights(model: nn.Module, kwargs: dict[str, Any]) -> None:
    wanted = kwargs.get("output_attentions")
    if wanted or (wanted is None and getattr(vars(model).get("config"), "output_attentions", False) is True):
        raise SetupError(
            "`output_attentions` would give only this rank's heads. Ask for it inside "
            "`with lightning_zero.gathered(model):`."
        )


def shape_checksum(batch: Any) -> int:
    """Return a checksum of the batch's shapes. It reads no values, so the host does not wait for the device."""
    return digest([leaf.shape for leaf in _leaves(batch) if _is_dense(leaf)])


def value_checksum(batch: Any) -> int:
    """Return a checksum of the batch's values, ignoring objects of unknown classes."""
    total = 0
    for leaf in _leaves(batch):
        if _is_dense(leaf):
            flat = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            total = zlib.crc32(leaf.tobytes(), total)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            total = zlib.crc32(repr(leaf).encode(), total)
    return total


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def copy_first_ranks_randomness(axis: MeshAxis, example: Any) -> Any:
    """Take the random state of the axis's first rank, so that loaders shuffle and augment alike even without a seed.

    Return that rank's `example` too, since an example input is often drawn at random.
    """
    own = (
        random.getstate(),
        np.random.get_state(),
        torch.get_rng_state(),
        _private_torch.map_tensors(Tensor.cpu, example),
    )
    python_state, numpy_state, torch_state, first_example = gather_objects(own, axis.device, axis.group)[0]
    if axis.rank == 0:
        return example
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)
    return first_example
