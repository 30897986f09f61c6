import pytest
import torch

from lightning_zero.core import heap
from lightning_zero.testing import spawn

MIB = 2**20


@pytest.mark.skipif(not hasattr(heap.libc(), "mallinfo2"), reason="needs glibc")
def test_holes_go_back_to_the_system():
    def body():
        torch.empty(31 * MIB, dtype=torch.uint8)  # so that what follows comes from the heap
        trimmer = heap.HeapTrimmer()
        trimmer.trim_if_wasteful()
        blocks = [torch.ones(4 * MIB, dtype=torch.uint8) for _ in range(100)]
        del blocks[::2]
        before = heap._resident_but_not_allocated()
        trimmer.trim_if_wasteful()
        return before - heap._resident_but_not_allocated()

    assert spawn(body, 1)[0] > 150 * MIB
