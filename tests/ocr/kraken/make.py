"""Remake the files in this folder: tiny random models, and what kraken 7.1.1 computes with them.

Run it here, in an environment that has kraken.
"""

from pathlib import Path

import numpy as np
import torch
from kraken.lib.dataset import ImageInputTransforms
from kraken.lib.vgsl import TorchVGSLModel
from kraken.models import write_safetensors
from PIL import Image, ImageDraw, ImageFont

SPECS = {
    "misread": "[1,16,0,1 Cs3,3,4 Mp2,2 Grys4 Lrx5 Gbx3 O1ca4]",
    "nested": (
        "[1,16,0,1 Clr4,2,4,2,2 Gn2 ([Ct3,3,4,1,1,2,2 Do0.2,2] I) A3,4 Cm3,3,4 Mp3,3,2,1 "
        "Lby2 S1(1x0)1,3 (Lbx3 Lfx2) Do O1c4]"
    ),
    "colour": "[1,16,0,3 Cr3,3,4 Do0.1,2 Mp2,2 S1(0x2)3,1 Lbys3 O1c4]",
    "columns": "[1,1,0,16 Lbx3 O1c4]",
}


def main():
    torch.manual_seed(0)
    image = Image.new("RGB", (150, 44), (250, 240, 220))
    ImageDraw.Draw(image).text((4, 6), "wavy lines", (40, 20, 90), ImageFont.load_default(28))
    image = image.rotate(4, Image.Resampling.BILINEAR, fillcolor=(250, 240, 220))
    image.save("line.png")
    expected = {}
    for name, spec in SPECS.items():
        codec = {"a": [1], "ch": [2], "é": [3, 1]}
        model = TorchVGSLModel(vgsl=spec, codec=codec, model_type=["recognition"], seg_type="bbox")
        for parameter in model.eval().parameters():
            torch.nn.init.uniform_(parameter.data, -0.7, 0.7)
        batch, channels, height, width = model.input
        line = ImageInputTransforms(batch, height, width, channels, (16, 0))(image)
        logits, _ = model(line[None], torch.tensor([line.shape[-1]]))
        expected[name] = logits[0, :, 0].T.detach().numpy()
        write_safetensors([model], f"{name}.safetensors")
        if name in ("misread", "nested"):
            Path(f"{name}.mlmodel").unlink(missing_ok=True)
            model.save_model(f"{name}.mlmodel")
    np.savez_compressed("logits.npz", **expected)


if __name__ == "__main__":
    main()
