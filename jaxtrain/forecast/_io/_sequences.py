"""Sources that give each series whole, such as arrays and Monash's .tsf, as one long table."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtrain._base import InputError
from jaxtrain._tables import Table
from jaxtrain._text import File, read_text
from jaxtrain.forecast._series._panel import offsets_of, spans

ID, START, TARGET = "item_id", "start", "target"


@dataclasses.dataclass(frozen=True)
class Sequences:
    """A long table of `ID`, `TARGET` and features, and a table of each series' `START`.

    `lengths` are those of the targets. Features may go on into the future, in further rows.
    `has_integer_ids` says that the source named its series by whole numbers.
    """

    kind: str
    table: Table
    lengths: np.ndarray
    starts: Table | None = None
    freq: str | None = None
    has_integer_ids: bool = False


@dataclasses.dataclass(slots=True)
class Entry:
    """One series.

    Attributes:
        steps: The target, and whatever changes with it.
        facts: What has one value for the series.
        row: Which row of its record's target this is, if that has several.
    """

    id: str | int | None
    place: str
    steps: dict[str, Any]
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    freq: str | None = None
    row: int | None = None


def from_arrays(name: str, arrays: Mapping[Any, Any]) -> Sequences:
    entries = []
    for key, array in arrays.items():
        if np.ndim(array) != 1:
            raise InputError(
                f"{name}: series {str(key)!r} has shape {np.shape(array)}. Each series must be "
                "a 1-D array."
            )
        values = np.ma.filled(array.astype(float), np.nan) if np.ma.isMA(array) else array
        entries.append(Entry(as_id(key), "", {TARGET: np.asarray(values)}))
    return join("arrays", name, entries)


def read_tsf(file: File, encoding: str | None) -> Sequences:
    attributes: list[str] = []
    entries: list[Entry] = []
    freq = None
    for line, text in enumerate(map(str.strip, read_text(file, encoding).split("\n")), 1):
        keyword, *words = text.split(maxsplit=2) or [""]
        if keyword.lower() == "@attribute" and words:
            attributes.append(START if words[-1] == "date" else words[0])
        elif keyword.lower() == "@frequency" and words:
            freq = words[0]
        elif text and not text.startswith(("#", "@")):
            *labels, values = text.split(":")
            if len(labels) != len(attributes):
                raise InputError(
                    f"{file.name}, line {line}: expected {len(attributes)} attributes and then "
                    "the values, with colons between them."
                )
            facts = dict(zip(attributes, labels, strict=True))
            if START in facts:
                facts[START] = re.sub(r" (\d\d)-(\d\d)-(\d\d)$", r" \1:\2:\3", facts[START])
            name = facts.pop("series_name", str(len(entries))).strip()
            steps = {TARGET: as_numbers(values.replace("?", "nan").split(","))}
            entries.append(Entry(name, f"line {line}, ", steps, facts))
    return join(".tsf", file.name, entries, freq)


def as_id(label: Any) -> str | int:
    """Return a whole number as it is, and anything else as trimmed text."""
    is_integer = isinstance(label, int | np.integer) and not isinstance(label, bool)
    return int(label) if is_integer else str(label).strip()


def as_numbers(values: Any) -> Any:
    """Return a flat array if all are numbers. Any others are explained once they have a place."""
    try:
        return np.array(values, float).reshape(len(values))
    except (TypeError, ValueError, OverflowError):
        return values


def join(kind: str, name: str, entries: list[Entry], freq: str | None = None) -> Sequences:
    """`freq` counts if no entry has one."""
    if not any(len(entry.steps[TARGET]) for entry in entries):
        raise InputError(f"{name} has no values.")
    ids = pd.Index([str(entry.id) for entry in entries])
    if ids.has_duplicates:
        entry = entries[ids.duplicated().argmax()]
        raise InputError(f"{name}, {entry.place}series {entry.id!r}: this id is used twice.")
    keys = dict.fromkeys(key for entry in entries for key in entry.steps)
    parts = {key: [entry.steps.get(key, ()) for entry in entries] for key in keys}
    sizes = {key: np.fromiter(map(len, each), int) for key, each in parts.items()}
    lengths = np.max(list(sizes.values()), axis=0, initial=1)
    series = np.repeat(np.arange(len(entries), dtype=np.int32), lengths)
    offsets = offsets_of(lengths)
    columns = {ID: pa.chunked_array([pa.DictionaryArray.from_arrays(series, list(ids))])}
    for key, each in parts.items():
        columns[key] = _cells(_flat(each))
        if len(columns[key]) < len(series):  # Pad each series with empty cells.
            sources = np.full(len(series), -1)
            sources[spans(offsets[:-1], sizes[key])] = np.arange(len(columns[key]))
            columns[key] = columns[key].take(pa.array(sources, mask=sources < 0))
    facts = {
        key: _cells([entry.facts.get(key) for entry in entries])
        for key in dict.fromkeys(key for entry in entries for key in entry.facts)
    }
    places, starts = [entry.place for entry in entries], None
    if START in facts:
        starts = Table(name, {START: facts.pop(START)}, lambda n: places[n].rstrip(", "))
    columns |= {key: values.take(series) for key, values in facts.items()}

    def place(row: int) -> str:
        return f"{places[series[row]]}value {row - offsets[series[row]] + 1}"

    freq = next((entry.freq for entry in reversed(entries) if entry.freq), freq)
    table = Table(name, columns, place)
    has_integer_ids = all(isinstance(entry.id, int) for entry in entries)
    return Sequences(kind, table, sizes[TARGET].clip(1), starts, freq, has_integer_ids)


def _flat(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) and part.dtype.kind in "biuf" for part in parts):
        return np.concatenate(parts, dtype=float)
    return list(itertools.chain.from_iterable(parts))


def _cells(values: Any) -> pa.ChunkedArray:
    """Return numbers if these are all numbers, and otherwise text."""
    try:
        cells = pa.array(values, from_pandas=True)
        if not pa.types.is_string(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
    except (pa.ArrowException, OverflowError):
        cells = pa.array([None if value is None else str(value) for value in values], pa.string())
    return pa.chunked_array([cells])
