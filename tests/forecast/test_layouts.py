"""Tables whose headers, ids or files could be taken for something else."""

import calendar
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxtrain import JaxtrainError
from jaxtrain.forecast import DataOptions, read_panel, score
from jaxtrain.forecast._io._frames import long_frame

MONTHS = pd.date_range("2021-01-01", periods=14, freq="MS")
DAYS = pd.date_range("2024-01-01", periods=70)
WEEKS = pd.date_range("2024-01-01", periods=30, freq="7D")
SERIALS = (WEEKS - pd.Timestamp("1899-12-30")).days


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source, remembered=None, **options):
    """Return each series, by its id, as a dict of its values by time."""
    frame = long_frame(read_panel(source, DataOptions(**options), remembered=remembered))
    return {id_: rows.set_index("ds")["y"].to_dict() for id_, rows in frame.groupby("unique_id")}


def save(frame, name="a.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    frame.to_csv(name, index=False)
    return name


def made_up(ids, times):
    values = np.random.default_rng(0).poisson(50, (len(ids), len(times)))
    return {id_: dict(zip(times, row, strict=True)) for id_, row in zip(ids, values, strict=True)}


def as_rows(series, header, label="sku"):
    rows = [[id_, *points.values()] for id_, points in series.items()]
    return pd.DataFrame(rows, columns=[label, *header])


def as_long(series, label="store"):
    rows = [(id_, *point) for id_, points in series.items() for point in points.items()]
    return pd.DataFrame(rows, columns=[label, "date", "sold"])


@pytest.mark.parametrize("layout", [None, "rows"])
@pytest.mark.parametrize("ids", [["nut", "bolt", "tack"], [507, 12, 88]])
@pytest.mark.parametrize(
    ("header", "times"),
    [
        (MONTHS.strftime("%Y%m"), MONTHS),
        (MONTHS[::-1].strftime("%Y%m"), MONTHS[::-1]),
        (MONTHS.strftime("%Y.%m"), MONTHS),
        (MONTHS.strftime("%Y.%m").astype(float), MONTHS),
        (DAYS.strftime("%Y%m%d"), DAYS),
        (WEEKS.strftime("%G%V"), WEEKS),
        (SERIALS, WEEKS),
        (range(2001, 2011), pd.date_range("2001", periods=10, freq="YS")),
        (range(1, 31), range(1, 31)),
    ],
)
def test_a_header_of_numbers_names_the_steps(header, times, ids, layout):
    series = made_up(ids, times)
    assert read(save(as_rows(series, header)), layout=layout) == series


def test_a_header_of_numbers_is_known_under_any_label():
    for ids in (["nut", "bolt"], [507, 12]):
        series = made_up(ids, MONTHS)
        assert read(save(as_rows(series, MONTHS.strftime("%Y%m"), "Ware"))) == series
    series = made_up(["nut", "bolt"], range(1, 31))
    assert read(save(as_rows(series, range(1, 31), "Ware"))) == series


def test_numbers_under_an_unknown_label_may_be_ids_or_times():
    series = made_up([507, 12, 88], range(1, 31))
    file = save(as_rows(series, range(1, 31), "Ware"))
    with pytest.raises(JaxtrainError, match=r"--id Ware.*--time Ware"):
        read(file)
    assert read(file, id="Ware") == read(file, layout="rows") == series


@pytest.mark.parametrize(
    "text",
    ["up,1,2,3,4,5,6\ndown,6,5,4,3,2,1\n", "s1,1,2,3,4,5,6\ns2,3,1,4,1,5,9\n"],
)
def test_a_first_series_that_counts_up_is_not_a_header(text):
    Path("a.csv").write_text(text)
    assert len(read("a.csv")) == 2


def test_fiscal_years_run_forwards_whichever_comes_first():
    series = made_up(["nut", "bolt"], range(5, 0, -1))
    assert read(save(as_rows(series, [f"FY{2020 + n}" for n in range(5, 0, -1)]))) == series


def test_series_whose_ids_look_like_dates_stay_columns():
    series = made_up(["202101", "202102", "202103"], DAYS)
    assert read(save(pd.DataFrame(series).reset_index(names="Tag"))) == series


@pytest.mark.parametrize("total", ["Total", "Grand Total", "Total 2021", "Gesamt"])
def test_a_total_beside_dated_steps_is_not_a_step(total):
    series = made_up(["nut", "bolt"], MONTHS)
    assert read(save(as_rows(series, MONTHS.strftime("%Y-%m")).assign(**{total: 700}))) == series


def test_a_total_beside_numbered_steps_is_not_a_step():
    series = made_up(["nut", "bolt"], range(1, 9))
    assert read(as_rows(series, [f"Week {n}" for n in range(1, 9)]).assign(Total=400)) == series


@pytest.mark.parametrize("names", [calendar.month_abbr[1:], range(1, 13)])
def test_a_pivot_by_month_is_one_series(names):
    months = pd.date_range("2021", periods=36, freq="MS")
    points = pd.DataFrame({"Year": months.year, "month": [*names] * 3, "sold": range(36)})
    pivot = points.pivot_table("sold", "Year", "month")
    expected = {"y": dict(zip(months, range(36), strict=True))}
    assert read(pivot) == read(save(pivot.reset_index())) == expected
    assert len(read(pivot, layout="wide")) == 12


@pytest.mark.parametrize("count", [4, 52])
def test_numbered_quarters_or_weeks_of_a_year_are_refused(count):
    with pytest.raises(JaxtrainError, match=r"of one series.*--layout wide"):
        read(as_rows(made_up([2021, 2022], range(count)), range(1, count + 1), "Year"))


@pytest.mark.parametrize("by", ["month", "chance", "store and month"])
def test_the_files_of_a_long_table_keep_its_ids(by):
    series = made_up(["north", "south"], DAYS)
    table = as_long(series)
    files = {
        "month": table["date"].dt.month,
        "chance": np.random.default_rng(0).integers(2, size=len(table)),
        "store and month": table["store"] + table["date"].dt.strftime("%m"),
    }
    for name, rows in table.groupby(files[by]):
        save(rows, f"sales/{name}.csv")
    assert read("sales") == read("sales", read_panel("sales").schema) == series


def test_files_with_the_same_ids_and_times_are_kept_apart():
    for shop in "ab":
        save(as_long(made_up(["nut", "bolt"], DAYS), "ware"), f"sales/{shop}.csv")
    assert set(read("sales")) == {"a/nut", "a/bolt", "b/nut", "b/bolt"}


def test_errors_about_files_with_numbered_stores_ask_for_the_id():
    for month, rows in as_long(made_up([1, 2], DAYS)).groupby(np.tile(DAYS.month, 2)):
        save(rows, f"sales/{month}.csv")
    for options in ({}, {"layout": "wide"}):
        with pytest.raises(JaxtrainError, match=r"--id for each column|with --id instead"):
            read("sales", **options)


@pytest.mark.parametrize("ids", [("old", "new"), (507, 508)])
def test_a_product_and_its_successor_are_two_series(ids):
    series = made_up(ids[:1], DAYS[:40]) | made_up(ids[1:], DAYS[40:])
    assert read(save(as_long(series, "SKU"))) == series


def test_other_labels_with_a_period_each_are_refused_unless_they_name_it():
    series = made_up(["old"], DAYS[:40]) | made_up(["new"], DAYS[40:])
    table = as_long(series, "Ware")
    with pytest.raises(JaxtrainError, match=r"--id Ware.*--layout wide"):
        read(table)
    assert read(table, id="Ware") == series
    assert list(read(table, read_panel(table, DataOptions(layout="wide")).schema)) == ["sold"]
    assert list(read(as_long(series, "season"))) == ["sold"]


@pytest.mark.parametrize("ids", [[1.0, 2.0], [1e10, 4006381333931.0], [2**63 + 5, 2**63 + 6]])
def test_whole_ids_are_the_same_however_they_were_saved(ids):
    table = as_long(made_up(ids, DAYS), "id")
    expected = tuple(str(int(id_)) for id_ in ids)
    assert read_panel(table).ids == read_panel(save(table)).ids == expected


def test_forecasts_are_scored_under_ids_that_became_floats():
    table = as_long(made_up([1.0, 2.0], DAYS), "unique_id")
    forecasts = table.groupby("unique_id").tail(2).set_axis(["unique_id", "ds", "forecast"], axis=1)
    assert score(forecasts, save(table))["mae"] == 0


def test_ids_that_are_not_all_whole_keep_their_spelling():
    ids = ("1.0", "1.1", "1.10")
    assert read_panel(save(as_long(made_up(ids, DAYS), "id"))).ids == ids
