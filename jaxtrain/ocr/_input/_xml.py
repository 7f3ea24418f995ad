"""Parsing users' XML within limits. No entity is ever expanded or fetched."""

from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import numpy as np
from lxml import etree

from jaxtrain._base import InputError
from jaxtrain._text import read_bytes

Element: TypeAlias = etree._Element
MOST_BYTES = 100_000_000  # lxml itself refuses elements that are nested over 256 deep.


class OtherXmlError(InputError):
    """The file is XML of another kind."""


def read_xml(file: Path, roots: Collection[str]) -> Element:
    """Return the root, which must be one of `roots`. The file itself states its encoding."""
    parser = etree.XMLParser(resolve_entities=False, strip_cdata=False)
    try:
        root = etree.fromstring(read_bytes(file, most=MOST_BYTES), parser)
    except etree.XMLSyntaxError as error:
        raise InputError(
            f"{error.msg}; export it again, or check that it is saved in the encoding that it "
            "declares, which is UTF-8 if it names none"
        ) from None
    if tag_of(root) not in roots:
        wanted = " or ".join(f"<{name}>" for name in roots)
        raise OtherXmlError(f"its root is <{tag_of(root):.40}>, not {wanted}")
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and (dtd.system_url or dtd.entities()):
        raise InputError(
            "it has a DTD, whose entities are never expanded or fetched; write them out, and "
            "remove the <!DOCTYPE>"
        )
    return root


def version_of(file: Path) -> tuple[int, int] | None:
    """Return what changes when a file is saved again, or None if it is gone."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def tag_of(element: Element) -> str:
    """Return the tag without its namespace, which differs from one version to the next."""
    return element.tag.rpartition("}")[2]


def text_at(element: Element, path: str) -> str:
    """Return the text of the first element at `path`, without any comments in it."""
    found = element.find(path)
    if found is None:
        return ""
    return "".join([found.text or "", *(child.tail or "" for child in found)])


def numbers_of(element: Element, *attributes: str) -> list[float] | None:
    """Return the attributes' values, if all are finite numbers."""
    try:
        values = [float(element.get(name, "")) for name in attributes]
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None
