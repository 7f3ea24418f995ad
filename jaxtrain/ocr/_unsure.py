"""Ranking pages by how unsure a model is of its reading."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable

from jaxtrain._base import InputError
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._predictions import Prediction


def unsure_pages(predictions: Iterable[Prediction]) -> dict[str, float]:
    """Return each page file with the model's doubt about it, from 0 to 1, and the highest first.

    The doubt is 1 minus the mean confidence of the page's characters, so it does not grow with
    their number. A line in which nothing was read counts as one character of confidence 0. Lines
    that `keep_text` kept don't count, and a page that has no others is left out.

    Raises if no line is from a page, or if the network gives no confidences.

    Args:
        predictions: What `Recognizer.predict` returned.

    Examples:
        >>> read = [
        ...     jt.ocr.Prediction("a.xml#1", "et", (1.0, 0.75), page="a.xml"),
        ...     jt.ocr.Prediction("b.xml#1", "la", (0.5, 0.5), page="b.xml"),
        ... ]
        >>> jt.ocr.unsure_pages(read)
        {'b.xml': 0.5, 'a.xml': 0.125}
    """
    lines = list(predictions)
    if lines and not any(line.page for line in lines):
        raise InputError("Only pages can be ranked, and no line is from an ALTO or PAGE file.")
    confidences: dict[str, list[float]] = collections.defaultdict(list)
    for line in lines:
        if line.page is None or line.is_kept:
            continue
        if line.text and not line.confidences:
            raise InputError(
                f"Pages can't be ranked, since the network gives no confidences for {line.name}. "
                "Return them from its decode method, or use a CTC model."
            )
        confidences[line.page] += line.confidences or [0.0]
    doubts = {page: 1 - statistics.fmean(own) for page, own in confidences.items()}
    return dict(sorted(doubts.items(), key=lambda item: -item[1]))


def with_page(line: Line, prediction: Prediction, *, keep_text: bool) -> Prediction:
    """Add what `unsure_pages` needs to know of a line."""
    if line.entry is None:
        return prediction
    is_kept = keep_text and bool((line.text or "").strip())
    return dataclasses.replace(prediction, page=str(line.entry.file), is_kept=is_kept)
