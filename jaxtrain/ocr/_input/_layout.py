"""What a page file says about its lines: their types, direction, turn and reading order."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxtrain._base import InputError, some, suggest
from jaxtrain.ocr._input._line import Entry, Line, Text, check_files_were_read
from jaxtrain.ocr._input._xml import Element, tag_of

_UNTAGGED = ("default",)  # As kraken calls it.
_DIRECTIONS = {"ltr": "L", "left-to-right": "L", "rtl": "R", "right-to-left": "R"}
# Transkribus calls it `structure`, and kraken `type`.
_STRUCTURE = re.compile(r"\b(?:structure|type)\s*\{[^}]*?\btype:\s*([^;}]+)")
_BLOCKS = "{*}TextBlock", "{*}ComposedBlock", "{*}Illustration", "{*}GraphicalElement"
_READING_ORDER = re.compile(r"readingOrder\s*\{\s*index:\s*(\d+)")


class Layout:
    """A line takes what it does not state from its region, and that from those around it."""

    def __init__(self, root: Element) -> None:
        self._labels = {tag.get("ID"): tag.get("LABEL") for tag in root.iterfind("{*}Tags/*")}
        order = [name for group in root.iter("{*}ReadingOrder") for name in _in_order(group)]
        self._ranks = {name: rank for rank, name in enumerate(dict.fromkeys(order))}
        parents = [*_linked_blocks(root), *(x.getparent() for x in root.iter("{*}TextLine"))]
        self._places = {element: place for place, element in enumerate(dict.fromkeys(parents))}

    def entry_of(
        self, line: Element, file: Path, number: int, text: Text, truth_index: int | None
    ) -> Entry:
        around = list(line.iterancestors())
        # ALTO's reading order may also name a line's words.
        names = (x.get("ID") or x.get("id") for x in (line, *line.iter("{*}String"), *around))
        stated = self._stated(line, "BASEDIRECTION", "readingDirection")
        regions = [x for x in around if tag_of(x).endswith(("Region", "Block"))]
        rank = next((self._ranks[x] for x in names if x in self._ranks), len(self._ranks))
        return Entry(
            file=file,
            number=number,
            text=text,
            truth_index=truth_index,
            rank=(rank, self._places[around[0]], _index_of(line)),
            line_types=self._types_of(line) or _UNTAGGED,
            region_types=sum(map(self._types_of, regions), ()) or _UNTAGGED,
            direction=_DIRECTIONS.get(stated.strip().lower()),
        )

    def angle_of(self, line: Element) -> float:
        """Return the clockwise turn that sets it upright, from -180 up to 180 degrees."""
        region = line.getparent()
        turns = (
            line.get("orientation", ""),  # PAGE adds these three up.
            self._stated(region, "ROTATION", "orientation"),
            self._stated(region, "readingOrientation"),
        )
        angle = sum(float(turn) for turn in turns if re.fullmatch(r"\s*[+-]?\d+\.?\d*\s*", turn))
        return (angle + 180) % 360 - 180

    def _stated(self, element: Element, *names: str) -> str:
        values = (x.get(name) for x in (element, *element.iterancestors()) for name in names)
        return next(filter(None, values), "")

    def _types_of(self, element: Element) -> tuple[str, ...]:
        found = [self._labels.get(name) for name in element.get("TAGREFS", "").split()]
        found += _STRUCTURE.findall(element.get("custom", ""))
        found += [element.get("type"), element.get("TYPE")]
        return tuple(dict.fromkeys(name.strip() for name in found if name))


def _in_order(group: Element) -> Iterator[str]:
    """Yield the ids in a reading order. PAGE numbers a group's members, and ALTO lists them."""
    yield from (group.get("regionRef") or group.get("REF") or "").split()
    for member in sorted(group.iterchildren("*"), key=_index_of):
        yield from _in_order(member)


def _linked_blocks(root: Element) -> list[Element]:
    """Return ALTO's blocks in the file's order, but each followed by the one in its IDNEXT."""
    blocks = list(root.iter(*_BLOCKS))
    by_id = {block.get("ID"): block for block in blocks if block.get("ID")}
    successors = {x: by_id[x.get("IDNEXT")] for x in blocks if x.get("IDNEXT") in by_id}
    followers = set(successors.values())
    outermost = [x for x in blocks if tag_of(x.getparent()) != "ComposedBlock"]
    # Blocks that link in a circle have no first one, and so come last.
    waiting = [*(x for x in outermost if x not in followers), *blocks][::-1]
    ordered: dict[Element, None] = {}
    while waiting:
        block = waiting.pop()
        if block in ordered:
            continue
        ordered[block] = None
        if block in successors:
            waiting.append(successors[block])
        waiting += [x for x in block.iterchildren(*_BLOCKS, reversed=True) if x not in followers]
    return list(ordered)


def ordered_lines(region: Element) -> list[Element]:
    """Return a region's own lines in reading order."""
    return sorted(region.iterchildren("{*}TextLine"), key=_index_of)


def _index_of(element: Element) -> int:
    custom = _READING_ORDER.search(element.get("custom", ""))
    index = element.get("index") or (custom[1] if custom else "")
    return int(index) if index.isdecimal() else 0


def of_types(
    lines: Sequence[Line], line_types: Sequence[str], region_types: Sequence[str]
) -> list[Line]:
    """Keep the pages' lines that have one of each kind of type. Other lines have none, and stay."""

    def is_wanted(entry: Entry) -> bool:
        pairs = (line_types, entry.line_types), (region_types, entry.region_types)
        return all(not wanted or _spellings(own).intersection(wanted) for wanted, own in pairs)

    return [line for line in lines if line.entry is None or is_wanted(line.entry)]


def check_types(
    lines: Sequence[Line], line_types: Sequence[str], region_types: Sequence[str]
) -> None:
    entries = [line.entry for line in lines if line.entry]
    if not entries and (line_types or region_types):
        check_files_were_read(lines)
    for kind, wanted in {"line": line_types, "region": region_types}.items():
        present = sorted({name for x in entries for name in getattr(x, f"{kind}_types")})
        for name in (name for name in wanted if name not in _spellings(present)):
            raise InputError(
                f"No {kind} has the type {name!r}.{suggest(name, present)} The files have "
                f"{some(present, 50) or 'none, since only ALTO and PAGE files do'}."
            )
    if entries and not of_types(lines, line_types, region_types):
        raise InputError("No line of those types lies in a region of those. Name more types.")


def _spellings(types: Sequence[str]) -> set[str]:
    """SegmOnto's `MainZone:column#2` is also a `MainZone:column` and a `MainZone`."""
    return {x for name in types for x in (name, name.split("#")[0], re.split("[:#]", name)[0])}
