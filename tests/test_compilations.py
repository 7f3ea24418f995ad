"""Once every shape has been seen, nothing is compiled again."""

import jax
import numpy as np
import pytest
from lines import QUICK, glyph_lines
from machine import UP_TO_TWO
from series import weekly_sales

import jaxtrain as jt
from jaxtrain._train._loop import Loop


@pytest.fixture
def compilations(monkeypatch):
    """A list with an entry for each compilation, and None for the end of each epoch."""
    seen, report = [], Loop._report

    def listener(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name", event))

    monkeypatch.setattr(Loop, "_report", lambda *given: (report(*given), seen.append(None)))
    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


def after_the_first_epoch(seen):
    assert any(seen[: seen.index(None)]) and seen.count(None) == 4
    return [name for name in seen[seen.index(None) : -seen[::-1].index(None) - 1] if name]


@pytest.mark.parametrize("model", ["feedforward", "deepar"])
def test_a_forecaster_compiles_in_its_first_epoch_and_first_forecast_only(model, compilations):
    options = {"epochs": 4, "steps_per_epoch": 3, "quit": "fixed", "progress": False}
    forecaster = jt.forecast.train(
        weekly_sales(), horizon=7, model=model, devices=UP_TO_TWO, **options
    )
    assert after_the_first_epoch(compilations) == []
    forecaster.predict(weekly_sales())
    compilations.clear()
    forecaster.predict(weekly_sales()[:30], seed=5)
    assert compilations == []


def test_a_recogniser_compiles_in_its_first_epoch_only(compilations):
    lines = [(np.tile(x, (1, 1 + i % 3)), y) for i, (x, y) in enumerate(glyph_lines(23))]
    recognizer = jt.ocr.train(lines, **QUICK | {"epochs": 4, "quit": "fixed", "augment": True})
    assert after_the_first_epoch(compilations) == []
    compilations.clear()
    recognizer.predict([image for image, _ in lines[:3]])
    assert compilations == []


def test_a_further_forecaster_of_the_same_shapes_compiles_nothing(compilations):
    def forecast(seed):
        series = 50 * seed + np.random.default_rng(seed).normal(size=40)
        forecaster = jt.forecast.train(series, horizon=2, epochs=2, seed=seed, progress=False)
        return forecaster.predict(series)["forecast"].mean()

    forecast(1)
    compilations.clear()
    assert forecast(2) == pytest.approx(100, abs=3)
    assert not any(compilations)


def test_a_further_recogniser_of_the_same_shapes_compiles_nothing(compilations):
    jt.ocr.train(glyph_lines(8), valid=glyph_lines(2), epochs=1, **QUICK)
    compilations.clear()
    jt.ocr.train(glyph_lines(8), valid=glyph_lines(2), epochs=2, seed=1, **QUICK | {"lr": 0.1})
    assert not any(compilations)
