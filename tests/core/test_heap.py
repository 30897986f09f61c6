from unittest import mock

import pytest
import torch

from lightning_zero.core import heap
from lightning_zero.testing import spawn

MIB = 2**20

pytestmark = pytest.mark.skipif(not hasattr(heap.libc(), "mallinfo2"), reason="needs glibc")


def waste():
    return heap._resident_bytes() - heap._allocated_bytes()


def test_holes_go_back_to_the_system():
    def body():
        torch.empty(31 * MIB, dtype=torch.uint8)  # so that what follows comes from the heap
        trimmer = heap.HeapTrimmer()
        trimmer.trim_if_wasteful()
        blocks = [torch.ones(4 * MIB, dtype=torch.uint8) for _ in range(100)]
        del blocks[::2]
        before = waste()
        trimmer.trim_if_wasteful()
        return before - waste()

    assert spawn(body, 1)[0] > 150 * MIB


def test_the_heap_is_counted_only_after_growth():
    """Or a step would be quadratic in the number of units."""
    trimmer, sizes = heap.HeapTrimmer(), [500, 500, 503, 506, 509, 509, 400, 405, 410]
    with (
        mock.patch.object(heap, "_resident_bytes", side_effect=[size * MIB for size in sizes]),
        mock.patch.object(heap, "_allocated_bytes", return_value=400 * MIB) as count,
    ):
        counts = [trimmer.trim_if_wasteful() or count.call_count for _ in sizes]
    assert counts == [1, 1, 1, 1, 2, 2, 2, 2, 3]
