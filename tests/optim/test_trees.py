"""Masks and labels pick the parameters that they were written to pick, or are refused."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.traverse_util import path_aware_map
from regression import mlp, snapshot, squared_error, table

import jaxtrain as jt

NAMES = ["head/bias", "head/kernel", "hidden/kernel", "norm/bias", "norm/scale"]
BIASES, HEAD = {"head/bias", "norm/bias"}, {"head/bias", "head/kernel"}


def by_path(pick):
    return lambda tree: jax.tree.map_with_path(lambda path, _: pick(path), tree)


def held_by(mask, model=None):
    """Return the parameters that a step leaves alone if it freezes those that `mask` picks."""
    model = model or mlp()
    optimizer = optax.chain(optax.sgd(0.1), optax.masked(optax.set_to_zero(), mask))
    step, before = jt.Step(model, squared_error, optimizer, devices=1), snapshot(model)
    step.write(step(step.init(), table(8))[0])
    return {name for name in NAMES if np.array_equal(snapshot(model)[name], before[name])}


def nested(pick):
    shape = nnx.to_pure_dict(nnx.state(mlp().module, nnx.Param))
    return by_path(pick)(nnx.State(shape))


def name_of(path):
    return jax.tree_util.keystr(path, simple=True, separator="/")


MASKS = {
    "last-key": (by_path(lambda path: path[-1].key == "bias"), BIASES),
    "first-key": (by_path(lambda path: path[0].key == "head"), HEAD),
    "text-or-key": (
        by_path(lambda path: "norm" in str(path) or path[-1].key == "bias"),
        BIASES | {"norm/scale"},
    ),
    "whole-name": (by_path(lambda path: name_of(path) == "head/bias"), {"head/bias"}),
    "state": (nested(lambda path: path[0].key == "head"), HEAD),
    "dict-of-layers": ({"head": True, "hidden": False, "norm": False}, HEAD),
    "linen": (lambda tree: path_aware_map(lambda path, _: path[-1] == "bias", tree), BIASES),
    "flat-dict": ({name: name in BIASES for name in NAMES}, BIASES),
    "flat-function": (lambda tree: {name: name.endswith("bias") for name in tree}, BIASES),
    "flat-exception": (
        lambda tree: {name: name.startswith("head") and "bias" not in name for name in tree},
        {"head/kernel"},
    ),
    "flat-items": (
        lambda tree: {name: x.ndim > 1 for name, x in tree.items()},
        {"head/kernel", "hidden/kernel"},
    ),
    "flat-suffix": (by_path(lambda path: path[-1].key.endswith("bias")), BIASES),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_picks_what_it_was_written_to_pick(name):
    mask, expected = MASKS[name]
    assert held_by(mask) == expected


@pytest.mark.parametrize(
    "pick",
    [
        lambda path: path[0].key.endswith("bias"),
        lambda path: path[0].key == "head/bias",
        lambda path: path[-1].key.startswith("head"),
        lambda path: path[0].key.startswith("head") and "bias" not in path[0].key,
        lambda path: "bias" in path[-1].key and not path[-1].key.startswith("head"),
    ],
)
def test_a_mask_that_takes_a_key_for_the_whole_name_is_refused(pick):
    with pytest.raises(jt.JaxtrainError, match="keystr"):
        held_by(by_path(pick))


def test_a_mask_may_cover_frozen_parameters():
    model = mlp()
    model.freeze("hidden")
    assert held_by(nested(lambda path: path[-1].key == "bias"), model) == BIASES | {"hidden/kernel"}


def test_a_mask_that_fits_no_tree_is_explained():
    with pytest.raises(jt.JaxtrainError, match=r"nested nnx\.State"):
        held_by({"tail": True})


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
        optax.partition(
            {"head": optax.adam(0.1), "hidden": optax.sgd(0.1, 0.9), "norm": optax.adafactor(0.1)},
            by_path(lambda path: name_of(path).split("/")[0]),
        ),
        optax.lbfgs(),
    ],
    ids=["masked", "partition", "lbfgs"],
)
def test_the_optimisers_state_is_stored_under_flat_names(optimizer):
    def shapes(state):
        return {jax.tree_util.keystr(at): x.shape for at, x in jax.tree.leaves_with_path(state)}

    state = jt.Step(model := mlp(), squared_error, optimizer, devices=1).init()
    assert shapes(state.optimizer) == shapes(jax.eval_shape(optimizer.init, model.get_parameters()))


def test_a_mask_that_fits_flat_and_nested_dicts_with_other_results_is_refused():
    with pytest.raises(jt.JaxtrainError, match="meant for either"):
        held_by(lambda tree: {name: np.ndim(x) > 1 for name, x in tree.items()})
