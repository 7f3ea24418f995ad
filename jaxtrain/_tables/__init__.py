"""Users' table files to frames, and back."""

from jaxtrain._tables._date_forms import MONTHS
from jaxtrain._tables._dates import Times, read_times
from jaxtrain._tables._formulas import unescaped
from jaxtrain._tables._frames import frame_table, is_frame
from jaxtrain._tables._kinds import cell_kind, column_kind
from jaxtrain._tables._numbered_times import NUMBERED, are_numbered_dates
from jaxtrain._tables._numbers import evident_decimal, is_number, read_numbers
from jaxtrain._tables._parquet import ARROW, PARQUET, read_partitioned
from jaxtrain._tables._pieces import ColumnarFile
from jaxtrain._tables._table import (
    BOOLEANS,
    MISSING,
    UNNAMED,
    Notation,
    Table,
    as_text,
    fold,
    is_text,
    names_an_id,
)
from jaxtrain._tables._tables import TABLE_SUFFIXES, read_table, stack
from jaxtrain._tables._writing import as_csv, format_of, write_table
