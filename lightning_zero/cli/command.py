"""How a command takes arguments and how it ends."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning_zero.cli.launch import RankFailedError


class Parser(argparse.ArgumentParser):
    """Reports bad input in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def positive_int(value: str) -> int:
    if not value.strip().isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, but got {value!r}")
    return int(value)


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Turn Ctrl-C and a rank's failure into an exit code, since the launcher's own traceback explains neither."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except RankFailedError as error:
        sys.exit(str(error))
