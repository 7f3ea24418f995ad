import csv
import datetime
import gzip
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrain import JaxtrainError
from jaxtrain._tables import _delimited
from jaxtrain._tables._dates import read_times
from jaxtrain._tables._frames import frame_table
from jaxtrain._tables._kinds import column_kind
from jaxtrain._tables._numbers import read_numbers
from jaxtrain._tables._table import Notation
from jaxtrain._tables._tables import read_table

CLEAN = "shop,day,sales\nCafé,2024-03-13,1234.5\nCafé,2024-03-14,\n007,2024-03-15,-2.25\n"
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **notation):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, Notation(**notation))

    return read


def dates(table, column="day"):
    times = read_times(table, table.find(column))
    return [times.show(row) for row in range(len(table))]


def lines(header, cells):
    return header + "\n" + "".join(f"{cell};1\n" for cell in cells)


def assert_clean(table):
    codes, labels = table.labels(table.find("shop"))
    assert [labels[code] for code in codes] == ["Café", "Café", "007"]
    assert dates(table) == ["2024-03-13", "2024-03-14", "2024-03-15"]
    np.testing.assert_array_equal(read_numbers(table, table.find("sales")), [1234.5, np.nan, -2.25])
    assert len(table.columns) == 3


SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2.25", "(2.25)"),
    "title": "Sales, by shop\nExported:;today\n\n" + SEMICOLONS,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n007", "\n\n,,\n007") + "\n\n",
    "footnote": CLEAN + "\nSource: the sales office\n",
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "short row": CLEAN.replace("14,\n", "14\n"),
    "loud header": CLEAN.replace("shop,day,sales", " SHOP , Day,Sales "),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    **{gap: CLEAN.replace("14,", f"14,{gap}") for gap in ("NA", "n/a", "null", "-")},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, how):
    assert_clean(read(SAVED[how], "my tablé.CSV"))


def test_frames_and_parquet_read_like_text(tmp_path):
    frame = pd.DataFrame(
        {"shop": ["Café", "Café", "007"], "sales": [1234.5, None, -2.25]},
        index=pd.period_range("2024-03-13", periods=3, name="day"),
    )
    frame.to_parquet(tmp_path / "table.PARQUET")
    assert_clean(frame_table(frame, "the frame"))
    assert_clean(read_table(tmp_path / "table.PARQUET"))


@pytest.mark.parametrize(
    "how", ["clean", "byte-order mark", "gzip", "CRLF", "Windows-1252", "title"]
)
def test_a_streamed_file_reads_like_a_small_one(read, monkeypatch, how):
    monkeypatch.setattr(_delimited, "_BLOCK", 72)
    assert_clean(read(SAVED[how]))


def save_workbook(path, *sheets):
    book = openpyxl.Workbook()
    book.active.append(["A cover sheet"])
    for name in sheets:
        sheet = book.create_sheet(name)
        days = [datetime.datetime(2024, 3, day) for day in (13, 14, 15)]
        rows = zip(["Café", "Café", "007"], days, [1234.5, "n/a", -2.25], strict=True)
        for row in [["Sales"], [], ["shop", "day", "sales"], *rows]:
            sheet.append(row)
    book.save(path)
    return path


def test_the_only_sheet_with_numbers_is_read(tmp_path):
    table = read_table(save_workbook(tmp_path / "book.XLSX", "Data"))
    assert_clean(table)
    assert table.place(0) == "row 4"


def test_several_sheets_need_the_flag(tmp_path):
    path = save_workbook(tmp_path / "book.xlsx", "North", "South")
    with pytest.raises(JaxtrainError, match=r"North, South.*--sheet"):
        read_table(path)
    assert_clean(read_table(path, Notation(sheet="south")))


def test_a_missing_excel_extra_gives_the_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(
        JaxtrainError, match=r"excel extra. Run: pip install openpyxl python-calamine$"
    ):
        read("", "book.xlsx")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["01.03.2024", "02.03.2024"], ["2024-03-01", "2024-03-02"]),
        (["3/1/24", "3/13/24"], ["2024-03-01", "2024-03-13"]),
        (["1/3/24", "13/3/24"], ["2024-03-01", "2024-03-13"]),
        (["1 Mar 2024", "Sat, March 2nd, 2024"], ["2024-03-01", "2024-03-02"]),
        (["20240301", "20240302"], ["2024-03-01", "2024-03-02"]),
        (["2024-03", "2024-04"], ["2024-03-01", "2024-04-01"]),
        (["202403", "202404"], ["2024-03-01", "2024-04-01"]),
        (["2024Q1", "Q2 2024"], ["2024-01-01", "2024-04-01"]),
        (["2024-W01", "2024-W02"], ["2024-01-01", "2024-01-08"]),
        (["3/13/24 12:30 AM", "3/13/24 1:30 PM"], ["2024-03-13 00:30:00", "2024-03-13 13:30:00"]),
        (["45352", "45352.5"], ["2024-03-01", "2024-03-01 12:00:00"]),
        (["1999", "2000"], ["1999-01-01", "2000-01-01"]),
        (["7", "8.0"], ["7", "8"]),
        (["12/31/68", "1/1/69"], ["1968-12-31", "1969-01-01"]),
        (["Dec-49", "Jan-50"], ["1949-12-01", "1950-01-01"]),
        (["12/31/99", "1/1/00"], ["1999-12-31", "2000-01-01"]),
        (["202352", "202401"], ["2023-12-25", "2024-01-01"]),
        (["99/12/29", "99/12/30", "99/12/31"], ["1999-12-29", "1999-12-30", "1999-12-31"]),
        (["01.03.24", "02.03.24", "03.03.24"], ["2024-03-01", "2024-03-02", "2024-03-03"]),
    ],
)
def test_dates_are_read_in_the_forms_that_people_use(read, cells, expected):
    assert dates(read(lines("date;y", cells)), "date") == expected


def test_regular_spacing_settles_the_order_of_day_and_month(read):
    months = [f"01/{month:02}/{year}" for year in (2023, 2024) for month in range(1, 13)]
    assert dates(read(lines("day;y", months)))[:2] == ["2023-01-01", "2023-02-01"]


@pytest.mark.parametrize("pattern", [None, "%b-%y"])
@pytest.mark.parametrize("first", [1931, 1949, 1960])
def test_years_of_two_digits_stay_in_their_order(read, first, pattern):
    months = pd.date_range(str(first), "2020", freq="MS")
    table = read(lines("day;y", months.strftime("%b-%y")), date_format=pattern)
    assert dates(table) == list(months.astype(str))


def test_many_years_of_dotted_months_are_not_taken_for_year_first(read):
    months = pd.date_range("2001", "2026", freq="MS")
    assert dates(read(lines("day;y", months.strftime("%d.%m.%y")))) == list(months.astype(str))


def test_serial_numbers_under_another_name_are_dates_only_with_a_fraction(read, caplog):
    assert dates(read(lines("ds;y", ["45352", "45352.25"])), "ds")[1] == "2024-03-01 06:00:00"
    assert dates(read(lines("ds;y", ["26303", "26304"])), "ds") == ["26303", "26304"]
    assert not caplog.text
    with pytest.raises(JaxtrainError, match=r"line 2.*number for 2024-03-01.*--date-format steps"):
        dates(read(lines("ds;y", ["45352", "45353"])), "ds")


def test_fractions_of_seconds_are_not_taken_for_serial_dates(read):
    with pytest.raises(JaxtrainError, match="in column 'time' is not a date"):
        dates(read(lines("time;y", ["36000.25", "36000.5"])), "time")


def test_labels_that_differ_only_in_case_stay_apart_with_a_warning(read, caplog):
    table = read(lines("shop;y", ["North", "NA", "north", "na", "South"]))
    assert len(table.labels("shop")[1]) == 5
    assert "column 'shop' has 'North' and 'north', which are kept apart" in caplog.text


def test_six_digits_in_a_column_of_weeks_are_weeks(read):
    assert dates(read(lines("Week;y", ["202401", "202402"])), "Week")[1] == "2024-01-08"


@pytest.mark.parametrize("form", ["{:02}.2024", "2024.{:02}"])
def test_dotted_months_are_dates_and_show_no_decimal_mark(read, form):
    table = read("Datum;y\n" + "".join(f"{form.format(month)};1.234\n" for month in (8, 9, 10)))
    assert column_kind(table, "Datum") == "date" and dates(table, "Datum")[2] == "2024-10-01"
    with pytest.raises(JaxtrainError, match="--decimal"):
        read_numbers(table, "y")
    assert column_kind(read("rate\n10.2011\n10.1998\n10.2003\n"), "rate") == "number"


@pytest.mark.parametrize(
    "content", ["1,5\n2,25\n", "1,500\n2,500\n", "net sales\n1 234\n2 500\n", "Sales, EUR\n1,5\n"]
)
def test_a_line_that_could_be_one_number_or_two_is_refused(read, content):
    with pytest.raises(JaxtrainError, match=r"one number or several.*--decimal"):
        read(content)
    assert len(read(content, decimal=".").columns) == 2
    assert len(read("y\n" + content.partition("\n")[2]).columns) == 1


def test_an_unsettled_order_names_the_flag(read):
    content = lines("day;y", ["01/02/2024", "01/03/2024"])
    with pytest.raises(JaxtrainError, match=r"line 2: '01/02/2024'.*--date-format"):
        dates(read(content))
    assert dates(read(content, date_format="day-first"))[1] == "2024-03-01"
    assert dates(read(content, date_format="%m/%d/%Y"))[1] == "2024-01-03"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["13/01/2024", "14/01/2024", "01/15/2024"], "line 4: '01/15/2024'.*order of the others"),
        (["2024-02-28", "2024-02-30"], "line 3: '2024-02-30'.*not a date"),
        (["2024-02-28", "2024-02-29", "Total"], "line 4: 'Total'.*not a date"),
        (["2024-02-28", ""], "line 3: column 'day' is empty"),
        (["2024-02-28 10:00Z", "2024-02-28 11:00"], "line 3.*no UTC offset"),
        (["24-03-01", "24-03-02"], "more than one way"),
        (["24/03/01", "24/03/02", "24/03/03"], "more than one way"),
        (["24.03.01", "24.03.02", "24.03.03"], "more than one way"),
        (["Mar 01", "Mar 02"], "line 2: 'Mar 01'.*a day or a year.*--date-format"),
    ],
)
def test_a_bad_date_is_named_with_its_line(read, cells, message):
    with pytest.raises(JaxtrainError, match=message):
        dates(read(lines("day;y", cells)))


@pytest.mark.parametrize("content", ["a;b\n1.234;1\n987;1\n", 'a,b\n"1,234",1\n987,1\n'])
def test_an_unsettled_decimal_mark_names_the_flag(read, content):
    with pytest.raises(JaxtrainError, match=r"line 2: '1.234'.*--decimal"):
        read_numbers(read(content), "a")
    assert {read_numbers(read(content, decimal=mark), "a")[0] for mark in ".,"} == {1.234, 1234}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\n1.234;0,5\n", 1234),
        ("a;b\n1.234;0.5\n", 1.234),
        ("a,b\n1.234,1\n", 1.234),
        ('a,b\n1.234,"0,5"\n', 1234),
        ("a\n1,5\n2,25\n", 1.5),
        ("a b\n  1.5   2\n3 4\n", 1.5),
        ("a,b\n1000000000.125,1\n", 1000000000.125),
        ("a,b\nTRUE,1\nfalse,1\n", 1),
    ],
)
def test_the_rest_of_the_file_settles_a_number(read, content, expected):
    assert read_numbers(read(content), "a")[0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\na,b\n1,1\n\n2,x\n", r"line 6: 'x' in column 'b' is not a finite number"),
        ("a,b\n1,1\n2,-inf\n", "line 3: '-inf'"),
        ("a;b\n1;1,5\n1;2,5\n1;3.5\n", "line 4: '3.5'.*with ',' as its decimal mark"),
        ("a,b\n1,1\n2,1,234\n", "line 3: this row has 3 cells"),
        ('a,b\n1,1\n2,"1\n3,1\n', "line 3.*quotes"),
        ("b,b\n1,1\n", "2 columns called 'b'"),
        ("a,b\n", "no rows of data"),
        ("", "no rows of data"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, content, message):
    with pytest.raises(JaxtrainError, match=message):
        read_numbers(read(content), "b")


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("1,2.5\n3,4.5\n", ["0", "1"]),
        ("Sales, by shop\ndate,y\n2024-03-01,1\n", ["date", "y"]),
        ("Sales, March 2024\nTag,Umsatz\n2024-03-01,1\n", ["Tag", "Umsatz"]),
        ("Sales, by shop\n\nTag,Umsatz\n2024-03-01,1\n", ["Tag", "Umsatz"]),
        ("Sales, net, by day\nTag,Umsatz\n2024-03-01,1\n", ["Tag", "Umsatz"]),
        ("Report:;Sales\nOn:;2024-04-01\nTag;Umsatz\n2024-03-01;1\n", ["Tag", "Umsatz"]),
        ("date,north\nday,kg\n2024-03-01,1\n", ["date", "north"]),
        ("shop,sales,note\na,oops\na,1\n", ["shop", "sales", "note"]),
        ("oops,2.5\n3,4\n", ["0", "1"]),
        ("a,1,2,3\nb,4,5,6\n", ["0", "1", "2", "3"]),
        ("date,101,205\n2024-03-01,1,2\n", ["date", "101", "205"]),
        ("land,1990,1991\nPeru,1,2\n", ["land", "1990", "1991"]),
        (",y\n2024-03-01,1\n", ["Unnamed: 0", "y"]),
        ("My sales\ny\n1\n2\n", ["y"]),
    ],
)
def test_a_header_is_told_from_data(read, content, columns):
    assert list(read(content).columns) == columns


@settings(max_examples=25)
@given(
    cents=st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=5),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
    delimiter=st.sampled_from(",;\t|"),
)
def test_any_amount_survives_any_notation(tmp_path_factory, cents, marks, delimiter):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    path = tmp_path_factory.getbasetemp() / "amounts.csv"
    pd.DataFrame({"name": "x", "amount": cells}).to_csv(path, sep=delimiter, index=False)
    assert list(read_numbers(read_table(path), "amount")) == [cent / 100 for cent in cents]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*'01a,;."- \t\n\n', "2024-03-01", "10:00", "NA"]), max_size=20))
def test_any_text_is_read_or_refused_with_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_text("".join(pieces))
    for reader in (read_numbers, read_times):
        try:
            table = read_table(path)
            reader(table, next(iter(table.columns)))
        except JaxtrainError as error:
            assert "noise.csv" in str(error)


DATE_FORMS = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d/%m/%Y", "%d %b %Y", "%Y%m%d"]


@given(
    start=st.dates(datetime.date(1950, 1, 1), datetime.date(2049, 1, 1)),
    values=st.lists(st.none() | st.integers(-(10**7), 10**7), min_size=1, max_size=40),
    form=st.sampled_from(DATE_FORMS),
    marks=st.sampled_from([",.", ".,", " ,"]),
    gap=st.sampled_from(["", "NA", "n/a", "null", "-"]),
    header=st.sampled_from([("day", "sales"), (" DAY ", " Sales")]),
    title=st.sampled_from(["", "Café report\n", "Café report\n\n", "Café, net; 2024\n"]),
    delimiter=st.sampled_from(",;\t|"),
    trailing=st.integers(0, 2),
    end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_mix_of_habits_is_read_rightly_or_names_the_flag(
    tmp_path_factory,
    start,
    values,
    form,
    marks,
    gap,
    header,
    title,
    delimiter,
    trailing,
    end,
    encoding,
):
    days = [start + datetime.timedelta(days) for days in range(len(values))]
    notation = str.maketrans(",.", marks)
    cells = [gap if x is None else f"{x / 100:,.2f}".translate(notation) for x in values]
    rows = [header, *zip((day.strftime(form) for day in days), cells, strict=True)]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=end)
    writer.writerows([*row, *[""] * trailing] for row in rows)
    path = tmp_path_factory.getbasetemp() / "mes ventes é.CSV"
    path.write_bytes((title + text.getvalue()).encode(encoding))

    try:
        table = read_table(path)
    except JaxtrainError as error:
        assert encoding == "cp1252" and "--encoding cp1252" in str(error)
        table = read_table(path, Notation(encoding=encoding))
    np.testing.assert_equal(read_numbers(table, table.find("sales")), np.array(values, float) / 100)
    try:
        assert dates(table) == list(map(str, days))
    except JaxtrainError as error:
        assert "/" in form and all(day.day <= 12 for day in days) and "--date-format" in str(error)
