"""OCRopus's centre-line normalisation, with the constants that kraken's models expect."""

import functools

import numpy as np
import scipy

_HALF_HEIGHT = 4  # In mean distances of the ink from the centre line.
_TERMS = 16


def dewarp(grey: np.ndarray, height: int) -> np.ndarray:
    """Level a line of shape (rows, columns), and scale the band round its centre to `height`."""
    paper = grey.max()
    centre = _centre_line((paper - grey).astype(float))
    distances = np.abs(np.arange(len(grey))[:, None] - centre)
    half = int(1 + _HALF_HEIGHT * distances[grey != paper].mean())
    rows = centre + np.arange(2 * half)[:, None]
    padded = np.pad(grey, ((half, half), (0, 0)), constant_values=paper)
    band = padded.take(rows * grey.shape[1] + np.arange(grey.shape[1])).astype(np.float32)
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
    # The vertical bell is so wide that a few terms of exp(a b) in exp(-(a - b)² / 2) give it
    # exactly. The horizontal blurs then have that many rows to do, however high the line is.
    places = (np.arange(rows) - (rows - 1) / 2) / (rows / 2)
    terms = np.vander(places, _TERMS, increasing=True) * np.exp(-(places[:, None] ** 2) / 2)
    moments = _blurred((terms / np.cumprod([1.0, *range(1, _TERMS)])).T @ ink, rows)
    # Where a stretch has no ink, the line as a whole decides.
    mean = functools.partial(scipy.ndimage.uniform_filter1d, mode="constant")
    terms = np.hstack([terms, 1e-3 * mean(terms, max(rows // 2, 1), axis=0)])
    density = np.vstack([moments, mean(moments, columns)]).T @ terms.T
    return scipy.ndimage.gaussian_filter1d(density.argmax(axis=1), 0.3 * rows)


def _blurred(rows: np.ndarray, deviation: int) -> np.ndarray:
    """Blur each row with a bell that ends at four deviations, and with zeros round the row."""
    width = rows.shape[1]
    radius = min(4 * deviation, width)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
    size = 1 << (width + radius).bit_length()
    spectrum = np.fft.rfft(rows, size) * np.fft.rfft(bell, size)
    return np.fft.irfft(spectrum, size)[:, radius : radius + width]
