"""What `evaluate` returns besides metrics goes to TensorBoard, and not into the history."""

import jax.numpy as jnp
import numpy as np
import pytest
from events import logged
from matplotlib import pyplot
from PIL import Image
from regression import fit, linear, squared_error, table

import jaxtrain as jt

RED = np.full((5, 7, 3), [255, 0, 0], np.uint8)


def evaluate(model):
    _, axes = pyplot.subplots(figsize=(1, 1), dpi=30)
    return {
        "accuracy": np.array([0.25, 0.5, 1]),
        "counts": list(range(20)),
        "weighted": (np.ones((2, 2)), 3),
        "note": "**fine**",
        "photo": Image.fromarray(RED),
        "print": Image.fromarray(RED).convert("CMYK"),
        "depth": Image.fromarray(np.float32([[0, 0.2], [0.6, 1]])),
        "figure": pyplot.figure(figsize=(2, 1), dpi=20, facecolor="blue"),
        "axes": axes,
        "panels": pyplot.subplots(1, 2, figsize=(2, 1), dpi=30)[1],
        "figures": [pyplot.figure(figsize=(1, 1), dpi=x) for x in (10, 20)],
        "notes": ["a", "b"],
        "words": np.array(["c", "d"]),
        "samples": [np.zeros((28, 28)), jnp.ones((28, 28))],
        "pixels": RED[None],
        "shares": jnp.array([[0.2, 0.4], [0.6, jnp.nan]], jnp.float32),
        "confusion": np.array([[-10, 0], [10, 40]]),
        "errors": np.array([*range(60), np.inf]),
        "activations": jnp.ones((2, 5, 6), jnp.bfloat16),
        "unknown": np.full(20, np.nan),
    }


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_history_has_only_metrics_and_no_figure_stays_open(is_stored, tmp_path):
    before = pyplot.get_fignums()
    (record,) = fit(
        linear(), evaluate=evaluate, epochs=1, workdir=tmp_path if is_stored else None
    ).history
    assert {name: x for name, x in record.items() if name.startswith("val_")} == {
        "val_accuracy": [0.25, 0.5, 1],
        "val_counts": list(range(20)),
        "val_weighted": [[1, 1], [1, 1]],
    }
    assert pyplot.get_fignums() == before


def test_tensorboard_gets_text_images_histograms_and_a_curve_for_each_entry_of_a_vector(tmp_path):
    fit(linear(), evaluate=evaluate, epochs=1, workdir=tmp_path)
    found = {tag: values.get(4) for tag, values in logged(tmp_path).items()}
    assert [found[f"val_accuracy/{i}"] for i in range(3)] == [0.25, 0.5, 1]
    assert found["note/text_summary"] == "**fine**"
    assert found["photo"].tolist() == found["pixels"].tolist() == RED.tolist()
    np.testing.assert_array_equal(found["figure"], np.full((20, 40, 4), [0, 0, 255, 255]))
    assert found["print"].tolist() == RED.tolist()
    assert found["depth"].tolist() == [[0, 51], [153, 255]]
    assert found["axes"].shape == (30, 30, 4)
    assert found["panels"].shape == (30, 60, 4)
    assert [len(found[f"figures/{i}"]) for i in range(2)] == [10, 20]
    texts = [found[f"{name}/{i}/text_summary"] for name in ("notes", "words") for i in range(2)]
    assert texts == ["a", "b", "c", "d"]
    np.testing.assert_array_equal(found["samples/1"], np.full((28, 28), 255))
    assert found["shares"].tolist() == [[51, 102], [153, 0]]
    assert found["confusion"].tolist() == [[0, 51], [102, 255]]
    errors = found["errors"]
    assert (errors.min, errors.max, errors.sum, list(errors.bucket)) == (0, 59, 1770, [2] * 30)
    assert list(found["activations"].bucket) == [60]
    assert "unknown" not in found


@pytest.mark.parametrize("value", [{"a": 1}, [[1], [2, 3]], np.ones((0, 5)), np.ones(20, complex)])
def test_a_value_that_cannot_be_shown_is_refused_by_its_key(value):
    with pytest.raises(jt.JaxtrainError, match="for 'odd'"):
        fit(linear(), evaluate=lambda model: {"odd": value}, epochs=1)


def test_each_member_of_an_ensemble_shows_its_own(tmp_path):
    jt.fit_ensemble(
        lambda seed: linear(seed=seed),
        squared_error,
        jt.data.arrays(table()),
        members=2,
        epochs=1,
        evaluate=lambda model: {"weights": np.tile(model.get_parameters()["kernel"][:, 0], 9)},
        workdir=tmp_path,
        progress=False,
    )
    (first,), (second,) = (logged(tmp_path)[f"weights/{i}"].values() for i in range(2))
    assert first.num == second.num == 27 and first.max != second.max
