"""Users' table files to frames, and back."""

from jaxtrain._tables._date_forms import MONTHS
from jaxtrain._tables._dates import Times, read_times
from jaxtrain._tables._delimited import read_start
from jaxtrain._tables._kinds import cell_kind, column_kind
from jaxtrain._tables._numbers import evident_decimal, is_number, read_numbers
from jaxtrain._tables._table import BOOLEANS, MISSING, UNNAMED, Notation, Table, as_text, fold
from jaxtrain._tables._tables import TABLE_SUFFIXES, frame_table, read_table, suffix_of
from jaxtrain._tables._writing import as_csv, format_of, write_table
