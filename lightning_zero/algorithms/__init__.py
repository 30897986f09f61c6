"""Bagua's algorithms, and the interface for your own. See ``docs/bagua.md``.

Nothing is sharded here. An algorithm takes the place of the all-reduce, much as a DDP communication hook does.

Terms:
    replica: One rank's full model. Replicas *drift* apart under an algorithm that does not average every gradient.
    payload: What is sent in a step: gradients, weights or nothing.
    peers: The ranks among which the algorithm runs. A hierarchical one first averages exactly within each host.
"""

from lightning_zero.algorithms.base import Algorithm
from lightning_zero.algorithms.peers import Peers

__all__ = ["Algorithm", "Peers"]
