"""Runs the calls that NCCL gets on ranks that have gloo."""

import weakref
from unittest import mock

from lightning_zero.comm import context, mesh
from lightning_zero.comm.collectives import Collectives


def with_native_collectives(function, *args):
    """It sets aside the process groups that the rank has already, since those have chosen their collectives."""
    with (
        mock.patch.object(context, "collectives_for", Collectives),
        mock.patch.object(mesh, "_caches", weakref.WeakKeyDictionary()),
    ):
        return function(*args)
