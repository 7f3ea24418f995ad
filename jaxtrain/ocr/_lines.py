"""`jt.ocr.lines`: batches of lines for `jt.fit`. `train` learns from such batches too."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain._base import InputError, check_choice, check_count, check_memory
from jaxtrain.data import Lazy, Rng, Stream, epoch_rng
from jaxtrain.ocr._augmenters import Augment, Augmenters
from jaxtrain.ocr._batches import known_labels, training_batches
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._design import as_codec, choose_image_settings, choose_text_settings, codec_for
from jaxtrain.ocr._ground_truth import as_displayed, as_kraken_cuts, find_parts, prepare_parts
from jaxtrain.ocr._input._line import Prepared, usable
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._learnt import learnt_from
from jaxtrain.ocr._line_batch import LineBatch
from jaxtrain.ocr._options import BatchOptions
from jaxtrain.ocr._splits import Splitter
from jaxtrain.ocr._text import TextSettings
from jaxtrain.zoo import RecognizerSpec

_BYTES_A_PIXEL = 8  # In a batch, before any layer has worked on it.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Lines(Stream):
    """What `lines` returns. Give it to `jt.fit`, or iterate over it for an epoch of batches.

    Attributes:
        codec: The mapping between text and labels. None if no line has a transcription.
        spec: The sizes to build a network for, as a `jt.zoo.RecognizerSpec`.
        names: Each line's name.
        texts: Each line's transcription as it is scored, or None if it has none.
        valid: The validation batches, with the same codec and image settings. They are not
            augmented, and are the same at each pass. None if no lines are held out.

    Examples:
        >>> files = jt.ocr.synth(["one line", "two"], "lines", count=4)
        >>> lines = jt.ocr.lines(files[:3], valid=files[3:])
        >>> len(lines), lines.spec.classes, lines.valid.texts
        (1, 9, ['two'])
        >>> batch = next(iter(lines.valid))
        >>> lines.valid.decode(batch.labels)
        ['two']
    """

    codec: Codec | None
    spec: RecognizerSpec
    names: list[str]
    texts: list[str | None]
    valid: "Lines | None" = None
    _text: TextSettings
    _directions: list[str]
    _passes: Iterator[Rng]

    def __len__(self) -> int:
        return self.steps or 0

    def __iter__(self) -> Iterator[LineBatch]:
        return (batch.take(np.arange(batch.rows)) for batch in self.batches(next(self._passes)))

    def decode(self, labels: Iterable[Any], lines: Sequence[int] | None = None) -> list[str]:
        """Return the text of each row of labels, in logical order.

        Args:
            labels: Rows that end at their first 0, such as a batch's, or those of
                `jt.layers.ctc_decode(logits, frames)` or of a network's `decode`.
            lines: The batch's `lines`, to follow any direction that a page file states for each.
        """
        if self.codec is None:
            raise InputError("These lines have no transcriptions, so they have no codec.")
        texts = []
        for number, row in enumerate(map(np.asarray, labels)):
            if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
                raise InputError(
                    f"Give a row of whole-number labels for each line; got a row of {row.dtype} "
                    f"with shape {row.shape}. jt.layers.ctc_decode makes labels of logits."
                )
            settings = self._text
            if lines is not None:
                settings = dataclasses.replace(settings, base_dir=self._directions[lines[number]])
            shown = self.codec.decode(itertools.takewhile(bool, row))
            texts.append(settings.from_display(shown)[0])
        return texts


def lines(
    inputs: Any,
    *,
    batch_size: int = 16,
    height: int = 48,
    channels: int = 1,
    augment: bool | Augment = True,
    valid: Any = None,
    partition: float | None = None,
    transcriptions: str = "optional",
    codec: Any = None,
    seed: int = 0,
    **options: Any,
) -> Lines:
    """Return lines as batches for `jt.fit` or for a loop of your own, made as `train` makes them.

    Each batch is a `LineBatch`. An epoch has every line once, in batches of a few widths.

    Args:
        inputs: Images, ALTO or PAGE files, folders, lists of paths, or (image, text) pairs.
        batch_size: The most lines in a batch.
        height: Lines are scaled to this many pixels.
        channels: 1 for grey lines, or 3 for colour.
        augment: Distort lines at random: none in the first epoch, and most from the seventh. Or a
            function `augment(image, rng)` that is given every line, as `distort` is.
        valid: Lines for the result's `valid`. They are left out of `inputs`.
        partition: Or the share of `inputs` to keep, such as 0.9. The rest are then `valid`.
        transcriptions: `"optional"` takes lines with and without one, and `"required"` skips those
            without. `"ignored"` reads none, so that no line counts as learnt.
        codec: A `Codec`, its entries or its file. By default, the characters of `inputs`.
        seed: Seeds the partition, and a loop of your own. `jt.fit` uses its own seed.
        **options: The flags of `jaxtrain ocr train` that say how lines are read, such as
            `normalization`, `padding`, `band`, `region_type` and `cache`.

    Examples:
        >>> lines = jt.ocr.lines(jt.ocr.synth(["one line"], "lines", count=2), height=16)
        >>> net = jt.zoo.VGSL(lines.spec, vgsl="[1,16,0,1 Mp2,2 S1(1x0)1,3]", rngs=nnx.Rngs(0))
        >>> def objective(net, batch):
        ...     return net.loss(batch.images, batch.widths, batch.labels)
        >>> jt.fit(jt.Model("reader", net), objective, lines, epochs=1, progress=False).status
        'finished'
    """
    own = {"batch_size": batch_size, "augment": augment, "partition": partition, "seed": seed}
    chosen = BatchOptions.from_keywords(options | own)
    check_count("height", height)
    if channels not in (1, 3):
        raise InputError(f"channels must be 1 for grey, or 3 for colour; got {channels!r:.60}.")
    check_choice("transcriptions", transcriptions, ("optional", "required", "ignored"))
    if valid is not None and partition is not None:
        raise InputError("Give either valid or partition, not both.")
    codec = as_codec(codec, chosen.encoding)

    found, named = find_parts(inputs, valid, chosen, transcriptions)
    image = choose_image_settings(ImageSettings(height, 0, channels), found, chosen, is_new=True)
    splitter = Splitter(partition or Splitter.share, seed, allow_learnt=chosen.allow_learnt)
    kept, held_out, others = prepare_parts(
        found, named, image, chosen, splitter, holds_out=partition is not None
    )
    usable([*others, *kept], "training")
    text = choose_text_settings(None, [line.text for line in kept if line.text], chosen)
    displayed = as_displayed(kept, text)
    if any(displayed.values()):
        codec = codec_for(displayed, codec)

    make = functools.partial(make_lines, codec=codec, image=image, text=text, batch_size=batch_size)
    augmenters, polygons = None, None
    if augment:
        augmenters = Augmenters.for_devices(augment, None)
        polygons = as_kraken_cuts(kept, image, chosen.cache)
    batches = make(displayed, seed=seed, augmenters=augmenters, polygons=polygons)
    if not held_out:
        return batches
    return dataclasses.replace(batches, valid=make(as_displayed(held_out, text)))


def make_lines(
    displayed: Mapping[Prepared, str],
    *,
    codec: Codec | None,
    image: ImageSettings,
    text: TextSettings,
    batch_size: int,
    seed: int | None = None,
    augmenters: Augmenters | None = None,
    polygons: Mapping[Prepared, Any] | None = None,
    weights: np.ndarray | None = None,
) -> Lines:
    """Put lines into batches.

    Args:
        displayed: Each line, with the text that a network learns of it. That may be empty.
        codec: Characters that it lacks get no label.
        image: How the lines were prepared.
        text: How the texts were.
        batch_size: The most lines in a batch.
        seed: Shuffles the passes of a user's own loop. Without one, they are in a fixed order.
        augmenters: Change the lines, in passes that are shuffled.
        polygons: Other pixels of some lines, which now and then take the place of their own.
        weights: One for each line.
    """
    listed = list(displayed)
    pixels = [line.pixels for line in listed]
    check_memory(
        _BYTES_A_PIXEL * batch_size * max(int(np.prod(x.shape)) for x in pixels),
        f"A batch of {batch_size:,} lines",
        "Give a smaller --batch-size.",
    )
    if augmenters is not None:
        augmenters.check(pixels[0])
    stream = training_batches(
        pixels,
        [known_labels(shown, codec) for shown in displayed.values()],
        batch_size,
        augmenters=augmenters,
        weights=weights,
        alternatives=[polygons.get(line, line.pixels) for line in listed] if polygons else (),
    )

    def batches(rng: Rng) -> Iterator[Lazy]:
        return (Lazy(x.rows, functools.partial(_line_batch, x)) for x in stream.batches(rng))

    passes: Iterator[Rng] = itertools.repeat(None)
    if seed is not None:
        passes = map(functools.partial(epoch_rng, seed), itertools.count(1))
    return Lines(
        batches=batches,
        example=lambda: next(batches(None)),
        batch_size=batch_size,
        steps=stream.steps,
        describe=stream.describe,
        learnt=learnt_from(line for line in listed if line.text),
        codec=codec,
        spec=RecognizerSpec(image.height, image.channels, codec.classes if codec else 1),
        names=[line.name for line in listed],
        texts=[text.clean(line.text) if line.text else None for line in listed],
        _text=text,
        _directions=[text.for_line(line).base_dir for line in listed],
        _passes=passes,
    )


def _line_batch(batch: Lazy, places: np.ndarray) -> LineBatch:
    arrays = batch.take(places)
    return LineBatch(pixels=arrays.pop("images"), **arrays)
