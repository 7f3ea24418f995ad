"""Tables that could be read in a wrong way. Each is read rightly, or refused with its mend."""

import calendar
import gzip
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxtrain import JaxtrainError
from jaxtrain._text import _unpacking
from jaxtrain.forecast import DataOptions, read_panel
from jaxtrain.forecast._io._frames import long_frame

DAYS = pd.date_range("2024-01-01", periods=60)
SALES = pd.DataFrame({"date": DAYS, "sold": np.arange(60.0)})


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, remembered=None, **options):
    """Return each series, by its id, with its times."""
    frame = long_frame(read_panel(source, DataOptions(**options), remembered=remembered))
    return {name: rows.set_index("ds")["y"] for name, rows in frame.groupby("unique_id")}


def assert_sales(series):
    assert list(series.index) == list(DAYS) and list(series) == list(range(60))


def save(name, frame):
    Path(name).parent.mkdir(exist_ok=True)
    frame.to_csv(name, index=False)
    return name


# Times.


@pytest.mark.parametrize(("freq", "year"), [("h", 2025), ("D", 2042), ("D", 2014), ("MS", 2042)])
def test_a_mistyped_year_is_refused_unless_the_gap_is_kept(freq, year):
    times = list(pd.date_range("2024-01-01", periods=30, freq=freq))
    times[7] = times[7].replace(year=year)
    file = save("a.csv", pd.DataFrame({"ds": times, "y": 1}))
    with pytest.raises(JaxtrainError, match=f"a.csv.*line 9: {year}.*--gaps keep"):
        read(file)
    schema = read_panel(file, DataOptions(gaps="keep")).schema
    assert read(file, schema)["y"].count() == 30


@pytest.mark.parametrize(
    "times",
    [
        DAYS.append(pd.date_range("2024-06-01", periods=20)),
        DAYS.append(pd.date_range("2024-03-20", periods=1)),
        DAYS.append([DAYS.shift(366), DAYS[:2].shift(731)]),
        pd.date_range("2024-01-01", periods=99, freq="min").append(DAYS[3:4]),
    ],
    ids=["reopened", "back from a holiday", "seasonal", "outage"],
)
def test_an_ordinary_gap_needs_no_flag(times):
    assert read(pd.DataFrame({"ds": times, "y": 1}))["y"].count() == len(times)


def test_a_series_that_rarely_sells_has_no_stray_times():
    rare = pd.DataFrame({"date": DAYS[[0, 1, 2, 59]], "sold": 1.0, "id": "rare"})
    assert read(pd.concat([SALES.assign(id="often"), rare]))["rare"].count() == 4


def test_a_time_of_day_that_tells_no_rows_apart_is_not_part_of_the_date():
    sunset = [f"17:{minute:02}" for minute in range(60)]
    file = save("a.csv", SALES.assign(sunset=sunset)[["date", "sunset", "sold"]])
    assert_sales(read(file)["sold"])


def test_a_run_of_hours_reads_a_lone_hour_of_each_day():
    hours = pd.DataFrame({"date": DAYS[0], "time": ["21:00", "22:00"], "load": 1})
    later = pd.DataFrame({"date": DAYS[:2], "time": ["23:00", "00:00"], "load": 1})
    found = read(save("b.csv", later), read_panel(save("a.csv", hours)).schema)["load"]
    assert list(found.index.hour) == [23, 0]


def test_duplicates_do_not_merge_hours_into_days_unasked():
    hours = pd.DataFrame({"date": DAYS[:2].repeat(24), "hour": [*range(24)] * 2, "y": 1})
    with pytest.raises(JaxtrainError, match=r"--time date for days, or --time date\+hour"):
        read(hours, duplicates="sum", target="y")
    assert list(read(hours, duplicates="sum", target="y", time="date")["y"]) == [24, 24]


def test_rows_in_new_opening_hours_are_left_out_only_on_request():
    schema = read_panel(SALES[DAYS.day_of_week < 6]).schema
    with pytest.raises(JaxtrainError, match=r"hours seem to have changed.*--freq 'D Mon-Sat'"):
        read(SALES, schema)
    assert len(read(SALES, schema, freq="D Mon-Sat")["sold"]) == 52


# Cycles.


def by_year(names):
    values = np.arange(3.0 * len(names)).reshape(3, -1)
    values[-1, -2:] = np.nan
    return pd.DataFrame(values, pd.Index([2021, 2022, 2023], name="Year"), names).reset_index()


@pytest.mark.parametrize(
    ("names", "freq"),
    [
        (calendar.month_abbr[1:], "MS"),
        (calendar.month_name[1:], "MS"),
        (["Q1", "Q2", "Q3", "Q4"], "QS"),
    ],
)
def test_a_row_a_year_with_its_months_or_quarters_is_one_series(names, freq):
    series = read(save("a.csv", by_year(names).astype(float).assign(Total=99, note="ok")))["y"]
    count = 3 * len(names) - 2
    assert list(series) == list(range(count))
    assert list(series.index) == list(pd.date_range("2021", periods=count, freq=freq))


def test_each_shop_with_a_row_a_year_is_one_series():
    years = by_year(calendar.month_abbr[1:])
    found = read(save("a.csv", pd.concat([years.assign(shop="a"), years.assign(shop="b")])))
    assert {name: len(series) for name, series in found.items()} == {"a": 34, "b": 34}


@pytest.mark.parametrize(
    "names",
    [
        ["Jan", "Feb", "Mär", "Apr", "Mai", "Jun", "Jul", "Aug", "Sep", "Okt", "Nov", "Dez"],
        calendar.month_abbr[4:] + calendar.month_abbr[1:4],
        list(calendar.day_abbr),
        [f"H{hour}" for hour in range(24)],
    ],
)
def test_other_parts_of_a_cycle_are_series_only_on_request(names):
    file = save("a.csv", by_year(names))
    with pytest.raises(JaxtrainError, match=r"of one series.*--layout wide"):
        read(file)
    schema = read_panel(file, DataOptions(layout="wide")).schema
    assert read_panel(file, remembered=schema).ids == tuple(names)


# Rows and columns.


@pytest.mark.parametrize("other", ["north", "North.", "Ｎｏｒｔｈ"])
def test_one_series_under_two_spellings_is_refused_but_two_series_are_not(other):
    with pytest.raises(JaxtrainError, match="more of the series 'North'"):
        read(SALES.assign(id=["North"] * 50 + [other] * 10))
    assert len(read(pd.concat([SALES.assign(id="aB"), SALES.assign(id="Ab")]))) == 2


@pytest.mark.parametrize("text", ["a,b\n1,2\n3,4\n\n5,6\n7,8\n", "y\n1\n\n2\n\n3\n\n4\n"])
def test_blank_rows_that_may_be_steps_are_refused(text):
    Path("a.csv").write_text(text)
    with pytest.raises(JaxtrainError, match=r"a.csv, line [34]: this row is blank"):
        read("a.csv")


def test_a_column_that_training_ignored_does_not_stand_in_for_the_target():
    schema = read_panel(SALES.assign(price=2.0), DataOptions(target="sold")).schema
    with pytest.raises(JaxtrainError, match=r"the target sold is missing.*--target"):
        read(SALES.rename(columns={"sold": "price"}), schema)


# Folders and archives.


def test_files_whose_times_follow_one_another_are_not_taken_for_series():
    for month, rows in SALES.groupby(DAYS.month):
        save(f"sales/month{month}.csv", rows)
    with pytest.raises(JaxtrainError, match=r"--layout wide.*--id unique_id"):
        read("sales")
    assert_sales(read("sales", read_panel("sales", DataOptions(layout="wide")).schema)["sold"])
    assert list(read("sales", id="unique_id")) == ["month1", "month2"]


def test_files_whose_times_differ_within_one_period_are_series():
    save("meters/a.csv", SALES)
    save("meters/b.csv", SALES.assign(date=DAYS + pd.Timedelta(seconds=7)))
    save("meters/new.csv", SALES[-3:])
    assert list(read("meters")) == ["a", "b", "new"]


def test_batches_of_several_shops_are_joined_on_request():
    shops = pd.concat([SALES.assign(shop=x, batch=np.arange(60) // 20) for x in "ab"])
    shops.to_parquet("sales", partition_cols=["shop", "batch"], index=False)
    with pytest.raises(JaxtrainError, match="If they are, give --id shop"):
        read("sales")
    assert_sales(read("sales", id="shop")["b"])


def test_a_table_does_not_hide_the_partitions_beside_it():
    SALES.assign(shop="a").to_parquet("sales", partition_cols=["shop"])
    save("sales/shops.csv", SALES)
    with pytest.raises(JaxtrainError, match=r"shops.csv and partitions such as shop=a"):
        read("sales")


@pytest.mark.parametrize("name", ["readme_store.csv", "README.csv", "Readme 2.txt", "metadata.csv"])
def test_a_table_is_read_whatever_its_name(name):
    save("sales/shop.csv", SALES)
    save(f"sales/{name}", SALES)
    Path("sales/README.txt").write_text("Sales by day, in pieces.\nAsk Ann, or Bo.\n")
    assert set(read("sales")) == {"shop", Path(name).stem}


def test_a_series_that_only_a_later_file_has_is_not_lost():
    save("sales/1.csv", SALES[:30])
    save("sales/2.csv", SALES[30:].assign(new=1))
    with pytest.raises(JaxtrainError, match=r"2.csv has the column 'new'.*--target"):
        read("sales", layout="wide")


def test_links_in_a_circle_are_refused():
    Path("sales").mkdir()
    Path("sales/shop=1").symlink_to(".")
    with pytest.raises(JaxtrainError, match="shop=1 is a link to a folder that is read already"):
        read("sales")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_one_limit_holds_for_all_that_an_archive_unpacks_to(monkeypatch, kind):
    content = SALES.assign(note="x" * 1000).to_csv(index=False).encode()
    monkeypatch.setattr(_unpacking, "_FREELY_UNPACKED", 2.5 * len(content))
    monkeypatch.setattr(_unpacking, "_MOST_GROWTH", 1)
    for count in (2, 3):
        Path("shops").mkdir(exist_ok=True)
        for number in range(count):
            Path(f"shops/{number}.csv.gz").write_bytes(gzip.compress(content))
        pack(f"{count}.{kind}", sorted(Path("shops").iterdir()))
    assert len(read(f"2.{kind}")) == 2
    with pytest.raises(JaxtrainError, match=rf"3.{kind} unpacks to over"):
        read(f"3.{kind}")


def pack(name, files):
    is_zip = name.endswith("zip")
    with (zipfile.ZipFile if is_zip else tarfile.open)(name, "w") as archive:
        for file in files:
            (archive.write if is_zip else archive.add)(file)


# Spreadsheets.


def test_a_far_cell_in_a_workbook_stops_only_its_own_sheet():
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("notes")):
        for row in [("date", "sold"), *SALES.itertuples(index=False)]:
            sheet.append(row)
    book["notes"]["ZZ100000"] = "x"
    book.active["XFD1048576"].number_format = "0.0"
    book.save("a.xlsx")
    with pytest.raises(JaxtrainError, match=r"'notes' has only 123 cells.*100,000 and column 702"):
        read("a.xlsx")
    assert_sales(read("a.xlsx", sheet="Sheet")["sold"])


@pytest.mark.parametrize("is_stray", [False, True])
def test_a_far_cell_in_an_open_document_is_refused_but_its_padding_is_not(is_stray):
    cell = '<table:table-cell office:value-type="float" office:value="7"/>'
    padding = '<table:table-cell table:number-columns-repeated="900"/>'
    rows = f"<table:table-row>{cell}{padding}</table:table-row>" * 3
    rows += f'<table:table-row table:number-rows-repeated="90000">{padding}</table:table-row>'
    rows += f"<table:table-row>{padding}{cell}</table:table-row>" * is_stray
    space = 'xmlns:{0}="urn:oasis:names:tc:opendocument:xmlns:{0}:1.0"'.format
    with zipfile.ZipFile("a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {space('office')} {space('table')}>"
            f'<table:table table:name="a">{rows}</table:table></office:document-content>',
        )
    if is_stray:
        with pytest.raises(JaxtrainError, match="reach row 90,004 and column 901"):
            read("a.ods")
    else:
        assert list(read("a.ods")["0"]) == [7, 7, 7]
