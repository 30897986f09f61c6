"""The step under offload: a loop over *windows*, each of about one bucket's size.

While the user's optimizer steps one window, the next is being fetched and the one before is being written back. A
window consists of *pieces*: parameter shards, or for an elementwise optimizer ranges of a large one.

The optimizer runs on the host if torch has a fused CPU kernel for it, since then only the weights cross to the device.
Any other runs on the device, with DDP's kernels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, Optimizer

from lightning_zero import _private_torch
from lightning_zero.comm import streams
from lightning_zero.core.grads.offloaded import apply_deferred
from lightning_zero.core.grads.sharded_grad import Deferred
from lightning_zero.core.layout import Sharding
from lightning_zero.core.offload import Offload
from lightning_zero.core.offload.transfers import Fetched
from lightning_zero.core.optim import masters
from lightning_zero.core.optim.buckets import OptimBucket, align
from lightning_zero.core.optim.offloaded import OffloadedMastersBucket, StateHomes
from lightning_zero.core.optim.state import StateEntry

T = TypeVar("T")

# With a disk the host's memory is short too, and the staging buffers hold about a dozen times a window's weights.
MOST_DISK_WINDOW_BYTES = 4 * 2**20
_CUT_AT = 64  # elements; CPU kernels round the last few of a tensor in another way than those that they vectorize
_SCALER_ATTRIBUTES = "grad_scale", "found_inf"  # by which `GradScaler` talks to a fused optimizer


@dataclass(eq=False)
class _Shard:
    """One parameter shard in one step."""

    bucket: OptimBucket
    index: int
    group: int
    gradient: Tensor | None
    deferred: Sequence[Deferred]
    before: StateEntry
    after: StateEntry = field(default_factory=dict)

    @property
    def tensor(self) -> Tensor:
        return self.bucket.shard_tensors[self.index]

    @property
    def is_stepped_here(self) -> bool:
        return self.bucket.steps(self.index)


class _Piece(NamedTuple):
    """The elements `start:stop` of a parameter shard, in memory order."""

    shard: _Shard
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        """Take this piece from a tensor that is laid out like the parameter shard."""
        if self.stop - self.start == self.shard.tensor.numel():
            return tensor.data
        return tensor.data.as_strided((self.stop - self.start,), (1,), tensor.storage_offset() + self.start)


class _Homes(NamedTuple):
    """Where the tensors of one piece live."""

    stepped: Tensor  # the weights, or their masters
    weights: Tensor | None  # if those are not what is stepped
    gradient: Tensor | None
    state: StateEntry


class _Window(NamedTuple):
    """Pieces whose fetch has been started. Only `updated` is written back."""

    pieces: list[_Piece]
    homes: list[_Homes]
    values: dict[int, Tensor]  # by the id of the home
    updated: Fetched
    gradients: Fetched


def steps_on_host(optimizer: Optimizer, buckets: Sequence[OptimBucket]) -> bool:
    """Whether, for one of torch's own optimizers, the fused CPU kernel agrees with DDP's to float32's rounding."""
    groups = optimizer.param_groups
    is_exact = all(
        tensor.dtype in (torch.float32, torch.float64) for each in buckets for tensor in each.shard_tensors[:1]
    )
    return (
        isinstance(optimizer, Adam | SGD | Adagrad)
        and not any(each.owners for each in buckets)
        and all(
            group.get("fused") or (is_exact and group.get("fused") is group.get("foreach") is None) for group in groups
        )
        and not any(group.get("capturable") or group.get("differentiable") for group in groups)
        and not any(isinstance(value, Tensor) and not value.is_cpu for group in groups for value in group.values())
    )


class WindowedStep:
    """One pass of an optimizer's method over some buckets. Every call of that method sees one window.

    Args:
        group_shards: What each of the optimizer's groups would list in a step without offload.
        window_bytes: The size of a window's weights.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        group_shards: Sequence[Sequence[Tensor]],
        offload: Offload,
        homes: StateHomes,
        window_bytes: int,
        on_host: bool,
    ) -> None:
        self._optimizer = optimizer
        self._groups = {id(tensor): number for number, group in enumerate(group_shards) for tensor in group}
        self._offload = offload
        self._homes = homes
        self._window_bytes = window_bytes
        self._on_host = on_host
        self._moved: dict[int, Tensor] = {}  # scalars that were copied to the host, by the id of the original

    def run(
        self, buckets: Sequence[OptimBucket], method: Callable[[], T], others: list[list[Tensor]], steps: bool
    ) -> T:
        """Call `method` for each window, and for the parameters in `others`, which are not offloaded.

        If it `steps`, only shards with gradients take part.
        """
        shards = self._shards(buckets, steps)
        windows = self._windows(shards)
        used = [{piece.shard.group for piece in each if piece.shard.is_stepped_here} for each in windows]
        calls = _RepeatedCalls(self._optimizer, used, others)
        try:
            ahead = self._fetch(windows[0]) if windows else None
            for number in range(len(windows)):
                window, ahead = ahead, self._fetch(windows[number + 1]) if number + 1 < len(windows) else None
                assert window is not None
                window.updated.wait()
                window.gradients.wait()
                if self._offload.failure is None:
                    self._update(window, calls, method)
                elif window.pieces[0].shard.bucket.owners is not None:
                    self._exchange_without_stepping(window)
                del window
                self._offload.trim_heap()
        finally:
            if windows and ahead is not None:
                ahead.updated.wait()
                ahead.gradients.wait()
            self._offload.end_step()
        for bucket in buckets:
            bucket.note_stepped({shard.index for shard in shards if shard.bucket is bucket})
        return calls.finish(method)

    # Cutting the shards into windows

    def _shards(self, buckets: Sequence[OptimBucket], steps: bool) -> list[_Shard]:
        shards = []
        for bucket in buckets:
            assert bucket.gradients is not None
            if steps:
                bucket.gradients.settle()
            if not isinstance(bucket, OffloadedMastersBucket):  # those are reconciled in their windows
                bucket.reconcile()
            for index, (param_shard, tensor) in enumerate(
                zip(bucket.bucket.param_shards, bucket.shard_tensors, strict=True)
            ):
                gradient, deferred = bucket.gradients.home_of(param_shard) if steps else (None, ())
                if gradient is not None or not steps:
                    entry = self._homes.place(bucket, index, self._optimizer.state.get(tensor, {}))
                    shards.append(_Shard(bucket, index, self._groups[id(tensor)], gradient, deferred, entry))
        may_skip = all(shard.before and shard.bucket.owners is None for shard in shards)  # owners must all decide alike
        return [] if self._is_skipped() and may_skip else shards

    def _is_skipped(self) -> bool:
        found_inf = getattr(self._optimizer, "found_inf", None)
        return isinstance(found_inf, Tensor) and bool(self._beside_optimizer(found_inf).item())

    def _windows(self, shards: list[_Shard]) -> list[list[_Piece]]:
        windows: list[list[_Piece]] = []
        room = 0
        for piece in (piece for shard in shards for piece in self._pieces(shard)):
            nbytes = (piece.stop - piece.start) * piece.shard.tensor.itemsize
            if nbytes > room or not _may_share_window(piece.shard, windows[-1][0].shard):
                windows.append([])
                room = self._window_bytes
            windows[-1].append(piece)
            room -= nbytes
        return windows

    def _pieces(self, shard: _Shard) -> list[_Piece]:
        numel = shard.tensor.numel()
        if shard.bucket.bucket.sharding is Sharding.OWNED:
            return [_Piece(shard, 0, numel)]
        length = max(self._window_bytes // shard.tensor.itemsize // _CUT_AT, 1) * _CUT_AT
        # No piece of a larger tensor has a single element, since a step count may have that shape too.
        return [_Piece(shard, start, stop) for start, stop in pairwise([*range(0, max(numel - 1, 1), length), numel])]

    # One window

    def _fetch(self, pieces: list[_Piece]) -> _Window:
        updated: list[Tensor] = []
        homes = [self._homes_of(piece, updated) for piece in pieces]
        gradients = [each.gradient for each in homes if each.gradient is not None]
        fetched = [self._offload.transfers.fetch(each, self._on_host) for each in (updated, gradients)]
        values = dict(zip(map(id, updated + gradients), fetched[0].values + fetched[1].values, strict=True))
        return _Window(pieces, homes, values, *fetched)

    def _homes_of(self, piece: _Piece, updated: list[Tensor]) -> _Homes:
        shard = piece.shard
        bucket = shard.bucket

        def listed(home: Tensor) -> Tensor:
            updated.append(home)
            return home

        def of_state(tensor: Tensor) -> Tensor:
            if not self._homes.needs_home(bucket, shard.index, tensor):
                return tensor
            return listed(tensor if bucket.bucket.sharding is Sharding.OWNED else piece.of(tensor))

        return _Homes(
            listed(piece.of(shard.tensor)),
            listed(piece.of(bucket.weights[shard.index])) if isinstance(bucket, OffloadedMastersBucket) else None,
            None if shard.gradient is None else piece.of(shard.gradient),
            _private_torch.map_plain_tensors(of_state, shard.before),
        )

    def _update(self, window: _Window, calls: _RepeatedCalls, method: Callable[[], object]) -> None:
        pairs = list(zip(window.pieces, window.homes, strict=True))
        tensors = [self._tensor_for(piece, homes, window.values) for piece, homes in pairs]
        groups: list[list[Tensor]] = [[] for _ in self._optimizer.param_groups]
        state: dict[Any, Any] = {}
        for (piece, homes), tensor in zip(pairs, tensors, strict=True):
            if piece.shard.is_stepped_here:
                groups[piece.shard.group].append(tensor)
            if homes.state:
                state[tensor] = {
                    key: self._value(key, value, tensor, window.values) for key, value in homes.state.items()
                }
        changes = {"fused": True, "foreach": False} if self._on_host else {}
        scaling = {name: getattr(self._optimizer, name, None) for name in _SCALER_ATTRIBUTES}
        scaling = {name: self._beside_optimizer(value) for name, value in scaling.items() if isinstance(value, Tensor)}
        with _unsplit(window, tensors):
            state = calls.call(method, groups, state, changes, scaling)
        stores = [(span.home, span.copy) for span in window.updated.spans]
        for (piece, homes), tensor in zip(pairs, tensors, strict=True):
            self._keep_weights(tensor, homes, window.values)
            self._keep_state(piece, state.get(tensor, {}), homes, window.values, stores)
        self._offload.transfers.store(stores)

    def _exchange_without_stepping(self, window: _Window) -> None:
        """After its disk has failed, a rank still runs the all-to-alls that others wait for, until all raise."""
        pairs = zip(window.pieces, window.homes, strict=True)
        with _unsplit(window, [self._tensor_for(piece, homes, window.values) for piece, homes in pairs]):
            pass

    @torch.no_grad()
    def _tensor_for(self, piece: _Piece, homes: _Homes, values: dict[int, Tensor]) -> Tensor:
        """Return what the optimizer takes for a parameter."""
        shard = piece.shard
        tensor = values[id(homes.stepped)].data.requires_grad_()
        vars(tensor).update(vars(shard.tensor))
        if homes.weights is not None:
            weights = values[id(homes.weights)]
            error = shard.bucket.weight_errors.get(shard.index)
            if not (self._on_host and torch.equal(tensor.to(weights.dtype), weights)):
                masters.reconcile(tensor, weights, None if error is None else piece.of(error).to(tensor.device))
        if homes.gradient is not None:
            gradient = values[id(homes.gradient)]
            # The home must keep its values, since the deferred operations stay. A fused kernel unscales in place.
            if gradient is homes.gradient and (shard.deferred or hasattr(self._optimizer, "grad_scale")):
                gradient = gradient.clone()
            deferred = [
                Deferred(function, tuple(map(self._beside_optimizer, operands)))
                for function, operands in shard.deferred
            ]
            tensor.grad = apply_deferred(deferred, gradient).to(tensor.dtype)
        if shard.bucket.bucket.sharding is Sharding.OWNED:
            align(tensor)
        return tensor

    def _value(self, key: str, value: Any, like: Tensor, values: dict[int, Tensor]) -> Any:
        """Return a state value for one piece. All pieces of a shard start from one step count, so that is copied."""

        def fetched(tensor: Tensor) -> Tensor:
            if id(tensor) in values:
                return values[id(tensor)]
            if key == "step" or (like.ndim and not tensor.ndim):  # a counter, which torch may keep on the host
                return self._beside_optimizer(tensor).clone()
            return tensor.to(like.device, copy=True)

        return _private_torch.map_plain_tensors(fetched, value)

    def _beside_optimizer(self, value: Any) -> Any:
        """Return a scalar where the optimizer runs. A copy to the host waits for the device, so it is made once."""
        if not (self._on_host and isinstance(value, Tensor) and streams.is_on_device(value)):
            return value
        if id(value) not in self._moved:
            self._moved[id(value)], arrived = streams.to_host(value)
            arrived.synchronize()
        return self._moved[id(value)]

    @torch.no_grad()
    def _keep_weights(self, tensor: Tensor, homes: _Homes, values: dict[int, Tensor]) -> None:
        stepped = values[id(homes.stepped)]
        if tensor.data_ptr() != stepped.data_ptr():  # the optimizer assigned to `.data`
            stepped.copy_(tensor)
        if homes.weights is not None:
            values[id(homes.weights)].copy_(stepped)

    def _keep_state(
        self,
        piece: _Piece,
        entry: StateEntry,
        homes: _Homes,
        values: dict[int, Tensor],
        stores: list[tuple[Tensor, Tensor]],
    ) -> None:
        """Note a piece's new state entry, and add to `stores` the tensors that the optimizer has made anew."""
        shard = piece.shard
        bucket = shard.bucket
        home_of = {
            id(values[id(home)]): home for home in _private_torch.plain_tensors(homes.state) if id(home) in values
        }

        def of_owned(key: str, tensor: Tensor) -> Tensor:
            if id(tensor) in home_of or not self._homes.needs_home(bucket, shard.index, tensor):
                return home_of.get(id(tensor), tensor)
            stores.append((self._homes.new_home(bucket, shard.index, key, tensor), tensor))
            return stores[-1][0]

        def of_sliced(key: str, value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.ndim and value.shape == homes.stepped.shape):
                return value
            home = shard.after.get(key, shard.before.get(key))
            if not isinstance(home, Tensor) or (home.shape, home.dtype) != (shard.tensor.shape, value.dtype):
                home = self._homes.new_home(bucket, shard.index, key, value)
            if id(value) not in home_of or home_of[id(value)] is not homes.state.get(key):
                stores.append((piece.of(home), value))
            return home

        if bucket.bucket.sharding is Sharding.OWNED:
            shard.after = {
                key: _private_torch.map_plain_tensors(lambda tensor: of_owned(key, tensor), value)  # noqa: B023
                for key, value in entry.items()
            }
        else:
            shard.after = {key: of_sliced(key, value) for key, value in entry.items()}
        if shard.after or shard.before:
            self._optimizer.state[shard.tensor] = shard.after


def _may_share_window(one: _Shard, other: _Shard) -> bool:
    if one.bucket.owners or other.bucket.owners:  # the ranks that exchange these must cut the same windows
        return one.bucket is other.bucket
    return bool(one.before) == bool(other.before)  # fused SGD cannot take some with momentum and some without


def _unsplit(window: _Window, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    if (owners := window.pieces[0].shard.bucket.owners) is None:
        return nullcontext()
    return owners.unsplit({piece.shard.index: tensor for piece, tensor in zip(window.pieces, tensors, strict=True)})


class _RepeatedCalls:
    """Makes several calls of an optimizer's method count as one.

    An optimizer may count its steps in its groups, its attributes or its state. So each call starts from the values
    before the step, and what the last one leaves is kept. For a group, that is the last call with parameters of it.

    Args:
        used: For each window, the numbers of the groups that have pieces in it.
        others: By group, the parameters for one more call at the end.
    """

    def __init__(self, optimizer: Optimizer, used: list[set[int]], others: list[list[Tensor]]) -> None:
        self._optimizer = optimizer
        self._others = others if any(others) or not used else None
        if self._others is not None:
            used = [*used, {number for number, group in enumerate(others) if group}]
        self._last_use = {group: number for number, groups in enumerate(used) for group in groups}
        self._count = len(used)
        self._done = 0
        self._result: Any = None
        self._attributes = dict(vars(optimizer))
        self._groups = list(map(_copied, optimizer.param_groups))

    def call(
        self,
        method: Callable[[], object],
        groups: list[list[Tensor]],
        state: dict[Any, Any],
        changes: dict[str, Any],
        attributes: dict[str, Any],
    ) -> dict[Any, Any]:
        """Call it with these parameters and their state, `changes` to each group, and other `attributes`."""
        optimizer = self._optimizer
        real_groups, real_state = optimizer.param_groups, optimizer.state
        is_last = self._done == self._count - 1
        common = {key: value for key, value in real_state.items() if not isinstance(key, Tensor)}
        state = defaultdict(dict, state | (common if is_last else _copied(common)))
        listed = [
            real
            if self._last_use.get(number, self._count - 1) == self._done and not changes
            else _copied(before) | changes
            for number, (real, before) in enumerate(zip(real_groups, self._groups, strict=True))
        ]
        try:
            vars(optimizer).update(attributes, param_groups=listed, state=state)
            with listing(listed, groups):
                self._result = method()
        finally:
            if not is_last:
                vars(optimizer).clear()
                vars(optimizer).update(self._attributes)
            vars(optimizer).update({name: self._attributes[name] for name in ("param_groups", "state", *attributes)})
        if is_last:
            real_state.update({key: value for key, value in state.items() if not isinstance(key, Tensor)})
        self._done += 1
        return state

    def finish(self, method: Callable[[], T]) -> T:
        if self._others is not None:
            real = self._optimizer.state
            self._done = self._count - 1
            state = {each: real[each] for group in self._others for each in group if each in real}
            real.update(self.call(method, self._others, state, {}, {}))
        return self._result


def _copied(values: dict[Any, Any]) -> dict[Any, Any]:
    """Copy a dict's containers and scalar tensors, which is where counters are."""
    return {
        key: value
        if key == "params"
        else _private_torch.map_tensors(lambda each: each if each.numel() > 1 else each.clone(), value)
        for key, value in values.items()
    }


@contextmanager
def listing(groups: Sequence[dict[str, Any]], parameters: Sequence[list[Tensor]]) -> Iterator[None]:
    """A context in which the groups list these parameters."""
    groups = list(groups)
    before = [group["params"] for group in groups]
    for group, listed in zip(groups, parameters, strict=True):
        group["params"] = listed
    try:
        yield
    finally:
        for group, real in zip(groups, before, strict=True):
            group["params"] = real
