"""Files as other programs write them, and files that could be misread."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrain import JaxtrainError
from jaxtrain._tables import write_table
from jaxtrain.forecast import DataOptions, read_panel
from jaxtrain.forecast._io._following import read_following

DAYS = pd.date_range("2024-01-01", periods=20)
HOURS = pd.date_range("2024-01-01", periods=72, freq="h")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(source, **options):
    """Return each series as a dict from its times, as text, to its values."""
    return points(read_panel(source, DataOptions(**options)))


def points(panel):
    found = {}
    for index, name in enumerate(panel.ids):
        values = panel.series(index)
        times = panel.clock.times(np.full(len(values), index), np.arange(len(values)))
        found[name] = {str(t): y for t, y in zip(times, values, strict=True) if y == y}
    return found


def counting(times, start=0):
    return {str(time): start + n for n, time in enumerate(times)}


def table(header, cells):
    return header + "\n" + "".join(f"{cell},{n}\n" for n, cell in enumerate(cells))


# Each writes a long frame, and returns what to read.
def as_archive(kind):
    def write(frame):
        save("export/inner/sales.csv", frame.to_csv(index=False))
        save("export/__MACOSX/._sales.csv", b"\0\5")
        return shutil.make_archive("sales", kind, "export")

    return write


def as_hive(frame, keys=("unique_id",)):
    data = pa.Table.from_pandas(frame.assign(year=frame["ds"].dt.year), preserve_index=False)
    pq.write_to_dataset(data, "hive", partition_cols=list(keys))
    save("hive/_SUCCESS", "")
    return "hive"


def as_files(frame):
    for name, rows in frame.groupby("unique_id"):
        save(f"files/{name}.csv.gz", gzip.compress(rows[["ds", "y"]].to_csv(index=False).encode()))
    return "files"


def as_parts(frame):
    times = frame["ds"].dt
    parts = {"Year": times.year, "Month": times.month, "Day": times.day, "Hour": times.hour}
    return save("parts.csv", frame.drop(columns="ds").assign(**parts).to_csv(index=False))


def as_columns_of_times(frame):
    wide = frame.pivot(index="unique_id", columns="ds", values="y")
    return save("rows.csv", wide.to_csv(date_format="%Y-%m-%d %H:%M"))


def as_ours(name):
    return lambda frame: write_table(frame, name) or name


def as_records(frame):
    groups = frame.groupby("unique_id", sort=False)
    return [
        {"item_id": name, "start": str(x["ds"].iloc[0]), "target": x["y"].tolist()}
        for name, x in groups
    ]


def as_json_lines(frame):
    return save("data.jsonl", "".join(json.dumps(x) + "\n" for x in as_records(frame)))


FORMS = {
    "bz2": lambda x: save("a.csv.bz2", bz2.compress(x.to_csv(index=False).encode())),
    "xz": lambda x: save("a.csv.xz", lzma.compress(x.to_csv(index=False).encode("utf-16"))),
    "decimal commas": lambda x: save("a.csv", x.to_csv(index=False, sep=";", decimal=",")),
    "percent": lambda x: save("a.csv", x.assign(y=[f"{y}%" for y in x["y"]]).to_csv(index=False)),
    **{kind: as_archive(kind) for kind in ("zip", "tar", "gztar", "bztar", "xztar")},
    "pandas's zip": lambda x: x.to_csv("a.zip", index=False) or "a.zip",
    "pandas's tar.gz": lambda x: x.to_csv("a.tar.gz", index=False) or "a.tar.gz",
    "hive": as_hive,
    "hive by year": lambda x: as_hive(x, ["year"]),
    "hive by both, zipped": lambda x: shutil.make_archive(
        "hive", "zip", ".", as_hive(x, ["year", "unique_id"])
    ),
    "a file a series": as_files,
    "year, month, day and hour": as_parts,
    "a column a time": as_columns_of_times,
    "feather": lambda x: x.to_feather("a.feather") or "a.feather",
    "arrow": lambda x: pa.Table.from_pandas(x, preserve_index=False),
    "record batch": lambda x: pa.RecordBatch.from_pandas(x, preserve_index=False),
    "polars": pl.from_pandas,
    "lazy polars": lambda x: pl.from_pandas(x).lazy().cast({"unique_id": pl.Categorical}),
    "dicts": as_records,
    "JSON lines": as_json_lines,
    "lists in Parquet": lambda x: pd.DataFrame(as_records(x)).to_parquet("a.pq") or "a.pq",
    **{name: as_ours(name) for name in ("o.csv", "o.tsv", "o.csv.gz", "o.parquet", "o.xlsx")},
}
IDS = ["north", "007", "7", "-5", "Łódź", "=1+1", "@x", "a b", "a,b", 'the "q"', "+x", "1e3"]


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=8)
@given(
    ids=st.lists(st.sampled_from(IDS), min_size=2, max_size=3, unique=True),
    start=st.dates(pd.Timestamp("1960").date(), pd.Timestamp("2040").date()),
    freq=st.sampled_from(["h", "D", "B", "W-SAT", "MS", "ME", "QS", "YS", "BME", "SME"]),
    length=st.integers(8, 14),
    seed=st.integers(0, 1000),
)
def test_series_read_back_the_same_from_any_form(
    tmp_path_factory, form, ids, start, freq, length, seed
):
    os.chdir(tmp_path_factory.mktemp("form"))
    times = pd.date_range(start, periods=length, freq=freq)
    index = pd.MultiIndex.from_product([ids, times], names=["unique_id", "ds"])
    values = np.random.default_rng(seed).normal(0, 1000, len(index)).round(2)
    frame = pd.DataFrame({"y": values}, index).reset_index()
    expected = {
        name: dict(zip(map(str, rows["ds"]), rows["y"], strict=True))
        for name, rows in frame.groupby("unique_id")
    }
    lacks_times = form in ("dicts", "JSON lines", "lists in Parquet")
    assert read(FORMS[form](frame), freq=freq if lacks_times else None) == expected


def test_a_pipe_is_read_like_a_file():
    os.mkfifo("pipe")
    content = gzip.compress(table("ds,y", DAYS.date).encode())
    threading.Thread(target=save, args=("pipe", content), daemon=True).start()
    assert read("pipe") == {"y": counting(DAYS)}


# Years as columns.

YEARS = pd.date_range("2020", periods=4, freq="YS")
WORLD_BANK = """"Country Name","Country Code","Indicator Name","2019","2020","2021","2022","2023",
"Northland","NRT","Output","","0","1","2","3",
"Southland, Rep.","STH","Output","","10","11","12","13",
"""


@pytest.mark.parametrize("title", ["", '\ufeff"Data Source","WDI",\n\n"Updated","2024-06-28",\n\n'])
def test_a_column_a_year_is_a_series_a_row(title, caplog):
    expected = {"Northland": counting(YEARS), "Southland, Rep.": counting(YEARS, 10)}
    assert read(save("wdi.csv", title + WORLD_BANK)) == expected
    assert ("line 1 ('Data Source WDI'), line 3" in caplog.text) == bool(title)


def test_years_may_come_before_their_labels_and_a_total_is_warned_of(caplog):
    rows = "2023,2022,2021,2020,land\n3,2,1,0,a\n13,12,11,10,b\n16,14,12,10,Total\n"
    assert read(save("a.csv", rows))["b"] == counting(YEARS, 10)
    assert "series 'Total', line 4: this row is the sum of the others" in caplog.text


def test_the_world_banks_download_is_read_without_its_metadata(caplog):
    save("wdi/API_GDP.csv", WORLD_BANK)
    save("wdi/Metadata_Country_API_GDP.csv", "Code,Region\nNRT,Up\n")
    assert list(read(shutil.make_archive("wdi", "zip", "wdi"))) == ["Northland", "Southland, Rep."]
    assert "left out Metadata_Country_API_GDP.csv" in caplog.text


def test_several_indicators_of_a_country_stay_apart():
    header = "Country,Code,Indicator," + ",".join(f"{y} [YR{y}]" for y in range(2020, 2024))
    rows = "\nPeru,PE,GDP,0,1,2,3\nPeru,PE,Jobs,..,11,12,13\n,,,,,,\nLast Updated: today,,,,,,\n"
    expected = {"Peru/GDP": counting(YEARS), "Peru/Jobs": counting(YEARS[1:], 11)}
    assert read(save("bank.csv", header + rows)) == expected


# Times in several columns, and ranges.

MONTHS, QUARTERS = (pd.date_range("2023-10", periods=6, freq=x) for x in ("MS", "QS"))
WEEKS = pd.date_range("2023-12-18", periods=6, freq="W-MON")


def ranges(form):
    return [form.format(time, time + pd.Timedelta("1h")) for time in HOURS]


@pytest.mark.parametrize(
    ("header", "cells", "times"),
    [
        ("year,month", MONTHS.strftime("%Y,%m"), MONTHS),
        ("Month,Year", MONTHS.strftime("%B,%Y"), MONTHS),
        ("year,quarter", [f"{x.year},Q{x.quarter}" for x in QUARTERS], QUARTERS),
        ("year,week", WEEKS.strftime("%G,%V"), WEEKS),
        ("YEAR,MO,DY,HR", HOURS.strftime("%Y,%m,%d,%H"), HOURS),
        ("year,month,day,hour,minute", HOURS.strftime("%Y,%m,%d,%H,0"), HOURS),
        ("year,month,day,time", HOURS.strftime("%Y,%m,%d,%H:%M"), HOURS),
        ("date,hour", [f"{x:%Y-%m-%d},{x.hour}" for x in HOURS], HOURS),
        ("date,hour", [f"{x:%Y-%m-%d},{x.hour + 1}" for x in HOURS], HOURS + pd.Timedelta("1h")),
        ("date,hour", [f"{x:%Y-%m-%d},{x.hour * 100}" for x in HOURS], HOURS),
        ("date,time", HOURS.strftime("%Y-%m-%d,%H%M"), HOURS),
        ("date,hour", HOURS.strftime("%d.%m.%Y 0:00,%H"), HOURS),
        ("date,hour", ranges("{0:%Y-%m-%d},{0:%H} - {1:%H}"), HOURS),
        ("date,slot", ranges("{0:%Y-%m-%d},{0:%H:%M}-{1:%H:%M}"), HOURS),
        ("ds", ranges("{0:%Y-%m-%d %H:%M}-{1:%H:%M}"), HOURS),
        ("ds", ranges("{0:%Y-%m-%d %H:%M}–{1:%H:%M}"), HOURS),
        ("MTU", ranges("{0:%d.%m.%Y %H:%M} - {1:%d.%m.%Y %H:%M} (CET)"), HOURS),
        ("week", WEEKS.to_period("W").astype(str), WEEKS),
    ],
)
def test_a_time_may_be_split_or_be_a_range(header, cells, times):
    assert read(save("a.csv", table(f"{header},y", cells))) == {"y": counting(times)}


@pytest.mark.parametrize("pattern", ["%m/%d/%Y", "%m/%d/%Y %H:%M", "month-first"])
@pytest.mark.parametrize("hour", ["%H", "%H:%M"])
def test_a_date_format_need_not_cover_the_hours_in_another_column(pattern, hour):
    file = save("a.csv", table("date,hour,y", HOURS.strftime(f"%m/%d/%Y,{hour}")))
    panel = read_panel(file, DataOptions(date_format=pattern))
    assert points(panel) == {"y": counting(HOURS)}
    assert points(read_panel(file, remembered=panel.schema)) == {"y": counting(HOURS)}


def test_the_columns_of_a_time_can_be_named_and_are_remembered():
    rows = MONTHS.strftime("%Y,%m")
    history = read_panel(
        save("a.csv", table("Jahr,Monat,y", rows[:4])), DataOptions(time="Jahr+Monat")
    )
    assert points(history) == {"y": counting(MONTHS[:4])}
    actuals = read_following(save("b.csv", table("Jahr,Monat,y", rows[4:])), history, want="target")
    assert points(actuals) == {"y": counting(MONTHS[4:])}


def test_an_hour_that_is_named_as_an_id_or_that_adds_nothing_is_no_part_of_the_time():
    hourly = save("a.csv", table("date,hour,y", ranges("{0:%Y-%m-%d},{0:%H:%M}-{1:%H:%M}")))
    assert len(read(hourly, id="hour")) == 24
    peaks = save("b.csv", table("date,hour,y", [f"{day.date()},{day.day}" for day in DAYS]))
    assert read(peaks, target="y") == {"y": counting(DAYS)}


@pytest.mark.parametrize("name", ["MO", "HR"])
def test_a_series_is_no_part_of_the_time_for_having_the_short_name_of_one(name):
    yearly = save("a.csv", table(f"year,{name},NY", [f"{2020 + n},{5 + n}" for n in range(4)]))
    assert read(yearly) == {name: counting(YEARS, 5), "NY": counting(YEARS)}
    undated = save("b.csv", table(f"{name},NY", range(5, 9)))
    assert read(undated) == {name: counting(range(1, 5), 5), "NY": counting(range(1, 5))}


@pytest.mark.parametrize("freq", ["h", "D"])
def test_an_offset_behind_utc_is_not_taken_for_a_range(freq):
    times = pd.date_range("2024-03-09", periods=48, freq=freq, tz="America/New_York")
    cells = [time.isoformat(" ", "minutes") for time in times]
    panel = read_panel(save("a.csv", table("ds,y", cells)))
    assert panel.clock.zone is not None and list(panel.values) == list(range(48))


# Numbers that could be dates.


@pytest.mark.parametrize("name", ["update", "update_second", "candidate", "time"])
def test_a_counter_is_not_a_date_for_having_date_in_its_name(name):
    steps = range(45_000, 45_010)
    file = save("a.csv", table(f"{name},y", steps))
    with pytest.raises(JaxtrainError, match="may be a count of steps"):
        read(file, time=name)
    assert read(file, time=name, date_format="steps") == {"y": counting(steps)}


def test_numbers_that_could_be_dates_are_settled_by_the_flag(caplog):
    whole = save("a.csv", table("t,y", range(45_292, 45_312)))
    assert read(whole, date_format="spreadsheet") == {"y": counting(DAYS)}
    assert read(whole, date_format="steps") == {"y": counting(range(45_292, 45_312))}
    assert not caplog.text
    halves = save("b.csv", table("seconds,y", 45_292 + np.arange(8) / 2))
    with pytest.raises(JaxtrainError, match=r"line 3.*seconds.*2024-01-01T12.*--date-format spr"):
        read(halves, time="seconds")
    hours = save("c.csv", table("time,y", (45_292 + np.arange(72) / 24).round(6)))
    assert read(hours) == {"y": counting(HOURS)}


@pytest.mark.parametrize("freq", ["B", "MS", "BME"])
def test_the_gaps_of_a_calendar_show_that_numbers_are_dates(freq):
    times = pd.date_range("2021-01-01", periods=24, freq=freq)
    serials = (times - pd.Timestamp("1899-12-30")).days
    assert read(save("a.csv", table("ds,y", serials))) == {"y": counting(times)}


# Percentages.


def test_a_percentage_is_a_number_but_does_not_displace_the_only_plain_one():
    file = save("a.csv", table("shop,date,off,sales", [f"a,{x.date()},{x.day / 2}%" for x in DAYS]))
    panel = read_panel(file, DataOptions(known="off"))
    assert list(panel.known["off"].values[:3]) == [0.5, 1, 1.5]
    assert read(file) == {"a": counting(DAYS)}


@pytest.mark.parametrize("sign", ["%", " %"])
def test_a_lone_column_of_percentages_may_have_decimal_commas(sign):
    file = save("a.csv", "rate\n" + "".join(f"{n},5{sign}\n" for n in range(4)))
    assert read(file) == {"rate": counting(range(1, 5), 0.5)}


def test_percentages_among_plain_numbers_are_refused():
    with pytest.raises(JaxtrainError, match=r"line 4: '0.07'.*no percent sign"):
        read(save("a.csv", "t,y\n1,5%\n2,6%\n3,0.07\n4,0\n"))


# Folders.


def test_nothing_in_a_folder_is_left_out_in_silence(caplog):
    for name in ("hardware.csv", "licensing.csv", "overseas/support.csv", "notes.pdf"):
        save(f"revenue/{name}", table("ds,y", DAYS.date))
    assert list(read("revenue")) == ["hardware", "licensing"]
    assert "left out notes.pdf, the folder overseas (overseas/support.csv)" in caplog.text


def test_a_folders_own_tables_are_read_whatever_lies_beside_them(caplog):
    save("load/metadata.json", "{}")
    for name in ("web.csv", "metadata_server.csv", "train/old.csv"):
        save(f"load/{name}", table("ds,y", DAYS.date))
    assert read("load") == {"metadata_server": counting(DAYS), "web": counting(DAYS)}
    assert "left out the folder train (train/old.csv)" in caplog.text


def test_each_file_of_a_folder_settles_its_own_decimal_mark():
    save("shops/berlin.csv", "t;y\n1;12,5\n2;1.234\n")
    save("shops/boston.csv", 't,y\n1,"1,234"\n2,12.5\n')
    assert read("shops") == {"berlin": {"1": 12.5, "2": 1234}, "boston": {"1": 1234, "2": 12.5}}
    save("shops/boston.csv", 't,y\n1,"1,234"\n2,"1,244"\n')
    with pytest.raises(JaxtrainError, match=r"boston.csv, line 2: '1,234'.*--decimal"):
        read("shops")


def test_each_file_of_a_folder_settles_its_own_order_of_day_and_month():
    save("shops/leeds.csv", table("ds,y", DAYS.strftime("%d/%m/%Y")))
    save("shops/reno.csv", table("ds,y", DAYS.strftime("%m/%d/%Y")))
    assert read("shops") == {"leeds": counting(DAYS), "reno": counting(DAYS)}
    save("shops/reno.csv", table("ds,y", ["01/02/2024", "01/03/2024"]))
    with pytest.raises(JaxtrainError, match=r"reno.csv, line 2.*2024-02-01 or 2024-01-02"):
        read("shops")


def test_parts_of_one_table_keep_their_own_ids():
    for part, days in enumerate((DAYS[:10], DAYS[10:])):
        rows = [f"{shop},{day.date()},{day.day - 1}\n" for shop in "ab" for day in days]
        save(f"parts/part-{part}.csv", "item_id,ds,y\n" + "".join(rows))
    assert read("parts") == {"a": counting(DAYS), "b": counting(DAYS)}


def two_shops():
    return pd.DataFrame({"shop": ["a"] * 20 + ["b"] * 20, "ds": [*DAYS] * 2, "y": range(40)})


@pytest.mark.parametrize(
    "key", [[*DAYS.strftime("%Y-%m")] * 2, [*DAYS.date] * 2, "eu", [1, 2] * 20]
)
def test_partitions_that_do_not_tell_the_series_apart_are_not_their_ids(key):
    two_shops().assign(key=key).to_parquet("hive", partition_cols=["key"])
    assert read("hive") == {"a": counting(DAYS), "b": counting(DAYS, 20)}


@pytest.mark.parametrize("name", ["part-0000{}-5f1c-c000.snappy.parquet", "part.{}.parquet"])
def test_the_numbered_pieces_of_a_parquet_data_set_are_one_table(name):
    save("spark/_SUCCESS", "")
    for number, rows in enumerate((slice(0, 15), slice(15, 15), slice(15, 40))):
        two_shops()[rows].to_parquet(f"spark/{name.format(number)}", index=False)
    assert read("spark") == {"a": counting(DAYS), "b": counting(DAYS, 20)}


# Damage.


def test_a_last_row_that_was_cut_short_is_refused_until_its_line_is_ended():
    text = "t,y\n" + "".join(f"{n},1239{n}.67\n" for n in range(9))
    with pytest.raises(JaxtrainError, match=r"a.csv, line 11: the file seems to be cut short"):
        read(save("a.csv", text + "9,1240"))
    assert read(save("a.csv", text + "9,1240\n"))["y"]["9"] == 1240


@pytest.mark.parametrize("last", ["9405.6", "0", "12405", "1240.5", "500"])
def test_an_ordinary_last_row_needs_no_line_end(last):
    text = "t,y\n" + "".join(f"{n},1239{n}.67\n" for n in range(9))
    assert read(save("a.csv", f"{text}9,{last}"))["y"]["9"] == float(last)


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ('"rush\n4,1,ok\n5,1,pipe 12"', "a.csv, line 85: a quote opens here"),
        ('"rush\n4,1,pipe 12"', "a.csv, line 85: a quote opens here"),
        ('"two\nlines"', "line 87: 'x'"),
        ('"12, Mill Road, Ely\nflat 2, rear, left"', "line 87: 'x'"),
    ],
)
def test_a_quote_may_hold_lines_but_not_rows(notes, message):
    rows = "".join(f"{n},1,ok\n" for n in range(-80, 3))
    with pytest.raises(JaxtrainError, match=message):
        read(save("a.csv", f"t,y,note\n{rows}3,1,{notes}\n6,x,ok\n"), target="y")


# Encodings.


@pytest.mark.parametrize(("name", "encoding"), [("Север", "cp1251"), ("Łódź", "cp1250")])
def test_a_named_encoding_is_used_and_remembered(caplog, name, encoding):
    text = table("unique_id,ds,y", [f"{name},{day.date()}" for day in DAYS])
    schema = read_panel(save("a.csv", text.encode(encoding)), DataOptions(encoding=encoding)).schema
    assert read_panel("a.csv", remembered=schema).ids == (name,)
    assert read_panel(save("b.csv", text), remembered=schema).ids == (name,)
    assert not caplog.text


def test_an_unknown_encoding_is_refused():
    with pytest.raises(JaxtrainError, match="'cyrillic-ish' is not an encoding"):
        DataOptions(encoding="cyrillic-ish")


# GluonTS.


def lines_of(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("part", ["set", "set/train", "set/train/data.json.gz", "archive"])
def test_a_gluonts_data_set_is_read_from_its_training_part(part):
    record = {"item_id": 0, "start": "2024-01-01 00:00", "target": list(range(20))}
    save("set/metadata.json", '{"freq": "1D", "prediction_length": 3}')
    save("set/train/data.json.gz", gzip.compress(lines_of(record).encode()))
    save("set/test/data.json", lines_of(record | {"target": list(range(23))}))
    source = shutil.make_archive("set", "gztar", ".", "set") if part == "archive" else part
    assert read(source) == {"0": counting(DAYS)}


@pytest.mark.parametrize(
    ("start", "freq", "times"),
    [
        ("2023-12-18/2023-12-24", "W", WEEKS),
        ("2020", "Y", YEARS),
        ("2023Q4", "Q", QUARTERS),
        ("2023-10", "M", MONTHS),
        ("2024-01-01 00:00", "1H", HOURS),
    ],
)
def test_a_start_may_be_any_period(start, freq, times):
    record = {"start": start, "target": list(range(len(times)))}
    assert read(save("a.jsonl", lines_of(record)), freq=freq) == {"0": counting(times)}
    assert read([record | {"start": times[0].to_period(freq.replace("1H", "h"))}]) == {
        "0": counting(times)
    }


def test_each_window_of_a_rolling_test_set_is_a_series(caplog):
    windows = [{"item_id": "a", "start": "2024-01-01", "target": [*range(n)]} for n in (17, 20)]
    found = read(save("test.jsonl", lines_of(*windows)), freq="D")
    assert found == {"a": counting(DAYS[:17]), "a#2": counting(DAYS)}
    assert "'a' more than once" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [{"target": [[0, 1], [10, 11]]}, {"target": [0, 1, 10, 11], "target._np_shape": [2, 2]}],
)
def test_a_target_of_several_rows_is_a_series_a_row(fields):
    records = pa.Table.from_pylist([{"item_id": "a", "start": DAYS[0], "freq": "D"} | fields])
    with pa.ipc.new_stream("data.arrow", records.schema) as file:
        file.write(records)
    assert read("data.arrow") == {"a/0": counting(DAYS[:2]), "a/1": counting(DAYS[:2], 10)}
