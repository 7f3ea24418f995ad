import bz2
import gzip
import lzma
import zipfile

import pytest

import jaxtrain as jt
from jaxtrain._text._text_files import read_text

TEXT = "Der Preis für Käse – 12 Euro\nzwölf\n"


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


def sales(*shops):
    return "shop,day,sold\n" + "".join(
        f"{x},{n},{n * 37 % 101}\n" for x in shops for n in range(60)
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (sales("Москва", "Новосибирск"), "cp1251"),
        (sales("Θεσσαλονίκη", "Αθήνα"), "cp1253"),
        (sales("São Paulo", "Brasília"), "cp1252"),
        (sales("a").replace("sold", "quantité"), "cp1252"),
    ],
)
def test_an_evident_code_page_needs_no_flag(tmp_path, caplog, text, encoding):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t") == text
    assert not caplog.text


@pytest.mark.parametrize(
    ("shop", "encoding"),
    [
        *((shop, "cp1252") for shop in ("A Coruña", "Tromsø", "Köln")),
        *((shop, "cp1250") for shop in ("Łódź", "Plzeň", "Győr")),
        ("Юг", "cp1251"),
        ("大阪", "cp932"),
        ("上海", "gbk"),
        ("부산", "cp949"),
        ("ภูเก็ต", "cp874"),
    ],
)
def test_a_lone_name_in_a_code_page_is_right_or_refused(tmp_path, shop, encoding):
    (tmp_path / "t").write_bytes(sales(shop).encode(encoding))
    try:
        assert read_text(tmp_path / "t") == sales(shop)
    except jt.JaxtrainError as error:
        assert "t, line 2" in str(error) and "--encoding" in str(error)
    assert read_text(tmp_path / "t", encoding) == sales(shop)


@pytest.mark.parametrize("text", ["café", "voilà", "zu Fuß"])
@pytest.mark.parametrize("named", [None, "cp1252"])
def test_western_text_may_end_in_its_only_accent(tmp_path, text, named):
    (tmp_path / "t").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "t", named) == text


@pytest.mark.parametrize("shop", ["Zürich", "Łódź", "Москва", "東京"])
@pytest.mark.parametrize("named", [None, "utf-8"])
def test_damaged_utf8_is_refused_with_the_line_of_the_damage(tmp_path, shop, named):
    (tmp_path / "t").write_bytes(sales(shop).encode() + b"caf\xc3,1,2\n")
    with pytest.raises(jt.JaxtrainError, match="line 62: this is not utf-8 text"):
        read_text(tmp_path / "t", named)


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
