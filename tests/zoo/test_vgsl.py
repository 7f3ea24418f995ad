import re

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain as jt
from jaxtrain.zoo._vgsl._syntax import blocks, parse

RNG = np.random.default_rng(0)


def build(spec, classes=5):
    network = jt.zoo.VGSL(classes, vgsl=spec, rngs=nnx.Rngs(0))
    network.eval()
    for _, variable in nnx.iter_graph(network):
        if isinstance(variable, nnx.Param):  # Biases too, so that padding does not stay 0.
            variable.set_value(jax.device_put(RNG.uniform(-1, 1, variable.shape).astype("f")))
    return network


def run(network, images, widths):
    return jax.jit(lambda images, widths: network(images, widths))(images, np.array(widths))


@pytest.mark.parametrize(
    "layers",
    [
        "Cr3,3,4 Do0.1,2 Mp2,2 Cs3,5,4 Gn2 Mp3,3,2,2 S1(1x0)1,3 Lbx3 Do",
        "Ct4,4,2,2,2 Clr3,3,2,1,1,2,3 Cm3,3,4,1,3 Lby2 Grx2 Gfys3",
        "([Cl3,3,2 Gbx1] [Lrx2 Cr1,3,2]) A3,2 S2(0x3)2,3 Lrys3 (I Lfx2) O1s4 Cl1,3,4",
        "Cr3,3,2 Lbxs2 Grxs2 S1(1x0)1,3",
    ],
)
def test_a_line_does_not_depend_on_its_padding_or_its_batch(layers):
    network = build(f"[1,8,0,1 {layers}]")
    batch = RNG.uniform(size=(3, 8, 64, 1)).astype("f")  # The padding is noise, too.
    together, frames = run(network, batch, [64, 37, 20])
    alone, own_frames = run(network, batch[1:2, :, :37], [37])
    assert frames[1] == own_frames[0] == alone.shape[1]
    np.testing.assert_allclose(together[1, : frames[1]], alone[0], atol=1e-4)


def test_a_reversed_layer_sees_only_what_is_to_its_right():
    network, images = build("[1,1,0,1 Grx3]"), RNG.uniform(size=(2, 1, 9, 1)).astype("f")
    images[1, :, 4:] = images[0, :, 4:]
    (first, second), _ = run(network, images, [9, 9])
    assert np.isclose(first, second).all(axis=-1).tolist() == [False] * 4 + [True] * 5


def test_layers_are_named_and_the_output_is_added():
    network = build("[1,8,0,1  Cr{first}3,3,2\n (I Do.5) L{tall}fys3]", classes=7)
    assert str(network.spec) == (
        "[1,8,0,1 Cr{first}3,3,2 (I{I_1} Do{Do_2}.5) Lfys{tall}3 O{O_4}1c7]"
    )
    assert jt.Model("m", network).get_parameters()["layers/O_4/kernel"].shape == (3, 7)
    assert str(build("[1,1,0,8 Lfx2 O1c99]").spec).endswith("Lfx{L_0}2 O{O_1}1c5]")


def test_a_new_network_takes_two_frames_in_three_for_blank():
    network = jt.zoo.VGSL(100, vgsl="[1,1,0,1 I]", rngs=nnx.Rngs(0))
    logits, _ = run(network, np.zeros((1, 1, 4, 1), "f"), [4])
    np.testing.assert_allclose(jax.nn.softmax(logits)[..., 0], 2 / 3, atol=0.01)


def test_the_kraken_preset_has_krakens_size():
    parameters = jt.Model("m", build("kraken", classes=100)).get_parameters()
    convolutions = 39 * 32 + 39 * 32 * 32 + 27 * 32 * 64 + 27 * 64 * 64 + 192
    lstms = 2 * 800 * (15 * 64 + 201) + 2 * 2 * 800 * (400 + 201)
    assert sum(x.size for x in parameters.values()) == convolutions + lstms + 401 * 100


@pytest.mark.parametrize(
    ("spec", "block", "reason"),
    [
        ("[1,1,0,48 Lbx8x]", "Lbx8x", "'x' is left over"),
        ("[1,48,0,1 Cr3,3,8 Mp2,2 Lbx8]", "Lbx8", "height is still 24"),
        ("[1,48,0,1 Cq3,3,8]", "Cq3,3,8", "is written C"),
        ("[1,48,0,1 Xy2]", "Xy2", "no such layer"),
        ("[1,48,0,1 Mp2,2 S1(1x12)1,3]", "S1(1x12)1,3", "size 24"),
        ("[1,48,0,1 S1(1x0)1,0]", "S1(1x0)1,0", "depend on its batch"),
        ("[1,4,0,1 Mp8,2]", "Mp8,2", "nothing is left"),
        ("[1,4,0,1 Cr3,3,6 Gn4]", "Gn4", "6 channels"),
        ("[1,4,0,1 Cr3,3,0]", "Cr3,3,0", "at least 1"),
        ("[1,4,0,1 Do1.5]", "Do1.5", "rate below 1"),
        ("[1,4,0,1 (I Mp1,2) Lfys2]", "Mp1,2", "must agree"),
        ("[1,4,0,1 I{a} Do{a}]", "Do{a}", "already named"),
        ("[1,4,0,1 (I Do]", "]", ") was expected"),
        ("[1,4,0,1 Lfys2", "[", "never closed"),
        ("[1,4,0,1 Lfys2] Do", "Do", "after the closing"),
        ("[1,0,0,1 Lfys2]", "1,0,0,1", "one height"),
        ("[Lfys2]", "Lfys2", "starts with the input"),
        ("[1,2000,0,1 Lfys2]", "1,2000,0,1", "at most 1,024 pixels high"),
        ("[1,1,0,1 Lbx99999]", "Lbx99999", "of at most 200,000,000"),
        ("[1,1,0,1 Cr1,1,9999 Cr9,9,9999]", "Cr9,9,9999", "of at most 200,000,000"),
        ("[1,48,0,1 Cr1,1,99999]", "Cr1,1,99999", "over 1,000,000"),
        ("[1,1,0,1 Cr1,3,2,1,1,1,99999]", "Cr1,3,2,1,1,1,99999", "at most 1024"),
        pytest.param(f"[1,1,0,1 {'(' * 5000}I", "(", "at most 32 deep", id="depth"),
        pytest.param(f"[1,1,0,1 {'I ' * 500}Do]", "Do", "at most 500 layers", id="layers"),
        ("[1,1,0,1 Cr1,1,30000000]", "Cr1,1,30000000", "over 1,000,000 channels"),
    ],
)
def test_a_bad_spec_points_at_its_block(spec, block, reason):
    with pytest.raises(ValueError, match=re.escape(reason)) as caught:
        build(spec)
    *_, shown, marks = str(caught.value).split("\n")
    assert shown[marks.index("^") : len(marks)] == block


SIZES = st.sampled_from([0, 1, 1, 1, 2, 2, 3, 4, 10**20])
FORMS = (
    "Cr{},{},{} Ct3,{},2,{},{} Mp{},{} Gn{} Lbx{} Gfys{} S1({}x{})1,3 S2(0x{})2,3 A3,{} Do0.{} I"
)
BLOCKS = st.builds(str.format, st.sampled_from(FORMS.split()), SIZES, SIZES, SIZES)
LAYERS = st.recursive(
    BLOCKS,
    lambda inner: st.builds(
        str.format, st.sampled_from(["[{}]", "({})"]), st.lists(inner, min_size=1).map(" ".join)
    ),
    max_leaves=4,
)


@given(LAYERS)
def test_any_sound_spec_survives_printing_and_is_built_or_refused(layers):
    text = f"[1,4,0,1 {layers} S1(1x0)1,3]"
    assert str(parse(text)) == text
    assert parse(str(named := parse(text).with_output(5))) == named
    try:
        network = jt.zoo.VGSL(5, vgsl=text, rngs=nnx.Rngs(0))
    except jt.JaxtrainError as error:
        assert "^" in str(error)
    else:
        shapes = jax.eval_shape(
            lambda: nnx.clone(network)(np.zeros((2, 4, 64, 1)), np.ones(2, int))
        )
        assert (shapes[0].shape[::2], shapes[1].shape) == ((2, 5), (2,))


@given(
    st.lists(BLOCKS | st.sampled_from([*"[]() ,{}x", "1,4,0,1 ", "9" * 5000]) | st.text(max_size=2))
)
def test_any_text_is_parsed_or_refused_in_a_few_lines(pieces):
    try:
        spec = parse("[" + "".join(pieces))
    except jt.JaxtrainError as error:
        assert "spec" in str(error) and len(str(error)) < 1500
    else:
        assert list(blocks(parse(str(spec)).body)) == list(blocks(spec.body))


def test_the_longest_spec_can_be_read_again_with_its_output():
    stored = str(parse(f"[1,1,0,1 {'I ' * 500}]").with_output(5))
    assert str(parse(stored)) == stored
