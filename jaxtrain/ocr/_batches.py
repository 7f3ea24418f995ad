"""Batching lines by width, in a few fixed shapes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxtrain.data import Lazy, Rng, Stream, checksum, epoch_of, padded_sizes
from jaxtrain.ocr._augment import squeezed
from jaxtrain.ocr._augmenters import Augmenters
from jaxtrain.ocr._codec import Codec

_ABOUT_MOST_SHAPES = 8
# Compiling the step for one more shape takes as long as training on this many columns of pixels.
_COLUMNS_PER_COMPILATION = 150_000
_EPOCHS_TO_PAY_OFF = 6
_SHARE_OF_ALTERNATIVES = 0.15


def bucket_widths(widths: np.ndarray) -> np.ndarray:
    """Choose the padded widths that cost least, in padding and in compilations."""
    penalty = max(
        _COLUMNS_PER_COMPILATION / _EPOCHS_TO_PAY_OFF, widths.sum() / _ABOUT_MOST_SHAPES**2
    )
    return padded_sizes(-(-widths // 16) * 16, penalty)


def ladder_width(width: int) -> int:
    """Round up to 256, 384, 512, 768, 1024, 1280, 1536 and so on, which any lines can share."""
    power = max(1 << (int(width) - 1).bit_length(), 256)
    # A wide line's padding costs more, so it pays for more shapes to compile.
    step = power // 8 if power > 1024 else power // 4
    return max(-(-int(width) // step) * step, 256)


def stack_images(images: Sequence[Any], width: int) -> dict[str, np.ndarray]:
    """Pad lines on the right, to `images` of (rows, height, width, channels), and give `widths`."""
    height, _, channels = images[0].shape
    padded = np.zeros((len(images), height, width, channels), np.uint8)
    for row, image in zip(padded, images, strict=True):
        row[:, : image.shape[1]] = np.asarray(image)
    return {"images": padded, "widths": np.array([x.shape[1] for x in images], np.int32)}


def stack_labels(labels: Sequence[np.ndarray], longest: int = 1) -> np.ndarray:
    """Pad each line's labels with zeros, to shape (rows, at least `longest`)."""
    rows = np.zeros((len(labels), max(1, longest, *map(len, labels))), np.int32)
    for row, own in zip(rows, labels, strict=True):
        row[: len(own)] = own
    return rows


def known_labels(text: str, codec: Codec | None) -> np.ndarray:
    """Return the labels of a displayed text, without the characters that the codec lacks."""
    codes = [codec.labels.get(entry, ()) for entry in codec.split(text)] if codec else []
    return np.array([label for code in codes for label in code], np.int32)


def training_batches(
    images: Sequence[Any],
    labels: Sequence[np.ndarray],
    batch_size: int,
    *,
    augmenters: Augmenters | None,
    weights: np.ndarray | None = None,
    alternatives: Sequence[Any] = (),
) -> Stream:
    """Use every line once an epoch, in batches of similar width and in random order.

    `alternatives` has a second image of each line, which now and then takes the place of its first.
    """
    widths = np.array([image.shape[1] for image in images])
    padded = bucket_widths(widths)
    bucket_of = np.searchsorted(padded, widths)
    buckets: Any = [np.flatnonzero(bucket_of == index) for index in range(len(padded))]
    longest = [max(len(labels[line]) for line in bucket) for bucket in buckets]

    def load(lines: np.ndarray, seeds: np.ndarray | None, share: float) -> list[np.ndarray]:
        loaded = {line: np.asarray(images[line]) for line in lines}
        if seeds is None:
            return list(loaded.values())
        # A generator for each line, so that a process can make its own lines and no others.
        rngs = {line: np.random.default_rng(seeds[line]) for line in lines}
        for line in lines if alternatives else ():
            if rngs[line].random() < _SHARE_OF_ALTERNATIVES:
                most_width = int(padded[bucket_of[line]])
                loaded[line] = squeezed(np.asarray(alternatives[line]), most_width)
        if augmenters is not None:
            chosen = [line for line in lines if rngs[line].random() < share]
            jobs = [(loaded[line], padded[bucket_of[line]], rngs[line]) for line in chosen]
            loaded.update(zip(chosen, augmenters(jobs), strict=True))
        return list(loaded.values())

    def make(group: np.ndarray, loader: Callable, places: np.ndarray) -> dict[str, np.ndarray]:
        lines, order = np.unique(group[places], return_inverse=True)
        bucket = bucket_of[lines[0]]
        batch = stack_images(loader(lines), padded[bucket])
        batch["labels"] = stack_labels([labels[line] for line in lines], longest[bucket])
        batch["lines"] = lines.astype(np.int32)
        if weights is not None:
            batch["weights"] = weights[lines].astype(np.float32)
        return {name: x[order.reshape(places.shape)] for name, x in batch.items()}

    def batches(rng: Rng) -> Iterator[Any]:
        shuffle = np.asarray if rng is None else rng.permutation
        groups = [
            group
            for bucket in buckets
            for group in np.split(shuffle(bucket), range(batch_size, len(bucket), batch_size))
        ]
        groups = [groups[index] for index in shuffle(np.arange(len(groups)))]
        loader = partial(load, seeds=None, share=0)
        if rng is not None:
            seeds = rng.integers(2**63, size=len(images))
            share = 0 if augmenters is None else augmenters.share_in(epoch_of(rng))
            loader = partial(load, seeds=seeds, share=share)
        return (Lazy(len(group), partial(make, group, loader)) for group in groups)

    def describe() -> dict[str, Any]:
        described = {
            "batch_size": batch_size,
            "lines": len(images),
            "augment": augmenters is not None,
            "checksum": checksum([list(images), list(labels), weights]),
        }
        if augmenters is not None and augmenters.code is not None:
            described["code"] = {"augment": augmenters.code.fingerprint}
        return described

    return Stream(
        batches=batches,
        example=lambda: next(batches(None)),
        batch_size=batch_size,
        steps=sum(-(-len(bucket) // batch_size) for bucket in buckets),
        describe=describe,
    )
