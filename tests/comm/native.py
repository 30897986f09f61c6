"""Runs the calls that NCCL gets on ranks that have gloo."""

import weakref
from unittest import mock

from lightning_zero.comm import context
from lightning_zero.comm.collectives import Collectives


def with_native_collectives(function, *args):
    """It sets aside the channels that the rank has already, since those have chosen their collectives."""
    with mock.patch.multiple(context, collectives_for=Collectives, _pools=weakref.WeakKeyDictionary()):
        return function(*args)
