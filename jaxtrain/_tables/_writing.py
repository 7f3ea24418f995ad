"""Writing results as CSV, Parquet or a spreadsheet."""

import gzip
import importlib.util
import io
from typing import Any

import numpy as np
import pandas as pd

from jaxtrain._base import InputError, PathLike, local_path, missing_extra, write_whole
from jaxtrain._tables._tables import suffix_of

_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
_NOT_WRITTEN = (".xls", ".xlsm", ".xlsb", ".ods", ".json", ".jsonl", ".zip", ".bz2", ".xz", ".zst")


def format_of(file: PathLike) -> str:
    """Return the suffix that decides the format, or raise. One that is unknown gets CSV."""
    suffix = suffix_of(local_path(file))
    if suffix in _NOT_WRITTEN:
        raise InputError(f"{file}: a table is written as .csv, .tsv, .parquet or .xlsx. Use one.")
    if suffix == ".xlsx" and importlib.util.find_spec("openpyxl") is None:
        raise missing_extra(f"Writing {file}", "excel")
    return suffix


def write_table(frame: pd.DataFrame, file: PathLike) -> None:
    path, suffix = local_path(file), format_of(file)
    if suffix == ".xlsx":
        content = _as_workbook(frame, str(file))
    elif suffix in (".parquet", ".pq"):
        content = frame.to_parquet(index=False)
    else:
        content = as_csv(frame, "\t" if suffix == ".tsv" else ",").encode()
    write_whole(path, gzip.compress(content) if path.suffix.lower() == ".gz" else content)


def as_csv(frame: pd.DataFrame, delimiter: str = ",") -> str:
    """Return CSV with ISO 8601 times, which are plain dates where all are at midnight."""
    times = frame.select_dtypes(["datetime", "datetimetz"])
    dates_only = all(x.dt.tz is None and x.eq(x.dt.normalize()).all() for _, x in times.items())
    texts = {name: _iso(column, dates_only=dates_only) for name, column in times.items()}
    return frame.assign(**texts).to_csv(sep=delimiter, index=False, lineterminator="\n")


def _iso(times: pd.Series, *, dates_only: bool = False) -> np.ndarray:
    places, distinct = times.factorize()
    return np.array([(time.date() if dates_only else time).isoformat() for time in distinct])[
        places
    ]


def _as_workbook(frame: pd.DataFrame, name: str) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(frame) >= _SHEET_ROWS or frame.shape[1] > _SHEET_COLUMNS:
        raise InputError(
            f"{name}: {len(frame):,} rows of {frame.shape[1]:,} columns don't fit in a sheet. "
            "Write .csv or .parquet."
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        text.data_type = "s"  # Or a series called `=1+1` would be a formula.
        return text

    # A spreadsheet has no time zones.
    zoned = {name: _iso(times) for name, times in frame.select_dtypes("datetimetz").items()}
    for row in (frame.columns, *frame.assign(**zoned).itertuples(index=False, name=None)):
        sheet.append([cell(value) for value in row])
    book.save(content := io.BytesIO())
    return content.getvalue()
