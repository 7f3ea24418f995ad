"""Sources that give each series whole: arrays, GluonTS JSON lines and Monash .tsf."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtrain._base import InputError
from jaxtrain._tables import Table
from jaxtrain._text import read_text
from jaxtrain.forecast._panel import offsets_of

ID, START, TARGET = "item_id", "start", "target"


@dataclasses.dataclass(frozen=True)
class Sequences:
    """A long table of `ID`, `TARGET` and features, and a table of each series' `START`.

    `lengths` are those of the targets. Features may go on into the future, in further rows.
    """

    kind: str
    table: Table
    lengths: np.ndarray
    starts: Table | None = None
    freq: str | None = None


@dataclasses.dataclass(frozen=True)
class _Entry:
    """`steps` has the target and what changes with it; `facts` has one value for the series."""

    id: str
    place: str
    steps: dict[str, Any]
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


def from_arrays(name: str, arrays: Mapping[Any, Any]) -> Sequences:
    entries = []
    for key, array in arrays.items():
        if np.ndim(array) != 1:
            raise InputError(
                f"{name}: series {str(key)!r} has shape {np.shape(array)}. Each series must be "
                "a 1-D array."
            )
        values = np.ma.filled(array.astype(float), np.nan) if np.ma.isMA(array) else array
        entries.append(_Entry(str(key), "", {TARGET: np.asarray(values)}))
    return _join("arrays", name, entries)


def read_json_lines(path: Path) -> Sequences:
    """The frequency is in a `freq` field, or in the data set's metadata.json."""
    entries: list[_Entry] = []
    freq = None
    for line, item in _objects(path):
        fields = (
            {key.strip().lower(): v for key, v in item.items()} if isinstance(item, dict) else {}
        )
        if not isinstance(fields.get(TARGET), list):
            raise InputError(
                f"{path}, line {line}: expected one series, such as "
                '{"start": "2024-03-01", "target": [1, 2, 3]}.'
            )
        name = fields.pop(ID, None)
        entry = _Entry(str(len(entries) if name is None else name), f"line {line}, ", {})
        freq = fields.pop("freq", freq)
        for key, value in fields.items():
            if not isinstance(value, list):
                entry.facts[key] = value
            elif "static" in key:
                entry.facts.update({f"{key}_{n}": part for n, part in enumerate(value)})
            elif key != TARGET and value and all(isinstance(part, list) for part in value):
                entry.steps.update({f"{key}_{n}": part for n, part in enumerate(value)})
            else:
                entry.steps[key] = value
        entries.append(entry)
    return _join("JSON lines", str(path), entries, freq or _freq_in_metadata(path))


def read_tsf(path: Path) -> Sequences:
    attributes: list[str] = []
    entries: list[_Entry] = []
    freq = None
    for line, text in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        keyword, *words = text.split(maxsplit=2) or [""]
        if keyword.lower() == "@attribute" and words:
            attributes.append(START if words[-1] == "date" else words[0])
        elif keyword.lower() == "@frequency" and words:
            freq = words[0]
        elif text and not text.startswith(("#", "@")):
            *labels, values = text.split(":")
            if len(labels) != len(attributes):
                raise InputError(
                    f"{path}, line {line}: expected {len(attributes)} attributes and then the "
                    "values, with colons between them."
                )
            facts = dict(zip(attributes, labels, strict=True))
            if START in facts:
                facts[START] = re.sub(r" (\d\d)-(\d\d)-(\d\d)$", r" \1:\2:\3", facts[START])
            name = facts.pop("series_name", str(len(entries)))
            steps = {TARGET: pa.array(values.replace("?", "nan").split(","))}
            entries.append(_Entry(name, f"line {line}, ", steps, facts))
    return _join(".tsf", str(path), entries, freq)


def _objects(path: Path) -> list[tuple[int, Any]]:
    """Return each value with its line. A value may span lines, and a list is taken apart."""
    text, decoder, blank = read_text(path), json.JSONDecoder(), re.compile(r"\s*")
    objects, line, seen, start = [], 1, 0, 0
    while (start := start + len(blank.findall(text, start, start + 4096)[0])) < len(text):
        line, seen = line + text.count("\n", seen, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). Correct it."
            ) from None
        except (RecursionError, ValueError) as error:  # Too deep, or a number of endless digits.
            raise InputError(
                f"{path}, line {line}: this can't be read ({error}). Correct it."
            ) from None
        objects += [(line, item) for item in (value if isinstance(value, list) else [value])]
    return objects


def _freq_in_metadata(path: Path) -> str | None:
    for place in ("metadata.json", "../metadata.json", "../metadata/metadata.json"):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            metadata = json.loads((path.parent / place).read_bytes())
            return metadata.get("freq") or metadata.get("time_granularity")
    return None


def _join(kind: str, name: str, entries: list[_Entry], freq: str | None = None) -> Sequences:
    if not any(len(entry.steps[TARGET]) for entry in entries):
        raise InputError(f"{name} has no values.")
    ids = pd.Index([entry.id.strip() for entry in entries])
    if ids.has_duplicates:
        entry = entries[ids.duplicated().argmax()]
        raise InputError(f"{name}, {entry.place}series {entry.id!r}: this id is used twice.")
    observed = np.array([max(len(entry.steps[TARGET]), 1) for entry in entries])
    lengths = np.array([max(1, *map(len, entry.steps.values())) for entry in entries])
    series = np.repeat(np.arange(len(entries), dtype=np.int32), lengths)
    offsets = offsets_of(lengths)
    columns = {ID: pa.chunked_array([pa.DictionaryArray.from_arrays(series, list(ids))])}
    for key in dict.fromkeys(key for entry in entries for key in entry.steps):
        parts = zip((entry.steps.get(key, []) for entry in entries), lengths, strict=True)
        columns[key] = _column([_cells(values, length) for values, length in parts])
    facts = {
        key: _column([_cells([entry.facts.get(key) for entry in entries], len(entries))])
        for key in dict.fromkeys(key for entry in entries for key in entry.facts)
    }
    starts = None
    if START in facts:
        starts = Table(name, {START: facts.pop(START)}, lambda n: entries[n].place.rstrip(", "))
    columns |= {key: values.take(series) for key, values in facts.items()}
    places = [entry.place for entry in entries]

    def place(row: int) -> str:
        return f"{places[series[row]]}value {row - offsets[series[row]] + 1}"

    return Sequences(kind, Table(name, columns, place), observed, starts, freq)


def _cells(values: Any, length: int) -> pa.Array:
    """Return `length` numbers if these are all numbers, and otherwise text."""
    try:
        cells = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
        if not pa.types.is_string(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
    except (pa.ArrowException, OverflowError):
        cells = pa.array([None if value is None else str(value) for value in values], pa.string())
    return pa.concat_arrays([cells, pa.nulls(length - len(cells), cells.type)])


def _column(parts: list[pa.Array]) -> pa.ChunkedArray:
    mixed = len({part.type for part in parts}) > 1
    return pa.chunked_array([part.cast(pa.string()) if mixed else part for part in parts])
