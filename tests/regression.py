"""A small regression problem, and modules to solve it with."""

import jax
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt


def table(rows=50, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([1, -2, 0.5]) + 0.3}


def squared_error(net, batch):
    return jt.Loss((net(batch["x"])[:, 0] - batch["y"]) ** 2)


def linear(name="q", seed=0):
    return jt.Model(name, nnx.Linear(3, 1, rngs=nnx.Rngs(seed)))


class MLP(nnx.Module):
    def __init__(self, *, norm=jt.layers.BatchNorm, dropout=0.0, seed=0, width=6):
        rngs = nnx.Rngs(seed)
        self.hidden = nnx.Linear(3, width, use_bias=False, rngs=rngs)
        self.norm = norm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jax.nn.tanh(self.norm(self.hidden(x)))))


def mlp(name="q", **options):
    return jt.Model(name, MLP(**options))


def fit(model, objective=squared_error, train=None, **options):
    defaults = {"optimizer": optax.sgd(0.05), "epochs": 2, "progress": False}
    train = jt.data.arrays(table(), batch_size=16) if train is None else train
    return jt.fit(model, objective, train, **(defaults | options))


def snapshot(model):
    return {name: np.array(x) for name, x in model.get_parameters(grad_only=False).items()}


def assert_same(first, second, tolerance=0.0):
    """Compare models or snapshots: bit for bit, unless a tolerance is given."""
    first, second = (snapshot(x) if isinstance(x, jt.Model) else x for x in (first, second))
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(
            first[name], second[name], rtol=tolerance, atol=tolerance, err_msg=name, equal_nan=False
        )


def scripted(values, start=0):
    """An `evaluate` that reports these values of `val_loss`, one an evaluation."""
    remaining = iter(values[start:])
    return lambda model: {"loss": next(remaining)}


def lowered(loop, *platforms):
    """The text of the program that a loop's step is on these platforms."""
    step, call = loop.step, loop.train.example()
    program = jax.jit(step.program(call, training=True))
    exported = jax.export.export(program, platforms=platforms)(loop.state, step._read_only(), call)
    return exported.mlir_module()
