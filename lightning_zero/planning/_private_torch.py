"""The private torch APIs that only this package needs."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_zero._private_torch import flatten, named_arguments
from lightning_zero.activations._private_torch import PARAMETERS
from lightning_zero.compatibility import Feature

TRACING = Feature("Tracing a step")

FakeTensor = TRACING.needs("torch._subclasses.fake_tensor:FakeTensor")
_FakeTensorMode = TRACING.needs("torch._subclasses.fake_tensor:FakeTensorMode")
_functorch_config = TRACING.needs("torch._functorch:config")
_work_from_future = TRACING.needs("torch:_C._distributed_c10d._create_work_from_future")

# These ask for an address only to check its alignment, or to tell tensors apart.
_LAUNCH_NO_KERNELS = "lightning_zero.moe.", "transformers.integrations.moe", "torch.nn.modules.rnn"


def new_fake_mode() -> Any:
    """Its tensors refuse to give an address. A Triton or ctypes kernel would follow a null pointer, and crash."""
    TRACING.check()
    with _functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return _FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def with_harmless_addresses() -> AbstractContextManager[object]:
    """Patch the class, since a torch function mode is off while blocks are recomputed."""

    def data_ptr(tensor: Tensor) -> int:
        caller = inspect.currentframe().f_back.f_globals.get("__name__", "")  # type: ignore[union-attr]
        return 0 if caller.startswith(_LAUNCH_NO_KERNELS) else Tensor.data_ptr(tensor)

    return mock.patch.object(FakeTensor, "data_ptr", data_ptr)


def replace_dispatch(fake_mode: Any, dispatch: Callable[..., Any]) -> None:
    """From now on, every operator on one of the mode's tensors calls this."""
    fake_mode.dispatch = dispatch


@contextmanager
def without_fake_tensors_log() -> Iterator[None]:
    """torch logs a traceback for each operator that fails on fake tensors, even if the caller has another way."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def without_parameters(model: nn.Module) -> Iterator[None]:
    """Hide the parameters from `Module.to`, which cannot convert fake ones."""
    tables = [(vars(each)[PARAMETERS], dict(vars(each)[PARAMETERS])) for each in model.modules()]
    # A recurrent layer lists its weights again after a conversion.
    tables += [(vars(each), dict(vars(each))) for each in model.modules() if isinstance(each, nn.RNNBase)]
    for each in model.modules():
        vars(each)[PARAMETERS].update(dict.fromkeys(vars(each)[PARAMETERS]))
    try:
        yield
    finally:
        for table, content in tables:
            table.update(content)


def written_tensors(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not operator._schema.is_mutable:
        return []
    given = named_arguments(operator, args, kwargs)
    names = (each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
    return [each for each in flatten([given.get(name) for name in names]) if isinstance(each, Tensor)]


def results_of_write(operator: Any, written: list[Tensor]) -> Any:
    """Return what an in-place operator would: the tensors that it writes to, or nothing."""
    return _as_returned(written[: len(operator._schema.returns)])


def results_of_collective(operator: Any, outputs: Any) -> Any:
    """Return what a `c10d` operator would: its outputs, a finished `Work`, both or nothing."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(flatten(outputs))
    work = _work_from_future(future).boxed()
    return _as_returned([work if "Work" in str(each.type) else outputs for each in operator._schema.returns])


def _as_returned(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else next(iter(results), None)
