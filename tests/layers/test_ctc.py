import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt


def problem(time, longest, classes=12):
    rng = np.random.default_rng(time)
    logits = 2 * rng.normal(size=(4, time, classes)).astype("f")
    frames, lengths = np.array([time, time - 1, time // 2, 3]), np.array([longest, 0, 3, 1])
    return logits, frames, rng.integers(1, 4, (4, longest)), lengths


def ours(logits, *rest):
    return jt.layers.ctc_loss(logits, *rest).values


def optaxs(logits, frames, labels, lengths):
    paddings = [
        np.arange(x.shape[1]) >= n[:, None] for x, n in ((logits, frames), (labels, lengths))
    ]
    return optax.ctc_loss(logits, paddings[0] * 1.0, labels, paddings[1] * 1.0)


def value_and_grad(losses, logits, *rest):
    values, pullback = jax.vjp(lambda logits: losses(logits, *rest), logits)
    return values, pullback(jnp.arange(1, len(logits) + 1, dtype=values.dtype))[0]


@pytest.mark.parametrize(("time", "longest", "tolerance"), [(12, 5, 2e-5), (1000, 200, 5e-3)])
def test_the_loss_has_optaxs_values_and_gradients(time, longest, tolerance):
    logits, *rest = problem(time, longest)
    values, grads = value_and_grad(ours, logits, *rest)
    with jax.enable_x64():
        expected = jax.device_get(value_and_grad(optaxs, logits.astype(float), *rest))
    np.testing.assert_allclose(values, expected[0], rtol=1e-5)
    np.testing.assert_allclose(ours(logits, *rest), expected[0], rtol=1e-5)
    np.testing.assert_allclose(grads, expected[1], atol=tolerance)


def test_the_loss_adds_up_every_path_that_spells_the_labels():
    chances = np.random.default_rng(0).dirichlet(np.ones(3), size=5)
    total = sum(
        chances[range(5), path].prod()
        for path in itertools.product(range(3), repeat=5)
        if [x for x, _ in itertools.groupby(path) if x] == [2, 2, 1]
    )
    assert ours(np.log(chances)[None], [5], [[2, 2, 1]], [3]) == pytest.approx(-np.log(total))


def test_padding_may_hold_anything():
    logits, frames, labels, lengths = problem(12, 5)
    dirty = np.where(np.arange(12)[:, None] < frames[:, None, None], logits, np.nan)
    odd = np.where(np.arange(5) < lengths[:, None], labels, -7)
    found = value_and_grad(ours, dirty, frames, odd, lengths)
    jax.tree.map(np.testing.assert_array_equal, found, value_and_grad(ours, *problem(12, 5)))
    assert not found[1][3, 3:].any()


def test_a_row_with_too_few_frames_has_no_weight_and_no_gradient():
    logits, _, _, _ = problem(12, 5)
    rest = [4, 5, 0, 0], np.tile([1, 1, 2, 2, 3], (4, 1)), [4, 3, 1, 0]
    loss = jt.layers.ctc_loss(logits, *rest)
    assert loss.weights.tolist() == [0, 1, 0, 1]
    values, grads = value_and_grad(ours, logits, *rest)
    assert (values > 0).tolist() == grads.any(axis=(1, 2)).tolist() == [False, True, False, False]


def test_a_class_that_is_ruled_out_leaves_the_loss_finite():
    logits, *rest = problem(12, 5)
    logits[..., -1] = -np.inf
    values, grads = value_and_grad(ours, logits, *rest)
    np.testing.assert_allclose(values, optaxs(logits[..., :-1], *rest), rtol=1e-5)
    assert np.isfinite(grads).all()


def test_no_labels_at_all_cost_the_blanks():
    found = ours(np.zeros((1, 3, 4), jnp.bfloat16), [3], np.zeros((1, 0), int), [0])
    assert found.dtype == np.float32 and found == pytest.approx(3 * np.log(4))


@pytest.mark.parametrize(("label", "length"), [(0, 2), (3, 2), (1, 3), (1, -1)])
def test_a_label_or_length_out_of_range_is_refused(label, length):
    arguments = np.zeros((2, 9, 3)), np.array([9, 9]), np.array([[1, 2], [2, label]])
    with pytest.raises(ValueError, match=r"Row 1 has the labels .* Labels go from 1 to 2"):
        ours(*arguments, [2, length])
    assert np.isnan(jax.jit(ours)(*arguments, np.array([2, length]))).tolist() == [False, True]


def test_optaxs_masks_are_not_taken_for_counts():
    with pytest.raises(ValueError, match="frames must be a count for each of the 2 rows"):
        ours(np.zeros((2, 9, 3)), np.zeros((2, 9)), np.ones((2, 2), int), [2, 2])


def test_the_loss_has_second_derivatives():
    logits, *rest = problem(12, 5)

    def curvature(losses):
        return jax.jit(lambda x: jax.jvp(jax.grad(lambda x: losses(x, *rest).sum()), [x], [x])[1])

    np.testing.assert_allclose(curvature(ours)(logits), curvature(optaxs)(logits), atol=1e-3)


def test_decoding_merges_repeats_and_stops_at_each_rows_end():
    logits = jnp.eye(4)[np.array([[3, 3, 0, 3, 1, 1], [0, 2, 2, 1, 3, 3], [1, 1, 1, 1, 1, 1]])]
    decoded = jt.layers.ctc_decode(logits, [6, 4, 0])
    assert [labels.tolist() for labels in decoded] == [[3, 3, 1], [2, 1], []]
