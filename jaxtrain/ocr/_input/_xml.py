"""Parsing users' XML within limits. No entity is ever expanded or fetched."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from jaxtrain._base import InputError
from jaxtrain._text import check_encoding, decode, read_bytes

MOST_BYTES, MOST_DEPTH = 100_000_000, 100


class OtherXmlError(InputError):
    """The file is XML of another kind."""


def read_xml(file: Path, roots: Collection[str], encoding: str | None = None) -> Element:
    """Return the root, which must be one of `roots`. Tags lose their namespaces."""
    builder, depth = TreeBuilder(), 0

    def check_root(name: str) -> None:
        if name not in roots:
            wanted = " or ".join(f"<{root}>" for root in roots)
            raise OtherXmlError(f"its root is <{name:.40}>, not {wanted}")

    def doctype(name: str, address: str | None, _: Any, has_declarations: int) -> None:
        check_root(name.rpartition(":")[2])
        if address or has_declarations:
            raise InputError(
                f"line {parser.CurrentLineNumber} has a DTD, whose entities are never expanded or "
                "fetched; write them out, and remove the <!DOCTYPE>"
            )

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        tag, depth = tag.rpartition("}")[2], depth + 1
        if depth == 1:
            check_root(tag)
        if depth > MOST_DEPTH:
            raise InputError(
                f"line {parser.CurrentLineNumber} is nested over {MOST_DEPTH} elements deep; "
                "export it again"
            )
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition("}")[2])

    # Unlike ElementTree's parser, this one stops as soon as a handler raises.
    parser = expat.ParserCreate(namespace_separator="}")
    parser.StartDoctypeDeclHandler, parser.CharacterDataHandler = doctype, builder.data
    parser.StartElementHandler, parser.EndElementHandler = start, end
    try:
        parser.Parse(xml_text(file, encoding), True)
    except expat.ExpatError as error:
        raise InputError(f"{error}; export it again") from None
    return builder.close()


def xml_text(file: Path, encoding: str | None) -> str:
    """A file that is saved again keeps its declaration, so Unicode content overrules that."""
    content = read_bytes(file, most=MOST_BYTES)
    if declared := re.match(rb"<\?xml[^>]*encoding=.((?i:(?!utf))[\w-]+)", content):
        with contextlib.suppress(InputError):
            check_encoding(declared[1].decode())
            encoding = encoding or declared[1].decode()
    return decode(content, file.name, encoding).strip("\ufeff \t\r\n\x1a")
