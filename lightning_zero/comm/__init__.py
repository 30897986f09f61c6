"""Process groups and collectives. Nothing here knows about models.

Terms:
    mesh: The ranks that hold one model, with named axes (`mesh.py`). It plays the part of torch's `DeviceMesh`.
    communication context: The process groups that one model uses for its gradients and parameters (`context.py`).
    bucket, bounds, shard: A bucket is a flat run of values. Its bounds cut it into one shard per rank.
    segment: One of the 1-D tensors that would form a bucket if they were concatenated. NCCL always gets a single one.
    handle: Collectives in flight, with their buffers and what to do once they end (`streams.py`). Like torch's `Work`.
    hybrid sharding (HSDP): Shard within `shard_size` ranks, and replicate across them (`hybrid.py`). It is FSDP2's 2-D
        mesh, and DeepSpeed's MiCS.

`collectives.py` is the path for NCCL, `gloo.py` that for the CPU, and `quantization.py` sends int8 over either.
"""
