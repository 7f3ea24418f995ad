import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrain as jt

NAN, INF = math.nan, math.inf


def feed(values, **options):
    """Return the state at the first stop, or after all values."""
    stopper = jt.EarlyStopping(**options)
    state = stopper.init()
    for value in values:
        state = stopper.update(state, value)
        if state.should_stop:
            break
    return state


@pytest.mark.parametrize(
    ("values", "options", "stop_epoch", "best_epoch"),
    [
        ([3, 2, 2.5, 2.5, 1], {"patience": 2}, 4, 2),
        ([3, 2, 2, 2], {"patience": 2}, 4, 2),
        ([3, 2, 1], {"patience": 0}, None, 3),
        ([3, 2, 2], {"patience": 0}, 3, 2),
        ([1, 0, 0.5, 0.5], {"patience": 2}, 4, 2),
        ([NAN, -INF, 5, INF, NAN, 6], {"patience": 3}, 6, 3),
        ([NAN, NAN], {"patience": 2}, 2, 0),
        # Small gains are best without resetting the wait, until they add up.
        ([4, 3.75, 3.5], {"patience": 2, "min_delta": 0.5}, 3, 3),
        ([4, 3.75, 3.25, 3], {"patience": 2, "min_delta": 0.5}, None, 4),
        ([3, 2, 1], {"patience": 3, "baseline": 0.0}, 3, 3),
        ([3, 2, -1, 0], {"patience": 3, "baseline": 0.0}, None, 3),
        ([1, 2, 3, 4, 5], {"patience": 1, "min_epochs": 4}, 4, 1),
        ([1, 2, 3, 0.5, 5], {"patience": 1, "min_epochs": 4}, 5, 4),
        ([0.1, 0.3, INF, 0.2], {"patience": 2, "monitor": "val_accuracy"}, 4, 2),
        ([1, 2, 3], {"patience": None}, None, 1),
    ],
)
def test_worked_examples(values, options, stop_epoch, best_epoch):
    state = feed(values, **options)
    assert (int(state.epoch) if state.should_stop else None) == stop_epoch
    assert state.best_epoch == best_epoch
    if best_epoch:
        assert state.best_value == pytest.approx(values[best_epoch - 1])


@settings(max_examples=60)
@given(
    values=st.lists(st.sampled_from([NAN, INF, -INF, -1, -0.25, 0, 0.25, 0.5, 2]), max_size=10),
    sign=st.sampled_from([1, -1]),
    patience=st.integers(0, 3),
    min_delta=st.sampled_from([0, 0.25]),
    baseline=st.sampled_from([None, 0.0, 0.5]),
    min_epochs=st.integers(0, 5),
)
def test_the_stopper_follows_its_rules(values, sign, patience, min_delta, baseline, min_epochs):
    stopper = jt.EarlyStopping(
        mode="min" if sign == 1 else "max",
        patience=patience,
        min_delta=min_delta,
        baseline=baseline,
        min_epochs=min_epochs,
    )
    state, last_reset, wait = stopper.init(), None, 0
    for epoch, value in enumerate(values, start=1):
        state = stopper.update(state, value)
        rivals = [x for x in (last_reset, baseline) if x is not None]
        reset = math.isfinite(value) and all(sign * (x - value) > min_delta for x in rivals)
        last_reset, wait = (value, 0) if reset else (last_reset, wait + 1)
        finite = [(sign * x, i) for i, x in enumerate(values[:epoch], 1) if math.isfinite(x)]
        assert state.best_epoch == (min(finite)[1] if finite else 0)
        assert state.wait == wait
        assert state.should_stop == (not reset and wait >= patience and epoch >= min_epochs)


def test_update_works_under_jit_scan_and_vmap():
    stopper = jt.EarlyStopping(patience=2)

    def run(values):
        return jax.lax.scan(lambda s, v: (stopper.update(s, v), None), stopper.init(), values)[0]

    states = jax.jit(jax.vmap(run))(jnp.array([[3, 2, 1], [1, 2, 3], [NAN, 1, 1]]))
    assert states.best_epoch.tolist() == [3, 1, 2]
    assert states.should_stop.tolist() == [False, True, False]


@pytest.mark.parametrize("prefix", ["", "val_"])
@pytest.mark.parametrize(
    ("name", "best_epoch"),
    [
        *((name, 1) for name in ("loss", "cer", "mase", "wql", "error_rate", "ic_loss")),
        *((name, 2) for name in ("accuracy", "top5_acc", "correlation", "rank_ic", "pearson")),
    ],
)
def test_auto_mode_knows_common_names(prefix, name, best_epoch):
    assert feed([1, 2], monitor=prefix + name).best_epoch == best_epoch


@pytest.mark.parametrize("name", ["reward", "val_glossiness", "accrual", "neg_loss"])
def test_auto_mode_asks_about_other_names(name):
    with pytest.raises(ValueError, match="mode="):
        jt.EarlyStopping(name)
    assert feed([1, 2], monitor=name, mode="max").best_epoch == 2


@pytest.mark.parametrize(
    "options", [{"patience": -1}, {"min_delta": -1}, {"mode": "low"}, {"baseline": NAN}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jt.EarlyStopping(**options)


def test_the_stopper_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        jt.EarlyStopping().patience = 1


def test_patience_waits_until_a_value_beats_start_after():
    values = [1.0, 1.0, NAN, 0.95, 1.0, 0.5, 1.0, 1.0, 0.1]
    state = feed(values, patience=2, start_after=0.9)
    assert (state.epoch, state.best_epoch, state.should_stop) == (8, 6, True)
    assert feed(values, patience=0, start_after=0.9).epoch == 7
