"""A GAN on two `jt.Step`s, with checkpoints and early stopping in a loop of your own.

The data is a ring of eight Gaussians. Each objective calls the other `jt.Model`, which its step
reads but does not train. A GAN's losses say little, so the stopper follows the samples' quality.

    python examples/gan.py

The run is kept in runs/gan. Run it again and it goes on from its last epoch, or if it had ended,
just loads its best. Delete the folder to start afresh.
"""

import functools

import jax
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

ANGLES = np.linspace(0, 2 * np.pi, 8, endpoint=False)
MODES = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=-1)
SPREAD = 0.15
NOISE_SIZE = 8
EPOCHS, STEPS_PER_EPOCH, BATCH_SIZE = 15, 100, 256


def real_batch(rng: np.random.Generator) -> np.ndarray:
    return rng.normal(rng.choice(MODES, BATCH_SIZE), SPREAD).astype(np.float32)


def mlp(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    activation = functools.partial(nnx.leaky_relu, negative_slope=0.2)
    return nnx.Sequential(
        nnx.Linear(inputs, 64, rngs=rngs),
        activation,
        nnx.Linear(64, 64, rngs=rngs),
        activation,
        nnx.Linear(64, outputs, rngs=rngs),
    )


def noise(key: jax.Array, rows: int) -> jax.Array:
    return jax.random.normal(key, (rows, NOISE_SIZE))


def quality(generator: jt.Model) -> float:
    """Return the share of samples that lie near a mode, counting at most an eighth for each."""
    samples = np.asarray(generator(noise(jax.random.key(0), 4000)))
    near = np.linalg.norm(samples[:, None] - MODES, axis=-1) < 3 * SPREAD
    return np.minimum(near.mean(axis=0), 1 / len(MODES)).sum()


def main(seed: int = 0) -> None:
    rngs = nnx.Rngs(seed)
    generator = jt.Model("generator", mlp(NOISE_SIZE, 2, rngs))
    discriminator = jt.Model("discriminator", mlp(2, 1, rngs))
    untrained = quality(generator)

    def discriminator_loss(net: nnx.Module, real: jax.Array, *, context: jt.Context) -> jt.Loss:
        fake = generator(noise(context.key, len(real)))
        return jt.Loss(nnx.softplus(-net(real)) + nnx.softplus(net(fake)))

    def generator_loss(net: nnx.Module, real: jax.Array, *, context: jt.Context) -> jt.Loss:
        fake = net(noise(context.key, len(real)))
        return jt.Loss(nnx.softplus(-discriminator(fake)))

    adam = optax.adam(3e-3, b1=0.5, b2=0.99)
    d_step = jt.Step(discriminator, discriminator_loss, adam)
    g_step = jt.Step(generator, generator_loss, adam)
    # Quality stays low for a while before the modes appear, so patience only counts above 50%.
    stopper = jt.EarlyStopping("quality", mode="max", patience=1, start_after=0.5)
    fresh = d_step.init(seed), g_step.init(seed + 1), stopper.init()

    with jt.Checkpoints("runs/gan") as saved:
        d_state, g_state, stopping = saved.latest(fresh)
        g_step.write(g_state)
        print(f"Starting after epoch {stopping.epoch}.")

        while stopping.epoch < EPOCHS and not stopping.should_stop:
            epoch = int(stopping.epoch) + 1
            rng = np.random.default_rng([seed, epoch])  # So a resumed run draws the same batches.
            for _ in range(STEPS_PER_EPOCH):
                real = real_batch(rng)
                d_state, _ = d_step(d_state, real)
                d_step.write(d_state)  # The other objective sees the model, not this state.
                g_state, _ = g_step(g_state, real)
                g_step.write(g_state)

            score = quality(generator)
            stopping = stopper.update(stopping, score)
            saved.save(epoch, (d_state, g_state, stopping), best=stopping.best_epoch == epoch)
            print(f"epoch {epoch}: quality {score:.1%}")

        _, g_state, best = saved.best(fresh)

    g_step.write(g_state)
    print(f"Quality: {quality(generator):.1%} at epoch {best.epoch} (untrained {untrained:.1%})")


if __name__ == "__main__":
    main()
