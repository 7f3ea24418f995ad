"""OCRopus's centre-line normalisation, with the constants that kraken's models expect."""

import numpy as np
import scipy

_HALF_HEIGHT = 4  # In mean distances of the ink from the centre line.


def dewarp(grey: np.ndarray, height: int) -> np.ndarray:
    """Level a line of shape (rows, columns), and scale the band round its centre to `height`."""
    paper = grey.max()
    centre = _centre_line((paper - grey).astype(float))
    distances = np.abs(np.arange(len(grey))[:, None] - centre)
    half = int(1 + _HALF_HEIGHT * distances[grey != paper].mean())
    rows = centre + np.arange(2 * half)[:, None]
    padded = np.pad(grey, ((half, half), (0, 0)), constant_values=paper)
    band = np.take_along_axis(padded, rows, axis=0).astype(np.float32)
    # Sampled at points, without smoothing, because that is what the models were trained on.
    scale = height / len(band)
    size = height, max(int(scale * band.shape[1]), 1)
    scaled = scipy.ndimage.affine_transform(
        band, np.eye(2) / scale, 0, size, order=1, cval=float(paper)
    )
    return scaled.astype(np.uint8)


def _centre_line(ink: np.ndarray) -> np.ndarray:
    """Return the row of the densest ink in each column."""
    rows, columns = ink.shape
    # These blurs are hundreds of pixels wide, and an FFT is some twenty times quicker at that.
    density = scipy.signal.fftconvolve(ink, _bell(rows / 2)[:, None], "same", axes=0)
    density = scipy.signal.fftconvolve(density, _bell(rows)[None], "same", axes=1)
    # Where a stretch has no ink, the line as a whole decides.
    density += 1e-3 * scipy.ndimage.uniform_filter(
        density, (max(rows // 2, 1), columns), mode="constant"
    )
    return scipy.ndimage.gaussian_filter1d(density.argmax(axis=0), 0.3 * rows)


def _bell(deviation: float) -> np.ndarray:
    radius = int(4 * deviation + 0.5)
    curve = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
    return curve / curve.sum()
