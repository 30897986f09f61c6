"""What the commands share: argument parsing, exit codes, and the formatting of tables and figures."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from lightning_zero.launch import RankFailedError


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
    """Turn Ctrl-C or a rank's failure into a message and an exit code. The parent's traceback would not help."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except RankFailedError as error:
        sys.exit(str(error))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"


def mebibytes(size: float | None) -> str:
    return "n/a" if size is None else f"{size / 2**20:.0f} MiB"


def ratio(figure: float | None, baseline: float | None) -> str:
    return "n/a" if figure is None or not baseline else f"{figure / baseline:.2f}x"
