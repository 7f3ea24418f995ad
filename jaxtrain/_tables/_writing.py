"""Writing results as CSV, Parquet, Arrow or a spreadsheet."""

import gzip
import importlib.util
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError, PathLike, local_path, missing_extra, write_whole
from jaxtrain._tables._formulas import escaped
from jaxtrain._tables._parquet import ARROW, PARQUET
from jaxtrain._text import File

_CELLS_AT_ONCE = 1 << 20
_SHEET_ROWS, _SHEET_COLUMNS = 1_048_576, 16_384
_SHEET_DIGITS = 15
_NOT_WRITTEN = (".xls", ".xlsm", ".xlsb", ".ods", ".json", ".jsonl", ".bz2", ".xz", ".zst")


def format_of(file: PathLike) -> str:
    """Return the suffix that decides the format, or raise. One that is unknown gets CSV."""
    target = File.at(local_path(file))
    suffix = target.suffix
    if target.is_archive or suffix in _NOT_WRITTEN or str(file).lower().endswith(_NOT_WRITTEN):
        raise InputError(f"{file}: a table is written as .csv, .tsv, .parquet or .xlsx. Use one.")
    if suffix == ".xlsx" and importlib.util.find_spec("openpyxl") is None:
        raise missing_extra(f"Writing {file}", "excel")
    return suffix


def write_table(frame: pd.DataFrame, file: PathLike) -> None:
    path, suffix = local_path(file), format_of(file)
    parts: Iterable[bytes]
    if suffix == ".xlsx":
        parts = [_as_workbook(frame, str(file))]
    elif suffix in PARQUET:
        parts = [frame.to_parquet(index=False)]
    elif suffix in ARROW:
        frame.reset_index(drop=True).to_feather(content := io.BytesIO())
        parts = [content.getvalue()]
    else:
        parts = map(str.encode, as_csv(frame, "\t" if suffix == ".tsv" else ","))
    write_whole(path, map(gzip.compress, parts) if path.suffix.lower() == ".gz" else parts)


def as_csv(frame: pd.DataFrame, delimiter: str = ",") -> Iterator[str]:
    """Yield CSV in pieces, with ISO 8601 times, which are plain dates where all are at midnight."""
    times = frame.select_dtypes(["datetime", "datetimetz"])
    dates_only = all(x.dt.tz is None and x.eq(x.dt.normalize()).all() for _, x in times.items())
    yield delimiter.join(_cell(str(name), delimiter) for name in frame) + "\n"
    rows = _CELLS_AT_ONCE // max(frame.shape[1], 1) + 1
    for start in range(0, len(frame), rows):
        part = frame.iloc[start : start + rows]
        columns = [_cells(column, delimiter, dates_only=dates_only) for _, column in part.items()]
        lines = pc.binary_join_element_wise(*columns, delimiter, null_handling="replace")
        yield "\n".join(lines.to_pylist()) + "\n"


def _cells(column: pd.Series, delimiter: str, *, dates_only: bool) -> pa.Array:
    """Return what pandas's `to_csv` would write, which takes five times as long over numbers."""
    if column.dtype == np.float64:
        values = column.to_numpy()
        texts = pa.array(values, from_pandas=True).cast(pa.string())
        if (is_whole := values == np.rint(values)).any():
            texts = pc.if_else(is_whole, pc.binary_join_element_wise(texts, ".0", ""), texts)
        unusual = (np.abs(values) >= 1e9) | ((np.abs(values) < 1e-4) & (values != 0))
        spelt = pa.array(map(repr, values[unusual].tolist()), pa.string())
        return pc.replace_with_mask(texts, pa.array(unusual), spelt)
    if column.dtype.kind == "M":
        return pa.array(_iso(column, dates_only=dates_only))
    if column.dtype == object:  # It may hold lists, or 1 beside True.
        column = column.map(str, na_action="ignore")
    places, distinct = column.factorize()
    texts = pa.array([_cell(str(value), delimiter) for value in distinct.to_numpy()], pa.string())
    return texts.take(pa.array(places, mask=places < 0))


def _cell(text: str, delimiter: str) -> str:
    text = escaped(text)
    is_plain = delimiter not in text and not re.search(r'["\r\n]', text)
    return text if is_plain else '"' + text.replace('"', '""') + '"'


def _iso(times: pd.Series, *, dates_only: bool = False) -> np.ndarray:
    places, distinct = times.factorize()
    texts = [(time.date() if dates_only else time).isoformat() for time in distinct]
    return np.array([*texts, ""])[places]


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
        if isinstance(value, int) and abs(value) >= 10**_SHEET_DIGITS:
            value = str(value)  # Or a long id would be rounded.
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
