"""A recogniser without CTC: an attention decoder, which spells a line one character at a time.

The network brings its own `loss` and `decode`. `jt.ocr.train` does the rest, as for any other.

    python examples/attention_decoder.py
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

WIDTH, MOST_STEPS = 48, 8
ENCODER = "[1,16,0,1 Cr4,4,16,2,2 Gn4 S1(1x0)1,3 Cr1,3,48 Mp1,2 Gbx24]"


class Speller(jt.zoo.RecognizerNet):
    """Label 0 ends a text, and also stands before its first character."""

    height = 16

    def __init__(self, spec: jt.zoo.RecognizerSpec, *, rngs: nnx.Rngs) -> None:
        self.encoder = jt.zoo.VGSL(WIDTH, vgsl=ENCODER, rngs=rngs)
        self.embed = nnx.Embed(spec.classes, WIDTH, rngs=rngs)
        self.cell = nnx.GRUCell(2 * WIDTH, WIDTH, rngs=rngs)
        self.output = nnx.Linear(2 * WIDTH, spec.classes, rngs=rngs)

    def spell(self, images: jax.Array, widths: jax.Array, truth: jax.Array | None) -> jax.Array:
        """Return logits of shape (rows, steps, classes).

        Each step is told the label before it: the true one, or else the one that was chosen.
        """
        features, frames = self.encoder(images, widths)
        is_real = jnp.arange(features.shape[1]) < frames[:, None]

        def step(carry: tuple, true_label: jax.Array | None) -> tuple[tuple, jax.Array]:
            state, seen, label = carry
            state, query = self.cell(state, jnp.hstack([self.embed(label), seen]))
            attention = jax.nn.softmax(jnp.einsum("rfw,rw->rf", features, query), where=is_real)
            seen = jnp.einsum("rf,rfw->rw", attention, features)
            logits = self.output(jnp.hstack([query, seen]))
            return (state, seen, logits.argmax(-1) if truth is None else true_label), logits

        zeros = jnp.zeros((len(images), WIDTH))
        start = zeros, zeros, jnp.zeros(len(images), int)
        if truth is None:
            return jax.lax.scan(step, start, length=MOST_STEPS)[1].swapaxes(0, 1)
        return jax.lax.scan(step, start, truth.T)[1].swapaxes(0, 1)

    def loss(self, images: jax.Array, widths: jax.Array, labels: jax.Array) -> jt.Loss:
        truth = jnp.pad(labels, ((0, 0), (0, 1)))  # So that the longest text ends too.
        logits = self.spell(images, widths, truth)
        up_to_the_end = jnp.arange(truth.shape[1]) <= (labels != 0).sum(axis=1, keepdims=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, truth)
        return jt.Loss(losses, weights=up_to_the_end)

    def decode(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        chances = jax.nn.softmax(self.spell(images, widths, None))
        return chances.argmax(-1), chances.max(-1)


def main(seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    numbers = [str(rng.integers(10**digits)) for digits in rng.integers(2, 6, 700)]
    with tempfile.TemporaryDirectory() as folder:
        lines = jt.ocr.synth(numbers, folder, seed=seed)
        train, valid, test = lines[:570], lines[570:600], lines[600:]
        options = {"epochs": 12, "batch_size": 16, "lr": 0.01, "padding": 2, "augment": False}
        speller = jt.ocr.train(
            train, valid=valid, model=Speller, seed=seed, progress=False, **options
        )
        report = speller.test(test)
    first = speller.run.history[0]["val_cer"]
    print(f"Character error rate: {report['cer']:.1%} (after one epoch {first:.1%})")


if __name__ == "__main__":
    main()
