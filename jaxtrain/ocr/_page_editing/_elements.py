"""Making and moving elements, so that a file keeps its prefixes and its indentation."""

from collections.abc import Sequence

from jaxtrain.ocr._input._xml import Element, tag_of


def new_element(relative: Element, tag: str, **attributes: str) -> Element:
    """Return an element in the namespace of `relative`."""
    return relative.makeelement(relative.tag.removesuffix(tag_of(relative)) + tag, attributes)


def replace(
    parent: Element, old: Sequence[Element], new: Sequence[Element], after: Sequence[Element] = ()
) -> None:
    """Remove `old`, and put `new` behind the last of `after`, indented as the first child is."""
    indent = parent.text
    closing = parent[-1].tail if len(parent) else None
    for element in old:
        parent.remove(element)
    place = parent.index(after[-1]) + 1 if after else 0
    parent[place:place] = new
    for element in (*after[-1:], *new):
        element.tail = indent
    if len(parent):
        parent[-1].tail = closing


def prune(element: Element) -> None:
    """Remove an element, and each group around it that is then empty, which no schema allows."""
    parent = element.getparent()
    parent.remove(element)
    if parent.find("*") is None and parent.getparent() is not None:
        prune(parent)


def remove_attributes(element: Element, *names: str) -> None:
    for name in names:
        element.attrib.pop(name, None)


def new_id(wanted: str, taken: set[str]) -> str:
    """Return an id like `wanted` that is not taken, and take it."""
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted
