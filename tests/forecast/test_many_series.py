"""Series are worked on in blocks, and each gets what a plain loop over it would give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from series import LINEAR

import jaxtrain as jt
from jaxtrain.forecast import read_panel
from jaxtrain.forecast._evaluate._metrics import SCORED_LEVELS
from jaxtrain.forecast._series import _panel
from jaxtrain.forecast._series._panel import Origins
from jaxtrain.forecast._series._statistics import mase_units, movement, scales_of, seasonal_naive
from jaxtrain.forecast._train import _from_scratch

SERIES = st.lists(st.just(np.nan) | st.integers(-9, 9).map(lambda x: x / 7), min_size=1, max_size=7)


def mean(values):
    values = values[~np.isnan(values)]
    return values.mean() if len(values) else np.nan


@given(st.lists(SERIES, min_size=1, max_size=9), st.integers(1, 4))
def test_each_series_gets_what_it_would_alone(series, season):
    panel = read_panel([np.array(x) for x in series])
    pairs = [(i, n) for i, values in enumerate(series) for n in range(len(values) + 1)]
    origins = Origins(*np.array(pairs).T)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_panel, "_POINTS_IN_A_BLOCK", 4)
        found = zip(
            panel.last_values(origins),
            np.nan_to_num(panel.before(origins, movement)),
            mase_units(panel, origins, season),
            seasonal_naive(panel, origins, season, 5, SCORED_LEVELS)[..., SCORED_LEVELS.index(0.5)],
            strict=True,
        )
    for (index, length), (last, moved, unit, naive) in zip(pairs, found, strict=True):
        values = np.array(series[index][:length])
        seen = values[~np.isnan(values)]
        np.testing.assert_equal(last, seen[-1] if len(seen) else np.nan)
        assert moved == pytest.approx(np.nan_to_num(mean(abs(np.diff(seen)))))
        errors = [mean(abs(values[lag:] - values[:-lag])) for lag in (season, 1)]
        np.testing.assert_allclose(unit, errors[1] if np.isnan(errors[0]) else errors[0])
        for step, value in enumerate(naive):
            same = [x for x in values[(length + step) % season :: season] if x == x]
            np.testing.assert_allclose(value, same[-1] if same else last, atol=1e-12)
    ends = [max([n + 1 for n, x in enumerate(values) if x == x], default=0) for values in series]
    assert list(panel.observed_lengths()) == ends


def test_a_deviation_is_the_same_to_the_last_bit_so_that_runs_resume():
    rng = np.random.default_rng(0)
    series = rng.normal(size=(6, 20_000))
    series[:3, ::7] = np.nan
    deviations = scales_of(read_panel(list(series)), np.full(6, 19_000), 1)[2]
    assert list(deviations) == [x[~np.isnan(x)].std() for x in series[:, :19_000]]


def test_very_many_series_are_validated_on_a_sample_unless_the_run_began_with_all(
    tmp_path, monkeypatch
):
    series = list(np.random.default_rng(0).normal(size=(40, 30)))
    options = LINEAR | {"validation_windows": 5, "workdir": tmp_path}

    def windows(**more):
        return jt.forecast.train(series, **options | more).run.config["valid"]["windows"]

    assert windows() == 40
    monkeypatch.setattr(_from_scratch, "VALIDATION_WINDOWS", 5)
    assert windows(resume=True, epochs=3) == 40
    assert windows(overwrite=True) == windows(resume=True, epochs=3) == 20
