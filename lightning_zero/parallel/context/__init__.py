"""Context parallelism: the ranks that share a batch each hold some of its tokens, as in DeepSpeed's Ulysses.

The sequence is split where it enters the model's blocks, and gathered where it leaves them. So positions, masks, labels
and the loss are computed as in one process. `blocks.py` finds the blocks, `calls.py` runs them on the tensors of
`tokens.py`, and `attention.py` trades tokens for heads. By the two runs of `runs.py`, `trial.py` finds out how to split
a block's arguments, or refuses the block. `graph_checks.py` refuses what only the autograd graph shows.

Note [Gradients]: each rank computes the gradient of the *sum* of its peers' equal losses, through its own tokens. The
average over all ranks is then right for every parameter, inside the blocks or outside, so the core treats all alike.

Terms:
    peers: The ranks of the context axis.
    full, local: With all tokens of the sequence, or with this rank's.
    site: The place in a block from which attention is called.
"""
