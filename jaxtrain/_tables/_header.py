"""Finding the table in a sheet of text: its header, and its rows without titles and blanks."""

import collections
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import LOG, InputError, some
from jaxtrain._tables._kinds import cell_kind
from jaxtrain._tables._numbered_times import are_numbered_dates
from jaxtrain._tables._table import UNNAMED, Table, as_text, names_an_id

Row = Sequence[str]
SAMPLE_ROWS = 60
_FEWEST_COUNTED = 6  # Fewer numbers may count up by chance.
YEAR = r"(1[789]|20)\d\d"
_USUAL_NAME = re.compile(r"(?i)ds|y|(.*_)?id|date|time(stamp)?|day|week|month|year|value|target")


def find_header(rows: Sequence[Row]) -> tuple[Row | None, int]:
    """Return the header, if there is one, and the index of the row at which the data starts."""
    filled = [index for index, row in enumerate(rows) if _extent(row)]
    if not filled:
        return None, len(rows)
    filled = filled[_after_wide_title(rows, filled) :]
    widest = max(_extent(rows[index]) for index in filled)
    filled = list(itertools.dropwhile(lambda i: _is_title(rows[i], widest), filled)) or filled
    # A preamble of names and values is narrower than the header below it.
    full = next(n for n, index in enumerate(filled) if _extent(rows[index]) == widest)
    if widest == 1:
        words = itertools.takewhile(lambda index: _is_word(rows[index][0]), filled[:-1])
        full = max(len(list(words)) - 1, 0)
    for first in dict.fromkeys((full, 0)):
        if _is_header(rows[filled[first]], [rows[index] for index in filled[first + 1 :][:10]]):
            return rows[filled[first]], filled[first] + 1
    return None, filled[0]


def columns_of(rows: Sequence[Row]) -> list[pa.ChunkedArray]:
    columns = itertools.zip_longest(*rows, fillvalue="")
    return [pa.chunked_array([[cell or None for cell in cells]], pa.string()) for cells in columns]


def assemble(
    name: str,
    top: Sequence[Row],
    header: Row | None,
    columns: list[pa.ChunkedArray],
    lines: Sequence[int] | np.ndarray,
    word: str,
) -> Table:
    """Name `columns`, drop what is blank, and say what else is left out.

    `top` has the rows above the data. Counting from the first, row `i` is `word` `lines[i]`.
    """
    labels = itertools.chain((label.strip() for label in header or ()), itertools.repeat(""))
    pairs = list(zip(labels, columns, strict=False))
    used = [n for n, (label, values) in enumerate(pairs) if label or _has_text(values)]
    if header is None and used:
        used = list(range(used[0], used[-1] + 1))
    names = [pairs[n][0] or (f"{UNNAMED}{n}" if header else str(n - used[0])) for n in used]
    columns = [columns[n] for n in used]
    kept, blank_rows, notes = _data_rows(columns)
    if not kept.any():
        raise InputError(f"{name} has no rows of data.")
    first = len(top)
    texts = {n: " ".join(row).strip() for n, row in enumerate(top) if row is not header}
    texts |= {first + n: columns[0][n].as_py() for n in notes}
    if left_out := [f"{word} {lines[n]} ({text[:40]!r})" for n, text in texts.items() if text]:
        LOG.warning(f"{name}: left out as titles or notes: {some(left_out, 3)}.")
    if not kept.all():
        columns = [values.filter(kept) for values in columns]
    return Table(
        name,
        dict(zip(check_distinct(name, names), columns, strict=True)),
        lambda row: f"{word} {lines[first + np.flatnonzero(kept)[row]]}",
        headed=header is not None,
        untyped=frozenset(names),
        blank_rows=[int(lines[first + row]) for row in blank_rows],
    )


def check_distinct(name: str, columns: list[str]) -> list[str]:
    for column, count in collections.Counter(columns).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns called {column!r}. Rename or remove one.")
    return columns


def _extent(row: Row) -> int:
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)


def _is_title(row: Row, widest: int) -> bool:
    if row[0].startswith("#") and _extent(row) < widest:
        return True
    return _extent(row) == 1 < widest and cell_kind(row[0]) in ("text", "date")


def _after_wide_title(rows: Sequence[Row], filled: list[int]) -> int:
    """Count the filled rows of a title that has as many cells as the header, as with a comma."""

    def cells(n: int) -> list[str]:
        return [cell.strip() for cell in rows[filled[n]][: min(_extent(rows[filled[n]]), 12)]]

    def kinds(n: int) -> list[str]:
        return [cell_kind(cell) for cell in cells(n)]

    def gap(n: int) -> int:
        return filled[n] - filled[n - 1]

    for n in range(1, min(len(filled) - 1, 10)):
        above = cells(n - 1)
        if any(map(_USUAL_NAME.fullmatch, above)):
            break
        data = kinds(n + 1)
        has_usual_name = any(map(_USUAL_NAME.fullmatch, cells(n)))
        fewest = 1 if has_usual_name else 2  # The first row's last cells may be empty.
        fits = fewest <= len(data) <= len(kinds(n))
        if set(kinds(n)) != {"text"} or not fits or set(data) == {"text"}:
            continue
        if any(kinds(other) == data for other in range(n)) or {*cells(n)} & {*cells(n + 1)}:
            break
        # Without one of these signs, it may as well be a header with a row of units below it.
        if (
            has_usual_name
            or gap(n) > gap(n + 1)
            or len(above) > len(cells(n))
            or any(cell.endswith(":") for cell in above)
            or "date" in kinds(n - 1)
        ):
            return n
    return 0


def _is_word(cell: str) -> bool:
    return cell_kind(cell) == "text" and not re.search(r"\d\.\d|^#[A-Z]", cell)


def _is_header(row: Row, below: list[Row]) -> bool:
    """A header is all words, or has a word or a date above another kind of cell."""
    cells = [cell.strip() for cell in row[: _extent(row)]]
    kinds = [cell_kind(cell) for cell in cells[:12]]
    if set(kinds) <= {"text", "empty"} and kinds.count("text") > bool(below):
        return True
    if _has_steps(cells, below):
        return True
    # Columns may be called 101 or 2024, but not 1.5: that is data with a mistake beside it.
    if any(k == "number" and not c.isdecimal() for k, c in zip(kinds, cells, strict=False)):
        return False
    for n, kind in enumerate(kinds):
        under = {cell_kind(other[n]) for other in below if n < len(other)} - {"empty"}
        if under and kind not in under and kind in ("text", "date"):
            return kind == "date" or "number" not in kinds[:n]
        if n == 0 and not cells[0] and under == {"date"}:
            return True
    return _is_numbering(cells) or _has_years(cells)


def _has_steps(cells: list[str], below: list[Row]) -> bool:
    """Whether a row is labels and numbered steps, as in `sku,202401,202402` or `Ware,1,2,3...`."""
    label, numbers = cells[0], _numbers_in(cells)
    if not numbers or cell_kind(label) not in ("text", "empty"):
        return False
    is_dated = are_numbered_dates(numbers)
    if names_an_id(label):
        return is_dated or _stride(numbers) == 1
    # Else it may be a series that rises evenly, as made-up ones do.
    if len(label) == 1 or re.search(r"\d", label):
        return False
    if is_dated and len(numbers) > 2:
        return not any(are_numbered_dates(_numbers_in(row)) for row in below)
    if len(numbers) < _FEWEST_COUNTED or _stride(numbers) != 1:
        return False
    return not below or not all(_stride(_numbers_in(row)) for row in below)


def _numbers_in(row: Row) -> list[str]:
    return [cell.strip() for cell in row[1:400] if cell_kind(cell) == "number"]


def _stride(numbers: list[str]) -> int | None:
    """Return the difference between whole numbers that are evenly spaced."""
    if not all(number.isdecimal() and len(number) < 19 for number in numbers):
        return None
    gaps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
    return gaps.pop() if len(gaps) == 1 else None


def _is_numbering(cells: list[str]) -> bool:
    """Whether a row counts its columns, as `0,1,2`, `id,1,2,3` and `country,1990,1991` do."""
    label, numbers = (None, cells) if cells[0].isdecimal() else (cells[0], cells[1:])
    if len(numbers) < 2 or not numbers[0].isdecimal():
        return False
    first = int(numbers[0])
    if numbers != [str(first + n) for n in range(len(numbers))]:
        return False
    if label is None:
        return first == 0
    return 1800 <= first <= 2100 or bool(re.search(r"(?i)^$|id$|name$|series$", label))


def _has_years(cells: list[str]) -> bool:
    """Whether a row is labels and a run of years, as in `name,code,1990,1995,2000`."""
    years = [cell for cell in cells[:400] if cell and cell_kind(cell) != "text"]
    if not 3 <= len(years) < len(cells) or not all(re.fullmatch(YEAR, x) for x in years):
        return False
    numbers = [int(year) for year in years]
    is_even = set(np.diff(sorted(numbers))) in ({1}, {2}, {5}, {10})
    return is_even or (len(numbers) > 4 and bool(min(np.diff(numbers)) > 0))


def _has_text(values: pa.ChunkedArray) -> bool:
    return values.null_count < len(values) and not _blank(values).all()


def _blank(values: pa.ChunkedArray) -> np.ndarray:
    def blank(chunk: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(chunk.type):
            return blank(chunk.dictionary).take(chunk.indices).fill_null(True)
        return pc.equal(as_text(chunk), "")

    return np.concatenate([np.zeros(0, bool), *(np.asarray(blank(x), bool) for x in values.chunks)])


def _data_rows(columns: list[pa.ChunkedArray]) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return which rows hold data, the blank ones among them, and the notes below."""
    if not columns:
        return np.zeros(0, bool), np.zeros(0, int), []
    blank = _blank(columns[0])
    for values in columns[1:]:
        if not blank.any():
            break
        blank &= _blank(values)
    filled = np.flatnonzero(~blank) if blank.any() else range(len(blank))
    count = len(filled)
    while count > 1 and len(columns) > 1 and _is_note(columns, int(filled[count - 1])):
        count -= 1
    end = filled[count - 1] + 1 if count else 0
    kept = np.arange(len(blank)) < end
    among = np.flatnonzero(blank & kept & np.logical_or.accumulate(~blank))
    # In a lone column, a blank row is the only way to leave a value empty.
    return (kept if len(columns) == 1 else kept & ~blank), among, list(filled[count:])


def _is_note(columns: list[pa.ChunkedArray], row: int) -> bool:
    """Whether a row is a remark, such as "Source: sales office", and nothing else."""
    text = columns[0][row].as_py() or ""
    alone = not any(values[row].as_py() for values in columns[1:])
    return alone and cell_kind(text) == "text" and bool(re.search(r"^#|^```|:|\S \S+ \S", text))
