"""The lifecycle of a unit, whose parameters are sharded, unsharded, or unsharded and pinned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_zero import _private_torch
from lightning_zero.comm.streams import Handle
from lightning_zero.core.layout import BucketEntry, TensorLayout
from lightning_zero.core.params.buffers import BucketShard, BufferPool, UnshardedBucket, copy_all
from lightning_zero.core.quantized import QuantizedWeight
from lightning_zero.core.sharded_param import ShardedParameter, placeholder
from lightning_zero.errors import SetupError

_CODES = (torch.uint8, torch.int8)  # the integer dtypes of quantized weights, which have no NaN for a placeholder


class UnshardHandle(NamedTuple):
    """The all-gathers of one unit, while they are in flight."""

    copies: list[UnshardedBucket]
    handles: list[Handle]

    def wait(self) -> list[UnshardedBucket]:
        for handle in self.handles:
            handle.wait()
        return self.copies


class Unit:
    """The buckets that are all-gathered together, for one module or for several small ones.

    While the full `copies` exist, they hold the current values, and writes to them are copied back to the bucket
    shards.

    Attributes:
        pins: The sum of its modules' pins.
        needs_exact: It is never gathered in 16 bits. This is the same on all ranks.
    """

    def __init__(self, number: int, names: Sequence[str], pool: BufferPool) -> None:
        self.number = number
        self.name = " to ".join(_describe(name) for name in dict.fromkeys([names[0], names[-1]]))
        self.modules = [UnitModule(self, name) for name in names]
        self.bucket_shards: list[BucketShard] = []
        self.copies: list[UnshardedBucket] | None = None
        self.pins = 0
        self.needs_exact = False
        self.is_exposed = False  # user code may have written to the copies
        self._pool = pool

    @property
    def layouts(self) -> list[TensorLayout]:
        return [entry.layout for bucket_shard in self.bucket_shards for entry in bucket_shard.bucket.entries]

    @property
    def is_rounded(self) -> bool:
        return any(copy.rounded_to is not None for copy in self.copies or ())

    def hold(
        self,
        bucket_shards: list[BucketShard],
        module_of: Callable[[Tensor], UnitModule],
        quantized: Mapping[int, QuantizedWeight],
    ) -> list[ParamLocation]:
        """Make these bucket shards the unit's storage, and turn their parameters into `ShardedParameter`s."""
        self.bucket_shards = bucket_shards
        self.copies = None
        self.is_exposed = False
        self.pins = 0
        for module in self.modules:
            module.pins = 0
            module.locations = []
        for index, bucket_shard in enumerate(bucket_shards):
            nan = bucket_shard.new_empty().new_full((), 0 if bucket_shard.bucket.dtype in _CODES else torch.nan)
            for position, parameter in enumerate(bucket_shard.parameters):
                module = module_of(parameter)
                data = placeholder(nan, bucket_shard.bucket.entries[position].layout.shape)
                weight = quantized.get(id(parameter))
                module.locations.append(ParamLocation(parameter, self, module, index, position, data, weight))
        locations = [location for module in self.modules for location in module.locations]
        with _private_torch.without_torch_function():
            _release(locations)
        return locations

    @torch.inference_mode(False)
    @torch.no_grad()
    def start_all_gather(self, dtype: torch.dtype | None = None) -> UnshardHandle:
        """Start the unit's all-gathers, in `dtype` where its buckets allow that. Every rank must call it."""
        self.write_back()
        self.read_ahead()
        copies = [self._pool.copy_for(bucket_shard) for bucket_shard in self.bucket_shards]
        with _private_torch.profiler_range("lightning_zero::gather"):
            return UnshardHandle(copies, [copy.gather(None if self.needs_exact else dtype) for copy in copies])

    def read_ahead(self) -> None:
        for bucket_shard in self.bucket_shards:
            bucket_shard.read_ahead()

    def refresh(self, exact: list[UnshardedBucket], only_rounded: bool) -> None:
        """Overwrite the full copies in place, so that views of them stay valid."""
        for old, new in zip(self.copies or (), exact, strict=True):
            positions = [i for i in range(len(old.views)) if not only_rounded or old.is_rounded(i)]
            guarded = {i for i in positions if old.is_guarded(i)}
            copy_all([old.views[i] for i in positions], [new.views[i] for i in positions])
            old.rounded_to = None
            with _private_torch.without_torch_function():
                for module in (module for module in self.modules if module.pins):
                    module.point([each for each in module.locations if each.copy is old and each.position in guarded])

    def write_back(self) -> None:
        if self.copies is not None and self.is_exposed:
            for copy in self.copies:
                copy.write_back()

    def reshard(self, keep: bool = False) -> bool:
        """Let go of the full copies unless they are in use, and return whether it did. With `keep`, none is reused."""
        self.write_back()
        if self.pins or any(copy.is_borrowed() for copy in self.copies or ()):
            return False
        for copy in () if keep else self.copies or ():
            self._pool.give_back(copy)
        self.copies = None
        self.is_exposed = False
        return True


class ParamLocation(NamedTuple):
    """Where a sharded parameter is stored."""

    parameter: Tensor
    unit: Unit
    module: UnitModule
    bucket_index: int  # the index in `unit.bucket_shards`
    position: int  # the index among that bucket's entries
    placeholder: Tensor
    quantized: QuantizedWeight | None

    @property
    def entry(self) -> BucketEntry:
        return self.unit.bucket_shards[self.bucket_index].bucket.entries[self.position]

    @property
    def copy(self) -> UnshardedBucket:
        assert self.unit.copies is not None
        return self.unit.copies[self.bucket_index]

    @property
    def view(self) -> Tensor:
        return self.copy.views[self.position]

    @property
    def lacks_exact_values(self) -> bool:
        """Whether a use that `ParamAccess` sees needs more than the full copy has.

        Under `gather_dtype`, the module's own forward pass is meant to see rounded values.
        """
        return self.copy.is_guarded(self.position) or (self.copy.is_rounded(self.position) and not self.module.pins)


class UnitModule:
    """The parameters of one of a unit's modules. They are pinned together, for that module's forward pass."""

    def __init__(self, unit: Unit, name: str) -> None:
        self.unit = unit
        self.name = _describe(name)
        self.locations: list[ParamLocation] = []
        self.pins = 0
        self.assignments: Counter[int] = Counter()  # how often `p.data` has been assigned to, by the id of `p`
        self._guards_frozen = False
        self._pointed: list[tuple[ParamLocation, Tensor]] = []  # each with its view

    def pin(self, guard_frozen: bool = False) -> None:
        """Point the parameters at their full copies, except guarded ones. Pins nest.

        With `guard_frozen`, frozen parameters stay `ShardedParameter`s, so that `ParamAccess` sees their casts.
        """
        self.pins += 1
        self.unit.pins += 1
        self.unit.is_exposed = True
        if self.pins == 1:
            self._guards_frozen = guard_frozen
            self._pointed = []
            locations = self.locations
            if self.unit.is_rounded:
                locations = [each for each in locations if not each.copy.is_guarded(each.position)]
            with _private_torch.without_torch_function(), _private_torch.hidden_from_transforms():
                self.point(locations)

    def point(self, locations: Sequence[ParamLocation]) -> None:
        copies = self.unit.copies
        assert copies is not None
        for location in locations:
            parameter = location.parameter
            parameter.data = view = copies[location.bucket_index].views[location.position]
            if location.quantized is not None:
                parameter.__class__ = location.quantized.plain_class
                location.quantized.follow(view)
            elif not self._guards_frozen or parameter.requires_grad:
                parameter.__class__ = nn.Parameter
            self._pointed.append((location, view))

    def unpin(self) -> None:
        try:
            if self.pins == 1:
                with _private_torch.hidden_from_transforms(), _private_torch.without_torch_function():
                    try:
                        self.follow_assignments()
                    finally:
                        self._pointed = []
                        _release(self.locations)
        finally:
            self.pins -= 1
            self.unit.pins -= 1

    def follow_assignments(self) -> None:
        """Copy what the user has assigned with `p.data = ...` into the full copies, and point `p` at those again."""
        with _private_torch.without_torch_function():
            for location, view in self._pointed if self.pins else ():
                if not location.parameter.is_set_to(view):
                    self._take_assigned(location, view)

    def _take_assigned(self, location: ParamLocation, view: Tensor) -> None:
        parameter = location.parameter
        assigned = parameter.data.clone()
        parameter.data = view
        if (assigned.shape, assigned.dtype, assigned.device) != (view.shape, view.dtype, view.device):
            raise SetupError(
                f"A sharded parameter of {self.name} cannot change its shape, dtype or device, not even in "
                "`gathered()`. Do that before sharding, or to a `copy.deepcopy` of the model."
            )
        if location.copy.is_borrowed_at(location.position):
            raise RuntimeError(
                f"Assigning to `.data` of a sharded parameter of {self.name} would overwrite a view of its old value "
                "that is still in use. Keep a `.clone()` instead, or swap and swap back inside one `gathered()`."
            )
        view.copy_(assigned)
        self.assignments[id(parameter)] += 1


def _release(locations: Sequence[ParamLocation]) -> None:
    for location in locations:
        location.parameter.data = location.placeholder
        if location.quantized is None:
            location.parameter.__class__ = ShardedParameter
        else:
            location.parameter.__class__ = location.quantized.sharded_class
            location.quantized.follow(location.parameter)


def _describe(name: str) -> str:
    return f"`{name}`" if name else "the model's parameters outside its blocks"
