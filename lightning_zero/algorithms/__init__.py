"""Bagua's algorithms, and the interface for your own. See ``docs/bagua.md``."""

from lightning_zero.algorithms.base import Algorithm
from lightning_zero.algorithms.peers import Peers

__all__ = ["Algorithm", "Peers"]
