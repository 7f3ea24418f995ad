"""Refusing a sheet with a stray cell far from its table, before it is loaded.

Calamine sets aside memory for every cell up to the furthest, and aborts the process if it can't.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

from jaxtrain._base import InputError
from jaxtrain._tables._table import fold

# A sheet may span the first number of cells. Beyond it, so many for each one that is filled.
_FREE_SPAN, _SPAN_A_CELL = 1_000_000, 100
# The column and row of an Excel cell that has content, and not just a style.
_CELL = re.compile(rb'<(?:\w+:)?c\s[^<>]*?\br="([A-Z]{1,3})(\d{1,7})"[^<>]*(?<!/)>(?!</)')
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class _Span(NamedTuple):
    rows: int
    columns: int
    filled: int


def check_stored_spans(name: str, archive: zipfile.ZipFile, wanted: str | None) -> None:
    """Raise if a sheet that would be loaded is nearly all empty, and huge."""
    spans = {}
    if "content.xml" in archive.namelist():  # All of its sheets are loaded at once.
        spans = dict(_open_document_spans(archive))
    elif "xl/workbook.xml" in archive.namelist():
        parts = _excel_parts(archive)
        chosen = [sheet for sheet in parts if fold(sheet) == fold(str(wanted or ""))] or parts
        spans = {sheet: _excel_span(archive.read(parts[sheet])) for sheet in chosen}
    for sheet, span in spans.items():
        if span.rows * span.columns > max(_FREE_SPAN, _SPAN_A_CELL * span.filled):
            raise InputError(
                f"{name}: sheet {sheet!r} has only {span.filled:,} cells, but they reach row "
                f"{span.rows:,} and column {span.columns:,}. Delete the stray ones, or save the "
                "table as CSV."
            )


def _excel_parts(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the file in the archive of each sheet."""
    files = {PurePosixPath(x).name: x for x in archive.namelist() if "/worksheets/" in x}
    links = "xl/_rels/workbook.xml.rels"
    if links not in archive.namelist():
        return {}
    targets = {
        link.get("Id"): PurePosixPath(link.get("Target", "")).name
        for link in ElementTree.fromstring(archive.read(links))
        if "worksheets/" in link.get("Target", "")
    }
    return {
        sheet.get("name", ""): files[targets[value]]
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id") and targets.get(value) in files
    }


def _excel_span(content: bytes) -> _Span:
    filled, rows, columns = 0, 0, {b"A"}
    for cell in _CELL.finditer(content):
        filled += 1
        rows = max(rows, int(cell[2]))
        columns.add(cell[1])
    return _Span(rows, max(map(_column_number, columns)), filled)


def _column_number(letters: bytes) -> int:
    """Return 1 for A, and 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**n for n, letter in enumerate(reversed(letters)))


def _open_document_spans(archive: zipfile.ZipFile) -> Iterator[tuple[str, _Span]]:
    """OpenDocument writes a run of equal rows or cells once, with a count."""
    row, span = 0, _Span(0, 0, 0)
    with archive.open("content.xml") as content:
        for _, element in ElementTree.iterparse(content):
            if element.tag == f"{_TABLE}table-row":
                row += int(element.get(f"{_TABLE}number-rows-repeated", 1))
                column = 0
                for cell in element:
                    column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
                    if any(key.endswith("}value-type") for key in cell.attrib):
                        span = _Span(row, max(span.columns, column), span.filled + 1)
                element.clear()
            elif element.tag == f"{_TABLE}table":
                yield element.get(f"{_TABLE}name", ""), span
                row, span = 0, _Span(0, 0, 0)
