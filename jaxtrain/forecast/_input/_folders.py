"""Which files of a folder, or of an archive, hold its series."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxtrain._base import LOG, InputError, some
from jaxtrain._tables import PARQUET, TABLE_SUFFIXES, Table, fold, stack
from jaxtrain._text import File
from jaxtrain.forecast._input._gluonts import JSON
from jaxtrain.forecast._input._layout import ID_NAMES

ID_COLUMN = "unique_id"
# What systems and programs leave behind, such as .DS_Store, Excel's ~$a.xlsx and Spark's _SUCCESS.
_LITTER = re.compile(r"\.|~\$|__MACOSX$|_(SUCCESS|(common_)?metadata)$|Thumbs\.db$|desktop\.ini$")
# These describe the data. The World Bank's downloads have two of the last kind.
_ABOUT = re.compile(
    r"(?i)readme|licen[cs]e([._-].*)?\.txt$|(dataset_info|state)\.json$"
    r"|metadata(\.|_(country|indicator)_api_)"
)
_PART = re.compile(r"part[-.](\d+)\b.*\.parquet")  # As Spark, Dask and Arrow name them.


def are_one_table(parts: list[Path]) -> bool:
    """Whether files are the pieces of a Parquet data set, whose names say nothing of its series."""
    if any(part.parent.name for part in parts):
        return True
    numbers = [int(match[1]) for part in parts if (match := _PART.fullmatch(part.name))]
    return len(numbers) == len(parts) and 0 in numbers


def data_in(folder: File, *, warn: bool = True) -> tuple[File, list[Path]]:
    """Return the folder that has the data, and its files, relative to it. Warns of the others."""
    entries = _entries(folder.path)
    files = [x for x in entries if x.is_file() and not _ABOUT.match(x.name)]
    tables = _with_suffix(files, TABLE_SUFFIXES)
    has_metadata = any(x.name.startswith("metadata") for x in entries)
    if has_metadata and not tables and (folder.path / "train").is_dir():
        return data_in(folder / "train", warn=warn)  # GluonTS's layout.
    if len(entries) == 1 and entries[0].is_dir() and "=" not in entries[0].name:
        return data_in(folder / entries[0].name, warn=warn)
    chosen = (
        tables
        or _with_suffix(entries := _partitioned(entries), PARQUET)
        or _with_suffix(files, (*JSON, ".tsf"))
        or [x for x in files if entries == [x] and not x.suffix]  # As pandas writes `sales.zip`.
    )
    left_out = sorted(x.relative_to(folder.path) for x in {*entries} - {*chosen})
    if not chosen:
        has = f", only {some(left_out)}" if left_out else ""
        raise InputError(
            f"{folder.name} has no CSV, Parquet, Excel or JSON files{has}. Give the file to read."
        )
    if warn and (left_out := [x for x in left_out if x.name != "metadata.json"]):
        listing = some((_describe(folder, part) for part in left_out), 10)
        LOG.warning(f"{folder.name}: left out {listing}. Only its own tables are read.")
    return folder, [path.relative_to(folder.path) for path in chosen]


def series_a_file(folder: File, files: list[File], tables: list[Table]) -> Table:
    """Stack the tables. Each file's name is the id of its rows, unless they have ids already."""
    stacked = stack(folder.name, tables)
    ids = [column for column in tables[0].columns if fold(column) in ID_NAMES]
    if stacked.find(ID_COLUMN) or any(1 < tables[0].count(x) < len(tables[0]) for x in ids):
        return stacked
    rows = np.repeat(np.arange(len(files), dtype=np.int32), [len(table) for table in tables])
    names = pa.chunked_array([pa.DictionaryArray.from_arrays(rows, [x.stem for x in files])])
    return dataclasses.replace(stacked, columns=stacked.columns | {ID_COLUMN: names})


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _LITTER.match(path.name))
    except OSError as error:
        raise InputError(f"{folder}: could not read ({error.strerror}).") from error


def _with_suffix(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if File.at(path).suffix in suffixes and path.is_file()]


def _partitioned(entries: list[Path]) -> list[Path]:
    """Replace each folder that is called `column=value` with what it holds."""
    found = []
    for path in entries:
        found += _partitioned(_entries(path)) if "=" in path.name and path.is_dir() else [path]
    return found


def _describe(folder: File, part: Path) -> str:
    if not (folder.path / part).is_dir():
        return str(part)
    inside = sorted(str(part / path.name) for path in (folder.path / part).glob("*"))
    return f"the folder {part} ({some(inside, 2) or 'empty'})"
