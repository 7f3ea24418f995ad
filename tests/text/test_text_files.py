import gzip

import pytest

import jaxtrain as jt
from jaxtrain._text._text_files import read_text

TEXT = "café – 1\nzwölf\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline, pack):
    (tmp_path / "t").write_bytes(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert read_text(tmp_path / "t") == TEXT


def test_damaged_utf8_is_not_taken_for_another_encoding(tmp_path):
    (tmp_path / "t").write_bytes(TEXT.encode() + b"\xe9\n")
    with pytest.raises(jt.JaxtrainError, match="line 3"):
        read_text(tmp_path / "t")


@pytest.mark.parametrize("row", [b"1\0,2", b"1,\x002"])
def test_a_stray_zero_byte_is_named_and_not_taken_for_utf16(tmp_path, row):
    (tmp_path / "t").write_bytes(b"a,b\n" + row + b"\n3,45\n")
    with pytest.raises(jt.JaxtrainError, match="line 2 has a zero byte"):
        read_text(tmp_path / "t")
