"""A contrastive encoder on several devices, with every other row of the batch as a negative.

Each item comes as two views, which share a few hidden factors under much louder noise. The encoder
learns to match a view with its partner. The objective is written as for one device, and its loss
is the same on any number of them.

    python examples/contrastive.py

It uses all of the machine's accelerators, or else splits the CPU into four devices.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

jax.config.update("jax_num_cpu_devices", 4)  # This must come before JAX's first computation.

FACTORS, FEATURES = 8, 32
TEMPERATURE = 0.1
BATCH_SIZE = 128
TRAIN_ITEMS, TEST_ITEMS = 2000, 300  # These leave last batches of 80 and 44 rows.

Pairs = dict[str, np.ndarray]  # "left" and "right", each of shape (items, FEATURES).


def make_pairs(rng: np.random.Generator, mixing: np.ndarray, items: int) -> Pairs:
    factors = rng.normal(size=(items, FACTORS))

    def view() -> np.ndarray:
        noise = rng.normal(scale=2.0, size=(items, FEATURES - FACTORS))
        return (np.hstack([factors, noise]) @ mixing).astype(np.float32)

    return {"left": view(), "right": view()}


def embed(net: nnx.Module, batch: Pairs) -> tuple[jax.Array, jax.Array]:
    """Return a unit vector for each left view and each right view."""
    left, right = net(batch["left"]), net(batch["right"])
    return unit(left), unit(right)


def unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def info_nce(net: nnx.Module, batch: Pairs) -> jt.Loss:
    left, right = embed(net, batch)
    logits = left @ right.T / TEMPERATURE  # Shape (rows, rows).
    partner = jnp.arange(len(logits))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, partner)
    return jt.Loss(losses, metrics={"accuracy": logits.argmax(axis=-1) == partner})


def retrieval(encoder: jt.Model, pairs: Pairs) -> float:
    """Return how often a left view's nearest right view, among all items, is its partner."""
    left, right = jt.predict(encoder, embed, pairs)
    nearest = (left @ right.T).argmax(axis=-1)
    return np.mean(nearest == np.arange(len(left)))


def main(seed: int = 0) -> None:
    rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
    mixing, _ = np.linalg.qr(rng.normal(size=(FEATURES, FEATURES)))  # A random rotation.
    train, test = make_pairs(rng, mixing, TRAIN_ITEMS), make_pairs(rng, mixing, TEST_ITEMS)
    layers = nnx.Linear(FEATURES, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 16, rngs=rngs)
    encoder = jt.Model("encoder", nnx.Sequential(*layers))
    untrained = retrieval(encoder, test)

    batches = jt.data.arrays(train, BATCH_SIZE)
    jt.fit(encoder, info_nce, batches, optimizer=optax.adam(3e-3), epochs=15, seed=seed)

    for devices in (jax.local_device_count(), 1):
        scores = jt.evaluate(encoder, info_nce, jt.data.arrays(test, BATCH_SIZE), devices=devices)
        print(f"devices={devices}: loss {scores['loss']:.5f}, accuracy {scores['accuracy']:.1%}")
    trained, chance = retrieval(encoder, test), 1 / TEST_ITEMS
    print(f"Retrieval: {trained:.1%} (untrained {untrained:.1%}, chance {chance:.1%})")


if __name__ == "__main__":
    main()
