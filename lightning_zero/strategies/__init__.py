"""The Lightning strategies, written once for both `pytorch_lightning` and `lightning.pytorch`.

`base.py` defines the hooks of Lightning's `DDPStrategy`, and delegates them. `zero.py`, `moe.py` and `bagua.py` add
each strategy's arguments. `resilience.py` handles signals and failures, and `_private_lightning.py` has every patch of
the Trainer.

Terms:
    run: One `fit`, `validate`, `test` or `predict`, from the start of the process group to the teardown.
    namespace: One of Lightning's two packages. Each needs its own subclass of its own `DDPStrategy`.
"""
