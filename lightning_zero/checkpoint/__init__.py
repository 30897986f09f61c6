"""Saving and loading, in DDP's single file (the *full* format) or in a directory that all ranks write (*sharded*).

A sharded save goes from `save.py` through `shards.py` and `writer.py` to `storage.py`. A load goes from `load.py` to
`reader.py`, and ends in `borrowed.py`. The directory is one of `torch.distributed.checkpoint` (DCP); `format.py`
describes it.

Terms:
    block: A box of a full tensor, with its values. DCP calls it a chunk. Blocks do not depend on the layout of a run.
    placeholder: What stands in the checkpoint's dict for a tensor that several ranks will write.
    outline: That dict, with a reference in place of each large tensor.
    coordinator, save plan: Rank 0, and its list of the tensors to write, as in DCP.
    commit: The one rename that makes a new checkpoint visible. Until then, the earlier one is intact.
"""
