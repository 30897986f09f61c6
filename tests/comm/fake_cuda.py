"""Runs the code for CUDA and NCCL on CPU tensors, and finds what would be a race on a GPU.

Every operator and collective runs at once, so values are right. It is also booked on a stream, and vector clocks tell
what is *ordered* before it: by its own stream, by events, or by a wait of the host. These are faults:

- Two streams use the same bytes in no order, and one of them writes.
- Memory is freed before all its uses are ordered before the stream that allocated it, which may reuse it at once.
- A collective has arguments that NCCL refuses.
- Ranks launch collectives in different orders, even on different groups, which NCCL does not promise to survive.

It is stricter than torch, whose works keep their tensors alive.

A tensor is the host's if it is offloaded, pinned, copied by `to_host`, or computed from such a one. Further faults are:

- The host, or the disk's thread, uses such memory while a copy may be running. That thread runs as late as it can.
- An operator other than a copy, or a collective, mixes the host's tensors with the device's.
"""

import inspect
import sys
import textwrap
import weakref
from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning import loops
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lightning_zero import _private_torch
from lightning_zero.comm import mesh, streams
from lightning_zero.core.offload import stores, transfers

ROOT = str(Path(__file__).parents[2])
PATIENCE = timedelta(seconds=60)
REAL_WAIT, REAL_BROADCAST = dist.Work.wait, dist._broadcast_coalesced

NCCL_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
NCCL_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Each writes its first argument. Gloo's sends are missing, since NCCL's ignore their tags.
NCCL_COLLECTIVES = {"allreduce_", "reduce_", "broadcast_", "allgather_", "barrier"}
NCCL_COLLECTIVES |= {"_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"}
NO_KERNEL = {"set_", "is_set_to", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_KERNEL |= {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}  # none that reads
COPIES = {"copy_", "_foreach_copy_"}
HOST_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


def join(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    def __init__(self, gpu, name):
        self.gpu, self.name, self.device = gpu, name, torch.device("cpu")
        self.clock = {self: 0}  # how many kernels of each stream are ordered before this one's next

    def record_event(self):
        join(self.clock, self.gpu.host_clock)
        return Event(self.gpu, dict(self.clock))

    def wait_event(self, event):
        join(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, gpu, clock):
        self.gpu, self.clock = gpu, clock

    def query(self):
        return True

    def synchronize(self):
        self.gpu.note_host_wait(self.clock)
        join(self.gpu.host_clock, self.clock)


class Block:
    """One allocation, and the latest use of each of its ranges by each stream."""

    def __init__(self, stream):
        self.stream, self.is_on_host = stream, False
        self.uses = defaultdict(dict)

    def unordered_with(self, stream):
        for other, uses in self.uses.items():
            if other is not stream:
                seen = max(stream.clock.get(other, 0), stream.gpu.host_clock.get(other, 0))
                yield from ((*span, what) for span, (tick, what) in uses.items() if tick > seen)


class LateThread:
    """An executor whose jobs run, in order, only once someone waits. Its waits order nothing for the main thread."""

    def __init__(self, gpu):
        self.gpu, self.clock, self.jobs = gpu, {}, deque()

    def submit(self, function, *args):
        outcome = []
        self.jobs.append((dict(self.gpu.host_clock), lambda: function(*args), outcome))
        return SimpleNamespace(result=lambda: self.wait_for(outcome))

    def wait_for(self, outcome):
        while not outcome:
            submitted, job, done = self.jobs.popleft()
            join(self.clock, submitted)
            with mock.patch.multiple(self.gpu, host_clock=self.clock, stalls=[]):
                done += job(), dict(self.clock)
        self.gpu.note_host_wait(outcome[1])
        join(self.gpu.host_clock, outcome[1])
        return outcome[0]


class FakeGpu(TorchDispatchMode):
    """Attributes:
    stalls: Where the host has waited for all that the compute stream had queued, after which a GPU would idle.
    """

    def __init__(self):
        super().__init__()
        self.faults, self.stalls, self.host_clock = [], [], {}
        self.current = self.compute = Stream(self, "the compute stream")
        self._group_streams, self._blocks, self._ends = {}, {}, {}
        self._waits_by_itself = False

    # Streams

    @contextmanager
    def using(self, stream):
        previous, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = previous

    def note_host_wait(self, clock):
        if clock.get(self.compute, 0) == self.compute.clock[self.compute] > self.host_clock.get(self.compute, 0):
            self.stalls.append(caller())

    def launch(self, stream, name, reads, writes):
        stream.clock[stream] += 1
        what = f"`{name}` on {stream.name}"
        for is_write, tensors in (False, reads), (True, writes):
            for tensor in filter(has_memory, tensors):
                block, (start, stop) = self.block_of(tensor.untyped_storage()), span_of(tensor)
                for low, high, was_write, earlier in block.unordered_with(stream):
                    if low < stop and start < high and (is_write or was_write):
                        self.fail(f"{what} {'overwrites' if is_write else 'reads'} memory in use by {earlier}")
                block.uses[stream][start, stop, is_write] = stream.clock[stream], what

    def fail(self, problem):
        self.faults.append(f"{problem}, at {caller()}")

    # Memory

    def block_of(self, storage):
        if (key := id(storage)) not in self._blocks:
            self._blocks[key] = Block(self.current)
            self._blocks[key].is_on_host = hasattr(storage, stores._ALLOCATION)
            weakref.finalize(storage, lambda: self.free(self._blocks.pop(key)))
        return self._blocks[key]

    def free(self, block):
        for *_, what in () if block.is_on_host else block.unordered_with(block.stream):
            self.fail(f"memory from {block.stream.name} is freed while in use by {what}")

    def resize(self, storage, nbytes):
        """CUDA allocates anew, even for the same size."""
        self.free(self.block_of(storage))
        self._blocks[id(storage)] = Block(self.current)
        return torch._C.StorageBase.resize_(storage, nbytes)

    def slice(self, storage, index):
        part = torch._C.StorageBase.__getitem__(storage, index)
        self._blocks[id(part)] = self.block_of(storage)
        weakref.finalize(part, self._blocks.pop, id(part))
        return part

    def to_host(self, values):
        copy = values.clone()
        self.block_of(copy.untyped_storage()).is_on_host = True
        return copy, self.current.record_event()

    def is_on_device(self, tensor):
        return has_memory(tensor) and not self.block_of(tensor.untyped_storage()).is_on_host

    def pin(self, pages, device):
        self.block_of(pages.untyped_storage()).is_on_host = True
        return lambda: None

    def use_on_host(self, name, reads, writes):
        for is_write, tensors in (False, reads), (True, writes):
            for tensor in filter(has_memory, tensors):
                block, (start, stop) = self.block_of(tensor.untyped_storage()), span_of(tensor)
                for low, high, was_write, earlier in block.unordered_with(Stream(self, "the host")):
                    if block.is_on_host and low < stop and start < high and (is_write or was_write):
                        self.fail(
                            f"`{name}` on the host {'overwrites' if is_write else 'reads'} memory in use by {earlier}"
                        )

    def disk(self, name, fills_buffer):
        real = getattr(stores.DiskStore, name)

        def transfer(store, home, staged):
            self.use_on_host(f"the disk's {name}", [staged], [staged] * fills_buffer)
            real(store, home, staged)

        return transfer

    def read_on_host(self, tensor):
        if not has_memory(tensor):
            return
        if not (block := self.block_of(tensor.untyped_storage())).is_on_host:
            self.launch(self.current, "a copy to the host", [tensor], [])
            self.note_host_wait(self.current.clock)  # it orders nothing, since the tensor may be the host's own
        elif any(block.unordered_with(Stream(self, "the host"))):
            self.fail("the host reads a copy that has not arrived")

    def tolist(self, tensor):
        self.read_on_host(tensor)
        with _disable_current_modes():
            return torch._C.TensorBase.tolist(tensor)

    # Operators

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # what the subclass does comes back here
        kwargs, name = kwargs or {}, func._opname
        with _private_torch.without_torch_function():
            if func.namespace == "c10d":
                return self._communicate(func, dict(zip(names_of(func), args, strict=False), **kwargs))
            result = func(*args, **kwargs)
            if name in HOST_READS:
                self.read_on_host(args[0])
            elif not func.is_view:
                given = dict(zip(names_of(func), args, strict=False), **kwargs)
                reads = [] if name in NO_KERNEL else tensors_in(list(given.values()))
                writes = tensors_in([result, *(given.get(each) for each in written_by(func))])
                self._book(name, given, reads, [] if name == "set_" else writes)
            return result

    def _book(self, name, arguments, reads, writes):
        operands = list(filter(has_memory, tensors_in(list(arguments.values()))))
        on_device = list(filter(self.is_on_device, operands))
        if len(on_device) == len(operands) or name == "set_":
            self.launch(self.current, name, reads, writes)
        elif on_device and name in COPIES:
            self.launch(self.current, name, reads, writes)
            if not arguments.get("non_blocking"):
                self.current.record_event().synchronize()
        else:
            if any(each.numel() > 1 for each in on_device):  # we cannot tell where a factory has put a scalar
                self.fail(f"`{name}` mixes the host's tensors with the device's")
            self.use_on_host(name, reads, writes)
            for tensor in filter(has_memory, writes):
                self.block_of(tensor.untyped_storage()).is_on_host = True

    def _communicate(self, func, arguments):
        name, group = func._opname, dist.ProcessGroup.unbox(arguments["process_group"])
        first = next(iter(arguments.values()))
        tensors, writes = tensors_in(list(arguments.values())), tensors_in(first)
        assert name in NCCL_COLLECTIVES, f"NCCL is not known to have `{name}`"
        assert all(each.is_contiguous() and each.dtype in NCCL_DTYPES for each in tensors), f"NCCL refuses `{name}`"
        if not all(map(self.is_on_device, filter(has_memory, tensors))):
            self.fail(f"`{name}` is given the host's memory")
        if name == "broadcast_" and arguments["root_rank"] == group.rank():
            writes = []
        for target, values in zip(writes, run_on_gloo(func, arguments), strict=False):
            target.copy_(values)
        stream = self.current
        if arguments.get("async_op", True) and not self._waits_by_itself:
            stream = self._stream_of(group)
        self.launch(stream, name, tensors, writes)
        work = self._work_on(stream)
        return (first, work.boxed()) if len(func._schema.returns) == 2 else work.boxed()

    def batch_isend_irecv(self, operations):
        """NCCL runs them as one kernel."""
        received = [each.tensor for each in operations if each.op is dist.irecv]
        with _disable_current_modes():
            for work in [each.op(each.tensor, each.peer, each.group) for each in operations]:
                REAL_WAIT(work, PATIENCE)
        stream = self._stream_of(operations[0].group)
        self.launch(stream, "batch_isend_irecv", [each.tensor for each in operations], received)
        return [self._work_on(stream)]

    def _stream_of(self, group):
        stream = self._group_streams.setdefault(group.group_name, Stream(self, f"NCCL's stream {group.group_name}"))
        stream.wait_stream(self.current)
        return stream

    def _work_on(self, stream):
        done = torch.futures.Future()
        done.set_result([])
        work = torch._C._distributed_c10d._create_work_from_future(done)
        self._ends[work] = stream.record_event()
        return work

    def wait(self, work, *timeout):
        if work not in self._ends:
            return REAL_WAIT(work, *timeout)
        self.current.wait_event(self._ends[work])
        return True

    def is_completed(self, work):
        """Asking until it is done is a wait."""
        self._ends[work].synchronize()
        return True

    def broadcast_coalesced(self, *args):
        """It waits in C++, where we would not see that."""
        with mock.patch.object(self, "_waits_by_itself", True):
            REAL_BROADCAST(*args)


def run_on_gloo(func, arguments):
    """On copies, since gloo's threads would hold the tensors, and cannot write to those of inference mode."""
    with torch.inference_mode(False), _disable_current_modes():
        copies = _private_torch.map_tensors(lambda tensor: tensor.detach().clone(), list(arguments.values()))
        result = func(*copies)
    try:
        REAL_WAIT(dist.Work.unbox(result[-1] if isinstance(result, tuple) else result), PATIENCE)
    except RuntimeError as error:
        error.add_note("If it timed out, the ranks launch their collectives in different orders.")
        raise
    return tensors_in(copies[0])


@cache
def names_of(func):
    return [argument.name for argument in func._schema.arguments]


@cache
def written_by(func):
    return [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def has_memory(tensor):
    return tensor.layout == torch.strided and tensor.is_cpu and tensor.numel() > 0


def span_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def caller():
    frame, places = sys._getframe(), []
    while frame is not None and len(places) < 3:
        path = frame.f_code.co_filename
        if path.startswith(ROOT) and path != __file__ and "site-packages" not in path:
            places.append(f"{Path(path).name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(places)


@contextmanager
def fake_cuda():
    """For a rank on gloo, which should build its model inside. On leaving, the first fault is raised."""
    gpu = FakeGpu()
    patches = [
        (mesh, "_caches", weakref.WeakKeyDictionary()),  # their groups would bring the other path's collectives
        (streams, "has_streams", lambda device: True),
        (streams, "to_host", gpu.to_host),
        (streams, "is_on_device", gpu.is_on_device),
        (streams, "pin", gpu.pin),
        (transfers, "ThreadPoolExecutor", lambda *_: LateThread(gpu)),
        (stores.DiskStore, "read", gpu.disk("read", fills_buffer=True)),
        (stores.DiskStore, "write", gpu.disk("write", fills_buffer=False)),
        (_private_torch, "backend_name", lambda group, device: "nccl"),
        (_private_torch, "_broadcast_coalesced", gpu.broadcast_coalesced),
        (dist, "_broadcast_coalesced", gpu.broadcast_coalesced),  # which Lightning calls
        (loops.utilities, "dist", mock.Mock(get_backend=lambda: "nccl")),  # or Lightning avoids inference mode
        (torch.cuda, "Stream", lambda device=None, priority=0: Stream(gpu, "a side stream")),
        (torch.cuda, "current_stream", lambda device=None: gpu.current),
        (torch.cuda, "stream", gpu.using),
        (dist, "batch_isend_irecv", gpu.batch_isend_irecv),
        (dist.Work, "wait", lambda *args: gpu.wait(*args)),
        (dist.Work, "is_completed", lambda work: gpu.is_completed(work)),
        (Tensor, "tolist", lambda tensor: gpu.tolist(tensor)),
        (torch.UntypedStorage, "resize_", lambda *args: gpu.resize(*args)),
        (torch.UntypedStorage, "__getitem__", lambda *args: gpu.slice(*args)),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        with gpu:
            yield gpu
    assert not gpu.faults, gpu.faults[0]


def mutated(owner, name, old, new):
    """A patch that changes one line of a method."""
    source = textwrap.dedent(inspect.getsource(method := getattr(owner, name)))
    assert source.count(old) == 1, f"{owner.__name__}.{name} has changed"
    scope = dict(vars(inspect.getmodule(method)))
    exec(source.replace(old, new).replace("super()", f"super({owner.__name__}, self)"), scope)
    return mock.patch.object(owner, name, scope[name])
