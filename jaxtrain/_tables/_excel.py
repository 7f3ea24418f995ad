"""Tables in spreadsheets."""

import datetime
import io
import zipfile
from typing import Any
from xml.etree import ElementTree

from jaxtrain._base import InputError, missing_extra, some, suggest
from jaxtrain._tables._header import SAMPLE_ROWS, assemble, columns_of, find_header
from jaxtrain._tables._numbers import is_number
from jaxtrain._tables._sheet_sizes import check_stored_spans
from jaxtrain._tables._table import Notation, Table, fold
from jaxtrain._text import File, count_unpacked, read_bytes


def read_excel(file: File, given: Notation, usual: Notation) -> Table:
    """Read the named sheet, or else the only one that has numbers in it."""
    name = file.name
    try:
        import python_calamine
    except ImportError:
        raise missing_extra(f"Reading {name}", "excel") from None
    try:
        if zipfile.is_zipfile(file.path):
            with zipfile.ZipFile(file.path) as archive:
                count_unpacked(file, sum(part.file_size for part in archive.infolist()))
                check_stored_spans(name, archive, given.sheet or usual.sheet)
        book = python_calamine.load_workbook(io.BytesIO(read_bytes(file)))
        sheets = {
            sheet: book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
            for sheet in _wanted(name, book.sheet_names, given, usual)
        }
    except (python_calamine.CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise InputError(
            f"{name} cannot be read as a spreadsheet ({error}). Save it again, as .xlsx or CSV."
        ) from None
    with_data = [sheet for sheet, rows in sheets.items() if _has_numbers(rows)] or list(sheets)[:1]
    if len(with_data) > 1:
        raise InputError(f"{name} has the sheets {some(with_data, 20)}. Choose one with --sheet.")
    rows = [[_text(cell, given.decimal or ".") for cell in row] for row in sheets[with_data[0]]]
    header, first = find_header(rows[:SAMPLE_ROWS])
    lines = range(1, len(rows) + 1)
    return assemble(name, rows[:first], header, columns_of(rows[first:]), lines, "row")


def _wanted(name: str, sheets: list[str], given: Notation, usual: Notation) -> list[str]:
    wanted = str(given.sheet or usual.sheet or "")
    found = [sheet for sheet in sheets if fold(sheet) == fold(wanted)]
    if given.sheet and not found:
        raise InputError(
            f"{name} has no sheet {wanted!r}.{suggest(wanted, sheets)} "
            f"The sheets are {some(sheets, 20)}."
        )
    return found or sheets


def _has_numbers(rows: list[list[Any]]) -> bool:
    return sum(any(is_number(str(cell)) for cell in row) for row in rows[:SAMPLE_ROWS]) > 1


def _text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.datetime):
        # A spreadsheet keeps times as fractions of a day, which drift as they are added up.
        return (cell + datetime.timedelta(milliseconds=500)).isoformat(timespec="seconds")
    return str(cell)
