"""Running a network on lines, and making predictions of its outputs.

A network with CTC's decoding gives its frames, so that the host can search them, vote on them and
align a text with them. One with its own decoding gives its labels.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice, Devices
from jaxtrain._train import Forward
from jaxtrain.ocr import _ctc, _decoding
from jaxtrain.ocr._alignment import Aligned, aligned
from jaxtrain.ocr._batches import known_labels, ladder_width, stack_images, stack_labels
from jaxtrain.ocr._decoding import Mark
from jaxtrain.ocr._input._line import Line, Measured, Prepared, Skipped, without_skipped
from jaxtrain.ocr._input._prepare import prepared
from jaxtrain.ocr._ngrams import NGrams
from jaxtrain.ocr._objective import decoded, has_own, line_losses, loss_of
from jaxtrain.ocr._options import ReadOptions
from jaxtrain.ocr._predictions import Prediction, make_prediction, unread
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._voting import voted, voted_labels

_LINES_PER_CPU = 2  # So that a layer's values stay in a core's cache.
_COLUMNS_PER_ACCELERATOR = 32 * 1024
_LINES_AT_ONCE, _LINES_AT_ONCE_IN_FULL = 2048, 128  # The second is with every class's chance.
_BEAM_WITH_NGRAMS = 10

Outputs = list[np.ndarray]
"""What one network gave for one line, without its padding."""

Decoder = Callable[[Prepared, list[Outputs], Recipe], Prediction]
"""Makes a line's prediction from the outputs of each network that votes."""


class Reader(abc.ABC):
    """Keeps a network's programs compiled. `reader_for` gives the kind that a network needs."""

    def __init__(self, model: Model, devices: DeviceChoice) -> None:
        self.model = model
        self._forward = Forward(model, self._to_decode, devices)
        self._forward_in_full = Forward(model, self._to_judge, devices)

    def read(
        self, lines: Sequence[Line], recipe: Recipe, voters: Sequence["Reader"], decode: Decoder
    ) -> Iterator[tuple[Measured | Skipped, Prediction]]:
        """Yield each line and its prediction."""
        networks = [voter._forward for voter in voters]
        for line, outputs in _outputs(lines, recipe, networks, _LINES_AT_ONCE):
            if isinstance(line, Skipped):
                yield line, unread(line, line.problem)
            else:
                yield line.without_pixels(), decode(line, outputs, recipe)

    @abc.abstractmethod
    def decoder(self, options: ReadOptions, ngrams: Callable[[], NGrams]) -> Decoder:
        """Return what decodes as the options ask. `ngrams` is called only if it is needed."""

    @abc.abstractmethod
    def aligned(self, lines: Sequence[Line], recipe: Recipe) -> Iterator[Aligned]:
        """Find where each line's own text lies."""

    @abc.abstractmethod
    def losses(self, lines: Sequence[Line], recipe: Recipe) -> list[float]:
        """Return the loss of each readable line's text, without the characters that are unknown."""

    @staticmethod
    @abc.abstractmethod
    def _to_decode(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        """Return arrays of shape (rows, steps, ...), and last each row's real steps."""

    @staticmethod
    @abc.abstractmethod
    def _to_judge(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        """The same, for telling how well a known text fits."""


class CtcReader(Reader):
    def decoder(self, options: ReadOptions, ngrams: Callable[[], NGrams]) -> Decoder:
        search: Callable[..., list[Mark]] = _decoding.greedy
        if options.searches:
            search = functools.partial(
                _decoding.beam_search,
                width=options.beam or _BEAM_WITH_NGRAMS,
                ngrams=ngrams() if options.ngram else None,
                weight=options.ngram_weight,
            )

        def decode(line: Prepared, outputs: list[Outputs], recipe: Recipe) -> Prediction:
            marks = voted(outputs, search) if len(outputs) > 1 else search(*outputs[0])
            return make_prediction(line, marks, len(outputs[0][0]), recipe)

        return decode

    def aligned(self, lines: Sequence[Line], recipe: Recipe) -> Iterator[Aligned]:
        networks = [self._forward_in_full]
        for line, outputs in _outputs(lines, recipe, networks, _LINES_AT_ONCE_IN_FULL):
            if isinstance(line, Skipped):
                yield Aligned(line, unread(line, line.problem), np.nan, 0, 0)
            else:
                yield aligned(line, outputs[0][0], recipe)

    def losses(self, lines: Sequence[Line], recipe: Recipe) -> list[float]:
        return [each.loss for each in self.aligned(lines, recipe)]

    @staticmethod
    def _to_decode(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        logits, frames = _ctc.read(net, batch)
        top, classes = jax.lax.top_k(logits, min(_decoding.CANDIDATES, logits.shape[-1]))
        return classes, jnp.exp(top - jax.nn.logsumexp(logits, axis=-1, keepdims=True)), frames

    @staticmethod
    def _to_judge(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        logits, frames = _ctc.read(net, batch)
        return jax.nn.log_softmax(logits), frames


class OwnReader(Reader):
    def decoder(self, options: ReadOptions, ngrams: Callable[[], NGrams]) -> Decoder:
        check_decoding(type(self.model.module), options)

        def decode(line: Prepared, outputs: list[Outputs], recipe: Recipe) -> Prediction:
            marks = voted_labels([_marks_of(*own) for own in outputs])
            prediction = make_prediction(line, marks, line.pixels.shape[1], recipe)
            has_positions = len(outputs[0]) == 3
            return prediction if has_positions else dataclasses.replace(prediction, positions=())

        return decode

    def aligned(self, lines: Sequence[Line], recipe: Recipe) -> Iterator[Aligned]:
        raise InputError(
            f"align needs CTC's frames, and {type(self.model.module).__name__} has its own "
            "decoding. Use a CTC model, or find texts that don't fit with test --per-line."
        )

    def losses(self, lines: Sequence[Line], recipe: Recipe) -> list[float]:
        def labels(line: Prepared) -> np.ndarray:
            return known_labels(recipe.text.for_line(line).to_display(line.text), recipe.codec)

        found = _outputs(lines, recipe, [self._forward_in_full], _LINES_AT_ONCE, labels)
        return [np.nan if isinstance(x, Skipped) else outputs[0][0].item() for x, outputs in found]

    @staticmethod
    def _to_decode(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        return decoded(net, batch["images"] / 255, batch["widths"])

    @staticmethod
    def _to_judge(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
        """A line that gets no weight has a text which the network can't give."""
        loss = loss_of(net, batch["images"] / 255, batch["widths"], batch["labels"])
        counts = loss.weights.any(range(1, loss.weights.ndim))
        return jnp.where(counts, line_losses(loss), jnp.inf)[:, None], jnp.ones_like(counts, int)


def reader_for(model: Model, devices: DeviceChoice) -> Reader:
    kind = OwnReader if has_own(type(model.module), "decode") else CtcReader
    return kind(model, devices)


def check_decoding(network: type, options: ReadOptions) -> None:
    """Raise if the network's outputs can't be decoded as the options ask."""
    if options.searches and has_own(network, "decode"):
        raise InputError(
            f"--beam and --ngram search CTC's frames, and {network.__name__} has its own decoding. "
            "Leave them out, and put any search into its decode method."
        )


def _marks_of(labels: np.ndarray, confidences: np.ndarray, positions: Any = None) -> list[Mark]:
    spans = np.zeros((len(labels), 2)) if positions is None else positions
    chances = confidences.astype(float).clip(0, 1)
    rows = zip(labels.tolist(), spans.round().astype(int).tolist(), chances.tolist(), strict=True)
    return [Mark(label, start, end, chance) for label, (start, end), chance in rows]


def _outputs(
    lines: Sequence[Line],
    recipe: Recipe,
    networks: Sequence[Forward],
    at_once: int,
    labels: Callable[[Prepared], np.ndarray] | None = None,
) -> Iterator[tuple[Prepared | Skipped, list[Any]]]:
    """Yield each line, prepared, with each network's outputs. The batches may also get `labels`."""
    waiting = prepared(lines, recipe.image)
    while some := list(itertools.islice(waiting, at_once)):
        found = [dict(_run(without_skipped(some), forward, labels)) for forward in networks]
        yield from ((line, [own.get(line) for own in found]) for line in some)


def _run(
    lines: Sequence[Prepared], forward: Forward, labels: Callable[[Prepared], np.ndarray] | None
) -> Iterator[tuple[Line, Outputs]]:
    # A line's own width decides its padding, so that not even rounding depends on the others.
    def rung(line: Prepared) -> int:
        return ladder_width(line.pixels.shape[1])

    for width, members in itertools.groupby(sorted(lines, key=rung), rung):
        same, size = list(members), _lines_in_a_batch(forward.devices, width)
        groups = [same[at : at + size] for at in range(0, len(same), size)]
        batches = (stack_images([x.pixels for x in group], width) for group in groups)
        if labels is not None:
            rows = np.split(stack_labels(list(map(labels, same))), range(size, len(same), size))
            batches = (x | {"labels": y} for x, y in zip(batches, rows, strict=True))
        for group, results in zip(groups, forward(batches, size), strict=True):
            for line, *arrays, steps in zip(group, *results, strict=True):
                yield line, [array[:steps] for array in arrays]


def _lines_in_a_batch(devices: Devices, width: int) -> int:
    if devices.platform == "cpu":
        return _LINES_PER_CPU * devices.total
    return max(_COLUMNS_PER_ACCELERATOR // width, 1) * devices.total
