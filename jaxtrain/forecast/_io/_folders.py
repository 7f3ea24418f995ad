"""Which files of a folder, or of an archive, hold its series."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from jaxtrain._base import LOG, InputError, some
from jaxtrain._tables import PARQUET, TABLE_SUFFIXES, Table, fold, stack
from jaxtrain._text import File
from jaxtrain.forecast._io._gluonts import JSON
from jaxtrain.forecast._io._layout import ID_NAMES

ID_COLUMN = "unique_id"
# What systems and programs leave behind, such as Excel's ~$a.xlsx and Spark's _SUCCESS.
_LITTER = re.compile(
    r"\._|\.~|~\$|__MACOSX$|_(SUCCESS|(common_)?metadata)$|Thumbs\.db$|desktop\.ini$"
)
# Files with these names usually describe the data. The World Bank's downloads have the last two.
_ABOUT = re.compile(
    r"(?i)(readme|licen[cs]e|metadata)(\.\w+)?$|(readme|licen[cs]e)[._ -].*\.txt$"
    r"|(dataset_info|state)\.json$|metadata_(country|indicator)_api_"
)
_PART = re.compile(r"part[-.](\d+)\b.*\.parquet")  # As Spark, Dask and Arrow name them.


def are_one_table(parts: list[Path]) -> bool:
    """Whether files are the pieces of a Parquet data set, whose names say nothing of its series."""
    if any(part.parent.name for part in parts):
        return True
    numbers = [int(match[1]) for part in parts if (match := _PART.fullmatch(part.name))]
    return len(numbers) == len(parts) and 0 in numbers


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a folder holds, as paths relative to it.

    Attributes:
        data: The files that have its series.
        doubtful: Tables with names such as README. They are data if they are like the others.
        others: All else, but for litter.
    """

    folder: File
    data: list[Path]
    doubtful: list[Path]
    others: list[Path]


def contents_of(given: File) -> Contents:
    """Sort the files of `given`, or of the folder inside it that has the data."""
    folder, seen = given, set[Path]()
    entries = _entries(folder, seen)
    while inner := _inner_folder(entries):
        folder = folder / inner.name
        entries = _entries(folder, seen)
    files = [x for x in entries if x.is_file() and not _is_hidden(x)]
    about = [x for x in files if _ABOUT.match(x.name)]
    files = [x for x in files if not _ABOUT.match(x.name)]
    data, doubtful = _with_suffix(files, TABLE_SUFFIXES), _with_suffix(about, TABLE_SUFFIXES)
    partitions = [x.name for x in entries if "=" in x.name and x.is_dir()]
    if data and partitions:
        raise InputError(
            f"{folder.name} has both the table {data[0].name} and partitions such as "
            f"{partitions[0]}. Give the file to read, or move it out of the folder."
        )
    if not data:
        entries = _partitioned(folder, entries, seen)
        inside = [x for x in entries if x.parent != folder.path and not _is_hidden(x)]
        data = (
            _with_suffix(inside, PARQUET)
            or _with_suffix(files, (*JSON, ".tsf"))
            or [x for x in files if entries == [x] and not x.suffix]  # As pandas writes `a.zip`.
            or [x for x in doubtful if File.at(x).suffix != ".txt"]
        )
        doubtful = []
    others = sorted({*entries} - {*data, *doubtful})
    data, doubtful, others = (
        [path.relative_to(folder.path) for path in paths] for paths in (data, doubtful, others)
    )
    if not data:
        has = f", only {some(others)}" if others else ""
        raise InputError(
            f"{folder.name} has no CSV, Parquet, Excel or JSON files{has}. Give the file to read."
        )
    return Contents(folder, data, doubtful, others)


def warn_of_left_out(folder: File, parts: list[Path]) -> None:
    if parts := [part for part in parts if part.name != "metadata.json"]:
        listing = some((_describe(folder, part) for part in sorted(parts)), 10)
        LOG.warning(f"{folder.name}: left out {listing}. Only its own tables are read.")


def series_a_file(folder: File, files: list[File], tables: list[Table]) -> Table:
    """Stack the tables. Each file's name is the id of its rows, unless they have ids already."""
    stacked = stack(folder.name, tables)
    ids = [column for column in tables[0].columns if fold(column) in ID_NAMES]
    if stacked.find(ID_COLUMN) or any(_is_own_id(stacked, column) for column in ids):
        return stacked
    rows = np.repeat(np.arange(len(files), dtype=np.int32), [len(table) for table in tables])
    names = pa.chunked_array([pa.DictionaryArray.from_arrays(rows, [x.stem for x in files])])
    columns = stacked.columns | {ID_COLUMN: names}
    return dataclasses.replace(stacked, columns=columns, keys=(ID_COLUMN,), pieces=(ID_COLUMN,))


def _is_own_id(stacked: Table, column: str) -> bool:
    """Whether a file has several series, or a series has several files."""
    first = stacked.parts[0]
    if first.count(column) == 1:
        return 1 < stacked.count(column) < len(stacked.parts)
    return first.count(column) < len(first)


def _entries(folder: File, seen: set[Path]) -> list[Path]:
    """List a folder, and add it to `seen`. Raises if it is there already."""
    real = folder.path.resolve()
    if real in seen:
        raise InputError(f"{folder.name} is a link to a folder that is read already. Remove it.")
    seen.add(real)
    try:
        paths = sorted(path for path in folder.path.iterdir() if not _LITTER.match(path.name))
    except OSError as error:
        raise InputError(f"{folder.name}: could not read ({error.strerror}).") from error
    return [x for x in paths if not _is_hidden(x) or File.at(x).suffix in TABLE_SUFFIXES]


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def _inner_folder(entries: list[Path]) -> Path | None:
    """Return the only entry if it is a plain folder, or else GluonTS's `train`."""
    if len(entries) == 1 and entries[0].is_dir() and "=" not in entries[0].name:
        return entries[0]
    tables = _with_suffix([x for x in entries if not _ABOUT.match(x.name)], TABLE_SUFFIXES)
    if tables or not any(x.name.startswith("metadata") for x in entries):
        return None
    return next((x for x in entries if x.name == "train" and x.is_dir()), None)


def _with_suffix(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if File.at(path).suffix in suffixes and path.is_file()]


def _partitioned(folder: File, entries: list[Path], seen: set[Path]) -> list[Path]:
    """Replace each folder that is called `column=value` with what it holds."""
    found, waiting = [], entries[::-1]
    while waiting:
        path = waiting.pop()
        if "=" in path.name and path.is_dir():
            waiting += _entries(folder / path.relative_to(folder.path), seen)[::-1]
        else:
            found.append(path)
    return found


def _describe(folder: File, part: Path) -> str:
    if not (folder.path / part).is_dir():
        return str(part)
    inside = sorted(str(part / path.name) for path in (folder.path / part).glob("*"))
    return f"the folder {part} ({some(inside, 2) or 'empty'})"
