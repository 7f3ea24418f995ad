"""An exported recogniser reads what `predict` does, or refuses."""

import dataclasses

import numpy as np
import pytest
from lines import drawn, untrained, wired

import jaxtrain as jt
from jaxtrain._base import InputError


def read(recognizer, images, **options):
    """Pad with black, which the program must ignore."""
    widths = np.array([image.shape[1] for image in images])
    padded = [np.pad(x, ((0, 0), (0, widths.max() - x.shape[1]))) for x in images]
    program = jt.ocr.jax_export(recognizer, **options)
    return np.asarray(program.call(np.stack(padded)[..., None], widths))


def with_image(recognizer, **settings):
    image = dataclasses.replace(recognizer._recipe.image, **settings)
    recognizer._recipe = dataclasses.replace(recognizer._recipe, image=image)
    return recognizer


def test_the_labels_come_first_and_then_zeros():
    labels = read(wired(), [drawn("ab c"), drawn("cca" * 7)])
    assert np.trim_zeros(labels[0], "b").tolist() == [2, 3, 1, 4]
    assert np.trim_zeros(labels[1], "b").tolist() == [4, 4, 2] * 7


@pytest.mark.parametrize("padding", [0, 5])
def test_lines_of_any_width_are_padded_as_predict_pads_them(padding):
    spec = "[1,8,0,1 Cr3,3,8 Mp2,2 Gn2 S1(1x0)1,3]"
    recognizer = with_image(untrained(spec, "abcdefgh"), padding=padding)
    recognizer.model.module.layers["O_4"].bias[0] = 0  # Or it would read only blanks.
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(8, width), dtype=np.uint8) for width in (3, 41, 200)]
    expected = [line.text for line in recognizer.predict(images)]
    assert all(expected)
    assert list(map(recognizer.codec.decode, read(recognizer, images))) == expected


def test_a_colour_model_of_one_width_takes_only_that():
    program = jt.ocr.jax_export(untrained("[1,8,40,3 S1(1x0)1,3]"), platforms=["cpu"])
    assert program.in_avals[0].shape[1:] == (8, 40, 3)


def test_a_model_that_dewarps_is_refused_unless_that_is_turned_off():
    recognizer = with_image(wired(), dewarp=True)
    with pytest.raises(InputError, match="dewarp=False"):
        jt.ocr.jax_export(recognizer)
    assert recognizer.codec.decode(read(recognizer, [drawn("abc")], dewarp=False)[0]) == "abc"


def test_an_ensemble_is_refused():
    with pytest.raises(InputError, match="one of the ensemble's members"):
        jt.ocr.jax_export(jt.ocr.Ensemble([wired(), wired()], None, None))


@pytest.mark.parametrize(("alphabet", "is_said"), [(" abc", False), (" abא", True)])
def test_it_says_that_right_to_left_text_is_not_reordered(alphabet, is_said, capsys):
    jt.ocr.jax_export(wired(alphabet), platforms=["cpu"])
    assert ("left to right" in capsys.readouterr().err) == is_said
