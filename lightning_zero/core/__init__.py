"""The sharded optimizer, and how gradients and parameters reach it. Nothing here knows of Lightning.

`engine.py` ties together `grads/` (reduce), `optim/` (step and gather) and `params/` (stage 3).

Terms:
    bucket: Parameters laid end to end, which share each collective (`layout.py`). Each is an *entry* of it.
    bucket shard: One rank's stretch of a bucket. DeepSpeed calls it a partition.
    parameter shard: The part of one parameter that lies in a rank's bucket shard. Unlike in FSDP2, a rank has shards of
        only some parameters, and may hold a small one entirely.
    full: Not sharded, as under DDP.
    placement: Whether tensor or expert parallelism has *split* a parameter (`placement.py`), like a DTensor's. A rank
        then has a *local slice* of the full tensor, and ZeRO shards that slice among its *replicas*.
    exchange: A collective that one of the model's own layers runs, such as the all-to-all of experts.
"""
