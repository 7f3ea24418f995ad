"""Training a recogniser."""

from typing import Any

import numpy as np

from jaxtrain._core._errors import InputError
from jaxtrain._core._files import PathLike
from jaxtrain._core._fit import fit
from jaxtrain._core._progress import note
from jaxtrain.ocr import _ctc
from jaxtrain.ocr._batches import training_batches
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._images import ImageSettings
from jaxtrain.ocr._lines import Line, find_lines, usable, with_pixels, with_text
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._text import TextSettings, usual_form
from jaxtrain.zoo._crnn import STRIDE


def train(
    inputs: Any, *, valid: Any = None, workdir: PathLike | None = None, **options: Any
) -> Recognizer:
    """Train a recogniser on transcribed lines, and return it at its best epoch.

    Args:
        inputs: Images beside their transcriptions, folders, lists of paths, or (image, text) pairs.
        valid: The same, to validate on. By default, a seeded share of `inputs`.
        workdir: The run folder.
        **options: The flags of `jaxtrain ocr train`, such as `epochs` and `batch_size`.
    """
    chosen = OcrOptions.from_keywords(options).with_defaults(epochs=50)
    chosen.check(workdir)
    image = ImageSettings()

    def read(inputs: Any) -> list[Line]:
        return with_pixels([with_text(x, chosen.gt_suffix) for x in find_lines(inputs)], image)

    found = read(inputs)
    text = TextSettings(chosen.normalization or usual_form([x.text for x in found if x.text]))
    lines = usable([_learnable(line, text) for line in found], "training")
    if valid is None:
        lines, held_out = _split(lines, chosen.partition, chosen.seed)
    else:
        held_out = usable(read(valid), "validation")

    texts = [text.clean(line.text or "") for line in lines]
    codec = Codec.from_texts(texts)
    note(
        f"Training on {len(lines)} lines with {len(codec.alphabet)} characters "
        f"({text.normalization}), and validating on {len(held_out)}.",
        chosen.progress,
    )
    config = {"alphabet": codec.alphabet, "image": vars(image), "text": vars(text)}
    recognizer = Recognizer(config, chosen.seed, chosen.devices)

    def evaluate(_: object) -> dict[str, float]:
        scores = recognizer.score(held_out, text)
        return {"cer": scores["cer"], "wer": scores["wer"]}

    labels = [codec.encode(text) for text in texts]
    recognizer.run = fit(
        recognizer.model,
        _ctc.objective,
        training_batches([line.pixels for line in lines], labels, chosen.batch_size),
        evaluate=evaluate,
        workdir=workdir,
        config=config,
        kind="ocr",
        **chosen.fit_keywords(),
    )
    return recognizer


def _learnable(line: Line, settings: TextSettings) -> Line:
    if line.problem:
        return line
    text = settings.clean(line.text or "")
    if not text:
        return line.failing("has an empty transcription")
    if _ctc.frames_needed(np.array(list(map(ord, text)))) > line.pixels.shape[1] // STRIDE:
        return line.failing("is too narrow for its text")
    return line


def _split(lines: list[Line], share: float, seed: int) -> tuple[list[Line], list[Line]]:
    if len(lines) < 2:
        raise InputError("One line can't be split. Give more, or name validation lines (--valid).")
    order = np.random.default_rng(seed).permutation(len(lines))
    cut = min(max(round(share * len(lines)), 1), len(lines) - 1)
    return [lines[i] for i in sorted(order[:cut])], [lines[i] for i in sorted(order[cut:])]
