import codecs
import gzip

import pytest

from lightning_zero.cli import text
from lightning_zero.cli.text import UnusableTextError, read_text

SAMPLE = "A naïve café\nserves 寿司 too.\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sample.txt"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
def test_every_way_to_save_a_text_gives_the_same_bytes(path, mark, encoding, line_end):
    path.write_bytes(mark + SAMPLE.replace("\n", line_end).encode(encoding))
    assert read_text(path, min_bytes=8) == SAMPLE.encode()


def test_a_legacy_encoding_becomes_utf8(path):
    sample = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n" * 4
    path.write_bytes(sample.encode("cp1251"))
    assert read_text(path, min_bytes=8) == sample.encode()


def test_only_the_start_of_a_large_file_is_read(path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 12)
    path.write_text("0123456789abcdefgh")
    assert read_text(path, min_bytes=8) == b"0123456789ab"


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        (SAMPLE, "utf-8"),
        ("これは日本語の文章です。", "utf-8"),
        ("これは日本語の文章です。\n", "shift_jis"),
        ("Good morning 😊 to you all\n", "utf-16"),
        (SAMPLE, "utf-32"),
    ],
)
def test_the_limit_may_fall_inside_a_character(path, monkeypatch, line, encoding):
    path.write_bytes((line * 100).encode(encoding))
    for limit in range(1000, 1120, 4):
        monkeypatch.setattr(text, "MAX_BYTES", limit)
        assert (line * 100).startswith(read_text(path, min_bytes=200).decode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n" * 9, "is empty"),
        ("1234567".encode("utf-16"), "it has 7 bytes, and 8 are needed"),
        (gzip.compress(SAMPLE.encode(), mtime=0), "not plain text"),
    ],
)
def test_unusable_content_is_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(UnusableTextError, match=cause):
        read_text(path, min_bytes=8)
