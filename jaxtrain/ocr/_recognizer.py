"""A trained recogniser."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxtrain._core._devices import DeviceChoice
from jaxtrain._core._errors import InputError, check_choice
from jaxtrain._core._files import PathLike
from jaxtrain._core._forward import Forward
from jaxtrain._core._model import Model
from jaxtrain._core._run import Run, load_run
from jaxtrain.ocr import _ctc
from jaxtrain.ocr._batches import ladder_width, stack_images
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._images import ImageSettings
from jaxtrain.ocr._lines import Line, find_lines, usable, widths_of, with_pixels, with_text
from jaxtrain.ocr._options import GT_SUFFIX
from jaxtrain.ocr._scores import error_rates
from jaxtrain.ocr._text import FORMS, TextSettings
from jaxtrain.zoo._crnn import CRNN

_LINES_PER_DEVICE = 4


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What was read in one line."""

    name: str
    text: str


class Recognizer:
    """Reads text lines. `jt.ocr.train` and `jt.ocr.load` make one.

    Attributes:
        model: The network, as a `jt.Model`.
        run: The training run, with its history and best epoch.
    """

    run: Run

    def __init__(self, config: dict[str, Any], seed: int = 0, devices: DeviceChoice = None) -> None:
        self.codec = Codec(config["alphabet"])
        self.image_settings = ImageSettings(**config["image"])
        self.text_settings = TextSettings(**config["text"])
        height, classes = self.image_settings.height, self.codec.classes
        network = nnx.jit(lambda: CRNN(height, classes, rngs=nnx.Rngs(seed)))()
        network.eval()
        self.model = Model("recognizer", network)
        self._forward = Forward(self.model, _best_path, devices)

    def predict(self, images: Any) -> list[Prediction]:
        """Read images, folders, lists of paths, Pillow images or arrays. One result a line."""
        lines = with_pixels(find_lines(images), self.image_settings)
        for line in lines:
            if line.problem:
                raise InputError(f"{line.name} {line.problem}.")
        texts = map(self.text_settings.clean, self.read(lines))
        return [Prediction(line.name, text) for line, text in zip(lines, texts, strict=True)]

    def test(
        self, inputs: Any, *, normalization: str | None = None, gt_suffix: str = GT_SUFFIX
    ) -> dict[str, Any]:
        """Score transcribed lines: `cer`, `wer`, `chars`, `errors`, `lines` and `skipped`."""
        settings = self.text_settings
        if normalization is not None:
            check_choice("normalization", normalization, FORMS)
            settings = dataclasses.replace(settings, normalization=normalization)
        found = [with_text(line, gt_suffix) for line in find_lines(inputs)]
        lines = usable(with_pixels(found, self.image_settings), "test")
        return self.score(lines, settings) | {"skipped": len(found) - len(lines)}

    def score(self, lines: Sequence[Line], settings: TextSettings) -> dict[str, Any]:
        truths = [settings.clean(line.text or "") for line in lines]
        return error_rates(truths, [settings.clean(text) for text in self.read(lines)])

    def read(self, lines: Sequence[Line]) -> list[str]:
        """Decode prepared lines greedily."""
        size = _LINES_PER_DEVICE * len(self._forward.devices)
        order = np.argsort(widths_of(lines), kind="stable")
        groups = [
            [lines[index].pixels for index in order[start : start + size]]
            for start in range(0, len(order), size)
        ]
        batches = (stack_images(group, ladder_width(group[-1].shape[1])) for group in groups)
        results = (zip(*result, strict=True) for result in self._forward(batches, size))
        texts = [""] * len(lines)
        for index, (path, frames) in zip(order, itertools.chain(*results), strict=True):
            texts[index] = self.codec.decode(x for x, _ in itertools.groupby(path[:frames]) if x)
        return texts


def _best_path(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    logits, frames = _ctc.read(net, batch)
    return logits.argmax(axis=-1), frames


def load(workdir: PathLike) -> Recognizer:
    """Open the best epoch of a run that `jt.ocr.train` wrote."""
    run = load_run(workdir, kind="ocr")
    recognizer = Recognizer(run.config["task"])
    run.restore(recognizer.model)
    recognizer.run = run
    return recognizer
