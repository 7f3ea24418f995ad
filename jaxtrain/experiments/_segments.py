"""A dataset's `segments`: the first and last time of its train, valid and test parts."""

import itertools
from typing import Any

from jaxtrain._base import InputError
from jaxtrain.experiments._specs import check_keys
from jaxtrain.experiments._tasks import located

PARTS = ("train", "valid", "test")


def check_segments(segments: Any) -> dict[str, Any]:
    """Return the parts in order. Either end of a part may be None, for the end of the data."""
    with located("segments"):
        if not isinstance(segments, dict):
            raise InputError(
                f"give train, valid and test, each as [first, last]; got {segments!r}."
            )
        check_keys(segments, PARTS, required=("train", "test"))
        for part, ends in segments.items():
            if not isinstance(ends, list | tuple) or len(ends) != 2:
                raise InputError(f"{part} must be [first, last]; got {ends!r}.")
    return {part: segments[part] for part in PARTS if part in segments}


def locate(segments: Any, calendar: Any) -> dict[str, range]:
    """Return the places of each part in `calendar`, a sorted pandas index.

    Both ends count, and a date without a time of day stands for the whole of that day.
    """
    found, is_dated = {}, calendar.dtype.kind == "M"
    for part, ends in check_segments(segments).items():
        try:
            first, last = (x if x is None else str(x) if is_dated else float(x) for x in ends)
            found[part] = range(*calendar.slice_locs(first, last))
        except (TypeError, ValueError, KeyError):
            kind = "dates such as 2024-03-01" if is_dated else "whole numbers, as the data has"
            raise InputError(f"segments: {part} must hold {kind}; got {ends!r}.") from None
        if not found[part]:
            raise InputError(
                f"segments: {part} {ends!r} has no time of the data, which runs from "
                f"{calendar[0]} to {calendar[-1]}."
            )
    for (early, one), (late, two) in itertools.pairwise(found.items()):
        if one.stop > two.start:
            raise InputError(f"segments: {early} must end before {late} starts.")
    return found
