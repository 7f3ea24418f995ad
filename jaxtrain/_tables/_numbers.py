"""Numbers as people write them: either decimal mark, with or without thousands separators."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError
from jaxtrain._tables._date_forms import are_dotted_months
from jaxtrain._tables._table import BOOLEANS, Table, as_text, is_missing, is_text, matches

_SPACES = " \u00a0\u202f\u2009'’"
_GROUPING = {".": "," + _SPACES, ",": "." + _SPACES}
_PATTERNS = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})([{mark}]\d*)?"
    rf"|[{mark}]\d+)(e[+-]?\d+)?$"
    for mark, group in _GROUPING.items()
}
_CURRENCY = "[ \u00a0]?[$€£¥₹][ \u00a0]?"
PERCENT = "[ \u00a0\u202f]?%"
_SPELLINGS = {
    PERCENT: "",
    "−": "-",
    _CURRENCY: "",
    r"^\((.+)\)$": r"-\1",
    r"^(\d.*)-$": r"-\1",
    **{f"^{word}$": digit for word, digit in BOOLEANS.items()},
}
_NUMBER = re.compile("|".join([*_PATTERNS.values(), "^[+-]?inf(inity)?$"]), re.ASCII)


def is_number(text: str) -> bool:
    return bool(_NUMBER.match(re.sub(_CURRENCY, "", text.lower()).strip("()−-")))


def read_numbers(
    table: Table, column: str, place: Callable[[int], str] | None = None, advice: str = ""
) -> np.ndarray:
    """Return a column as float64, with NaN where it is missing and 0 or 1 for booleans.

    7.5% is 7.5. Raises for text, infinity and an unsettled decimal mark, at the `place` of the row.
    """
    if table.parts:
        return np.concatenate(
            [read_numbers(x, x.find(column) or column, advice=advice) for x in table.parts]
        )
    values = table.columns[column]

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"{table.name}, {(place or table.place)(row)}: "
                f"{str(values[row].as_py())!r} in column {column!r} {problem}"
            )

    numbers = _cast(table, values)
    if numbers is None:
        texts = _tidy(values)
        fits = {mark: matches(texts, pattern) for mark, pattern in _PATTERNS.items()}
        mark = table.given.decimal or _evident_mark(texts) or table.evident_decimal
        if mark is None:
            doubtful = matches(texts, "," if table.plain_points else "[.,]") & fits["."] & fits[","]
            if table.usual.decimal is None:
                refuse(
                    doubtful,
                    "could have a decimal mark or a thousands separator. Say which mark is the "
                    "decimal one, with --decimal '.' or --decimal ','.",
                )
            mark = (doubtful.any() and table.usual.decimal) or "."
        missing = np.asarray(is_missing(texts))
        wrong = ~fits[mark] & ~missing
        refuse(
            wrong & (fits["."] | fits[","]),
            f"is not a number with {mark!r} as its decimal mark. Correct it, or give --decimal.",
        )
        refuse(wrong, f"is not a finite number. Correct it, or leave the cell empty.{advice}")
        digits = pc.replace_substring_regex(texts, f"[+{_GROUPING[mark]}]", "")
        digits = pc.if_else(missing, "nan", pc.replace_substring(digits, mark, "."))
        numbers = digits.cast(pa.float64()).to_numpy()
        if (percentages := matches(as_text(values), "%")).any():
            refuse(
                ~percentages & (np.abs(numbers) > 0),
                "has no percent sign, though others have. Give all of them one, or none.",
            )
    refuse(np.isinf(numbers), "is not a finite number. Correct it, or leave the cell empty.")
    return numbers


def evident_decimal(table: Table) -> str | None:
    """Return the decimal mark that the table's first cells show."""
    rows = max(5, 2000 // len(table.columns))
    starts = [values[:rows] for values in list(table.columns.values())[:400] if is_text(values)]
    starts = [x for x in starts if not are_dotted_months(as_text(x[:25]).to_pylist())]
    chunks = [chunk for values in starts for chunk in values.cast(pa.string()).chunks]
    return _evident_mark(_tidy(pa.chunked_array(chunks, pa.string()).combine_chunks()))


def _cast(table: Table, values: pa.ChunkedArray) -> np.ndarray | None:
    """Return the numbers if Arrow alone can be trusted with them, which is many times faster."""
    mark = table.given.decimal or table.evident_decimal or ("." if table.plain_points else None)
    if pa.types.is_temporal(values.type) or (mark != "." and is_text(values)):
        return None
    try:
        return values.cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException:
        return None


def _tidy(values: pa.ChunkedArray) -> pa.ChunkedArray:
    texts = pc.utf8_lower(as_text(values))
    for pattern, replacement in _SPELLINGS.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _evident_mark(texts: pa.ChunkedArray) -> str | None:
    """Return the decimal mark with which more of the cells are numbers."""
    points, commas = (matches(texts, _PATTERNS[mark]).sum() for mark in ".,")
    return None if points == commas else "." if points > commas else ","
