import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_equal

import jaxtrain as jt
from jaxtrain import JaxtrainError
from jaxtrain.forecast._io._following import read_following
from jaxtrain.forecast._io._frames import long_frame
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._read import describe, read_panel

LONG = """unique_id,ds,y
b,2024-03-04,4
a,2024-03-02,6
b,2024-03-01,1
a,2024-03-01,5
b,2024-03-02,2
"""
SHOPS = """shop,date,sales,price,promo,region,size
007,2024-03-01,1,2.5,TRUE,north,10
007,2024-03-03,3,3.5,false,,10
007,2024-03-04,,4.5,false,north,10
NA,2024-03-01,5,1.5,TRUE,east,20
"""
SHOP_OPTIONS = {"id": "shop", "target": "sales", "known": ["price", "promo"], "static": "region"}


@pytest.fixture
def save(tmp_path):
    def save(content, name="sales.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(content.encode()) if ".gz" in name else content.encode())
        return path

    return save


@pytest.fixture
def read(save):
    def read(content, name="sales.csv", remembered=None, counts=False, **options):
        source = save(content, name) if isinstance(content, str) else content
        return read_panel(source, DataOptions(**options), remembered=remembered, counts=counts)

    return read


def assert_series(panel, expected):
    assert panel.ids == tuple(expected)
    assert_equal([panel.series(i).tolist() for i in range(len(panel))], list(expected.values()))


def starts(panel):
    series = np.arange(len(panel))
    return panel.clock.format(panel.clock.times(series, 0 * series))


def daily(*days):
    return "ds,y\n" + "".join(f"{day},1\n" for day in days)


JSON_LINES = """{"item_id": "b", "start": "2024-03-01", "target": [1, 2, "NaN", 4]}
{"item_id": "a", "start": "2024-03-01 00:00:00", "target": [5, 6]}
"""
TSF = """# A comment
@attribute series_name string
@attribute start_timestamp date
@frequency daily
@data
b:2024-03-01 00-00-00:1,2,?,4
a:2024-03-01 00-00-00:5,6
"""


@pytest.mark.parametrize(
    ("content", "name", "start"),
    [
        (LONG, "long.csv.gz", "2024-03-01"),
        (LONG.replace("unique_id,ds,y", "shop,day,sold"), "named.csv", "2024-03-01"),
        (LONG.replace("2024-03-0", ""), "numbered.csv", "1"),
        ("V1,V2,V3,V4,V5\nb,1,2,,4\na,5,6,,\n", "m4.csv", "1"),
        ("b,1,2,,4\na,5,6\n", "ragged.txt", "1"),
        ("shop,2024-03,2024-04,2024-05,2024-06\nb,1,2,,4\na,5,6,,\n", "pivot.csv", "2024-03-01"),
        ("id,y\nb,1\na,5\nb,2\nb,\nb,4\na,6\n", "timeless.csv", "1"),
        (JSON_LINES.replace('"start"', '"freq": "D", "start"'), "data.JSON.gz", "2024-03-01"),
        (TSF, "data.tsf", "2024-03-01"),
        ({"b": np.array([1, 2, nan, 4]), "a": [5, 6]}, "", "1"),
    ],
)
def test_every_layout_gives_the_same_series(read, content, name, start):
    panel = read(content, name)
    assert_series(panel, {"b": [1, 2, nan, 4], "a": [5, 6]})
    assert starts(panel) == [start, start]
    assert json.loads(json.dumps(panel.schema)) == panel.schema


DAYS = pd.date_range("2024-03-01", periods=2)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("date,a,b,note\n2024-03-01,1,3,x\n2024-03-02,2,,y\n", {"a": [1, 2], "b": [3, nan]}),
        (",ds,y,x\n0,2024-03-01,1,9\n1,2024-03-02,2,9\n", {"y": [1, 2]}),
        ("Date,Time,a\n2024-03-01,23:00,1\n2024-03-02,00:00,2\n", {"a": [1, 2]}),
        (
            "Date,At,a\n2024-03-01,2024-03-01 01:00,1\n2024-03-01,2024-03-01 02:00,2\n",
            {"a": [1, 2]},
        ),
        ("1,3.0\n2,4.0\n", {"0": [1, 2], "1": [3, 4]}),
        (np.array([[1, 3], [2, 4]]), {"0": [1, 2], "1": [3, 4]}),
        (pd.DataFrame([[1, 3], [2, 4]]), {"0": [1, 2], "1": [3, 4]}),
        ([np.array([1, 2]), np.array([3])], {"0": [1, 2], "1": [3]}),
        (np.array([1e9 + 0.125, 1e9]), {"0": [1e9 + 0.125, 1e9]}),
        (pd.DataFrame({"ds": DAYS.date, "y": ["1", 2.5]}), {"y": [1, 2.5]}),
        (pd.Series([1, 2], DAYS, name="load"), {"load": [1, 2]}),
        (pd.Series([1, 2], pd.MultiIndex.from_product([["a"], DAYS]), name="y"), {"a": [1, 2]}),
        (
            pd.DataFrame({"y": [1, 2, 3, 4]}, pd.MultiIndex.from_product([[7, 8], DAYS])),
            {"7": [1, 2], "8": [3, 4]},
        ),
    ],
)
def test_series_without_an_id_column_are_named_after_what_holds_them(read, source, expected):
    assert_series(read(source), expected)


def with_ids(*ids):
    return pd.DataFrame({"unique_id": ids, "ds": 1, "y": 1.0})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (with_ids(9, 10), [9, 10]),
        (with_ids(9.0, 10.0), [9, 10]),
        (with_ids(9, 2**64 - 1), [9, 2**64 - 1]),
        (with_ids(9, 10).astype({"unique_id": "category"}), [9, 10]),
        (with_ids("9", "10"), ["9", "10"]),
        (with_ids(9, -10).to_csv(index=False), [9, -10]),
        (with_ids(9, "010").to_csv(index=False), ["9", "010"]),
        (pd.DataFrame({9: [1, 2], 10: [3, 4]}, DAYS), [9, 10]),
        ({9: [1], 10: [2]}, [9, 10]),
        ({9: pd.Series([1, 2], DAYS)}, [9]),
        ([{"item_id": 0, "target": [1]}], [0]),
        (np.ones((3, 2)), ["0", "1"]),
    ],
)
def test_ids_come_back_as_the_source_had_them(read, source, expected):
    panel = read(source)
    assert long_frame(panel)["unique_id"].unique().tolist() == expected
    assert panel.ids == tuple(map(str, expected))


def test_a_dict_of_dated_series_keeps_its_dates(read):
    panel = read({"a": pd.Series([1, 2], DAYS), "b": pd.Series([3], DAYS[1:])})
    assert starts(panel) == ["2024-03-01", "2024-03-02"]


def test_an_array_may_have_a_series_a_row(read):
    assert_series(read(np.array([[1, 2], [3, 4]]), layout="rows"), {"0": [1, 2], "1": [3, 4]})


def test_a_folder_has_a_series_a_file(read, save):
    save("Date,Close\n2024-03-07,1\n2024-03-08,2\n2024-03-12,3\n", "prices/BRK.A.csv")
    save("Some words.", "prices/README.txt")
    panel = read(save("date;close\n2024-03-08;4,5\n2024-03-11;5\n", "prices/X.CSV").parent)
    assert_series(panel, {"BRK.A": [1, 2, nan, 3], "X": [4.5, 5]})
    assert panel.clock.freq == "B"


def test_covariates_go_on_the_grid_with_the_target(read):
    panel = read(SHOPS, **SHOP_OPTIONS, past="size", categorical="size")
    assert_series(panel, {"007": [1, nan, 3, nan], "NA": [5]})
    assert_equal(panel.known["price"].values, [2.5, nan, 3.5, 4.5, 1.5])
    assert_equal(panel.known["promo"].values, [1, nan, 0, 0, 1])
    assert_equal(vars(panel.past["size"]), {"values": [0, -1, 0, 0, 1], "categories": ("10", "20")})
    assert_equal(vars(panel.static["region"]), {"values": [1, 0], "categories": ("east", "north")})


def test_gluonts_features_can_be_named_and_may_reach_into_the_future(read, save):
    item = {"start": "2024-03-02", "target": [1, 2], "feat_static_cat": [3]}
    save('{"freq": "B"}', "metadata.json")
    path = save(json.dumps(item | {"feat_dynamic_real": [[7, 8, 9]]}), "train.json")
    panel = read(path, static="feat_static_cat", known="feat_dynamic_real")
    assert starts(panel) == ["2024-03-04"]
    assert panel.static["feat_static_cat_0"].categories == ("3",)
    assert_equal(panel.known["feat_dynamic_real_0"].values, [7, 8])
    assert_equal(read_following(path, panel, want="known").known["feat_dynamic_real_0"].values, [9])


def test_the_description_says_what_was_chosen(read):
    text = describe(read(SHOPS, **SHOP_OPTIONS))
    for fact in (
        "2 series of 1 to 4 points",
        "frequency D",
        "2 missing",
        "time date",
        "ignored size",
    ):
        assert fact in text


@pytest.mark.parametrize(("how", "expected"), [("sum", 8), ("mean", 4), ("last", 2)])
def test_duplicates_are_combined_on_request(read, how, expected):
    assert_equal(read(LONG + "a,2024-03-02,2\n", duplicates=how).series(1), [5, expected])


HOURS = [f"2024-03-01 {hour:02}:00" for hour in range(6)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            LONG + "a,2024-03-02,2\n",
            {},
            r"series 'a' has two rows for 2024-03-02 \(lines 3 and 7\)",
        ),
        (LONG + "a,2024-03-03,lots\n", {}, r"sales.csv, series 'a', line 7: 'lots' in column 'y'"),
        (LONG + "a,2024-03-03,inf\n", {}, r"series 'a', line 7: 'inf'"),
        (LONG + ",2024-03-03,1\n", {}, r"line 7: the id in column 'unique_id' is empty"),
        (LONG + "a,2024-03-03,-1\n", {"counts": True}, r"series 'a', line 7: -1 is not a count"),
        (LONG + "a,2024-03-03,0.5\n", {"counts": True}, r"line 7: 0.5 is not a count"),
        (LONG, {"target": "yy"}, r"no column 'yy'.*Did you mean 'y'"),
        (SHOPS, {}, r"--id.*--target.*The columns are shop, date"),
        ("shop,kind,t,y\n" + "".join(f"{n},{'ab'[n % 2]},1,5\n" for n in range(4)), {}, r"--id"),
        (SHOPS, {"id": "shop"}, r"Name it with --target"),
        (SHOPS, {"id": "shop", "target": "sales", "static": "price"}, r"line 3.*2.5 \(line 2\) to"),
        (daily(*HOURS, "2024-03-01 02:30"), {}, r"line 8: 2024-03-01 02:30:00 is not on"),
        (daily("2024-02-29 23:17", *HOURS), {}, r"line 2: 2024-02-29 23:17:00 is not on"),
        (daily(*HOURS, "2204-03-01 06:00"), {}, r"line 8: 2204-03-01 06:00:00 leaves a gap"),
        (daily(*HOURS, "1024-03-01 06:00"), {}, r"line 8: 1024-03-01 06:00:00 leaves a gap"),
        (daily("2024-03-01"), {}, r"Give --freq"),
        ("year,day,y\n2024,1,5\n2024,2,6\n", {}, r"split over year, day"),
        ("V1,V2,V3\na,1,2\nb,1,2\na,3,4\n", {}, r"series 'a', line 4: this series already"),
        (np.ones((2, 2, 2)), {}, r"shape \(time,\) or \(time, series\)"),
    ],
)
def test_bad_input_is_refused_with_its_place(read, content, options, message):
    with pytest.raises(JaxtrainError, match=message):
        read(content, **options)


def test_the_schema_does_not_depend_on_how_the_data_was_saved(read, save):
    frame = pd.read_csv(save(LONG), parse_dates=["ds"])
    assert read(frame).schema == read(LONG).schema == read(LONG.replace(",", ";")).schema


def test_a_remembered_schema_reads_new_series_with_one_row(read):
    schema = read(SHOPS, **SHOP_OPTIONS).schema
    columns = {"Shop": [9], "date": DAYS[:1], "sales": 2, "price": 1, "promo": True, "region": 4}
    panel = read(pd.DataFrame(columns), remembered=schema)
    assert_series(panel, {"9": [2]})
    assert (panel.clock.freq, panel.static["region"].categories) == ("D", ("4",))


def test_a_remembered_schema_gives_way_to_another_layout(read):
    schema = read(LONG).schema
    assert_series(read("day,p,q\n2024-03-01,1,2\n", remembered=schema), {"p": [1], "q": [2]})
    assert read(np.ones(3), remembered=schema).clock.season == 7


def test_a_remembered_schema_settles_what_a_short_file_cannot(read):
    schema = read(daily("28/03/2024", "29/03/2024", "01/04/2024")).schema
    panel = read(daily("02/04/2024", "03/04/2024"), remembered=schema)
    assert (starts(panel), panel.clock.freq) == (["2024-04-02"], "B")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHOPS.replace("price", "cost"), r"no column 'price' \(a known covariate"),
        (SHOPS.replace("sales", "sold"), r"the target 'sales' is missing"),
        (
            SHOPS.replace("03-0", "03-01 0").replace(",2024-03-01 0", ",2024-03-01 00:0"),
            "frequency",
        ),
    ],
)
def test_data_that_does_not_suit_the_remembered_schema_is_refused(read, content, message):
    schema = read(SHOPS, **SHOP_OPTIONS).schema
    with pytest.raises(JaxtrainError, match=message):
        read(content, remembered=schema)


def test_weekly_data_is_not_taken_for_daily_data_with_gaps(read):
    weeks = daily(*(f"2024-03-{day:02}" for day in (1, 8, 15, 22)))
    with pytest.raises(JaxtrainError, match="frequency W, but the run was trained on D"):
        read(weeks, remembered=read(LONG).schema)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (LONG + "a,2024-03-04,8\nb,2024-03-05,9\n", {"b": [9], "a": [nan, 8]}),
        ("date,a\n2024-03-02,6\n2024-03-03,7\n", {"b": [], "a": [7]}),
        ("V1,V2,V3\na,7,8\nb,9,\n", {"b": [9], "a": [7, 8]}),
        ({"a": [5, 6, 7], "b": [1, 2, nan, 4, 9]}, {"b": [9], "a": [7]}),
        (np.array([[9, 7]]), {"b": [9], "a": [7]}),
    ],
)
def test_actuals_start_where_each_history_ends(read, save, source, expected):
    history = read(LONG)
    source = save(source, "actuals.csv") if isinstance(source, str) else source
    actuals = read_following(source, history, want="target")
    assert_series(actuals, expected)
    assert starts(actuals) == ["2024-03-05", "2024-03-03"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [([3, 4, 6, 5], [3, 4, 6, 5]), ([0.5, 1, 2, 5], [0.5, 1, 2, 5]), ([0, 1, 2, 5], [5])],
)
def test_actuals_near_1e9_are_a_copy_of_the_history_only_if_they_equal_it(read, changes, expected):
    history = read({"a": 1e9 + np.arange(3)})
    actuals = read_following({"a": 1e9 + np.array(changes)}, history, want="target")
    assert_series(actuals, {"a": [1e9 + change for change in expected]})


def test_actuals_in_another_zone_are_placed_by_their_instant(read):
    days = pd.date_range("2024-03-29", periods=5, tz="Europe/Berlin")
    series = pd.Series(range(5), days, name="y")
    actuals = read_following(series.tz_convert("UTC"), read(series[:2]), want="target")
    assert_series(actuals, {"y": [2, 3, 4]})


def test_unknown_series_in_actuals_are_warned_of(read, caplog):
    read_following({"a": [1], "z": [1]}, read(LONG), want="target")
    assert "ignored 1 series" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LONG, "nothing after the end.*from 2024-03-05"),
        ("unique_id,ds,y\nz,2024-03-05,1\n", "none of the series"),
        ("unique_id,ds,y\nb,2024-03-05 12:00,1\n", "line 2: 2024-03-05 12:00:00 is not on"),
        ("unique_id,ds,y\nb,5,1\n", "whole numbers, but those of the history are dates"),
    ],
)
def test_actuals_that_do_not_continue_the_history_are_refused(read, save, content, message):
    with pytest.raises(JaxtrainError, match=message):
        read_following(save(content, "actuals.csv"), read(LONG), want="target")


def test_a_future_file_needs_every_known_covariate_but_no_target(read, save):
    history, options = read(SHOPS, **SHOP_OPTIONS), DataOptions(**SHOP_OPTIONS)
    path = save("shop,date,price,promo\nNA,2024-03-02,6,1\n007,2024-03-05,7,0\n", "future.csv")
    assert_equal(read_following(path, history, options, want="known").known["price"].values, [7, 6])
    path = save("shop,date,sales,price\nNA,2024-03-02,1,6\n", "future.csv")
    assert list(read_following(path, history, options, want="target").known) == ["price"]
    with pytest.raises(JaxtrainError, match="no column 'promo'"):
        read_following(path, history, options, want="known")


def test_the_series_of_a_wide_table_share_one_future(read, save):
    history = read("date,a,b,heat\n2024-03-01,1,2,20\n2024-03-02,1,2,21\n", known="heat")
    future = read_following(save("date,heat\n2024-03-03,22\n", "next.csv"), history, want="known")
    assert_equal(future.known["heat"].values, [22, 22])


@pytest.mark.parametrize(
    ("path", "options", "count", "longest", "freq"),
    [
        ("m4_hourly/Hourly-train.csv", {}, 414, 960, None),
        ("ett/ETTh1.csv", {}, 7, 17420, "h"),
        ("exchange_rate/exchange_rate.txt.gz", {}, 8, 7588, None),
        ("stallion/stallion.parquet", {"id": ["agency", "sku"], "target": "volume"}, 350, 60, "MS"),
        ("vic_electricity/vic_electricity.csv", {"target": "Demand"}, 1, 52608, "30min"),
        ("ausgrid_weekly/sample.tsf", {}, 299, 156, "W-THU"),
        ("stocknet", {"target": "Close"}, 88, 1304, "B"),
        (Path(jt.__file__).parent / "_demo/co2.csv", {}, 1, 2284, "W-SAT"),
    ],
)
def test_public_data_sets_have_their_published_shape(
    read, real_data, path, options, count, longest, freq
):
    panel = read(real_data / "series" / path, **options)
    assert (len(panel), panel.lengths.max(), panel.clock.freq) == (count, longest, freq)
