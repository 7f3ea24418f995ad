"""Learning from untranscribed lines: masked pretraining, and then fine-tuning on a few texts.

`jt.fit` teaches an encoder to redraw strips that were wiped out of lines. A recogniser then starts
from that encoder, and learns from the few lines that have a text.

    python examples/masked_pretraining.py
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxtrain as jt

HEIGHT, WIDTH = 16, 48
COLUMNS_A_FRAME, SHARE_WIPED = 2, 0.4
ENCODER = f"[1,{HEIGHT},0,1 Cr3,3,8 Mp2,2 Gn2 S1(1x0)1,3 Cr1,5,{WIDTH} Gn1]"


class Painter(nnx.Module):
    """Draws each frame's columns from the encoder's features."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = jt.zoo.VGSL(WIDTH, vgsl=ENCODER, rngs=rngs)
        self.mix = nnx.Conv(WIDTH, WIDTH, 3, rngs=rngs)
        self.paint = nnx.Linear(WIDTH, COLUMNS_A_FRAME * HEIGHT, rngs=rngs)

    def __call__(self, images: jax.Array, widths: jax.Array) -> jax.Array:
        features, _ = self.encoder(images, widths)
        columns = self.paint(nnx.gelu(self.mix(features)))
        return columns.reshape(len(images), -1, HEIGHT).swapaxes(1, 2)[..., None]


def redrawing(net: Painter, batch: jt.ocr.LineBatch, *, context: jt.Context) -> jt.Loss:
    rows, _, width, _ = batch.images.shape
    is_wiped = jax.random.bernoulli(context.key, SHARE_WIPED, (rows, width // COLUMNS_A_FRAME))
    is_wiped = is_wiped.repeat(COLUMNS_A_FRAME, axis=1)
    drawn = net(jnp.where(is_wiped[:, None, :, None], 0, batch.images), batch.widths)
    errors = ((drawn - batch.images) ** 2).mean(axis=(1, 3))  # For each column.
    return jt.Loss(errors, weights=is_wiped & (jnp.arange(width) < batch.widths[:, None]))


class Reader(jt.zoo.RecognizerNet):
    height = HEIGHT

    def __init__(
        self, spec: jt.zoo.RecognizerSpec, *, rngs: nnx.Rngs, pretrained: str | None = None
    ) -> None:
        painter = Painter(rngs)
        if pretrained is not None:
            jt.load_run(pretrained).restore(jt.Model("painter", painter))
        self.encoder = painter.encoder
        self.output = nnx.Linear(WIDTH, spec.classes, rngs=rngs)
        self.output.bias[0] = 3  # Most frames are blank.

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        features, frames = self.encoder(images, widths)
        return self.output(features), frames


def main(seed: int = 0) -> None:
    numbers = [str(x) for x in np.random.default_rng(seed).integers(10**5, 10**6, 400)]
    with tempfile.TemporaryDirectory() as folder:
        files = jt.ocr.synth(numbers, f"{folder}/lines", seed=seed)
        known, valid, test = files[:40], files[40:48], files[300:]
        shared = {"padding": 2, "dewarp": False, "augment": False, "seed": seed, "progress": False}

        lines = jt.ocr.lines(files[:300], height=HEIGHT, transcriptions="ignored", **shared)
        painter = jt.Model("painter", Painter(nnx.Rngs(seed)))
        optimizer = jt.optim.named("adam", lr=5e-3, schedule="cosine")
        options = {"epochs": 20, "seed": seed, "workdir": f"{folder}/painter", "progress": False}
        history = jt.fit(painter, redrawing, lines, optimizer=optimizer, **options).history
        print(f"Redrawing loss: {history[-1]['loss']:.4f} (at first {history[0]['loss']:.4f})")

        options = {"model_options": {"pretrained": f"{folder}/painter"}, "epochs": 30, "lr": 0.01}
        reader = jt.ocr.train(known, valid=valid, model=Reader, **options, **shared)
        error_rate, first = reader.test(test)["cer"], reader.run.history[0]["val_cer"]
        print(f"Character error rate: {error_rate:.1%} (after one epoch {first:.1%})")


if __name__ == "__main__":
    main()
