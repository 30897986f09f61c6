"""Every private torch API that ``lightning_zero.testing`` uses."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from lightning_zero.compatibility import Feature

OperatorObserver = Callable[[str, dict[str, Any]], None]

MOCK_BACKEND = Feature("`mock_backend`")

_scoped_library = MOCK_BACKEND.needs("torch.library:_scoped_library")
_work_from_future = MOCK_BACKEND.needs("torch:_C._distributed_c10d._create_work_from_future")
_BACKEND_SELECT = MOCK_BACKEND.needs("torch:_C.DispatchKey.BackendSelect")
MOCK_BACKEND.needs("torch.distributed.distributed_c10d:_new_group_with_tag")


@contextlib.contextmanager
def fake_process_group(world_size: int, rank: int) -> Iterator[None]:
    """Create a default process group that never communicates. New groups are fake too, whatever their backend."""
    MOCK_BACKEND.check()
    MOCK_BACKEND.resolve("torch.testing._internal.distributed.fake_pg")  # importing it registers the backend
    new_group = dist.distributed_c10d._new_group_with_tag

    def new_fake_group(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(new_group).bind(*args, **kwargs).arguments
        arguments.update(backend="fake", backend_options=None)
        return new_group(**arguments)

    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world_size)
    try:
        with mock.patch.object(dist.distributed_c10d, "_new_group_with_tag", new_fake_group):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextlib.contextmanager
def observe_collectives(operators: Iterable[str], observer: OperatorObserver) -> Iterator[None]:
    """Call ``observer(operator, arguments)`` before each of these ``c10d`` operators runs.

    A dispatcher kernel sees calls from C++ and from every thread. A ``TorchDispatchMode`` would miss other threads,
    and would change how all other operators run.
    """
    with _scoped_library("c10d", "IMPL") as library:
        for operator in operators:
            library.impl(operator, _observing_kernel(operator, observer), "BackendSelect", with_keyset=True)
        yield


def _observing_kernel(name: str, observer: OperatorObserver) -> Callable[..., Any]:
    operator = MOCK_BACKEND.resolve(f"torch:ops.c10d.{name}.default")
    argument_names = [argument.name for argument in MOCK_BACKEND.attribute(operator, "_schema.arguments", "torch")]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        observer(name, dict(zip(argument_names, args, strict=False), **kwargs))
        if name == "monitored_barrier_":  # Lightning calls it around `prepare_data`, and only gloo implements it
            return None
        result = operator.redispatch(keys.remove(_BACKEND_SELECT), *args, **kwargs)
        return (result[0], _finished_work(result[0])) if isinstance(result, tuple) else result

    return kernel


def _finished_work(output: Any) -> Any:
    """Return a ``Work`` whose future holds the output, as DDP and its hooks expect. The fake backend's holds None."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([output] if isinstance(output, torch.Tensor) else output)
    return _work_from_future(future).boxed()
