"""What a cell or a column holds."""

import collections
import re
from typing import Literal

import pyarrow as pa

from jaxtrain._tables._date_forms import TIME_OF_DAY, are_dotted_months, is_date
from jaxtrain._tables._numbered_times import compact_pattern
from jaxtrain._tables._numbers import PERCENT, is_number
from jaxtrain._tables._table import BOOLEANS, MISSING, Table

Kind = Literal["empty", "number", "percent", "boolean", "date", "time of day", "text"]


def cell_kind(text: str) -> Kind:
    text = text.strip()
    if text.lower() in MISSING:
        return "empty"
    if text.lower() in BOOLEANS:
        return "boolean"
    if is_number(text):
        return "number"
    if is_number(re.sub(PERCENT, "", text)):
        return "percent"
    if re.fullmatch(rf"{TIME_OF_DAY}(\s*(-|–|—|to)\s*{TIME_OF_DAY})?", text):
        return "time of day"
    return "date" if is_date(text) else "text"


def column_kind(table: Table, column: str) -> Kind:
    """Go by most of the first cells, so that a mistyped one is reported and hides no column."""
    stored = table.columns[column].type
    if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
        return "date"
    if pa.types.is_floating(stored):
        return "number"
    texts = table.sample(column, 25)
    if compact_pattern(texts) and compact_pattern(table.sample(column)):
        return "date"
    if len(texts) > 2 and are_dotted_months(texts):
        return "date"
    # Codes such as 007 are names, not amounts.
    if any(re.fullmatch(r"0\d+", text) for text in texts):
        return "text"
    kinds = collections.Counter(map(cell_kind, texts))
    return max(kinds, key=lambda kind: (kinds[kind], kind != "text"), default="empty")
