"""What training chooses by itself: the network, its optimiser and loss, and how lines are cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lines import QUICK, glyph_lines, wired
from pages import write_page

import jaxtrain as jt
from jaxtrain.ocr import _defaults, _objective, _train_network
from jaxtrain.zoo._vgsl._syntax import parse

LINES = glyph_lines(8)
SHOWN = ["ab c", "ca b", "bb ac"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def planned(monkeypatch):
    """Return a function that starts training, and gives what `fit` would have been called with."""

    def fit(model, objective, batches, **keywords):
        raise StopIteration({"objective": objective, **keywords})

    def planned(lines=LINES, **options):
        with monkeypatch.context() as patch, pytest.raises(StopIteration) as stopped:
            patch.setattr(_train_network, "fit", fit)
            jt.ocr.train(
                lines, valid=lines, allow_learnt=True, devices=1, progress=False, **options
            )
        return stopped.value.value

    return planned


def test_the_usual_network_gets_muon_and_the_robust_loss_unless_told_otherwise(planned):
    plan = planned()
    assert plan["config"]["network"]["spec"] == str(parse("residual").with_output(4))
    assert (plan["optimizer"].name, plan["objective"]) == ("muon", _objective.robust_objective)
    for options in ({"optimizer": "adamw", "robust": False}, {"spec": "small"}):
        plan = planned(**options)
        assert (plan["optimizer"].name, plan["objective"]) == ("adamw", _objective.objective)


@pytest.mark.parametrize("baselines", [True, False])
def test_pages_with_baselines_are_cut_as_bands(planned, baselines):
    plan = planned(write_page("page", SHOWN, baselines=baselines), spec=QUICK["spec"])
    assert plan["config"]["image"].band == baselines


def test_a_saved_or_exported_model_keeps_its_cut_and_hands_it_on(planned):
    page = write_page("page", SHOWN, baselines=True)
    for band in (True, False):
        options = QUICK | {"epochs": 1, "band": band, "overwrite": True}
        trained = jt.ocr.train(page, workdir="run", **options)
        trained.export(file := f"{band}.safetensors")
        for model in ("run", file):
            assert jt.ocr.load(model)._recipe.image.band == band
            assert planned(page, load=model)["config"]["image"].band == band


def test_the_robust_loss_is_ctcs_but_a_wrong_text_pulls_less():
    image = 255 - glyph_lines(1)[0][0][None, :, :, None]
    right = wired().predict([255 - image[0]])[0].text
    texts = [right, "".join({"a": "b", "b": "c", "c": "a"}[x] for x in right)]
    batch = jt.ocr.LineBatch(
        pixels=jnp.asarray(np.repeat(image, 2, axis=0)),
        widths=jnp.full(2, image.shape[2]),
        labels=jnp.array([[" abc".index(x) + 1 for x in text] for text in texts]),
        lines=jnp.arange(2),
    )

    def losses_and_slopes(objective):
        def losses(bias):
            def net(images, widths):
                logits, frames = wired().model.module(images, widths)
                return logits + bias, frames

            return objective(net, batch).values

        return losses(jnp.zeros(5)), jax.jacrev(losses)(jnp.zeros(5))

    losses, slopes = losses_and_slopes(_objective.objective)
    same, damped = losses_and_slopes(_objective.robust_objective)
    np.testing.assert_allclose(same, losses, rtol=1e-5)
    assert losses[0] < 0.1 * len(right) and losses[1] > 5 * len(right)
    np.testing.assert_allclose(damped, slopes / (1 + losses[:, None] / len(right)), atol=1e-4)


def test_few_lines_get_averaged_parameters(planned, monkeypatch):
    assert [planned(**x)["ema"] for x in ({}, {"ema": 0}, {"spec": "small"})] == [0.99, None, None]
    monkeypatch.setattr(_defaults, "_FEW_LINES", len(LINES))
    assert planned()["ema"] is None


def test_the_larger_batch_and_rate_go_with_muon(planned):
    assert planned()["optimizer"].lr == 4e-3 and planned(optimizer="sgd")["optimizer"].lr == 3e-3


@pytest.mark.parametrize("change", [{"robust": False}, {"spec": "[1,16,0,3 Mp2,2 S1(1x0)1,3]"}])
def test_a_run_is_not_resumed_with_another_loss_or_other_colours(change):
    colour = [(np.dstack([image] * 3), text) for image, text in LINES]
    options = QUICK | {"workdir": "run", "resume": True, "epochs": 1}
    jt.ocr.train(colour, robust=True, **options)
    with pytest.raises(ValueError, match="can't be resumed"):
        jt.ocr.train(colour, **options | {"robust": True} | change)
