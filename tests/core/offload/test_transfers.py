import gc
import os
import random
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_zero.core.offload.stores import PAGE, DiskStore, HostStore, allocation_of
from lightning_zero.core.offload.transfers import Transfers

CPU = torch.device("cpu")
DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.complex128]


def short(call):
    return lambda descriptor, buffers, offset: call(descriptor, [buffers[0][:PAGE]], offset)


CONDITIONS = {
    "direct": nullcontext,
    "no direct I/O": lambda: mock.patch("fcntl.fcntl", side_effect=OSError),
    "short transfers": lambda: mock.patch.multiple(os, preadv=short(os.preadv), pwritev=short(os.pwritev)),
}


@pytest.mark.parametrize("condition", CONDITIONS)
def test_any_mix_of_ranges_reads_back_as_memory_would(condition, disk):
    """The ranges begin and end anywhere in a page, and some are used through the mapping."""
    dice = random.Random(condition)
    torch.manual_seed(0)
    with CONDITIONS[condition]():
        store, transfers = DiskStore(CPU, disk, "offload_optimizer"), Transfers(CPU)
        expected = [torch.randint(99, (dice.randint(1, 9000),)).to(dtype) for dtype in DTYPES]
        homes = [store.empty(len(each), each.dtype) for each in expected]
        transfers.store(list(zip(homes, map(torch.clone, expected), strict=True)))
        for _ in range(150):
            home, mirror = dice.choice(list(zip(homes, expected, strict=True)))
            start, middle, stop = sorted(dice.randint(0, len(home)) for _ in range(3))
            fetched = transfers.fetch([home[middle:stop], home[start:middle]])
            second, first = fetched.wait()
            assert torch.equal(torch.cat([first, second]), mirror[start:stop])
            mirror[start:stop] += 1
            if (way := dice.choice(["in place", "new values", "mapping"])) == "in place":
                for values in filter(len, (first, second)):
                    values += 1
                transfers.store(fetched.spans)
            elif way == "new values":
                transfers.store([(home[start:stop], mirror[start:stop].clone())])
            else:
                transfers.drain()
                home[start:stop] += 1
        transfers.drain()
    assert store.failure is None
    assert all(map(torch.equal, homes, expected))


def open_files_in(folder):
    links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
    return [link for link in links if os.readlink(link).startswith(os.path.realpath(folder))]


def test_space_is_freed_with_the_tensor_and_files_have_no_names(disk):
    store = DiskStore(CPU, disk, "offload_optimizer")
    kept, home = store.empty(1, torch.uint8), store.empty(2**19, torch.uint8)
    view, file = home[5:], allocation_of(home).arena.descriptor
    del home
    assert os.fstat(file).st_blocks * 512 > 2**19
    assert os.listdir(disk) == []
    del view
    assert os.fstat(file).st_blocks * 512 < 2**16
    del kept, store
    gc.collect()
    assert open_files_in(disk) == []


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_that_drops_a_home_leaves_its_values():
    home = HostStore(CPU).empty(5000, torch.uint8).fill_(7)
    if not (child := os.fork()):
        del home
        os._exit(0)
    os.waitpid(child, 0)
    assert home.tolist() == [7] * 5000
