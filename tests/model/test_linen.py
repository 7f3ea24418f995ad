import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from regression import assert_same, fit, snapshot, squared_error, table

import jaxtrain as jt

DATA = table()
X = DATA["x"]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train: bool):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(6)(x))
        return nn.Dense(1, name="eval")(nn.Dropout(0.3, deterministic=not train)(x))

    def doubled(self, x, train: bool):
        return 2 * self(x, train)


class Counter(nn.Module):
    @nn.compact
    def __call__(self, x):
        total = self.variable("recurrent", "total", jnp.zeros, (1, 3))
        total.value = total.value + x
        return total.value


def test_a_linen_module_computes_what_linen_computes():
    model = jt.Model("q", Net(), X, seed=3)
    expected = Net().apply(Net().init(jax.random.key(3), X, False), X, False)
    np.testing.assert_array_equal(model(X), expected)
    np.testing.assert_array_equal(model.module.doubled(X), 2 * expected)
    assert "Dense_0/kernel" in model.get_parameters()
    assert "BatchNorm_0/mean" in model.get_parameters(grad_only=False)


def test_a_linen_module_needs_example_inputs():
    with pytest.raises(ValueError, match="example_inputs"):
        jt.Model("q", Net())


def test_fit_sets_the_train_argument_and_shallow_copies_follow():
    model = jt.Model("q", Net(), example_inputs=(X,))
    actor, target, before = model.shallowcopy(), model.deepcopy("target"), snapshot(model)
    run = fit(model, valid=jt.data.arrays(DATA, 16), epochs=4)
    assert snapshot(model)["BatchNorm_0/mean"].any()
    assert_same(actor, model)
    assert_same(target, before)
    by_hand = float(squared_error(actor, DATA).values.mean())
    assert run.history[-1]["val_loss"] == pytest.approx(by_hand, rel=1e-4)
    model(X, train=True)
    assert_same(actor, model)


def test_the_recurrent_collection_is_recurrent_state():
    model = jt.Model("r", Counter(), X)
    assert model.internal_state_shapes() == {"total": (3,)}
    model(X[:2])
    np.testing.assert_allclose(model(X[:2]), 2 * X[:2])


def test_a_linen_module_trains_in_bfloat16():
    seen = set()

    def objective(net, batch):
        seen.add(net(batch["x"]).dtype)
        return squared_error(net, batch)

    fit(jt.Model("q", nn.Dense(1), X), objective, precision="bfloat16")
    assert seen == {jnp.dtype(jnp.bfloat16)}
