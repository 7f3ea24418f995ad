"""Keeping a spreadsheet from running text in a CSV file as a formula: an apostrophe goes first."""

import re

_LIKE_A_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_HARMLESS = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|-+")


def escaped(text: str) -> str:
    return f"'{text}" if _LIKE_A_FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _LIKE_A_FORMULA.match(text) else text
