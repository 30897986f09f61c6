"""Blockwise int8 quantization, and reductions that use it to send one byte per element.

Values are cut into *blocks* of 256. A block's *scale* is its largest magnitude divided by 127, and a value's *code* is
the value divided by that scale and rounded. A *message* is an int8 matrix with a row per block: 256 codes, then the
float32 scale. Zeros stay exact. A block with an inf or a NaN gets a non-finite scale, so all of it decodes to
non-finite values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lightning_zero.comm.collectives import REMEMBERED_BOUNDS, Collectives, owners_in
from lightning_zero.comm.streams import CommStream, Handle

BLOCK = 256
ROW_BYTES = BLOCK + torch.float32.itemsize
ERROR_DTYPE = torch.bfloat16  # an error is under 1/254 of its block's largest value, so 8 bits of it are plenty

_LARGEST_CODE = 127
_FEW_TERMS = 4
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_CPU_TILE_BLOCKS = 512  # so that every pass but the first finds its data in the cache, and no fresh pages are touched


def blocks_in(numel: int) -> int:
    return -(-numel // BLOCK)


def new_message(blocks: int, device: torch.device) -> Tensor:
    return torch.empty(blocks, ROW_BYTES, dtype=torch.int8, device=device)


@torch.no_grad()
def encode(values: Tensor, errors: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Quantize a real 1-D tensor into a message.

    Args:
        errors: For error feedback, what earlier messages lost of each value. It is added before quantizing, and then
            replaced by what this message loses. It is clamped to the block's largest value, since a larger error is
            left over from a spike or from another loss scale.
        out: A message to write into. Its spare rows get zeros.
    """
    blocks = blocks_in(values.numel())
    message = new_message(blocks, values.device) if out is None else out
    if len(message) > blocks:
        message[blocks:].zero_()
    for rows, span, (tile, codes) in _tiles(values, buffers=2):
        loaded = _load(tile, values[span])
        if errors is not None:
            limits = _largest(tile, codes)
            _load(codes, errors[span])
            tile += codes.clamp_max_(limits).clamp_min_(-limits)
        scales = _largest(tile, codes).div_(_LARGEST_CODE).clamp_min_(_SMALLEST_SCALE)
        _codes(message[rows]).copy_(torch.div(tile, scales, out=codes).round_())
        _scales(message[rows]).copy_(scales)
        if errors is not None:
            tile.sub_(codes.mul_(scales)).nan_to_num_(0, 0, 0)  # an overflow must not outlive its step
            errors[span] = loaded
    return message


@torch.no_grad()
def decode(message: Tensor, out: Tensor, divisor: float = 1) -> Tensor:
    """Dequantize a message, or the sum of a stack of them, and fill the 1-D `out` with its first values / `divisor`."""
    stack = message if message.ndim == 3 else message[None]
    for rows, span, terms in _tiles(out, buffers=len(stack)):
        scales = _scales(stack[:, rows])
        terms.copy_(_codes(stack[:, rows])).mul_(scales if divisor == 1 else scales / divisor)
        out[span] = _add_up(terms).view(-1)[: span.stop - span.start]
    return out


def _add_up(terms: Tensor) -> Tensor:
    """Sum over the first dimension. A GPU does best with one kernel; a CPU adds a few terms faster in place."""
    in_place = len(terms) == 1 or (terms.is_cpu and len(terms) <= _FEW_TERMS)
    return functools.reduce(Tensor.add_, terms.unbind()) if in_place else terms.sum(0)


def _tiles(values: Tensor, buffers: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield tiles of blocks as (message rows, range of values, float32 scratch space). On a GPU there is one tile."""
    blocks = blocks_in(values.numel())
    step = max(min(blocks, _CPU_TILE_BLOCKS) if values.is_cpu else blocks, 1)
    scratch = torch.empty(buffers, step, BLOCK, dtype=torch.float32, device=values.device)
    for start in range(0, blocks, step):
        stop = min(start + step, blocks)
        yield slice(start, stop), slice(start * BLOCK, min(stop * BLOCK, values.numel())), scratch[:, : stop - start]


def _load(tile: Tensor, values: Tensor) -> Tensor:
    """Copy `values` into a tile, pad it with zeros, and return the view of the tile that holds them."""
    flat = tile.view(-1)
    if values.numel() < flat.numel():
        flat[values.numel() :].zero_()
    return flat[: values.numel()].copy_(values)


def _largest(tile: Tensor, scratch: Tensor) -> Tensor:
    return torch.abs(tile, out=scratch).amax(1, keepdim=True)


def _codes(message: Tensor) -> Tensor:
    return message[..., :BLOCK]


def _scales(message: Tensor) -> Tensor:
    return message[..., BLOCK:].view(torch.float32)


@functools.lru_cache(maxsize=REMEMBERED_BOUNDS)
def _rows_of_owners(bounds: tuple[int, ...]) -> tuple[list[slice], list[int]]:
    """Return a message's rows for each shard that is not empty, and the number of bytes for every rank."""
    spans = []
    sizes = [0] * (len(bounds) - 1)
    for rank, start, stop in owners_in(bounds):
        spans.append(rows := slice(start // BLOCK, blocks_in(stop)))
        sizes[rank] = (rows.stop - rows.start) * ROW_BYTES
    return spans, sizes


class QuantizedCollectives(Collectives):
    """Reductions in which each rank quantizes its one segment, and each shard's owner sums the terms in float32.

    Blocks are counted from the start of the segment. `all_gather` is not quantized, and neither is a complex segment or
    anything in a group of one rank.

    Args:
        exact: The unquantized collectives that send the messages.
        errors: For error feedback, zeros of the segment's size. It keeps this rank's quantization error, which is added
            to the next reduction, so these collectives can then serve only one bucket.
        comm_stream: Where the stages of `all_reduce` run. By default it is that of `exact`.
    """

    def __init__(self, exact: Collectives, errors: Tensor | None = None, comm_stream: CommStream | None = None) -> None:
        super().__init__(exact.group, exact.device)
        self.exact = exact
        self.errors = errors
        self.comm_stream = comm_stream or exact.comm_stream
        self.blocks_host = exact.blocks_host
        self.max_in_flight = exact.max_in_flight
        self.bucket_bytes = exact.bucket_bytes

    def reduce_scatter(
        self, segments: Sequence[Tensor], bounds: Sequence[int], output: Tensor, divisor: float, tag: int | None = None
    ) -> Handle:
        (flat,) = segments
        if self._stays_exact(flat):
            return self.exact.reduce_scatter(segments, bounds, output, divisor, tag)
        inbox, handle = self._send_to_owners(encode(flat, self.errors), bounds)
        skipped = bounds[self.rank] % BLOCK if len(output) else 0  # a block that spans two shards goes to both owners

        def add_up() -> None:
            total = decode(inbox, output.new_empty(skipped + len(output)) if skipped else output, divisor)
            output.copy_(total[skipped:])

        return handle.then(add_up)

    def _send_to_owners(self, message: Tensor, bounds: Sequence[int]) -> tuple[Tensor, Handle]:
        """Return the stack in which every rank's rows for this rank's shard arrive."""
        if self.exact.takes_segments or isinstance(bounds, range):
            parts = self._parts(message, bounds)
            inbox = message.new_empty(self.size, *parts[self.rank].shape)
            return inbox, self.exact.all_to_all(parts, inbox)
        spans, sizes = _rows_of_owners(tuple(bounds))
        inbox = message.new_empty(self.size, sizes[self.rank] // ROW_BYTES, ROW_BYTES)
        return inbox, self.exact.all_to_all_packed(torch.cat([message[rows] for rows in spans]).view(-1), sizes, inbox)

    def _parts(self, message: Tensor, bounds: Sequence[int]) -> Sequence[Tensor] | Tensor:
        """Return the rows for each owner. For equal shards one kernel picks them, and some owners get a spare row."""
        if self.exact.takes_segments or not isinstance(bounds, range):
            return [message[start // BLOCK : blocks_in(stop)] for start, stop in pairwise(bounds)]
        count = blocks_in(bounds.step + BLOCK - math.gcd(bounds.step, BLOCK))  # the most rows that a shard touches
        firsts = torch.arange(0, bounds[-1], bounds.step, device=self.device).floor_divide_(BLOCK)
        return message[(firsts[:, None] + torch.arange(count, device=self.device)).clamp_max_(len(message) - 1)]

    def all_gather(self, segments: Sequence[Tensor], bounds: Sequence[int]) -> Handle:
        return self.exact.all_gather(segments, bounds)

    def all_reduce(self, segments: Sequence[Tensor], divisor: float) -> Handle:
        """Owners quantize their sums again, and every rank, the owner too, decodes those, so all get the same bits."""
        (flat,) = segments
        if self._stays_exact(flat):
            return self.exact.all_reduce(segments, divisor)
        rows = -(-blocks_in(len(flat)) // self.size)  # per owner
        message, inbox = new_message(2 * self.size * rows, self.device).view(2, self.size, rows, ROW_BYTES)
        own = slice(self.rank * rows * BLOCK, (self.rank + 1) * rows * BLOCK)

        def scatter() -> Handle:
            encode(flat, self.errors, out=message.flatten(0, 1))
            return self.exact.all_to_all(message, inbox)

        def gather() -> None:
            result = decode(inbox, torch.empty_like(flat[own], dtype=torch.float32), divisor)
            lost = None if self.errors is None else torch.zeros_like(self.errors[own])
            encode(result, lost, out=message[self.rank])
            handle = self.exact.all_gather([message.view(-1)], range(0, message.numel() + 1, rows * ROW_BYTES))
            if self.errors is not None and lost is not None:
                self.errors[own].add_(lost, alpha=divisor)
            handle.wait()
            decode(message.flatten(0, 1), flat)

        return self.comm_stream.run(scatter, gather, [flat, message], self.device)

    def _stays_exact(self, flat: Tensor) -> bool:
        return self.size == 1 or flat.is_complex() or not flat.numel()
