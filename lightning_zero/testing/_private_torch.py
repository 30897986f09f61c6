"""Every private torch API that ``lightning_zero.testing`` uses."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

OperatorObserver = Callable[[str, dict[str, Any]], None]


@contextlib.contextmanager
def fake_process_group(world_size: int, rank: int) -> Iterator[None]:
    """A default process group that never communicates. So are all new groups, whatever backend they ask for."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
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
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for operator in operators:
            library.impl(operator, _observing_kernel(operator, observer), "BackendSelect", with_keyset=True)
        yield


def _observing_kernel(name: str, observer: OperatorObserver) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    argument_names = [argument.name for argument in operator._schema.arguments]

    def kernel(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        observer(name, dict(zip(argument_names, args, strict=False), **kwargs))
        if name == "monitored_barrier_":  # Lightning calls it around `prepare_data`, and only gloo implements it
            return None
        result = operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
        return (result[0], _finished_work(result[0])) if isinstance(result, tuple) else result

    return kernel


def _finished_work(output: Any) -> Any:
    """The fake backend's own futures hold ``None``, where DDP and communication hooks expect the output."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([output] if isinstance(output, torch.Tensor) else output)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
