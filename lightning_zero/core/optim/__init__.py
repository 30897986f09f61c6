"""The user's own optimizer, stepping on this rank's shards. It is ZeRO stage 1, or Megatron's distributed optimizer.

`optimizer.py` intercepts `step` and the state dict. `step.py` swaps the shards into the optimizer's groups, and
all-gathers the new weights bucket by bucket (`buckets.py`). `guards.py` refuses a step that shards cannot serve.

Terms:
    kind: How finely an optimizer's work can be cut: "elementwise", "tensorwise" or "global" (`kinds.py`).
    master: The float32 copy of a 16-bit parameter shard, in which small updates add up (`masters.py`).
    extras: What we save beside the optimizer's own state: masters, and the errors of compression.
    owner: The one rank on which a tensorwise optimizer steps a split parameter, in full (`owners.py`).
    state entry: What `optimizer.state` holds for one parameter (`state.py`).
"""
