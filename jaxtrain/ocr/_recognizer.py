"""A trained recogniser."""

import dataclasses
import functools
import gzip
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from rapidfuzz.distance import Levenshtein

from jaxtrain._base import InputError, PathLike, check_not_an_input, local_path
from jaxtrain._model import Model
from jaxtrain._parallel import DeviceChoice, Devices
from jaxtrain._run import TRAINING_TEXT, Run, read_file, run_path
from jaxtrain._text import read_text
from jaxtrain._train import Forward
from jaxtrain.ocr import _ctc, _decoding
from jaxtrain.ocr._alignment import Aligned, aligned, with_misfits_named
from jaxtrain.ocr._batches import ladder_width, stack_images
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._input._find import find, find_lines
from jaxtrain.ocr._input._line import Line, usable
from jaxtrain.ocr._input._prepare import prepared
from jaxtrain.ocr._input._transcriptions import with_texts
from jaxtrain.ocr._ngrams import NGrams
from jaxtrain.ocr._options import (
    AlignOptions,
    LineOptions,
    PredictOptions,
    ReadOptions,
    TestOptions,
)
from jaxtrain.ocr._predictions import Prediction, Reading, make_prediction
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._report import Report, make_report
from jaxtrain.ocr._voting import voted
from jaxtrain.ocr._writing import Copies

_LINES_PER_CPU = 2  # So that a layer's values stay in a core's cache.
_COLUMNS_PER_ACCELERATOR = 32 * 1024
_LINES_AT_ONCE, _LINES_AT_ONCE_IN_FULL = 2048, 128  # The second is with every class's chance.
_BEAM_WITH_NGRAMS = 10


class Recognizer:
    """Reads text lines. `jt.ocr.train` and `jt.ocr.load` make one.

    Attributes:
        model: The network, as a `jt.Model`.
        run: The training run, with its history and best epoch. None for a kraken model.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"  # Far too small to read well, but quick.
        >>> recognizer = jt.ocr.train(lines, valid=lines, spec=spec, epochs=1, progress=False)
        >>> sorted(recognizer.codec.labels)
        [' ', 'e', 'i', 'l', 'n', 'o']
        >>> recognizer.predict("lines")
        [Prediction(name='...line-000001.png', ...), Prediction(name='...line-000002.png', ...)]
        >>> recognizer.test("lines")["chars"]
        16
        >>> [line.name for line in recognizer.align("lines")]
        ['...line-000001.png', '...line-000002.png']
        >>> recognizer.export("for-kraken.safetensors")
    """

    def __init__(self, recipe: Recipe, *, seed: int = 0, devices: DeviceChoice = None) -> None:
        self._recipe, network = recipe, recipe.build(seed)
        network.eval()
        self.model = Model("recognizer", network)
        self.run: Run | None = None
        self._file: PathLike | None = None  # The kraken model that this was read from.
        self._training_text: Sequence[str] | None = None
        self._forward = Forward(self.model, _likeliest, devices)
        self._forward_in_full = Forward(self.model, _log_chances, devices)

    @property
    def codec(self) -> Codec:
        """The mapping between text and the network's classes."""
        return self._recipe.codec

    @property
    def spec(self) -> str | None:
        """The network in VGSL, with its layers' names. None for a network of your own."""
        return self._recipe.network.get("spec")

    def __repr__(self) -> str:
        return f"Recognizer({self.spec or self._recipe.network['model']}, {self.codec})"

    def predict(self, images: Any, **options: Any) -> list[Prediction]:
        """Return one result a line, in order. An unreadable line's has a `problem` and no text.

        Raises if most lines are unreadable.

        Args:
            images: Images, folders, page files, lists of paths, Pillow images or arrays. An array
                has shape (height, width) or (height, width, channels), with black 0 and white 1
                or 255.
            **options: The flags of `jaxtrain ocr predict`, such as `beam`, `ngram` and `write`.
        """
        chosen = PredictOptions.from_keywords(options)
        found = find(images, encoding=chosen.encoding)
        lines, suffix = chosen.chosen(found.lines), ".txt" if chosen.plain_text else ""
        copies = None if chosen.write is None else Copies(found, chosen, suffix)
        results = list(self._read(lines, chosen))
        if results:
            usable([line for line, _ in results], "input")
        if copies is not None:
            copies.write_read(results, keep_text=chosen.keep_text, plain_text=chosen.plain_text)
        return [prediction for _, prediction in results]

    def align(self, inputs: Any, **options: Any) -> list[Prediction]:
        """Find the place of each character of the lines' own texts, by forced alignment.

        A line whose text is missing, or doesn't fit its image, gets a `problem` and a warning.

        Args:
            inputs: As for `jt.ocr.train`.
            **options: The flags of `jaxtrain ocr align`, such as `write`.
        """
        chosen = AlignOptions.from_keywords(options)
        notation = chosen.gt_suffix, chosen.encoding
        found = find(inputs, *notation)
        lines = chosen.chosen(with_texts(found.lines, *notation))
        copies = None if chosen.write is None else Copies(found, chosen)
        results = with_misfits_named(list(self._aligned(lines, chosen)))
        if copies is not None:
            copies.write_aligned(results)
        return [prediction for _, prediction in results]

    def test(self, inputs: Any, **options: Any) -> Report:
        """Read transcribed lines, and score the result against their transcriptions.

        Args:
            inputs: As for `jt.ocr.train`.
            **options: The flags of `jaxtrain ocr test`, such as `beam` and `gt_suffix`.
        """
        chosen = TestOptions.from_keywords(options)
        notation = chosen.gt_suffix, chosen.encoding
        lines = chosen.chosen(with_texts(find_lines(inputs, *notation), *notation))
        report = self._score(lines, chosen)
        files = {x for line in lines for x in (line.source, *line.read_from) if isinstance(x, Path)}
        report._inputs = [*files, self._file, chosen.ngram_text]
        return report

    def export(self, file: PathLike, *, overwrite: bool = False) -> None:
        """Write a `.safetensors` file for kraken 7. Raises if kraken would misread the model.

        Args:
            file: The file to write.
            overwrite: Replace it if it exists.
        """
        from jaxtrain.ocr._kraken._write import write_model

        check_not_an_input(file, [self._file])
        write_model(file, self._recipe, self.model.get_parameters(False), self.run, overwrite)

    def _score(self, lines: Sequence[Line], options: ReadOptions) -> Report:
        recipe = self._adjusted(options)
        results = [(line, prediction.text) for line, prediction in self._read(lines, options)]
        scored = usable([line for line, _ in results], "test")
        truths = [recipe.text.clean(line.text or "") for line in scored]
        texts = [text for line, text in results if not line.problem]
        readings = [
            Reading(line.name, truth, text, Levenshtein.distance(truth, text))
            for line, truth, text in zip(scored, truths, texts, strict=True)
        ]

        def pixels(indices: Sequence[int]) -> list[Any]:
            return [line.pixels for line in prepared((scored[i] for i in indices), recipe.image)]

        @functools.cache
        def losses() -> list[float]:
            return [each.loss for each in self._aligned(scored, options)]

        return make_report(readings, [line for line, _ in results if line.problem], pixels, losses)

    def _adjusted(self, options: LineOptions) -> Recipe:
        image, text = options.applied_to(self._recipe.image), options.applied_to(self._recipe.text)
        return dataclasses.replace(self._recipe, image=image, text=text)

    def _read(
        self, lines: Sequence[Line], options: ReadOptions
    ) -> Iterator[tuple[Line, Prediction]]:
        """Yield each line, without its pixels, and its prediction."""
        recipe, decode = self._adjusted(options), self._decoder(options)
        for line, outputs in self._outputs(lines, recipe, self._voters(), _LINES_AT_ONCE):
            if line.problem:
                prediction = Prediction(line.given or line.name, "", problem=line.problem)
            else:
                marks = voted(outputs, decode) if len(outputs) > 1 else decode(*outputs[0])
                prediction = make_prediction(line, marks, len(outputs[0][0]), recipe)
            yield line.with_(pixels=None), prediction

    def _voters(self) -> list[Forward]:
        return [self._forward]

    def _aligned(self, lines: Sequence[Line], options: LineOptions) -> Iterator[Aligned]:
        recipe, networks = self._adjusted(options), [self._forward_in_full]
        for line, outputs in self._outputs(lines, recipe, networks, _LINES_AT_ONCE_IN_FULL):
            yield aligned(line, None if line.problem else outputs[0][0], recipe)

    def _outputs(
        self, lines: Sequence[Line], recipe: Recipe, networks: Sequence[Forward], at_once: int
    ) -> Iterator[tuple[Line, list[Any]]]:
        """Yield each line, prepared, with each network's arrays for its frames."""
        waiting = prepared(lines, recipe.image)
        while some := list(itertools.islice(waiting, at_once)):
            readable = [line for line in some if not line.problem]
            found = [dict(self._run(readable, forward)) for forward in networks]
            yield from ((line, [own.get(line) for own in found]) for line in some)

    def _run(self, lines: Sequence[Line], forward: Forward) -> Iterator[tuple[Line, list[Any]]]:
        # A line's own width decides its padding, so that not even rounding depends on the others.
        def rung(line: Line) -> int:
            return ladder_width(line.pixels.shape[1])

        for width, members in itertools.groupby(sorted(lines, key=rung), rung):
            same, size = list(members), _lines_in_a_batch(forward.devices, width)
            groups = [same[at : at + size] for at in range(0, len(same), size)]
            batches = (stack_images([x.pixels for x in group], width) for group in groups)
            for group, results in zip(groups, forward(batches, size), strict=True):
                for line, *arrays, frames in zip(group, *results, strict=True):
                    yield line, [array[:frames] for array in arrays]

    def _decoder(self, options: ReadOptions) -> Callable[..., list[_decoding.Mark]]:
        if not options.ngram and (options.beam or 1) == 1:
            return _decoding.greedy
        return functools.partial(
            _decoding.beam_search,
            width=options.beam or _BEAM_WITH_NGRAMS,
            ngrams=self._ngrams(options) if options.ngram else None,
            weight=options.ngram_weight,
        )

    def _ngrams(self, options: ReadOptions) -> NGrams:
        texts, file = self._training_text, options.ngram_text
        if file is None and texts is None:
            if self.run is None or self.run.workdir is None:
                raise InputError("A kraken model has no training text. Give some: --ngram-text.")
            file = run_path(self.run.workdir) / TRAINING_TEXT
            content = read_file(file)
            try:
                texts = gzip.decompress(content).decode().split("\n")
            except (OSError, EOFError, ValueError, zlib.error) as error:
                raise InputError(f"{file} is damaged ({error}). Give --ngram-text.") from error
        elif file is not None:
            texts = read_text(local_path(file), options.encoding).split("\n")
        known, display = self.codec.labels, self._recipe.text.to_display
        lines = [
            [label for entry in self.codec.split(display(text)) for label in known.get(entry, ())]
            for text in texts or ()
        ]
        if not any(lines):
            raise InputError(f"{file} has no text in the model's alphabet.")
        return NGrams(lines, options.ngram, self._recipe.classes)


def _lines_in_a_batch(devices: Devices, width: int) -> int:
    if devices.platform == "cpu":
        return _LINES_PER_CPU * len(devices)
    return max(_COLUMNS_PER_ACCELERATOR // width, 1) * len(devices)


def _likeliest(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits, frames = _ctc.read(net, batch)
    top, classes = jax.lax.top_k(logits, min(_decoding.CANDIDATES, logits.shape[-1]))
    return classes, jnp.exp(top - jax.nn.logsumexp(logits, axis=-1, keepdims=True)), frames


def _log_chances(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    logits, frames = _ctc.read(net, batch)
    return jax.nn.log_softmax(logits), frames
