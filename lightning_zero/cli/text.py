"""Training text, as the bytes that a byte-level model reads."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 16 * 2**20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class UnusableTextError(ValueError):
    """A file cannot be trained on."""


def python_reference() -> bytes:
    return "\n".join(topics.values()).encode()


def read_text(path: Path, min_bytes: int) -> bytes:
    """Read the start of a file, as UTF-8 with ``\\n`` line ends. A legacy encoding keeps its own bytes."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES)
    except OSError as error:
        raise UnusableTextError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if encoding := _wide_encoding(raw):
        raw = raw.decode(encoding, errors="replace").encode()
    text = raw.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text:
        raise UnusableTextError(f"{str(path)!r} is not plain text (it has NUL bytes); unpack it, or save it as UTF-8")
    if not text.strip():
        raise UnusableTextError(f"{str(path)!r} is empty; give a file with at least {min_bytes} bytes of text")
    if len(text) < min_bytes:
        raise UnusableTextError(f"{str(path)!r} is too short: it has {len(text)} bytes, and {min_bytes} are needed")
    return text


def _wide_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKED_ENCODINGS.items():
        if raw.startswith(mark):
            return encoding
    # UTF-16 without a mark: the high bytes of Latin letters are zero, and all on one side.
    even_zeros, odd_zeros = raw[::2].count(0), raw[1::2].count(0)
    if abs(even_zeros - odd_zeros) > len(raw) / 4:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    return None
