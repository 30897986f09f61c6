"""Predicts the peak memory of a training step under each layout, for `plan` and `"zero_auto"`.

`trace.py` runs one step of the unsharded model on the fake tensors of `fake_tensors.py`, and records each allocation.
`peak.py` replays that with the shards and buffers that a layout adds. `layouts.py` lists the layouts, fastest first,
and `budget.py` says what fits. `rollback.py` undoes what the traced step did to the user's objects, with
`stand_ins.py` for those that it cannot save.

Terms:
    layout: A choice of the stage, the options for activations, and offload. It is held in a `Settings`.
    fake tensor: One with a shape, a dtype and a device, but no memory and no values, as in torch's `FakeTensorMode`.
    moment: The number of operators that a traced step has run.
    peak: The most bytes that a rank's tensors take on its device at one moment.
"""
