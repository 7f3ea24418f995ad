import bz2
import gzip
import lzma
import zipfile

import pytest

import jaxtrain as jt
from jaxtrain._text._text_files import read_text

TEXT = "café – 1\nzwölf\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline, pack):
    (tmp_path / "t").write_bytes(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert read_text(tmp_path / "t") == TEXT


@pytest.mark.parametrize("text", ["§ 3", "€5", "p.", "admet¬", "Etota\ue476", "ret δamoꝛ", "é\x1a"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_and_rare_unicode_is_never_taken_for_something_else(tmp_path, caplog, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t", "cp1251") == text
    assert not caplog.text


def test_text_that_is_not_unicode_gets_a_note_unless_its_encoding_is_named(tmp_path, caplog):
    (tmp_path / "t").write_bytes("Север\n".encode("cp1251"))
    assert read_text(tmp_path / "t", "cp1251") == "Север\n" and not caplog.text
    assert read_text(tmp_path / "t") == "Ñåâåð\n"
    (note,) = caplog.messages
    assert "t: not Unicode" in note and "Windows-1252" in note and "--encoding" in note


@pytest.mark.parametrize("text", ["café", "voilà", "zu Fuß"])
@pytest.mark.parametrize("named", [None, "cp1252"])
def test_western_text_may_end_in_its_only_accent(tmp_path, text, named):
    (tmp_path / "t").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "t", named) == text


def test_damaged_utf8_is_named_with_its_line_once_it_is_said_to_be_utf8(tmp_path):
    (tmp_path / "t").write_bytes(TEXT.encode() + b"\xe9\n")
    with pytest.raises(jt.JaxtrainError, match="line 3: this is not utf-8 text"):
        read_text(tmp_path / "t", "utf-8")


def test_an_archive_is_not_taken_for_text_in_another_encoding(tmp_path):
    with zipfile.ZipFile(tmp_path / "lines.zip", "w") as archive:
        archive.writestr("a.gt.txt", TEXT)
    with pytest.raises(jt.JaxtrainError, match=r"lines\.zip is an archive\. Unpack it"):
        read_text(tmp_path / "lines.zip")


def test_a_stale_ending_does_not_decide_the_compression(tmp_path):
    (tmp_path / "t.gz").write_text(TEXT)
    assert read_text(tmp_path / "t.gz") == TEXT


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_file_that_was_cut_short_is_refused(tmp_path, pack):
    (tmp_path / "t").write_bytes(pack(TEXT.encode() * 100)[:-12])
    with pytest.raises(jt.JaxtrainError, match="t is damaged"):
        read_text(tmp_path / "t")


@pytest.mark.parametrize("row", [b"1\0,2", b"1,\x002"])
def test_a_stray_zero_byte_is_named_and_not_taken_for_utf16(tmp_path, row):
    (tmp_path / "t").write_bytes(b"a,b\n" + row + b"\n3,45\n")
    with pytest.raises(jt.JaxtrainError, match="line 2 has a zero byte"):
        read_text(tmp_path / "t")
