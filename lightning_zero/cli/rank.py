"""The program of a rank that :mod:`.launch` started: a job comes in on stdin, and messages go out on stdout."""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import IO, Any

Report = Callable[[Any], None]


class Kind(Enum):
    REPORT = auto()
    RESULT = auto()
    FAILURE = auto()


def serve() -> None:
    send = partial(_send, _take_over_stdout())
    watcher = threading.Thread(target=_exit_with_launcher, daemon=True)
    try:
        job = pickle.load(sys.stdin.buffer)
        watcher.start()
        send(Kind.RESULT, job(partial(send, Kind.REPORT)))
    except Exception:
        send(Kind.FAILURE, traceback.format_exc())
    # Leaving now would break the other ranks' connections, and their errors could arrive before ours.
    _exit_with_launcher()


def _take_over_stdout() -> IO[bytes]:
    """Keep the pipe for messages, which start after a zero byte, and send all later printing to stderr."""
    sys.stdout.flush()
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    channel.write(b"\0")
    return channel


def _send(channel: IO[bytes], kind: Kind, value: Any) -> None:
    channel.write(pickle.dumps((kind, value)))
    channel.flush()


def _exit_with_launcher() -> None:
    """Stdin ends when the launcher does, even if it was killed outright."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
