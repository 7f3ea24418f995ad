"""Character and word error rates."""

from collections.abc import Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein


def error_rates(truths: Sequence[str], predictions: Sequence[str]) -> dict[str, Any]:
    """Return edit distances over all lines, as a share of the true characters and words."""
    pairs = list(zip(truths, predictions, strict=True))
    chars = sum(map(len, truths))
    words = sum(len(truth.split()) for truth in truths)
    errors = sum(Levenshtein.distance(truth, guess) for truth, guess in pairs)
    word_errors = sum(Levenshtein.distance(truth.split(), guess.split()) for truth, guess in pairs)
    return {
        "cer": errors / max(chars, 1),
        "wer": word_errors / max(words, 1),
        "chars": chars,
        "errors": errors,
        "lines": len(pairs),
    }
