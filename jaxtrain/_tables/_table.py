"""A user's table, with its cells still as they were written."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import LOG, InputError, some, suggest
from jaxtrain._tables._formulas import unescaped

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "none", "nil", "\\n"}
    | {"-", "--", "–", "—", "?", ".", "..", "...", ":"}
)
BOOLEANS = {"true": "1", "false": "0"}
UNNAMED = "Unnamed: "
_ID_NAME = re.compile(
    r"(sku|item|product|article|material|ean|upc|gtin|asin|store|shop|branch|site|station"
    r"|meter|sensor|customer|account|symbol|ticker|series)_?(id|code|name|no\.?|nbr|number)?"
)


@dataclasses.dataclass(frozen=True)
class Notation:
    """What a user can say about how a table is written.

    `counts_steps` is for an earlier table, and says that its times were not dates.
    """

    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    counts_steps: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length.

    Attributes:
        name: The file, for messages.
        place: Says where a row came from, such as "line 12".
        headed: False if the columns had no names, and are called "0", "1" and so on.
        has_integer_labels: Whether columns of a frame were labelled with numbers, not with text.
        keys: The columns that were the levels of a frame's MultiIndex, or a folder's partitions.
        pieces: The columns that only say which file or partition of a folder a row is from.
        parts: The files' own tables, if this is a stack of them. Each has its own notation.
        untyped: The columns whose source does not tell numbers from text, as CSV does not.
        is_csv: Whether an apostrophe may have been put before text that looks like a formula.
        plain_points: Whether `1.234` has a decimal point unless something says otherwise.
        evident_decimal: The decimal mark that the first rows show, if they show one.
        blank_rows: The line numbers of the blank rows that lay between the others.
        left_out: The columns of a stack's files that its first file lacks, each with its file.
        given: The notation that the user stated, which is obeyed.
        usual: The notation of earlier tables, which only settles what is ambiguous.
    """

    name: str
    columns: dict[str, pa.ChunkedArray]
    place: Callable[[int], str]
    headed: bool = True
    has_integer_labels: bool = False
    keys: tuple[str, ...] = ()
    pieces: tuple[str, ...] = ()
    parts: tuple["Table", ...] = ()
    untyped: frozenset[str] = frozenset()
    is_csv: bool = False
    plain_points: bool = True
    evident_decimal: str | None = None
    blank_rows: Sequence[int] = ()
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    given: Notation = dataclasses.field(default_factory=Notation)
    usual: Notation = dataclasses.field(default_factory=Notation)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str) -> str | None:
        """Return the column called `name`, whatever its case and spacing."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if fold(column) == fold(name)), None)

    def require(self, name: str, purpose: str) -> str:
        if (column := self.find(name)) is None:
            raise InputError(
                f"{self.name} has no column {name!r} ({purpose}).{suggest(name, self.columns)} "
                f"{self.listing()}"
            )
        return column

    def listing(self) -> str:
        return f"The columns are {some(self.columns, 30)}."

    def distinct(self, column: str) -> tuple[np.ndarray, pa.Array]:
        """Return an int32 code a row, and the values they stand for, null included."""
        values = self.columns[column]
        if pa.types.is_nested(values.type):
            values = pa.chunked_array([as_text(values)])
        if not pa.types.is_dictionary(values.type):
            values = pc.dictionary_encode(values)
        merged = values.unify_dictionaries().combine_chunks()
        # Encoding the codes again drops unused values and puts the rest in order of appearance.
        codes = pc.dictionary_encode(merged.indices, null_encoding="encode")
        return codes.indices.to_numpy(), merged.dictionary.take(codes.dictionary)

    def count(self, *columns: str) -> int:
        """Return how many different rows these columns have."""
        combined, size = np.zeros(len(self), np.int32), 1
        for column in columns:
            codes, values = self.distinct(column)
            if size == 1:
                combined, size = codes, len(values)
            else:
                combined, pairs = pd.factorize(combined * np.int64(len(values)) + codes)
                size = len(pairs)
        return size

    def labels(self, column: str) -> tuple[np.ndarray, list[str]]:
        """Like `distinct`, with the values as trimmed text, and "" for an empty cell."""
        codes, values = self.distinct(column)
        texts = as_text(values)
        if not all_match(texts, "^[ -&(-~]*$"):  # Plain ASCII.
            # These differences cannot be seen, and must not split one label into two.
            cells = [unicodedata.normalize("NFC", x).replace("\u00a0", " ") for x in texts.tolist()]
            texts = pa.array(map(unescaped, cells) if self.is_csv else cells, pa.string())
        merged = pc.dictionary_encode(texts)
        labels = merged.dictionary.to_pylist()
        if twins := _twins(labels):
            LOG.warning(
                f"{self.name}: column {column!r} has {some(twins, 3)}, which are kept apart. "
                "If they are the same, write them in the same case."
            )
        return merged.indices.to_numpy()[codes], labels

    def sample(self, column: str, size: int = 200) -> list[str]:
        """Return the text of the first cells that are not missing."""
        texts: list[str] = []
        values, start = self.columns[column], 0
        while start < len(values) and len(texts) < size:
            cells = as_text(values.slice(start, start + size))
            texts += cells.filter(pc.invert(is_missing(cells)))[:size].to_pylist()
            start += start + size
        return texts[:size]


def _twins(labels: list[str]) -> list[str]:
    """Name the pairs that differ only in case, unless their case never matters."""
    if len(set(map(str.casefold, labels))) == len(labels):
        return []
    firsts: dict[str, str] = {}
    pairs = ((firsts.setdefault(label.casefold(), label), label) for label in labels)
    caseless = {*MISSING, *BOOLEANS}
    return [f"{a!r} and {b!r}" for a, b in pairs if a != b and a.casefold() not in caseless]


def fold(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def names_an_id(column: str) -> bool:
    """Whether a column is named after things that have a series each, as `Store No` is."""
    return bool(_ID_NAME.fullmatch(fold(column)))


def is_text(values: pa.Array) -> bool:
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def as_text(values: pa.Array) -> pa.Array:
    try:
        texts = values.cast(pa.string())
    except pa.ArrowException:
        texts = pa.array([None if cell is None else str(cell) for cell in values.to_pylist()])
    return pc.utf8_trim_whitespace(texts.cast(pa.string())).fill_null("")


def is_missing(texts: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(texts), pa.array(MISSING))


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern), bool)


def all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(matches(texts, pattern).all())
