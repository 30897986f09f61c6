"""Figures as a plain-text table."""

from collections.abc import Sequence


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
