"""Where parameters live: replicated at stages 1 and 2 (`base.py`), and sharded at stage 3 (`sharded.py`), as in FSDP2.

A use of a sharded parameter reaches `hooks.py`, which asks `manager.py` to unshard its unit. `prefetch.py` decides
which all-gather comes next, and `unit.py` runs it on the memory of `buffers.py`. `backward.py` fits the reductions in
between. `overlap.py` serves stages 1 and 2, whose all-gather runs behind the next forward pass.

Terms:
    unit: A module whose parameters are all-gathered together, like one that FSDP2's `fully_shard` wraps. Small
        neighbours share a unit. The *root unit* has the parameters outside all others.
    unshard, reshard: All-gather a unit into full copies, and free those again. Unlike FSDP2, we never free memory that
        someone still views.
    pin: Point a module's parameters at their full copies. While it is unpinned, each is a `ShardedParameter`.
    phase: One forward or backward pass, in which all ranks follow one *execution order* of all-gathers.
    prefetch: Start the next all-gather of that order while the current unit computes.
    round: A small all-reduce in which each rank says what it needs next. Ranks that leave the order ask in one.
"""
