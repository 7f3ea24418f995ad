"""Networks that forecast a group of series at once."""

import dataclasses
import io

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from series import MIXER, QUICK, Copier, Mixer, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain._cli._main import run
from jaxtrain.experiments._builtin._forecasting import Series
from jaxtrain.forecast import read_panel
from jaxtrain.forecast._windows._groups import learn_slots
from jaxtrain.zoo import find_network

DAYS = pd.date_range("2024-01-01", periods=70)
CONTEXT, HORIZON = MIXER["context"], MIXER["horizon"]
COVARIATES = {"known": "promo", "past": "visits", "static": "region"}
QUIET = {"devices": 1, "progress": False}
SEEN = []  # The windows that `Recorder` was last shown.


class Recorder(Copier):
    covariates = ("known", "calendar", "past", "static")

    def __call__(self, window):
        seen = jax.lax.stop_gradient(window)
        zeros = jax.pure_callback(record, window.zero, seen, vmap_method="broadcast_all")
        return super().__call__(window) + zeros[..., None, None]


def record(windows):
    windows = jax.tree.map(np.array, windows)
    for row in np.ndindex(windows.zero.shape[:-1]):
        SEEN.append(jt.zoo.Window(*(field[row] for field in windows)))
    return np.zeros_like(windows.zero)


def stores(items, seed=0):
    """Return daily noise, at a level of its own, for each store's items."""
    rng = np.random.default_rng(seed)
    frames = [
        pd.DataFrame({"unique_id": f"{store}_{item}", "store": store, "ds": DAYS}).assign(
            y=rng.normal(rng.uniform(50, 90), rng.uniform(1, 5), len(DAYS))
        )
        for store, own in items.items()
        for item in own
    ]
    return pd.concat(frames, ignore_index=True)


def ragged(frame, *, late, early, gaps):
    """Return it with a series that starts on day 48, one that ends on day 60, and one with gaps."""
    name, day = frame["unique_id"], frame["ds"]
    is_absent = (name == late) & (day < DAYS[48])
    is_absent |= (name == early) & (day > DAYS[60])
    is_absent |= (name == gaps) & day.isin(DAYS[[5, 20, 21, 52, 55, 66]])
    return frame[~is_absent]


def copied(frame, name, source, cutoff):
    """Return what `Copier` forecasts for a series, if `source` is in the slot before it."""
    days = pd.date_range(end=cutoff, periods=CONTEXT)
    table = frame.pivot(index="ds", columns="unique_id", values="y")
    own, other = table.reindex(days, columns=[name, source]).T.iloc
    score = np.nan_to_num((other.iloc[-1] - other.mean()) / other.std(ddof=0))
    return own.mean() + own.std(ddof=0) * score


def assert_copies(forecasts, frame, sources):
    """`sources` has the series in the slot before each one."""
    if "cutoff" not in forecasts:
        forecasts = forecasts.assign(cutoff=forecasts.groupby("unique_id")["ds"].transform("min"))
        forecasts["cutoff"] -= pd.Timedelta(days=1)
    found = forecasts.groupby(["unique_id", "cutoff"])["forecast"].first()
    assert set(forecasts["unique_id"]) == set(sources)
    expected = [copied(frame, name, sources[name], cutoff) for name, cutoff in found.index]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def train(data, **options):
    return jt.forecast.train(data, **MIXER | {"epochs": 1} | options)


def assert_same(first, second):
    first, second = (x.sort_values(["unique_id", "ds"], ignore_index=True) for x in (first, second))
    pd.testing.assert_frame_equal(first, second, rtol=1e-5)


# The south lists its items in another order, and the west lacks one.
STORES = ragged(
    stores({"north": "abc", "south": "cab", "west": "ac"}),
    late="north_c",
    early="south_a",
    gaps="north_a",
)
BEFORE = {"a": "c", "b": "a", "c": "b"}
SOURCES = {name: name[:-1] + BEFORE[name[-1]] for name in STORES["unique_id"]}
SALES = ragged(with_promotions(weekly_sales("abcd", days=70)), late="d", early="b", gaps="c")


@pytest.fixture(scope="module")
def by_store():
    return train(STORES, model=Copier, together="store")


@pytest.fixture(scope="module")
def one_group():
    return train(STORES[STORES["store"] == "north"].drop(columns="store"), model=Copier)


def test_each_series_sees_its_own_group_up_to_its_own_end(by_store):
    assert by_store.config.spec.series == 3
    assert_copies(by_store.predict(STORES), STORES, SOURCES)


@pytest.mark.parametrize("cutoffs", ["shared", "own"])
def test_a_backtest_cuts_a_whole_group_at_each_cutoff(by_store, cutoffs):
    found = by_store.backtest(STORES, windows=5, step=2, cutoffs=cutoffs, allow_learnt=True)
    assert_copies(found, STORES, SOURCES)


def test_series_with_numbered_steps_share_their_cutoffs_too():
    data = SALES[["unique_id", "y"]].assign(step=SALES["ds"].dt.day_of_year)
    found = jt.forecast.backtest(data, windows=2, time="step", **MIXER | {"epochs": 1})
    assert set(found["cutoff"]) == {56, 63}  # Though `b` ends at 61.


def test_without_together_all_series_are_one_group(one_group):
    north = STORES[STORES["store"] == "north"]
    sources = {name: SOURCES[name] for name in north["unique_id"]}
    assert_copies(one_group.predict(north.sample(frac=1, random_state=0)), north, sources)


def test_another_order_a_subset_and_a_new_store_keep_the_slots(by_store):
    data = pd.concat([stores({"east": "cba"}, seed=1), STORES[STORES["unique_id"] != "north_a"]])
    sources = SOURCES | {"east_a": "east_c", "east_b": "east_a", "east_c": "east_b"}
    del sources["north_a"]
    assert_copies(by_store.predict(data.sample(frac=1, random_state=0)), data, sources)


def test_an_item_keeps_its_slot_where_it_has_the_number_of_its_store():
    data = stores({"1": "123", "2": "321"})
    data = data.assign(item=data["unique_id"].str[-1])
    forecaster = train(
        data.drop(columns="unique_id"), model=Copier, id=["item", "store"], together="store"
    )
    data["unique_id"] = data["item"] + "/" + data["store"]
    sources = {f"{x}/{store}": f"{(x + 1) % 3 + 1}/{store}" for x in (1, 2, 3) for store in "12"}
    assert_copies(forecaster.predict(data.drop(columns="unique_id")), data, sources)


def test_a_lacking_or_an_unknown_series_is_warned_of(one_group, by_store, caplog):
    north = STORES[STORES["store"] == "north"]
    one_group.predict(north)
    by_store.predict(STORES[STORES["store"] == "west"])
    assert not caplog.text
    one_group.predict(north[north["unique_id"] != "north_b"])
    assert "lacks north_b" in caplog.text.replace("'", "")
    one_group.predict(north.replace("north_b", "other"))
    assert "takes them, in their order, for north_b" in caplog.text.replace("'", "")
    by_store.predict(north[north["unique_id"] == "north_b"])
    assert "has only one of each" in caplog.text
    by_store.predict(north.replace("north_b", "north_B"))
    assert "not trained on north_B" in caplog.text.replace("'", "")


def test_an_item_has_its_own_slot_though_each_store_has_only_a_few():
    data = stores({"north": "ab", "south": "cd", "west": "ea"})
    slots = learn_slots(read_panel(data, groups=["store"]), "store")
    assert slots == {"*_a": 0, "*_b": 1, "*_c": 2, "*_d": 3, "*_e": 4}


def test_a_cutoffs_forecast_does_not_depend_on_the_number_of_windows(by_store):
    one, two = (
        by_store.backtest(STORES, windows=count, cutoffs="own", allow_learnt=True)
        for count in (1, 2)
    )
    same = two.merge(one, on=["unique_id", "ds", "cutoff"])
    assert len(same) == len(one)
    np.testing.assert_allclose(same["forecast_x"], same["forecast_y"], rtol=1e-5)


def test_a_test_scores_what_predict_gives_though_the_series_end_apart(by_store):
    data = stores({"north": "abc"})
    data = data[(data["unique_id"] != "north_a") | (data["ds"] < DAYS[-3])]
    history, actuals = split(data, HORIZON)
    both = by_store.predict(history).merge(actuals)
    scores = by_store.test(history, actuals, allow_learnt=True)
    assert scores["mae"] == pytest.approx((both["forecast"] - both["y"]).abs().mean())


def test_paths_are_drawn_around_each_series_own_forecast(by_store):
    paths, forecasts = by_store.sample(STORES, paths=400), by_store.predict(STORES)
    widths = forecasts["q0.9"] - forecasts["q0.1"]
    errors = paths.iloc[:, 2:].median(axis=1) - forecasts["forecast"]
    assert (errors.abs() < 0.15 * widths).all()
    first_steps = paths.iloc[::HORIZON, 2:]
    assert np.abs(np.corrcoef(first_steps) - np.eye(len(first_steps))).max() < 0.25


def test_an_outlier_in_one_series_does_not_reach_another(one_group):
    north = STORES[STORES["store"] == "north"]
    is_typo = (north["unique_id"] == "north_a") & (north["ds"] == DAYS[-5])
    found, expected = (
        one_group.predict(data).set_index("unique_id").loc["north_b", "forecast"]
        for data in (north.assign(y=north["y"].mask(is_typo, 1e7)), north)
    )
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_training_and_prediction_show_the_network_the_same_window():
    def keep(_):  # Whatever follows the epoch is cut as in prediction.
        trained.extend(SEEN)

    trained, options = [], COVARIATES | {"model": Recorder, "lr": 1e-12, "validation": 10}
    forecaster = train(SALES, steps_per_epoch=30, on_epoch=keep, **options)
    SEEN.clear()
    forecaster.backtest(SALES, windows=6, step=3, allow_learnt=True)
    predicted = {w.target.tobytes(): w for w in SEEN if w.observed.any()}.values()
    # The cutoffs lie before and after the start of `d`, and the end of `b`.
    assert sorted(w.observed[3].sum() for w in predicted) == [0, 3, 6, 9, 12, 14]
    for window in predicted:
        same = [w for w in trained if np.allclose(w.target, window.target, atol=1e-3)]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), window, same[0])
    absent = next(w for w in predicted if not w.observed[3].any())
    assert not any(field[3].any() for field in absent)
    assert all(field[0].any() for field in absent)


def losses_of(forecaster):
    return [(record["loss"], record["val_loss"]) for record in forecaster.run.history]


def test_no_training_target_lies_in_the_validation_steps_of_its_group():
    # They are the group's last 14 days, though `b` ends within them and `d` is short.
    changed = SALES.assign(y=SALES["y"] + 20 * (SALES["ds"] >= DAYS[56]))
    [first], [second] = (losses_of(train(x, validation=14)) for x in (SALES, changed))
    assert first[0] == second[0] and first[1] != second[1]


def test_later_data_validates_as_the_same_steps_do_when_they_are_held_out():
    earlier, later = SALES[SALES["ds"] < DAYS[56]], SALES[SALES["ds"] >= DAYS[56]]
    expected = losses_of(train(SALES, validation=14))
    assert losses_of(train(earlier, valid=later)) == expected
    is_early = (earlier["unique_id"] == "a") & (earlier["ds"] > DAYS[50])
    with pytest.raises(jt.InputError, match=r"values of '?a'? from times .* at one time"):
        train(earlier[~is_early], valid=pd.concat([earlier[is_early], later]))


def test_validation_metrics_are_of_all_series_that_have_a_history():
    frames = []

    def evaluate(forecasts):
        frames.append(forecasts)
        return {"mine": 0.0}

    options = {"model": Copier, "together": "store", "validation": 25, "monitor": "val_mase"}
    forecaster = train(STORES, evaluate=evaluate, **options)
    assert np.isfinite(forecaster.run.history[-1]["val_mase"])
    settled = frames[-1][frames[-1]["cutoff"] > DAYS[53]]  # Before, `north_c` has few points.
    assert_copies(settled, STORES, SOURCES)


def test_a_series_that_has_not_moved_adds_nothing_to_the_loss():
    def with_jump(size):
        values = SALES["y"].mask(SALES["unique_id"] == "a", size * (SALES["ds"] == DAYS[-1]))
        return train(SALES.assign(y=values), outliers="keep")

    assert losses_of(with_jump(1000)) == losses_of(with_jump(0))


def test_a_run_loads_and_resumes(tmp_path):
    options = MIXER | COVARIATES | {"together": "region", "refit": True, "holidays": "US"}
    history, folder = SALES[SALES["ds"] < DAYS[56]], tmp_path / "whole"
    forecaster = jt.forecast.train(history, workdir=folder, **options)

    def forecasts(forecaster):
        return forecaster.backtest(SALES, windows=2)

    assert_same(forecasts(jt.forecast.load(folder, devices=1)), forecasts(forecaster))

    def interrupt(record):
        if record["epoch"] == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jt.forecast.train(history, workdir=tmp_path / "cut", on_epoch=interrupt, **options)
    resumed = jt.forecast.train(history, workdir=tmp_path / "cut", resume=True, **QUIET)
    assert_same(forecasts(resumed), forecasts(forecaster))


def test_an_update_keeps_the_slots_and_records_those_of_new_series(tmp_path):
    train(STORES, model=Copier, together="store", workdir=tmp_path)
    data = stores({"north": "cba", "east": "xyz"})
    updated = jt.forecast.train(data, load=tmp_path, refit=False, **QUICK)
    data = data[data["unique_id"] != "east_x"][::-1]
    sources = {name: x for name, x in SOURCES.items() if name.startswith("north")}
    assert_copies(updated.predict(data), data, sources | {"east_y": "east_x", "east_z": "east_y"})


def test_the_column_of_the_groups_is_read_beside_a_static_covariate():
    data = STORES.assign(item=STORES["unique_id"].str[-1])
    forecaster = train(data, model=Copier, together="store", static="item")
    assert_copies(forecaster.predict(data), STORES, SOURCES)


def test_an_ensemble_averages_networks_that_each_see_the_group():
    forecaster = train(STORES, model=Copier, together="store", ensemble=2, devices=2)
    assert_copies(forecaster.predict(STORES), STORES, SOURCES)


def test_only_the_multivariate_member_of_a_combination_reads_the_other_series():
    forecaster = train(STORES, model=[Mixer, "series:Linear"], together="store")
    changed = STORES.assign(y=STORES["y"].mask(STORES["unique_id"] == "north_a", lambda y: 200 - y))

    def moved(member):
        before, after = (member.predict(x).set_index("unique_id") for x in (STORES, changed))
        return set(before.index[(before["forecast"] - after["forecast"]).abs() > 1e-3])

    assert moved(forecaster.members[0]) == {"north_a", "north_b", "north_c"}
    assert moved(forecaster.members[1]) == {"north_a"}
    assert moved(forecaster) <= {"north_a", "north_b", "north_c"}


def test_a_transform_of_ones_own_is_applied_to_the_other_series_too():
    @dataclasses.dataclass(frozen=True)
    class Log(jt.forecast.Transform):
        def apply(self, panel, origins=None):
            return panel.with_values(np.log(panel.values)), np.exp

    forecaster = train(STORES, model=Copier, together="store", transforms=[Log()])
    found = forecaster.backtest(STORES, windows=3, step=3, allow_learnt=True)
    logs = STORES.assign(y=np.log(STORES["y"]))
    assert_copies(found.assign(forecast=np.log(found["forecast"])), logs, SOURCES)


def test_the_commands_train_and_predict_by_group(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    STORES.to_csv("stores.csv", index=False)
    flags = f"--horizon {HORIZON} --context {CONTEXT} --model series:Copier --together store"
    flags += " --epochs 1 --steps-per-epoch 5 --batch-size 16 --no-refit --ema 0 --devices 1"
    assert run(f"forecast train stores.csv {flags} --no-progress --out run".split()) == 0
    capsys.readouterr()
    assert run(["forecast", "predict", "run", "stores.csv"]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out), parse_dates=["ds"])
    assert_copies(found, STORES, SOURCES)


def test_a_pretrained_network_forecasts_each_store_by_itself(tiny_chronos):
    data, options = stores({"north": "abc", "south": "ab"}), tiny_chronos | {"horizon": 4}
    found = jt.forecast.train(data, together="store", **options).predict(data)
    north = data[data["store"] == "north"].drop(columns="store")
    together = jt.forecast.train(north, together=3, **options).predict(north)
    alone = jt.forecast.train(north, **options).predict(north)
    np.testing.assert_allclose(found["forecast"][:12], together["forecast"], rtol=1e-4)
    assert not np.allclose(found["forecast"][:12], alone["forecast"], rtol=1e-4)


WEEKS = pd.concat(
    pd.DataFrame({"unique_id": day, "ds": pd.date_range("2024", periods=40, freq=f"W-{day}")})
    for day in ("MON", "THU")
).assign(y=np.arange(80.0) % 7)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (WEEKS, {}, "times of '?THU'? lie between those of the other series"),
        ([np.arange(40.0), np.arange(50.0)], {}, "have no times and differ in length"),
        (STORES, {"together": "shop"}, "no column 'shop'"),
        (STORES.replace({"store": {"west": None}}), {"together": "store"}, "have no 'store'"),
        (STORES, {"together": 2}, "must be a column"),
    ],
)
def test_series_that_make_no_group_are_refused(data, options, message):
    with pytest.raises(jt.InputError, match=message):
        train(data, **options)


def test_a_group_that_is_larger_than_in_training_is_refused(by_store):
    with pytest.raises(jt.InputError, match=r"4 series in one group.*east.*up to 3"):
        by_store.predict(stores({"east": "abcd"}))


@pytest.mark.parametrize("name", ["itransformer", "tsmixer"])
def test_an_absent_series_changes_no_other_forecast_and_a_present_one_does(name):
    spec = jt.zoo.ForecastSpec(context=6, horizon=2, series=3, calendar=2, known=1, static=1)
    net, rng = find_network(name)(spec, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    net.eval()
    shapes = (6,), (6,), (), (8, 1), (8, 2), (6, 0), (1,)
    window = jt.zoo.Window(*(np.float32(rng.uniform(-1, 1, (3, 3, *x))) for x in shapes))
    # The third series is present in the first row, absent in the second, and all are in the third.
    present = np.float32([[1, 1, 1], [1, 1, 0], [0, 0, 0]])
    window = window._replace(observed=np.repeat(present[..., None], 6, axis=-1))
    changed = jax.tree.map(np.copy, window)
    for field in (changed.target, changed.known, changed.calendar, changed.static):
        field[:, 2] += 1
    before, after = (jax.jit(lambda net, x: net(x))(net, x) for x in (window, changed))
    assert np.abs(before - after)[0, :2].min() > 0
    np.testing.assert_array_equal(before[1, :2], after[1, :2])
    assert np.isfinite(before).all()


@pytest.mark.parametrize("name", ["itransformer", "tsmixer"])
def test_with_its_defaults_a_network_uses_a_series_that_leads_another(name):
    noise = np.random.default_rng(0).normal(size=(2, 504))
    table = pd.DataFrame(
        {"leader": noise[0, 4:], "follower": 50 + 3 * noise[0, :-4], "other": noise[1, 4:]},
        pd.date_range("2024-01-01", periods=500),
    )
    options = QUIET | {"refit": False}

    def error_of(model):
        found = jt.forecast.backtest(table, horizon=4, windows=25, model=model, **options)
        own = found[found["unique_id"] == "follower"]
        return ((own["forecast"] - own["y"]) ** 2).mean()

    # The follower's own history says nothing of it, so a univariate network's error is 3 ** 2.
    assert error_of(name) < 0.25 * min(error_of("dlinear"), 3**2)


def test_a_tasks_undated_series_share_their_cutoff_for_a_multivariate_network():
    values = np.arange(40.0).reshape(20, 2)
    values[-2:, 1] = np.nan
    cutoffs = Series(values).cutoffs(jt.forecast.read(values), 4, shared=True)
    assert cutoffs.tolist() == [[16, 16]]
