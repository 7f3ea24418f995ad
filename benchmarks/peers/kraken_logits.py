"""Write what a kraken model makes of each line by itself to `logits.npz`, in kraken's environment.

Usage: kraken_logits.py MODEL LINE...
"""

import sys

import numpy as np
import torch
from kraken.lib.dataset import ImageInputTransforms
from kraken.models import load_models
from PIL import Image


def main(file: str, *lines: str) -> None:
    (model,) = load_models(file)
    batch, channels, height, width = model.eval().input
    prepare, found = ImageInputTransforms(batch, height, width, channels, (16, 0)), []
    for line in lines:
        pixels = prepare(Image.open(line))
        with torch.inference_mode():
            logits, frames = model(pixels[None], torch.tensor([pixels.shape[-1]]))
        found.append(logits[0, :, 0, : frames[0]].T.numpy())
    np.savez("logits.npz", *found)


if __name__ == "__main__":
    main(*sys.argv[1:])
