"""Which ranks a bucket travels among, and by which collectives."""

from __future__ import annotations

from lightning_zero.comm.channel import Channel
from lightning_zero.comm.collectives import Collectives
from lightning_zero.core.layout import Bucket
from lightning_zero.core.settings import Settings


class Routes:
    def __init__(self, settings: Settings, channel: Channel) -> None:
        self._settings, self._channel = settings, channel

    def of(self, bucket: Bucket) -> Collectives:
        """Their `rank` and `size` are those of the bucket's bounds. Every rank asks in the same order."""
        return self._channel.collectives_among(bucket.members[0].replicas)
