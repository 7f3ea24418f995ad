import csv
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain import JaxtrainError
from jaxtrain._tables import _writing, as_csv, read_table, write_table


@given(st.lists(st.floats() | st.floats(-1e10, 1e10) | st.integers(-(10**17), 10**17), min_size=1))
def test_numbers_are_written_as_pandas_writes_them(values):
    frame = pd.DataFrame({"n": range(len(values)), "x": np.array(values, float)})
    assert "".join(as_csv(frame)) == frame.to_csv(index=False, lineterminator="\n")


def test_other_cells_are_written_as_pandas_writes_them(monkeypatch):
    monkeypatch.setattr(_writing, "_CELLS_AT_ONCE", 1)
    cells = {"a,b": ['say "x"', None, "two\nlines"], "any": [True, 1, [1, 2]], "flag": True}
    frame = pd.DataFrame(cells | {"single": np.float32([0.5, np.nan, 0.1]), "n": [-1, 0, 1]})
    assert "".join(as_csv(frame)) == frame.to_csv(index=False, lineterminator="\n")


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *((x, f"'{x}") for x in ("=1+1", "@SUM(1)", "+cmd|x", "-2+3", "-north", "'=1", "'-5")),
        *((x, x) for x in ("-5", "+1.5", "-1e3", "007", "a=b", "'t Zand", "-")),
    ],
)
def test_text_is_no_formula_in_csv_and_is_read_back_as_it_was(tmp_path, text, written):
    write_table(pd.DataFrame({"id": [text, "b"], "y": [-1.0, 2]}), file := tmp_path / "a.csv")
    assert list(csv.reader(file.read_text().splitlines()))[1] == [written, "-1.0"]
    assert read_table(file).labels("id")[1] == [text, "b"]


def test_a_name_of_a_column_is_no_formula_either(tmp_path):
    write_table(pd.DataFrame({"id": ["a"], "=x": [1.5]}), file := tmp_path / "a.csv")
    assert file.read_text().startswith("id,'=x\n")
    assert list(read_table(file).columns) == ["id", "=x"]


@pytest.mark.parametrize("name", ["a.feather", "a.arrow"])
def test_a_file_that_is_named_as_arrow_is_written_as_arrow(tmp_path, name):
    write_table(pd.DataFrame({"id": ["007"], "y": [1.5]}, index=[3]), tmp_path / name)
    assert pd.read_feather(tmp_path / name).to_dict("list") == {"id": ["007"], "y": [1.5]}
    assert read_table(tmp_path / name).labels("id")[1] == ["007"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.tgz"])
def test_csv_is_not_written_under_the_name_of_an_archive(tmp_path, name):
    with pytest.raises(JaxtrainError, match="a table is written as"):
        write_table(pd.DataFrame({"y": [1.5]}), tmp_path / name)


def test_a_link_or_a_device_is_written_to_and_not_replaced(tmp_path):
    frame, link = pd.DataFrame({"y": [1.5]}), tmp_path / "link.csv"
    link.symlink_to(tmp_path / "real.csv")
    write_table(frame, link)
    assert link.is_symlink() and (tmp_path / "real.csv").read_text() == "y\n1.5\n"
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_table(frame, pipe)
    assert os.read(reader, 100) == b"y\n1.5\n" and pipe.is_fifo()
    os.close(reader)
