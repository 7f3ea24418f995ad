"""A trained recogniser."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flax import nnx

from jaxtrain._base import LOG, InputError, PathLike, check_not_inputs, local_path
from jaxtrain._model import Model, devices_for, sharded
from jaxtrain._parallel import DeviceChoice, without_outer_mesh
from jaxtrain._run import Learnt, Run
from jaxtrain._text import read_text
from jaxtrain.ocr._alignment import with_misfits_named
from jaxtrain.ocr._batches import known_labels
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._input._find import find, find_lines
from jaxtrain.ocr._input._line import Line, Measured, Prepared, Skipped, only_skipped, usable
from jaxtrain.ocr._input._prepare import prepared
from jaxtrain.ocr._input._transcriptions import with_texts
from jaxtrain.ocr._input._uncorrected import is_uncorrected, without_uncorrected
from jaxtrain.ocr._learnt import are_learnt
from jaxtrain.ocr._ngrams import NGrams, unpacked
from jaxtrain.ocr._options import (
    AlignOptions,
    LineOptions,
    PredictOptions,
    ReadOptions,
    TestOptions,
)
from jaxtrain.ocr._passages import without_texts
from jaxtrain.ocr._predictions import Prediction, Reading, reading_of
from jaxtrain.ocr._readers import Reader, reader_for
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._report import Report, make_report
from jaxtrain.ocr._splits import in_parts
from jaxtrain.ocr._unsure import with_page
from jaxtrain.ocr._writing import Copies


class _Scored(NamedTuple):
    lines: list[Measured]
    readings: list[Reading]  # One for each of `lines`.
    skipped: list[Skipped]


class Recognizer:
    """Reads text lines. `jt.ocr.train` and `jt.ocr.load` make one.

    Attributes:
        model: The network, as a `jt.Model`.
        run: The training run, with its history and best epoch. None for a kraken model.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"  # Far too small to read well, but quick.
        >>> recognizer = jt.ocr.train(lines, spec=spec, epochs=1, progress=False)
        >>> sorted(recognizer.codec.labels)
        [' ', 'e', 'i', 'l', 'n', 'o']
        >>> recognizer.predict("lines")
        [Prediction(name='...line-000001.png', ...), Prediction(name='...line-000002.png', ...)]
        >>> recognizer.test("lines")["chars"]  # Of the line that training held out.
        8
        >>> [line.name for line in recognizer.align("lines")]
        ['...line-000001.png', '...line-000002.png']
        >>> recognizer.export("for-kraken.safetensors")
    """

    @without_outer_mesh
    def __init__(
        self,
        recipe: Recipe,
        *,
        seed: int = 0,
        devices: DeviceChoice = None,
        shard: bool = False,
        reader: Reader | None = None,
    ) -> None:
        """Build the recipe's network, unless a `reader` has it already."""
        self._recipe = recipe
        self._reader = reader or reader_for(_built(recipe, seed, devices, shard), devices)
        self.model = self._reader.model
        self.run: Run | None = None
        self._file: PathLike | None = None  # The kraken model that this was read from.
        self._is_base = False  # The one that comes with jaxtrain.
        self._learnt = Learnt()
        self._training_text: bytes | None = None  # Packed.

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
        return [with_page(*result, keep_text=chosen.keep_text) for result in results]

    def align(self, inputs: Any, **options: Any) -> list[Prediction]:
        """Find the place of each character of the lines' own texts, by forced alignment.

        A line whose text is missing, or doesn't fit its image, gets a `problem` and a warning.
        Raises for a network with its own decoding.

        Args:
            inputs: As for `jt.ocr.train`.
            **options: The flags of `jaxtrain ocr align`, such as `write`.
        """
        chosen = AlignOptions.from_keywords(options)
        notation = chosen.gt_suffix, chosen.encoding
        found = find(inputs, *notation)
        lines = chosen.chosen(with_texts(found.lines, *notation))
        copies = None if chosen.write is None else Copies(found, chosen)
        results = with_misfits_named(list(self._reader.aligned(lines, self._adjusted(chosen))))
        if copies is not None:
            copies.write_aligned(results)
        return [prediction for _, prediction in results]

    def test(self, inputs: Any, *, per_line: PathLike | None = None, **options: Any) -> Report:
        """Read transcribed lines, and score the result against their transcriptions.

        Lines that the model has learnt are counted and left out of the scores, unless
        `allow_learnt` is set. Raises if no other line is left.

        Args:
            inputs: As for `jt.ocr.train`.
            per_line: Also write `Report.per_line` to this file. That lists the learnt lines too,
                so a set that has no others is then scored, and the report says so.
            **options: The flags of `jaxtrain ocr test`, such as `beam` and `allow_learnt`.
        """
        chosen = TestOptions.from_keywords(options)
        notation = chosen.gt_suffix, chosen.encoding
        lines = chosen.chosen(with_texts(find_lines(inputs, *notation), *notation))
        if chosen.fixed_splits:
            lines = in_parts(lines, "test")
        if not chosen.allow_uncorrected:
            lines = without_uncorrected(lines)
        unseen = [] if chosen.allow_learnt else [line.text for line in lines if line.text]
        scored = self._scored(lines, chosen, unseen)
        is_learnt = are_learnt(scored.lines, self._learnt)
        if all(is_learnt) and not chosen.allow_learnt and per_line is None:
            raise InputError(
                f"The model has learnt all {len(is_learnt)} of these lines, such as "
                f"{scored.lines[0].name}, so their score would flatter it. Test it on others, or "
                "pass --allow-learnt (allow_learnt=True)."
            )
        report = self._report(scored, chosen, is_learnt, chosen.allow_learnt or all(is_learnt))
        report["learnt_is_known"] = self._learnt.is_complete
        report["uncorrected"] = sum(map(is_uncorrected, scored.lines))
        files = {x for line in lines for x in (line.source, *line.read_from) if isinstance(x, Path)}
        report._inputs = [*files, self._file, chosen.ngram_text]
        if per_line is not None:
            report.write_per_line(per_line)
        return report

    @without_outer_mesh
    def export(self, file: PathLike, *, overwrite: bool = False) -> None:
        """Write a `.safetensors` file for kraken 7. Raises if kraken would misread the model.

        Args:
            file: The file to write.
            overwrite: Replace it if it exists.
        """
        from jaxtrain.ocr._kraken._write import write_model

        check_not_inputs([file], [self._file])
        arrays = self.model.get_parameters(grad_only=False)
        write_model(file, self._recipe, arrays, self.run, self._learnt, overwrite)

    def _score(self, lines: Sequence[Line], options: ReadOptions) -> Report:
        """Score lines that have been checked for learnt ones already."""
        return self._report(self._scored(lines, options), options)

    def _scored(
        self, lines: Sequence[Line], options: ReadOptions, unseen: Sequence[str] = ()
    ) -> _Scored:
        """Read transcribed lines. No n-gram model of another text gets to see those `unseen`."""
        texts = {line: read.text for line, read in self._read(lines, options, unseen)}
        readable, settings = usable(list(texts), "test"), self._adjusted(options).text
        readings = [reading_of(line, texts[line], settings) for line in readable]
        return _Scored(readable, readings, only_skipped(texts))

    def _report(
        self,
        scored: _Scored,
        options: ReadOptions,
        is_learnt: Sequence[bool] = (),
        score_learnt: bool = False,
    ) -> Report:
        def pixels(indices: Sequence[int]) -> list[Any]:
            lines = prepared((scored.lines[x] for x in indices), self._adjusted(options).image)
            return [line.pixels if isinstance(line, Prepared) else None for line in lines]

        @functools.cache
        def losses() -> list[float]:
            return self._reader.losses(scored.lines, self._adjusted(options))

        return make_report(scored.readings, scored.skipped, pixels, losses, is_learnt, score_learnt)

    def _adjusted(self, options: LineOptions) -> Recipe:
        image, text = options.applied_to(self._recipe.image), options.applied_to(self._recipe.text)
        return dataclasses.replace(self._recipe, image=image, text=text)

    def _read(
        self, lines: Sequence[Line], options: ReadOptions, unseen: Sequence[str] = ()
    ) -> Iterator[tuple[Measured | Skipped, Prediction]]:
        """Yield each line and its prediction."""
        decode = self._reader.decoder(options, lambda: self._ngrams(options, unseen))
        return self._reader.read(lines, self._adjusted(options), self._voters(), decode)

    def _voters(self) -> list[Reader]:
        return [self._reader]

    def _ngrams(self, options: ReadOptions, unseen: Sequence[str]) -> NGrams:
        file = options.ngram_text
        if file is not None:
            texts = read_text(local_path(file), options.encoding).split("\n")
        elif self._training_text is not None:
            texts = unpacked(self._training_text)
        else:
            raise InputError("This model has no training text. Give some: --ngram-text.")
        if file is not None and unseen:
            clean = self._recipe.text.clean
            texts, found = without_texts(list(map(clean, texts)), map(clean, unseen))
            if found:
                LOG.warning("%s has %d of the test lines, which are left out of it.", file, found)
        display = self._recipe.text.to_display
        lines = [known_labels(display(text), self.codec).tolist() for text in texts]
        if not any(lines):
            raise InputError(f"{file} has no text in the model's alphabet, test lines apart.")
        return NGrams(lines, options.ngram, self._recipe.classes)


def _built(recipe: Recipe, seed: int, devices: DeviceChoice, shard: bool) -> Model:
    chosen: Any = devices_for(nnx.Module(), devices, shard=shard, all_hosts=bool(shard))
    network = sharded(lambda: recipe.build(seed), devices=chosen)
    network.eval()
    return Model("recognizer", network)
