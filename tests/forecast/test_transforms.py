"""Transforms of the user's own."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from series import LINEAR, set_up, split, weekly_sales

import jaxtrain as jt
from jaxtrain._base import describe_part, restore_part
from jaxtrain.forecast import Origins
from jaxtrain.forecast._transforms._transform import fit_and_apply, transform_windows

SALES = weekly_sales()
HISTORY, ACTUALS = split(SALES, 7)
NAIVE = LINEAR | {"model": "seasonal-naive", "epochs": 1}


@dataclasses.dataclass(frozen=True)
class Shift:
    """It is no subclass, and learns the largest value and the lengths that it is fitted to."""

    by: float = 0.0
    lengths: tuple = ()

    def fit(self, panel):
        return Shift(float(np.nanmax(panel.values)), tuple(panel.lengths.tolist()))

    def apply(self, panel, origins=None):
        return panel.with_values(panel.values - self.by), lambda values: values + self.by


class Centre(jt.forecast.Transform):
    """It takes each series' mean over all that it is shown."""

    def apply(self, panel, origins=None):
        means = np.array([np.nanmean(panel.series(index)) for index in range(len(panel))])
        centred = panel.with_values(panel.values - np.repeat(means, panel.lengths))
        return centred, lambda values: values + means[:, None, None]


class Given(jt.forecast.Transform):
    def __init__(self, forward=np.positive, back=np.positive):
        self.forward, self.back = forward, back

    def apply(self, panel, origins=None):
        return panel.with_values(self.forward(panel.values)), self.back


def windows_after(transform, values, positions):
    panel = jt.forecast.read(values).extended(2)
    origins = Origins(np.zeros(len(positions), int), np.array(positions))
    return transform_windows([transform], panel, origins, None)


def test_a_transform_sees_nothing_after_each_windows_origin():
    panel, origins, undo = windows_after(Centre(), [1.0, 3.0, 5.0, 1000.0], [2, 3])
    histories = [panel.series(series)[:position] for series, position in zip(*origins, strict=True)]
    assert [history.tolist() for history in histories] == [[-1, 1], [-2, 0, 2]]
    assert undo(np.zeros((2, 2, 1)))[:, 0, 0].tolist() == [2, 3]


def test_windows_share_a_series_that_the_transform_makes_alike_for_all():
    panel, origins, _ = windows_after(Given(np.log), np.arange(1.0, 500), range(10, 499))
    assert len(panel) == 1 and origins.positions.tolist() == list(range(10, 499))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Given(back=lambda values: values.cumsum(1)), "Quantiles don't add up"),
        (Given(np.negative, np.negative), "keeps the order"),
        (Given(back=lambda values: values[..., 0]), "must keep the shape"),
        (Given(back=lambda values: values * np.inf), "NaN or infinity"),
        (Given(np.diff), "keep the series and their lengths"),
        (Given(lambda values: np.where(values == 3, np.inf, values)), "3 in series '0' at 2"),
    ],
)
def test_a_transform_that_would_give_wrong_forecasts_is_refused(transform, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        windows_after(transform, [1.0, 3.0, 5.0], [3]).undo(np.arange(1.0, 7).reshape(1, 2, 3))


def test_something_without_apply_is_no_transform():
    with pytest.raises(jt.JaxtrainError, match="needs a method apply"):
        jt.forecast.train(HISTORY, transforms=[np.log], **NAIVE)


def test_a_transform_is_fitted_before_the_validation_steps_and_again_for_the_refit(tmp_path):
    options = LINEAR | {"transforms": [Shift()], "validation": 20}
    assert jt.forecast.train(HISTORY, **options).transforms[-1].lengths == (93, 93, 93)
    trained = jt.forecast.train(HISTORY, workdir=tmp_path, **options | {"refit": True})
    loaded = jt.forecast.load(tmp_path)
    assert loaded.transforms[-1] == Shift(HISTORY["y"].max(), (113, 113, 113))
    pd.testing.assert_frame_equal(loaded.predict(HISTORY), trained.predict(HISTORY))


def test_forecasts_and_validation_metrics_are_in_the_datas_units():
    trained = jt.forecast.train(HISTORY, transforms=jt.forecast.BoxCox(0), monitor="mae", **NAIVE)
    last_week = split(HISTORY, 7)[1]["y"]
    np.testing.assert_allclose(trained.predict(HISTORY)["forecast"], last_week, rtol=1e-4)
    # Two values whose noise has a deviation of 0.5 differ by 0.56 on average.
    assert trained.run.best_value == pytest.approx(0.56, abs=0.15)


class Lagged(jt.forecast.Transform):
    def __init__(self, steps):
        self.steps = steps

    def apply(self, panel, origins=None):
        lagged = [pd.Series(panel.series(i)).shift(self.steps) for i in range(len(panel))]
        return panel.with_known("lagged", np.concatenate(lagged)), np.positive


def test_a_known_covariate_may_use_the_target_only_from_a_horizon_before():
    assert set_up(HISTORY, transforms=Lagged(7), **LINEAR)[1].spec.known == 2  # With its gaps.
    with pytest.raises(jt.JaxtrainError, match="training would see the future"):
        set_up(HISTORY, transforms=Lagged(6), **LINEAR)


class Detrend(jt.forecast.Transform):
    """It takes out the slope of the last two values, which on a random walk is all noise."""

    def apply(self, panel, origins=None):
        (end,) = panel.lengths if origins is None else origins.positions
        slope = panel.values[end - 1] - panel.values[end - 2]
        line = slope * np.arange(len(panel.values) + 7)
        flat = panel.with_values(panel.values - line[:-7])
        return flat, lambda values: values + line[end : end + 7, None]


def test_intervals_hold_for_a_transform_that_depends_on_the_origin():
    walk = np.random.default_rng(0).normal(size=2500).cumsum()
    options = NAIVE | {"transforms": Detrend(), "head": "mae", "validation": 400, "season": 1}
    frame = jt.forecast.backtest(walk, windows=200, **options | {"context": 100})
    assert frame["y"].between(frame["q0.1"], frame["q0.9"]).mean() == pytest.approx(0.8, abs=0.07)


def test_a_series_that_is_held_out_whole_is_not_fitted_to_but_has_a_history():
    panel, lengths = jt.forecast.read({"a": [1.0, 2, 3, 4], "b": [5.0, 6, 7, 8]}), np.array([3, 0])
    seen = []

    class Watch(Shift):
        def fit(self, panel):
            return seen.append(panel.ids) or self

        def apply(self, panel, origins=None):
            return seen.append(origins.positions.tolist()) or super().apply(panel)

    fit_and_apply([Watch()], panel, lengths)
    assert seen == [("a",), [3, 2]]


def test_values_that_a_transform_loses_are_named(caplog):
    windows_after(Given(lambda values: np.where(values < 0, np.nan, values)), [1.0, -1, 2], [2, 3])
    assert caplog.messages == [
        "the data: Given turns values into NaN, such as -1 in series '0'. They count as missing."
    ]


def test_a_resume_and_an_update_keep_the_transforms_and_refuse_others(tmp_path):
    options = LINEAR | {"transforms": [Shift()], "schedule": "constant"}
    unbroken = jt.forecast.train(HISTORY, **options)
    jt.forecast.train(HISTORY, workdir=tmp_path, **options | {"epochs": 1})
    again = {"workdir": tmp_path, "resume": True, "epochs": 2, "progress": False}
    with pytest.raises(jt.JaxtrainError, match="transforms was"):
        jt.forecast.train(HISTORY, transforms=[Centre()], **again)
    resumed = jt.forecast.train(HISTORY, **again)
    pd.testing.assert_frame_equal(resumed.predict(HISTORY), unbroken.predict(HISTORY))

    with pytest.raises(jt.JaxtrainError, match="transforms is"):
        jt.forecast.train(SALES, load=tmp_path, transforms=[Centre()])
    update = jt.forecast.train(SALES, load=tmp_path, validation=7, refit=False, progress=False)
    assert update.transforms[-1].lengths == (113, 113, 113)


def test_a_pretrained_networks_transforms_are_fitted_to_a_backtests_history_alone(tiny_chronos):
    later = SALES.assign(y=SALES["y"] * np.where(SALES["ds"] > "2024-04-22", 3, 1))
    options = tiny_chronos | {"horizon": 7, "transforms": [jt.forecast.BoxCox()]}
    first, second = (jt.forecast.train(x, **options).backtest(x, windows=1) for x in (SALES, later))
    np.testing.assert_allclose(first["q0.9"], second["q0.9"])


@pytest.mark.parametrize(("grown", "power"), [(np.expm1, 0), (np.positive, 1)])
def test_box_cox_learns_the_power_that_evens_out_the_changes(grown, power):
    walk = 2 + np.linspace(0, 8, 2000) + np.random.default_rng(0).normal(0, 0.1, 2000)
    _, (fitted,) = fit_and_apply([jt.forecast.BoxCox()], jt.forecast.read(grown(walk)))
    assert fitted.power == pytest.approx(power, abs=0.1)


def test_fields_come_back_from_a_run_as_they_were():
    fields = {1: (np.nan, -np.inf), "kind": [np.float32([[1, 2]]), Shift(2.0)], "f": weekly_sales}
    back = restore_part(describe_part(Shift(lengths=fields))).lengths
    np.testing.assert_equal(back, fields)
    assert (type(back[1]), back["kind"][0].dtype) == (tuple, np.float32)
    with pytest.raises(jt.JaxtrainError, match=r"Shift\.lengths holds .* can't store"):
        describe_part(Shift(lengths=lambda: 0))
