"""Parquet and Arrow data that is read in pieces gives the series that were written."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxtrain as jt
from jaxtrain._base import InputError
from jaxtrain.forecast import DataOptions
from jaxtrain.forecast._io import _streaming

DAYS = pd.date_range("2024-01-01", periods=60)
SERIES = {f"s{n}": 100.0 * n + np.arange(60 - 3 * n) for n in range(8)}
LONG = pd.concat(
    [pd.DataFrame({"item_id": x, "ds": DAYS[: len(y)], "y": y}) for x, y in SERIES.items()],
    ignore_index=True,
)
WIDE = LONG.pivot(index="ds", columns="item_id", values="y")
RECORDS = pa.table({"item_id": list(SERIES), "target": list(SERIES.values())})


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(_streaming, "_CELLS_IN_A_PIECE", 200)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def read(path, **options):
    panels = list(_streaming.read_in_pieces(path, DataOptions(**options)))
    pairs = [(x, panel.series(i)) for panel in panels for i, x in enumerate(panel.ids)]
    assert len(panels) > 1 and len(dict(pairs)) == len(pairs)
    return {name: values[: np.flatnonzero(~np.isnan(values))[-1] + 1] for name, values in pairs}


def in_files(folder, frames, name="part-{}.parquet"):
    folder.mkdir()
    for key, frame in frames:
        frame.to_parquet(folder / name.format(key), index=False)
    return folder


def as_parquet(table, folder):
    pq.write_table(pa.table(table), folder / "data.parquet", row_group_size=len(table) // 7 + 1)
    return folder / "data.parquet"


def as_arrow(table, folder, new=pa.ipc.new_file):
    table = pa.table(table)
    with new(folder / "data.arrow", table.schema) as writer:
        writer.write(table)
    return folder / "data.arrow"


def hive(folder):
    LONG.to_parquet(folder / "hive", partition_cols=["item_id"])
    return folder / "hive"


SHUFFLED = LONG.sample(frac=1, random_state=0, ignore_index=True)
WRITERS = {
    "row groups": lambda at: as_parquet(LONG, at),
    "shuffled rows": lambda at: as_parquet(SHUFFLED, at),
    "categorical ids": lambda at: as_parquet(SHUFFLED.astype({"item_id": "category"}), at),
    "an index": lambda at: as_parquet(LONG.set_index(["item_id", "ds"]), at),
    "no times": lambda at: as_parquet(LONG.sort_values("ds").drop(columns="ds"), at),
    "one Arrow batch": lambda at: as_arrow(SHUFFLED, at),
    "12 parts": lambda at: in_files(at / "f", LONG.groupby((LONG.ds - DAYS[0]).dt.days // 5)),
    "a file a series": lambda at: in_files(
        at / "f", LONG[["ds", "y"]].groupby(LONG.item_id), "{}.parquet"
    ),
    "partitions": hive,
    "wide": lambda at: as_parquet(WIDE, at),
    "a series a row": lambda at: as_parquet(
        WIDE.reset_index(drop=True).T.add_prefix("V").reset_index(names="id"), at
    ),
    "lists": lambda at: as_parquet(RECORDS, at),
    "lists in a stream": lambda at: as_arrow(RECORDS, at, pa.ipc.new_stream),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_each_series_comes_whole_and_in_order(write, tmp_path):
    np.testing.assert_equal(read(write(tmp_path)), SERIES)


def test_lists_without_ids_are_numbered_through_all_the_pieces(tmp_path):
    found = read(as_parquet(RECORDS.select(["target"]), tmp_path))
    np.testing.assert_equal(found, {str(n): x for n, x in enumerate(SERIES.values())})


def test_a_decimal_mark_that_one_column_shows_holds_for_all(tmp_path):
    table = pd.DataFrame({"ds": range(150), "small": "0,25", "large": "1.200"})
    assert read(as_parquet(table, tmp_path))["large"][0] == 1200


def test_each_variate_of_a_gift_eval_record_is_a_series(tmp_path):
    values = np.arange(600.0).reshape(4, 2, 75)
    target = pa.array(values.tolist(), pa.list_(pa.list_(pa.float32()), 2))
    table = {"item_id": list("abcd"), "start": [DAYS[0]] * 4, "freq": ["H"] * 4, "target": target}
    expected = {f"{x}/{n}": row[n] for x, row in zip("abcd", values, strict=True) for n in (0, 1)}
    np.testing.assert_equal(read(as_arrow(table, tmp_path, pa.ipc.new_stream)), expected)


def test_a_time_without_a_row_is_a_gap(tmp_path):
    found = read(as_parquet(SHUFFLED[SHUFFLED.y != 105].reset_index(drop=True), tmp_path))
    np.testing.assert_equal(found["s1"][4:7], [104, np.nan, 106])


def test_a_second_row_for_a_time_is_found_in_any_file_and_its_place_is_named(tmp_path):
    folder = in_files(tmp_path / "f", [(0, LONG), (1, LONG.iloc[[70]].assign(y=0.0))])
    with pytest.raises(InputError, match=r"'s1'.*rows 71 of part-0.* 1 of part-1"):
        read(folder)


def test_a_series_in_several_files_needs_times(tmp_path):
    folder = in_files(tmp_path / "f", LONG.drop(columns="ds").groupby(LONG.index // 100))
    with pytest.raises(InputError, match="no time says in which order"):
        read(folder)


def test_ids_that_the_first_rows_dont_show_must_be_named(tmp_path):
    first = pd.DataFrame({"ds": range(200), "store": 1, "sold": np.arange(200.0)})
    path = as_parquet(pd.concat([first, first.assign(ds=first.ds + 200, store=2)]), tmp_path)
    with pytest.raises(InputError, match="give --id store"):
        read(path)


def test_series_of_different_steps_are_not_taken_for_one_data_set(tmp_path):
    weeks = DAYS[0] + 7 * (LONG.ds - DAYS[0])
    path = as_parquet(LONG.assign(ds=LONG.ds.where(LONG.item_id < "s4", weeks)), tmp_path)
    with pytest.raises(InputError, match="Give --freq"):
        read(path)


def test_a_file_that_was_cut_short_is_named(tmp_path):
    path = as_parquet(LONG, tmp_path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"data\.parquet cannot be read"):
        read(path)


def test_a_batch_mixes_all_the_series_of_a_file_that_is_sorted(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.forecast._pretraining._corpus._MOST_BYTES_IN_MEMORY", 100)
    batch = next(iter(jt.forecast.windows(as_parquet(LONG, tmp_path), horizon=2, context=8)))
    last, following = batch.unscale(batch.window.target)[:, -1], batch.unscale(batch.future)[:, 0]
    assert set(following // 100) == set(range(8))
    np.testing.assert_allclose(following, last + 1, atol=1e-4)
    assert not list((tmp_path / "cache/jaxtrain").iterdir())
