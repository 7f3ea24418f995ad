"""CTC on sound: reading Morse code from a noisy recording, with no times marked in it.

`jt.layers.ctc_loss` needs only a sequence of features and the labels that they spell. Here the
features are the loudness in eight bands, and each sender has a pitch and a speed of their own.

    python examples/morse.py
"""

import jax
import numpy as np
from flax import nnx
from rapidfuzz.distance import Levenshtein

import jaxtrain as jt

CODE = {"E": ".", "T": "-", "A": ".-", "N": "-.", "I": "..", "S": "...", "O": "---", "R": ".-."}
LETTERS = list(CODE)  # A letter's label is its place plus 1, since 0 is CTC's blank.
MOST_LETTERS, MOST_FRAMES = 4, 144
SAMPLES_A_FRAME, BANDS = 16, 8

Batch = dict[str, np.ndarray]


def record(word: str, rng: np.random.Generator) -> np.ndarray:
    """Return a spectrogram of shape (frames, BANDS)."""
    # In units of a dot, a dash lasts 3. The pause is 1 inside a letter, and 3 after it.
    marks = ("".join("10" if x == "." else "1110" for x in CODE[letter]) for letter in word)
    key = np.array([int(x) for x in "00" + "00".join(marks)])
    key = np.repeat(key, int(SAMPLES_A_FRAME * rng.uniform(1.7, 2.5)))
    sound = key * np.sin(rng.uniform(0.6, 2.6) * np.arange(len(key)))
    sound += rng.normal(scale=0.4, size=len(sound))
    frames = sound[: len(sound) // SAMPLES_A_FRAME * SAMPLES_A_FRAME].reshape(-1, SAMPLES_A_FRAME)
    return np.abs(np.fft.rfft(frames))[:, 1:] / 4


def recordings(count: int, rng: np.random.Generator) -> Batch:
    lengths = rng.integers(1, MOST_LETTERS + 1, count)
    labels = rng.integers(1, len(LETTERS) + 1, (count, MOST_LETTERS))
    sounds, frames = np.zeros((count, MOST_FRAMES, BANDS), np.float32), np.zeros(count, int)
    for row in range(count):
        spectrogram = record(spell(labels[row, : lengths[row]]), rng)
        frames[row] = len(spectrogram)
        sounds[row, : frames[row]] = spectrogram
    return {"sounds": sounds, "frames": frames, "labels": labels, "lengths": lengths}


def spell(labels: np.ndarray) -> str:
    return "".join(LETTERS[label - 1] for label in labels)


class Listener(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(2 * BANDS, 32, rngs=rngs)
        self.lstm = jt.layers.LSTM(32, 32, direction="both", rngs=rngs)
        self.output = nnx.Linear(64, 1 + len(LETTERS), rngs=rngs)

    def __call__(self, sounds: jax.Array, frames: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return logits for each pair of frames, and how many pairs each row has."""
        pairs = sounds.reshape(len(sounds), -1, 2 * BANDS)
        return self.output(self.lstm(nnx.relu(self.embed(pairs)), frames // 2)), frames // 2


def listen(net: Listener, batch: Batch) -> tuple[jax.Array, jax.Array]:
    return net(batch["sounds"], batch["frames"])


def objective(net: Listener, batch: Batch) -> jt.Loss:
    logits, frames = listen(net, batch)
    return jt.layers.ctc_loss(logits, frames, batch["labels"], batch["lengths"])


def error_rate(model: jt.Model, data: Batch) -> float:
    """Return the edits that would mend what the model hears, for each letter that was sent."""
    heard = map(spell, jt.layers.ctc_decode(*jt.predict(model, listen, data)))
    sent = (spell(x[:length]) for x, length in zip(data["labels"], data["lengths"], strict=True))
    return sum(map(Levenshtein.distance, heard, sent)) / data["lengths"].sum()


def main(seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    train, test = recordings(2000, rng), recordings(200, rng)
    model = jt.Model("listener", Listener(nnx.Rngs(seed)))
    untrained = error_rate(model, test)
    optimizer = jt.optim.named("adam", lr=2e-2, schedule="cosine")
    batches = jt.data.arrays(train, batch_size=16)
    jt.fit(model, objective, batches, optimizer=optimizer, clip_norm=5, epochs=8, seed=seed)
    print(f"Letter error rate: {error_rate(model, test):.1%} (untrained {untrained:.1%})")


if __name__ == "__main__":
    main()
