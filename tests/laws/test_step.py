"""The law of the step: sharded or not, on any devices, `jt.Step` trains as a plain Flax loop does.

A new layer, loss, optimiser or option joins the law with an entry in one of the tables. Each entry
is tried at least once, with seeded partners from the other tables.
"""

import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from regression import assert_same

import jaxtrain as jt

ROWS, TIMES, WIDTH, STEPS = 7, 3, 8, 3  # Four devices don't divide the rows.


class Usage(nnx.Module):
    """Accumulates sums, counts and extremes, as a codebook or a quantiser does."""

    def __init__(self, rngs):
        self.total, self.lowest = nnx.Variable(jnp.zeros(WIDTH)), nnx.Variable(jnp.array(jnp.inf))
        self.hits, self.seen = (nnx.Variable(jnp.zeros(n, jnp.int32)) for n in (WIDTH, ()))

    def __call__(self, x):
        self.total[...] += x.sum((0, 1))
        self.lowest[...] = jnp.minimum(self.lowest[...], x.min())
        self.hits[...] = self.hits[...].at[x.argmax(-1)].add(1)
        self.seen[...] += len(x)
        return x


class Calls(nnx.Module):
    """Accumulates what no device's rows enter."""

    def __init__(self, rngs):
        self.count = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.count[...] += 1
        return x / self.count[...]


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, grad: (jnp.clip(grad, -0.02, 0.02),))


class Clipping(nnx.Module):
    """Its backward pass is not linear, for an activation and for a weight."""

    def __init__(self, rngs):
        self.scale = nnx.Param(jnp.ones(WIDTH))

    def __call__(self, x):
        return clip_gradient(x) * clip_gradient(self.scale[...])


class LinenNorm(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        return linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)


LAYERS = {
    "list": lambda rngs: nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), jnp.tanh),
    "layer-norm": lambda rngs: nnx.LayerNorm(WIDTH, rngs=rngs),
    "batch-norm": lambda rngs: jt.layers.BatchNorm(WIDTH, momentum=0.5),
    "flax-batch-norm": lambda rngs: nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs),
    "linen": lambda rngs: jt.Model("norm", LinenNorm(), jnp.ones((1, TIMES, WIDTH))).module,
    "convolution": lambda rngs: nnx.Conv(WIDTH, WIDTH, (2,), rngs=rngs),
    "gru": lambda rngs: jt.layers.GRU(WIDTH, WIDTH, rngs=rngs),
    "usage": Usage,
    "calls": Calls,
}


class Net(nnx.Module):
    def __init__(self, layer):
        rngs, ones = nnx.Rngs(0), nnx.initializers.ones
        self.encoder = nnx.Linear(2, WIDTH, bias_init=ones, rngs=rngs)
        self.layer = (LAYERS | {"clipping": Clipping})[layer](rngs)
        self.head = nnx.Linear(WIDTH, 2, bias_init=ones, rngs=rngs)

    def __call__(self, x):
        return self.head(self.layer(jnp.sin(self.encoder(x))).mean(axis=1))


def contrastive(z, batch):
    labels = jnp.arange(len(z))
    return optax.softmax_cross_entropy_with_integer_labels(z @ batch["y"].T, labels), 1.0


# Each gives the values and the weights of a loss, from the network's output.
LOSSES = {
    "squared": lambda z, batch: (((z - batch["y"]) ** 2).sum(1), 1.0),
    "weighted": lambda z, batch: ((z - batch["y"]) ** 2, batch["weight"]),
    "contrastive": contrastive,
    "correlation": lambda z, batch: (((z - z.mean(0) / 2) * batch["y"]).sum(1), 1.0),
}
COMPARING = {"contrastive", "correlation"}


def by_path(choose):
    return lambda tree: jax.tree.map_with_path(lambda at, _: choose(keys_of(at)), tree)


def keys_of(path):
    return [getattr(key, "key", None) for key in path]


OPTIMIZERS = {
    "partition": optax.partition(
        {"encoder": optax.set_to_zero(), "layer": optax.adam(0.02), "head": optax.sgd(0.1)},
        by_path(lambda keys: keys[0]),
    ),
    "decay-mask": optax.adamw(0.02, weight_decay=2.0, mask=by_path(lambda x: "bias" not in x)),
    "masked": optax.chain(
        optax.masked(optax.scale(3.0), by_path(lambda keys: keys[:2] == ["head", "kernel"])),
        optax.sgd(optax.linear_schedule(0.05, 0.01, STEPS), momentum=0.9),
    ),
    "multi-steps": optax.MultiSteps(optax.lamb(0.05), 2).gradient_transformation(),
    "contrib-muon": optax.contrib.muon(0.02),
} | {name: jt.optim.named(name, lr=0.02) for name in jt.optim.OPTIMIZERS}

OPTIONS = {
    "usual": {},
    "clipped": {"clip_norm": 0.3},
    "accumulated": {"accumulate": 2},
    "averaged": {"ema": 0.5},
    "unchecked": {"skip_nonfinite": False},
}


def combinations():
    rng, tables = random.Random(0), (LAYERS, LOSSES, OPTIMIZERS, OPTIONS)
    columns = [rng.sample(list(table), len(table)) for table in tables]
    for number in range(max(map(len, tables))):
        layer, loss, optimizer, options = (x[number % len(x)] for x in columns)
        if loss in COMPARING and "accumulate" in OPTIONS[options]:  # That pair is refused.
            yield layer, "weighted", optimizer, options, False
            options = "usual"
        yield layer, loss, optimizer, options, layer == "usage" or number % 4 == 3
    yield "clipping", "weighted", "masked", "usual", False  # Accumulating would change its result.


def batches():
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        x, y = rng.normal(size=(ROWS, TIMES, 2)), rng.normal(size=(ROWS, 2))
        batch = {"x": x, "y": y, "weight": rng.integers(0, 3, (ROWS, 2))}
        yield jax.tree.map(np.float32, batch)


def plain_loop(net, loss, optimizer, clip_norm=None, accumulate=1, ema=0.0, skip_nonfinite=True):
    """Return the loss of each step, and the variables at the end."""
    if not isinstance(optimizer, optax.GradientTransformation):
        optimizer = optimizer.build()
    if clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(clip_norm), optimizer)

    def mean_loss(net, batch):
        total, weight, size = 0, 0, -(-ROWS // accumulate)
        for start in range(0, ROWS, size):
            part = {name: x[start : start + size] for name, x in batch.items()}
            values, weights = loss(net(part["x"]), part)
            total += (values * weights).sum()
            weight += (jnp.ones_like(values) * weights).sum()
        return total / weight

    @nnx.jit
    def step(net, loop, batch):
        value, grads = nnx.value_and_grad(mean_loss)(net, batch)
        loop.update(net, grads)
        return value

    net.train()
    model, loop = jt.Model("plain", net), nnx.Optimizer(net, optimizer, wrt=nnx.Param)
    losses, history = [], []
    for batch in batches():
        losses.append(step(net, loop, batch))
        history.append(model.get_parameters())
    shares = ema ** np.arange(STEPS)[::-1]
    average = jax.tree.map(lambda *x: np.average(x, axis=0, weights=shares), *history)
    return losses, model.get_parameters(grad_only=False) | average


@pytest.mark.parametrize(
    ("layer", "loss", "optimizer", "options", "on_a_mesh"), list(combinations())
)
def test_a_step_trains_as_a_plain_loop_does(layer, loss, optimizer, options, on_a_mesh, caplog):
    loss, optimizer, options = LOSSES[loss], OPTIMIZERS[optimizer], OPTIONS[options]
    expected_losses, expected = plain_loop(Net(layer), loss, optimizer, **options)

    def objective(net, batch):
        return jt.Loss(*loss(net(batch["x"]), batch))

    sharded = {"shard": True, "devices": 4}
    if on_a_mesh and jax.device_count() == 4:
        sharded["devices"] = jax.make_mesh((2, 2), ("data", "model"))
    for placement in ({"devices": 1}, {"devices": 4}, sharded):
        model, losses = jt.Model("q", Net(layer)), []
        step = jt.Step(model, objective, optimizer, **placement, **options)
        state = step.init()
        for batch in batches():
            state, metrics = step(state, batch)
            losses.append(metrics["loss"])
        step.write(state)
        np.testing.assert_allclose(losses, expected_losses, rtol=1e-4, atol=1e-5)
        assert_same(model, expected, 2e-4)
    assert caplog.messages == []


def test_every_option_of_a_step_is_in_the_law():
    parameters = inspect.signature(jt.Step).parameters.values()
    options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    # Rounding to bfloat16 has no plain loop that it must equal.
    assert options == {"devices", "shard", "precision"}.union(*OPTIONS.values())
