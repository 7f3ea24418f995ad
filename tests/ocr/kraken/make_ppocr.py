"""Remake `ppocr.npz`: what kraken 7.1.1's PP-OCRv6 models hold, and what they make of `line.png`.

Run it here, in an environment that has kraken.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors
import torch
from kraken.lib.dataset import ImageInputTransforms
from kraken.lib.ppocr import PPOCRv6Model
from kraken.models import write_safetensors
from PIL import Image
from seeded import seeded_tensor

# These give odd heights and widths inside the network. The second line is 61 columns wide, of which
# kraken loses the last frame.
HEIGHTS, CROPS = {"tiny": 19, "small": 21, "medium": 9}, {"tiny": 150, "small": 61, "medium": 150}


def main():
    stored = {}
    for variant, height in HEIGHTS.items():
        codec = {"a": [1], "ch": [2], "é": [3, 1]}
        model = PPOCRv6Model(variant, 4, height, codec, "bbox").eval()
        shapes = {name: list(x.shape) for name, x in model.state_dict().items()}
        model.load_state_dict({x: torch.tensor(seeded_tensor(x, shapes[x])) for x in shapes})
        with tempfile.TemporaryDirectory() as folder:
            file = write_safetensors([model], Path(folder, "model.safetensors"))
            with safetensors.safe_open(file, "numpy") as tensors:
                (metadata,) = json.loads(tensors.metadata()["kraken_meta"]).values()
        image = Image.open("line.png").crop((0, 0, CROPS[variant], 44))
        line = ImageInputTransforms(1, height, 0, 3, (16, 0))(image)
        logits, frames = model(line[None], torch.tensor([line.shape[-1]]))
        stored[f"{variant} logits"] = logits[0, :, 0, : frames[0]].T.detach().numpy()
        stored[f"{variant} file"] = np.bytes_(json.dumps([metadata, shapes]))
    np.savez_compressed("ppocr.npz", **stored)


if __name__ == "__main__":
    main()
