"""A character language model, fed by Grain, that can be killed at any moment and resumed.

The text is Python's own help topics. The stream of batches never ends, so the run is counted in
steps. Each checkpoint also holds the position of Grain's iterator, so a resumed run reads no
earlier batch again, and ends with the very same parameters as an unbroken one.

    python examples/language_model.py    # Once it has printed a step or two: Ctrl-C, or kill -9.
    python examples/language_model.py    # Goes on from the last checkpoint.

The run is kept in runs/language_model. Delete the folder to start afresh. Grain works within this
process, and its telemetry is off unless you set ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY.
"""

from pydoc_data.topics import topics

import grain
import jax
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

CHARACTERS = 128  # ASCII.
WINDOW = 33  # The model reads 32 characters, and predicts the next after each.
STEPS, BATCH_SIZE = 400, 32


def read_windows() -> np.ndarray:
    """Cut the text into rows of character codes, shape (windows, WINDOW)."""
    words = " ".join(topics.values()).split()
    text = " ".join(words).encode("ascii", errors="ignore")
    codes = np.frombuffer(text, np.uint8, count=len(text) // WINDOW * WINDOW)
    return codes.reshape(-1, WINDOW).astype(np.int32)


def endless_batches(windows: np.ndarray, seed: int) -> grain.DatasetIterator:
    dataset = grain.MapDataset.source(windows).shuffle(seed).repeat().batch(BATCH_SIZE)
    no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # It is all in memory.
    return iter(dataset.to_iter_dataset(no_threads))


def next_character(net: nnx.Module, windows: jax.Array) -> jt.Loss:
    logits = net(windows[:, :-1])
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:])
    return jt.Loss(nats, metrics={"bits": nats / np.log(2)})


def unigram_bits(windows: np.ndarray) -> float:
    """Return the fewest bits a character that a model can reach if it ignores what came before."""
    _, counts = np.unique(windows[:, 1:], return_counts=True)
    shares = counts / counts.sum()
    return -np.sum(shares * np.log2(shares))


def report(record: dict) -> None:
    print(f"step {record['step']}: {record['val_bits']:.3f} bits a character", flush=True)


def main(seed: int = 0) -> None:
    windows = read_windows()
    train, valid = windows[:-512], windows[-512:]
    rngs = nnx.Rngs(seed)
    network = nnx.Sequential(
        nnx.Embed(CHARACTERS, 32, rngs=rngs),
        jt.layers.GRU(32, 96, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(96, CHARACTERS, rngs=rngs),
    )

    run = jt.fit(
        jt.Model("language_model", network),
        next_character,
        endless_batches(train, seed),
        jt.data.arrays(valid, batch_size=128),
        optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, STEPS)),
        steps=STEPS,
        eval_every=50,
        seed=seed,
        workdir="runs/language_model",
        resume=True,  # With nothing to resume, this starts a new run.
        on_epoch=report,  # Called after each evaluation.
        progress=False,
    )

    bits = run.history[-1]["val_bits"]
    print(f"Bits a character: {bits:.3f} (by frequency alone {unigram_bits(valid):.3f})")


if __name__ == "__main__":
    main()
