"""Objectives that need a whole batch are found, and get its real rows alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from regression import assert_same, fit, linear, mlp, squared_error, table

import jaxtrain as jt
from jaxtrain._train._objective import Objective
from jaxtrain._train._row_flow import row_use

SIDE = 4  # Rows, steps and features, so that no size gives an axis away.


def use_of(module, losses):
    def objective(net, batch):
        return jt.Loss(losses(net, batch["x"], batch["label"]))

    batch = {"x": np.ones((SIDE, SIDE, SIDE), np.float32), "label": np.zeros(SIDE, np.int32)}
    return row_use(Objective(jt.Model("q", module), objective), batch, training=True)


def dense(rngs):
    return nnx.Linear(SIDE, SIDE, rngs=rngs)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def info_nce(a, b):
    return cross_entropy(a @ b.T, jnp.arange(len(a)))


COMPARING = {
    "info-nce": info_nce,
    "jitted": jax.jit(info_nce),
    "einsum": lambda a, b: jax.nn.logsumexp(jnp.einsum("id,jd->ij", a, b), axis=1),
    "distances": lambda a, b: ((a[:, None] - b[None]) ** 2).sum(-1).min(1),
    "vmap": lambda a, b: jax.vmap(lambda row: jax.nn.logsumexp(b @ row))(a),
    "centred": lambda a, b: (a - a.mean(axis=0)) * b,
    "covariance": lambda a, b: jnp.full(len(a), ((a.T @ b) ** 2).sum()),
    "listwise": lambda a, b: jax.nn.log_softmax(a[:, 0]) * b[:, 0],
    "rolled-negatives": lambda a, b: a * (b - jnp.roll(b, 1, axis=0)),
    "reversed-negatives": lambda a, b: a * (b - b[::-1]),
    "permuted-negatives": lambda a, b: a * (b - b[np.random.default_rng(0).permutation(len(b))]),
    "first-row": lambda a, b: a * b[0],
    "neighbours": lambda a, b: a * jnp.concatenate([b[1:], b[:1]]),
    "ranks": lambda a, b: a[:, 0] * b[:, 0].argsort(),
    "risk-sets": lambda a, b: a - jnp.exp(b).cumsum(0),
    "simclr": lambda a, b: info_nce(jnp.vstack([a, b]), jnp.vstack([b, a])).reshape(2, -1).sum(0),
}


def comparing(name):
    return lambda net, x, _: COMPARING[name](net(x[:, 0]), net(x[:, 1]))


@pytest.mark.parametrize("name", COMPARING)
def test_a_loss_that_compares_rows_is_found(name):
    use = use_of(dense(nnx.Rngs(0)), comparing(name))
    assert use.needs_whole_batch and use.compares


@pytest.mark.parametrize(
    "losses",
    [
        lambda net, x, _: net(x) / len(x),
        lambda net, x, _: net(x) / np.sqrt(len(x)),
        lambda net, x, _: net(x) / jnp.sqrt(len(x) - 1),
        lambda net, x, _: net(x) * np.log(len(x) + np.arange(SIDE)),
        lambda net, x, _: net(x) * np.full((len(x), 1, 1), 1 / len(x)),
        lambda net, x, _: net(x) * jnp.linspace(0, 1, len(x))[:, None, None],
        lambda net, x, _: net(x) * jnp.ones(len(x)).at[0].set(2)[:, None, None],
        lambda net, x, _: jax.lax.scan(lambda so_far, y: (so_far + y, so_far), x[0] * 0, net(x))[1],
    ],
    ids=["size", "root", "whole-number", "array", "same-in-each-row", "place", "first", "scan"],
)
def test_a_loss_that_depends_on_the_rows_number_or_order_gets_the_whole_batch(losses):
    assert use_of(dense(nnx.Rngs(0)), losses).needs_whole_batch


def applied(net, x, _):
    return net(x) ** 2


def attention(rngs):
    return nnx.MultiHeadAttention(2, SIDE, decode=False, dropout_rate=0.1, rngs=rngs)


ORDINARY = {
    "padded": (dense, lambda net, x, _: jnp.pad(net(x[:, 0]), ((0, 0), (2, 2)), mode="edge")),
    "square": (dense, lambda net, x, label: cross_entropy(net(x.mean(1)), label)),
    "cross-entropy": (dense, lambda net, x, label: cross_entropy(net(x[:, 0]), label)),
    "one-hot": (dense, lambda net, x, y: optax.softmax_cross_entropy(net(x[:, 0]), jnp.eye(4)[y])),
    "chosen-action": (dense, lambda net, x, y: net(x[:, 0])[jnp.arange(len(x)), y]),
    "cosine": (dense, lambda net, x, _: optax.cosine_distance(net(x[:, 0]), x[:, 1])),
    "time-major": (dense, lambda net, x, _: net(x.swapaxes(0, 1)).cumsum(0).sum((0, 2))),
    "folded-time": (dense, lambda net, x, _: net(x.reshape(-1, SIDE)).reshape(len(x), -1)),
    "stacked-views": (dense, lambda net, x, _: jnp.stack([net(x), net(-x)]).mean(0)),
    "joined-views": (dense, lambda net, x, _: jnp.subtract(*jnp.split(net(jnp.vstack([x, x])), 2))),
    "gram": (dense, lambda net, x, _: jax.vmap(lambda row: net(row) @ row.T)(x)),
    "input-gradient": (dense, lambda net, x, _: jax.grad(lambda x: jnp.tanh(net(x)).sum())(x)),
    "weight-decay": (dense, lambda net, x, _: net(x) + (net.kernel[...] ** 2).sum()),
    "ctc": (dense, lambda net, x, y: optax.ctc_loss(net(x), x[..., 0], y[:, None], x[:, :1, 0])),
    "dropout": (lambda r: nnx.Sequential(dense(r), nnx.Dropout(0.1, rngs=r)), applied),
    "own-batch-norm": (lambda r: jt.layers.BatchNorm(SIDE, rngs=r), applied),
    "layer-norm": (lambda r: nnx.LayerNorm(SIDE, rngs=r), applied),
    "group-norm": (lambda r: nnx.GroupNorm(SIDE, 2, rngs=r), applied),
    "attention": (attention, applied),
    "convolution": (lambda r: nnx.Conv(SIDE, SIDE, (3,), rngs=r), applied),
    "rnn": (lambda r: nnx.RNN(nnx.GRUCell(SIDE, SIDE, rngs=r)), applied),
    "own-lstm": (lambda r: jt.layers.LSTM(SIDE, SIDE, rngs=r), applied),
    "embedding": (lambda r: nnx.Embed(SIDE, SIDE, rngs=r), lambda net, _, y: net.attend(net(y))),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_loss_is_shared_out_by_rows(name):
    make, losses = ORDINARY[name]
    use = use_of(make(nnx.Rngs(0)), losses)
    assert not use.needs_whole_batch and not use.compares


def test_flaxs_batch_norm_needs_the_whole_batch_but_may_accumulate():
    use = use_of(nnx.BatchNorm(SIDE, rngs=nnx.Rngs(0)), applied)
    assert use.needs_whole_batch and not use.compares


def centred(net, batch):
    error = net(batch["x"])[:, 0] - batch["y"]
    return jt.Loss((error - error.mean() / 2) ** 2)


def test_a_loss_that_compares_rows_is_refused_with_accumulate():
    with pytest.raises(jt.JaxtrainError, match="accumulate=1"):
        fit(linear(), centred, accumulate=2)


DATA = table(13)
PARTS = [{name: x[start : start + 5] for name, x in DATA.items()} for start in (0, 5, 10)]


def plain_loop(net, objective, epochs):
    for batch in PARTS * epochs:
        grads = nnx.grad(lambda net, batch: objective(net, batch).values.mean())(net, batch)
        nnx.update(net, jax.tree.map(lambda x, g: x - 0.05 * g, nnx.state(net, nnx.Param), grads))


@pytest.mark.parametrize("resident", [True, False])
def test_a_short_last_batch_is_trained_on_and_scored_without_padding(resident, caplog):
    model, plain = mlp(norm=nnx.BatchNorm), mlp(norm=nnx.BatchNorm)
    plain_loop(plain.module, centred, epochs=2)
    data = jt.data.arrays(DATA, 5, shuffle=False, resident=resident)
    record = fit(model, centred, data, valid=data, full_batch=True).history[-1]
    assert_same(model, plain, 1e-4)
    losses = np.concatenate([centred(plain.eval(), batch).values for batch in PARTS])
    assert [record["val_loss"], record["full_loss"]] == pytest.approx([losses.mean()] * 2, 1e-4)
    predicted = jt.predict(model, lambda net, batch: centred(net, batch).values, data)
    np.testing.assert_allclose(predicted, losses, atol=1e-4)
    assert caplog.messages == []


def test_an_ensembles_members_get_whole_batches_too():
    def make(seed):
        return mlp(norm=nnx.BatchNorm, seed=seed)

    data = jt.data.arrays(DATA, 5, shuffle=False)
    options = {"optimizer": optax.sgd(0.05), "epochs": 1, "progress": False}
    ensemble = jt.fit_ensemble(make, squared_error, data, members=2, **options)
    plain_loop((plain := make(1)).module, squared_error, epochs=1)
    assert_same(ensemble.models[1], plain, 1e-4)


def test_arrays_without_batches_are_not_cut_if_rows_are_mixed():
    model, data = linear(), table(300)
    expected = np.asarray(centred(model, data).values)
    assert jt.evaluate(model, centred, data)["loss"] == pytest.approx(expected.mean(), rel=1e-5)
    found = jt.predict(model, lambda net, batch: centred(net, batch).values, data)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(jt.JaxtrainError, match="batch_size"):
        jt.evaluate(model, centred, table(10_000))


def test_fewer_mixed_rows_than_devices_are_predicted():
    def centred(net, x):
        y = jnp.repeat(net(x), 100, axis=0).reshape(len(x), 100, -1)
        return y - y.mean(0)

    model = jt.Model("m", nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    np.testing.assert_allclose(jt.predict(model, centred, x), centred(model.module, x), atol=1e-5)


def test_a_linear_backward_rule_of_the_users_own_leaves_the_batch_in_shares():
    @jax.custom_vjp
    def straight_through(x):
        return jnp.round(x)

    straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, grad: (grad * (abs(x) < 1),))
    model = jt.Model("q", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    objective = Objective(model, lambda net, x: jt.Loss(straight_through(net(x)) ** 2))
    assert not row_use(objective, np.ones((4, 3), np.float32), training=True).needs_whole_batch
