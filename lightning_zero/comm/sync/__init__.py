"""How ranks agree, wait for each other, and notice that one has failed.

There are three ways to synchronize:
    `AllReduceMax`: A small all-reduce that the host reads later or never, so it suits the hot path (`consensus.py`).
    `all_reduce_max_within`: The same with a time limit, for ranks that may never come (`consensus.py`).
    `MonitoredBarrier`: A barrier in the job's key-value store (`barrier.py`). Unlike a collective, it can be given up
        without harm. It is like torch's `monitored_barrier`, but works with NCCL too.

`timeouts.py` says how long each may wait. The `Watchdog` thread (`watchdog.py`) ends a rank that is stuck in a
collective after another has failed, as NCCL's watchdog would only after its timeout.
"""
