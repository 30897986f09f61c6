"""Tensor parallelism as in Megatron, on plain local tensors in place of DTensors.

`plans.py` finds which layers to split, `parallelize.py` splits them, and `layers.py` is their `forward`.
`heads.py` divides the heads of attention.

Terms:
    peers: The ranks of one tensor-parallel group. They get the same batch (`input_sync.py`).
    replicated, split: An activation is the same on all peers, or cut along its last dimension.
    colwise, rowwise: Megatron's `ColumnParallelLinear` splits an activation, and `RowParallelLinear` sums it up again.
    region: What lies between the two, which Megatron calls the model-parallel region. Its random numbers differ by
        rank (`rng.py`).
    block: The innermost module that contains a whole region.
"""
