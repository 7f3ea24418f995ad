"""What an objective is given of some lines."""

from typing import Any, NamedTuple


class LineBatch(NamedTuple):
    """Lines of similar width, padded on the right.

    Attributes:
        pixels: Bytes of shape (rows, height, width, channels), with white 0 and black 255. They
            travel to the device so, and `images` has them as a network takes them.
        widths: Each line's columns, shape (rows,). The rest are padding, and are 0.
        labels: Shape (rows, longest). Each line's labels from left to right, and then zeros. A line
            without a transcription has only zeros.
        lines: Each row's place in the `names` and `texts` of its `Lines`, shape (rows,).
        weights: What `train(weights=...)` gave each line, shape (rows,). Otherwise None.

    Examples:
        >>> pairs = [(np.zeros((48, 64)), "ab"), (np.eye(48, 32), None)]
        >>> batch = next(iter(jt.ocr.lines(pairs, padding=0)))
        >>> batch.images.shape, float(batch.images.max())
        ((2, 48, 64, 1), 1.0)
        >>> order = np.argsort(batch.lines)
        >>> batch.widths[order].tolist(), batch.labels[order].tolist()
        ([64, 32], [[1, 2], [0, 0]])
    """

    pixels: Any
    widths: Any
    labels: Any
    lines: Any
    weights: Any = None

    @property
    def images(self) -> Any:
        """The pixels in float32, with white 0 and black 1."""
        return self.pixels.astype("float32") / 255

    @property
    def lengths(self) -> Any:
        """Each line's number of labels, shape (rows,)."""
        return (self.labels != 0).sum(axis=-1)
