"""Does a model make the same errors in jaxtrain and in kraken, whichever of them trained it?

`logits` also has ketos train each size of PP-OCRv6 for a few steps, and compares their logits.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import jax
import numpy as np

import jaxtrain as jt
from jaxtrain.ocr._batches import stack_images
from jaxtrain.ocr._input._images import open_image
from jaxtrain.zoo import PPOCR_VARIANTS

LINES_TO_LEARN, LINES_TO_COMPARE = 12, 4


def in_kraken(flags: argparse.Namespace, program: str, *arguments: object, folder: Path) -> str:
    """Run a program of kraken's environment, and return its output."""
    command = [harness.peer_environment(flags, "kraken") / program, *map(str, arguments)]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}  # Compiling would take minutes.
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{program} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def errors(flags: argparse.Namespace, name: str, model: Path) -> dict:
    """ketos reads one line at a time, since its PP-OCRv6 sees the padding of a batch."""
    lines = harness.data(flags, "ocr/french/test.txt")
    row = {"model": name, "errors in jaxtrain": jt.ocr.load(model).test(lines)["errors"]}
    if not flags.no_peer:
        test = "--workers", 0, "test", "-B", 1, "-m", model, "-f", "path", "-u", "NFD", "-e", lines
        output = in_kraken(flags, "ketos", *test, folder=lines.parent)
        row["errors in ketos"] = int(re.search(r"Characters\s+(\d+)\s+Errors", output)[1])
    return row


def logits(flags: argparse.Namespace, variant: str, folder: Path) -> dict:
    """The steps are large, so that no weight or statistic is left as it began."""
    listing = harness.data(flags, "ocr/french/train.txt")
    lines = [listing.parent / name for name in listing.read_text().splitlines()[:LINES_TO_LEARN]]
    network = "--arch", "ppocrv6", "--variant", variant, "--height", 48, "--max-width", 768
    steps = "-B", 1, "-N", 1, "--optimizer", "AdamW", "-r", 0.003, "--warmup", 0
    train = "--workers", 0, "-s", 1, "train", *network, *steps, "-f", "path", "-o", variant, *lines
    in_kraken(flags, "ketos", *train, folder=folder)
    (model,) = (folder / variant).glob("*.safetensors")

    lines, script = lines[:LINES_TO_COMPARE], harness.HERE / "peers/kraken_logits.py"
    in_kraken(flags, "python", script, model, *lines, folder=folder)
    theirs = np.concatenate(list(np.load(folder / "logits.npz").values()))
    recognizer = jt.ocr.load(model)
    settings = recognizer._recipe.image
    batch = stack_images(
        [settings.pixels(open_image(x, "RGB"), is_level=False) for x in lines], 768
    )
    found = jax.jit(lambda *x: recognizer.model(*x))(batch["images"] / 255, batch["widths"])
    ours = np.concatenate([line[:frames] for line, frames in zip(*found, strict=True)])
    figures = {"largest logit": abs(theirs).max(), "largest difference": abs(ours - theirs).max()}
    return {"model": variant} | {name: float(x) for name, x in figures.items()}


def main() -> None:
    parser = harness.parser(__doc__, ["by-ketos", "exported", "logits"])
    parser.add_argument("--model", type=Path, help="one that ketos trained on the French lines")
    parser.add_argument("--run", type=Path, help="a run on the French lines, to export")
    flags, rows = parser.parse_args(), []
    if "exported" in flags.only and flags.run is None:
        parser.error("give --run, or leave out that part with --only")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "by-ketos" in flags.only:
            model = flags.model or harness.data(flags, "ocr/kraken_model/french.safetensors")
            rows.append(errors(flags, "by ketos", model.resolve()))
        if "exported" in flags.only:
            jt.ocr.load(flags.run).export(folder / "exported.safetensors")
            rows.append(errors(flags, "exported", folder / "exported.safetensors"))
        if "logits" in flags.only and not flags.no_peer:
            rows += [logits(flags, variant, folder) for variant in PPOCR_VARIANTS]
    harness.report(rows, ["model"], flags.json)


if __name__ == "__main__":
    main()
