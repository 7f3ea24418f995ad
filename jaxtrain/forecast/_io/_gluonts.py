"""GluonTS's data sets: a record for each series, as JSON lines, Arrow, Parquet or dicts."""

import collections
import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtrain._base import LOG, InputError, some
from jaxtrain._tables import Table
from jaxtrain._text import File, read_text
from jaxtrain.forecast._io._sequences import (
    ID,
    START,
    TARGET,
    Entry,
    Sequences,
    as_id,
    as_numbers,
    join,
)

JSON = (".json", ".jsonl", ".ndjson")
METADATA = ("metadata.json", "../metadata.json", "../metadata/metadata.json")
_SHAPE = "._np_shape"  # An array of several axes may be stored flat, with its shape beside it.


def has_whole_series(table: Table) -> bool:
    column = table.find(TARGET)
    return column is not None and pa.types.is_nested(table.columns[column].type)


def entries_of_table(table: Table) -> list[Entry]:
    rows = pa.table(table.columns).to_pandas(integer_object_nulls=True).to_dict("records")
    return entries_of(table.name, ((table.place(n), row) for n, row in enumerate(rows)))


def read_json_lines(file: File, encoding: str | None) -> list[Entry]:
    return entries_of(file.name, _objects(file.name, read_text(file, encoding)))


def entries_of(name: str, items: Iterable[tuple[str, Any]]) -> list[Entry]:
    """`items` are the records with their places. A target of several rows is several series."""
    entries = []
    for place, item in items:
        pairs = item.items() if isinstance(item, Mapping) else ()
        fields = {str(key).strip().lower(): value for key, value in pairs}
        if not _is_list(fields.get(TARGET)):
            raise InputError(
                f"{name}, {place}: expected one series, such as "
                '{"start": "2024-03-01", "target": [1, 2, 3]}.'
            )
        for key in [key for key in fields if key.endswith(_SHAPE)]:
            flat = key.removesuffix(_SHAPE)
            fields[flat] = np.reshape(fields[flat], fields.pop(key))
        label, target = fields.pop(ID, None), fields.pop(TARGET)
        if isinstance(fields.get(START), pd.Period):
            fields |= {"freq": fields[START].freqstr, START: str(fields[START])}
        freq, (steps, facts) = fields.pop("freq", None), _features(fields)
        label = None if label is None else as_id(label)
        for row, values in enumerate(target) if _has_rows(target) else [(None, target)]:
            own = {TARGET: as_numbers(values), **steps}
            entries.append(Entry(label, f"{place}, ", own, facts, freq, row))
    return entries


def data_set(name: str, entries: list[Entry], freq: str | None = None) -> Sequences:
    """Name the series. A rolling test set has each once a window, and the second is `id#2`."""
    seen: collections.Counter[str] = collections.Counter()
    record = -1
    for entry in entries:
        record += not entry.row
        label = str(record) if entry.id is None or entry.id == "" else entry.id
        if entry.row is not None:
            label = f"{label}/{entry.row}"
        seen[str(label)] += 1
        count = seen[str(label)]
        entry.id = label if count == 1 else f"{label}#{count}"
    if repeated := [label for label, count in seen.items() if count > 1]:
        LOG.warning(
            f"{name} has {some(map(repr, repeated), 3)} more than once, as a rolling test set "
            f"does. Each is a series of its own, and the second is called '{repeated[0]}#2'."
        )
    return join("JSON lines", name, entries, freq)


def freq_in_metadata(folder: Path) -> str | None:
    for place in METADATA:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            metadata = json.loads((folder / place).read_bytes())
            return metadata.get("freq") or metadata.get("time_granularity")
    return None


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _has_rows(values: Any) -> bool:
    return len(values) > 0 and all(map(_is_list, values))


def _features(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields that change with time and those that don't, with a column for each row."""
    steps: dict[str, Any] = {}
    facts: dict[str, Any] = {}
    for key, value in fields.items():
        if not _is_list(value):
            facts[key] = value
        elif "static" in key:
            facts |= {f"{key}_{n}": part for n, part in enumerate(value)}
        elif _has_rows(value):
            steps |= {f"{key}_{n}": part for n, part in enumerate(value)}
        else:
            steps[key] = value
    return steps, facts


def _objects(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each value with its line. A value may span lines, and a list is taken apart."""
    decoder, filled = json.JSONDecoder(), re.compile(r"\S")
    line, seen, end = 1, 0, 0
    while start := filled.search(text, end):
        line, seen = line + text.count("\n", seen, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, seen)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}: this is not valid JSON ({error.msg}). Correct it."
            ) from None
        except (RecursionError, ValueError) as error:  # Too deep, or a number of endless digits.
            raise InputError(
                f"{name}, line {line}: this can't be read ({error}). Correct it."
            ) from None
        yield from ((f"line {line}", x) for x in (value if isinstance(value, list) else [value]))
