"""Loads the demo's training text as UTF-8 bytes, which are the model's tokens."""

from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 16 * 2**20  # must be a multiple of 4, the size of a UTF-32 character


class UnusableTextError(ValueError):
    """A file cannot be trained on."""


def python_reference() -> bytes:
    return "\n".join(topics.values()).encode()


def read_text(path: Path, min_bytes: int) -> bytes:
    """Read up to `MAX_BYTES` of a file in any encoding, and return the text as UTF-8 with ``\\n`` line ends."""
    import charset_normalizer  # imported here so that the default demo runs without it

    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 2)  # `_truncate` looks at the two bytes after the limit
    except OSError as error:
        raise UnusableTextError(f"cannot read {str(path)!r}: {error.strerror}") from None
    decoded = charset_normalizer.from_bytes(_truncate(raw)).best()
    if decoded is None or "\0" in str(decoded):
        raise UnusableTextError(f"{str(path)!r} is not plain text in a known encoding; unpack it, or save it as UTF-8")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n").encode()
    if not text.strip():
        raise UnusableTextError(f"{str(path)!r} is empty; give a file with at least {min_bytes} bytes of text")
    if len(text) < min_bytes:
        raise UnusableTextError(f"{str(path)!r} is too short: it has {len(text)} bytes, and {min_bytes} are needed")
    return text


def _truncate(raw: bytes) -> bytes:
    """Cut a long file between two characters, because charset_normalizer rejects text that ends inside one.

    The encoding is not known yet, so the cut goes where it is safe in all of them, within 4 KiB of the limit.
    """
    if len(raw) <= MAX_BYTES:
        return raw

    def safety(end: int) -> tuple[bool, bool]:
        inside_utf8 = 0x80 <= raw[end] < 0xC0  # a continuation byte
        inside_utf16 = any(0xDC <= byte < 0xE0 for byte in raw[end : end + 2])  # a low surrogate, in either byte order
        # Shift JIS, GBK and the like never use a byte below 0x30, such as a space or a newline, inside a character.
        return not (inside_utf8 or inside_utf16), raw[end] < 0x30

    return raw[: max(range(MAX_BYTES, max(0, MAX_BYTES - 4096), -4), key=safety)]
