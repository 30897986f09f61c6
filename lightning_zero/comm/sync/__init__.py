"""How ranks agree, wait for each other, and notice that one has failed.

There are three ways to synchronize:
    `AllReduceMax`: A small all-reduce that the host reads later or never, so it suits the hot path (`consensus.py`).
    `TimedAllReduce`: One that the host waits for, and can give up, as in stage 3's rounds (`consensus.py`).
    `MonitoredBarrier`: A barrier in the job's key-value store (`barrier.py`). Unlike a collective, it can be given up
        without harm. It is like torch's `monitored_barrier`, but works with NCCL too.

The last two wait for a late rank as `waiting.py` describes. The `Watchdog` thread (`watchdog.py`) ends a rank that is
stuck in a collective after another has failed, as NCCL's watchdog would only after its timeout.
"""
