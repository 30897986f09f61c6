"""The strategies for Lightning Fabric, where the user writes the loop.

`strategy.py` has Fabric's hooks. `models.py` gives each model a `Runtime` and matches the optimizers to the models,
`wrapper.py` takes the place of DDP's wrapper, `copies.py` runs the user's copies of that, and `checkpoints.py` saves
and loads the user's dict. `empty_init.py` serves `init_module`, and `_private_fabric.py` has every use of Fabric's
private names.

Unlike a Trainer, Fabric has no run with an end: a model stays sharded for as long as it lives.
"""
