"""Saves the memory of activations, in a module whose code is unchanged.

`options.py` applies and removes all three options. `checkpointing.py` recomputes blocks, `offload.py` moves saved
tensors to the host, and `chunked_loss.py` keeps a language model's logits from ever being whole.

Terms:
    saved tensor: What an autograd node keeps for the backward pass. Saved-tensor hooks may *pack* it into something
        else, and *unpack* that later. From the outside in, the hooks are those of offload, stage 3 and checkpointing.
    recomputation: The second run of a checkpointed block, during the backward pass.
    head: The linear layer from a language model's hidden states to its vocabulary.
    chunk: The tokens whose logits exist at one time.
"""
