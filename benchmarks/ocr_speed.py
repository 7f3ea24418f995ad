"""How fast do recognisers train and read, beside ketos and a plain PyTorch loop?

Rates are in lines a second.
"""

import argparse
import math
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import harness
import numpy as np
import race
import synthetic

SMALL = "[1,48,0,1 Cr3,3,32 Do0.1,2 Mp2,2 Cr3,3,64 Do0.1,2 Mp2,2 S1(1x12)1,3 Lbx100 Do]"
TINY = "[1,48,0,1 Mp4,8 S1(1x0)1,3]"
CLASSES, WIDTH, LABELS = 100, 512, 32  # Of the lines in memory.
LINES_PER_EPOCH = 160
SHORT, LONG = 100, 1000  # The lists to read.


def french(flags: argparse.Namespace, folder: Path, part: str, count: int) -> Path:
    """Write a list of `count` lines, spread evenly over that part of the set."""
    if flags.quick:
        lines = synthetic.write_lines(folder / part, 8)
    else:
        file = harness.data(flags, f"ocr/french/{part}.txt")
        names = file.read_text().splitlines()
        lines = [file.parent / names[i * len(names) // count] for i in range(count)]
    (listing := folder / f"{part}.txt").write_text("".join(f"{line}\n" for line in lines))
    return listing


def training(flags: argparse.Namespace, job: str, preset: str, count: int, batch: int) -> race.Rows:
    """Both sides dewarp, validate and save. Only jaxtrain augments, as each does by default.

    It does so ever more until the seventh epoch, so its rate is that epoch's, in a longer run.
    """
    from jaxtrain.zoo._vgsl._syntax import PRESETS

    spec = TINY if flags.quick else PRESETS.get(preset, preset)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines = french(flags, folder, "train", count)
        shared = ["-t", lines, "-e", french(flags, folder, "val", count // 8), "-s", spec]
        shared += ["-f", "path", "-u", "NFD", "-q", "fixed", "-o", "run"]
        count = len(lines.read_text().splitlines())
        own = *race.JAXTRAIN, "ocr", "train", *shared, "--dewarp", "-B", flags.batch_size or batch
        seen = race.measure(*own, "-N", 2, folder=folder)
        if not flags.quick:
            longer = race.measure(*own, "-N", 7, "--overwrite", folder=folder)
            seen |= {name: longer[name][-2:] for name in ("epoch_ends", "cpu_at_ends")}
        flop = 6 * mean_products(folder / "run", lines)
        yield race.row(job, race.OURS, seen, count) | {"flop": flop}
        if not flags.no_peer:
            seen = ketos(flags, "--threads", 1, "--workers", 1, "train", *shared, "-N", 2, "-B", 1)
            yield race.row(job, "ketos", seen, count)


def training_ppocr(flags: argparse.Namespace) -> race.Rows:
    """The tiny PP-OCRv6 with AdamW. Both sides validate and save, and neither augments.

    ketos pads every line to `--max-width`, so that is the widest line's. It also trains an
    attention decoder beside the network, so it runs once as it is and once without that.
    """
    from PIL import Image

    job, count = "train PP-OCRv6", 96
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines, valid = french(flags, folder, "train", count), french(flags, folder, "val", 12)
        shared = ["-t", lines, "-e", valid, "-f", "path", "-u", "NFD", "-q", "fixed", "-N", 2]
        shared += ["-B", flags.batch_size or 4, "--optimizer", "AdamW", "--no-augment", "-o", "run"]
        own = ["--model", "ppocrv6", "--model-option", "variant=tiny"]
        yield race.row(
            job, race.OURS, race.measure(*race.JAXTRAIN, "ocr", "train", *shared, *own), count
        )
        if flags.no_peer:
            return
        images = map(Image.open, (lines.read_text() + valid.read_text()).splitlines())
        widest = max(image.width * 96 // image.height for image in images) + 32
        own = ["--arch", "ppocrv6", "--variant", "tiny", "--max-width", widest]
        for side, more in ("ketos, CTC alone", ["--ctc-alone"]), ("ketos", []):
            seen = ketos(flags, *all_cores(), "train", *shared, *own, *more)
            yield race.row(job, side, seen, count)


def reading(flags: argparse.Namespace) -> race.Rows:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lists = french(flags, folder, "val", SHORT), french(flags, folder, "train", LONG)
        if flags.quick:
            model, command = folder / "run", ("ocr", "train", lists[0], "-s", TINY, "-N", 1)
            race.measure(*race.JAXTRAIN, *command, "-o", model)
        else:
            model = harness.data(flags, "ocr/kraken_model/french.safetensors")
        own = "--threads", 1, "--workers", 2, "test", "-B", 8
        for found in reading_rates(flags, "read", model, lists, LONG - SHORT, own):
            if found["side"] == race.OURS:
                found["flop"] = 2 * mean_products(model, lists[1])
            yield found


def reading_ppocr(flags: argparse.Namespace) -> race.Rows:
    """The tiny PP-OCRv6 is untrained. It reads no text, which spares ketos its slow scoring."""
    import jaxtrain as jt
    from jaxtrain.ocr._input._prepare import ImageSettings
    from jaxtrain.ocr._recipe import Recipe
    from jaxtrain.ocr._text import TextSettings

    codec = jt.ocr.Codec([chr(0x100 + label) for label in range(1, CLASSES)])
    network = {"model": "ppocrv6", "options": {"variant": "tiny"}}
    recipe = Recipe(network, codec, CLASSES, ImageSettings(96, 0, 3), TextSettings())
    with tempfile.TemporaryDirectory() as scratch:
        folder, more = Path(scratch), 400
        jt.ocr.Recognizer(recipe).export(model := folder / "tiny.safetensors")
        lists = french(flags, folder, "val", SHORT), french(flags, folder, "train", SHORT + more)
        own = *all_cores(), "test", "-B", 1
        yield from reading_rates(flags, "read PP-OCRv6", model, lists, more, own)


def reading_rates(
    flags: argparse.Namespace, job: str, model: Path, lists: tuple, more: int, for_ketos: tuple
) -> race.Rows:
    """The rate is that of the `more` lines by which a long list exceeds a short one."""
    shared = ("-f", "path", "-u", "NFD")
    sides = {race.OURS: lambda x: race.measure(*race.JAXTRAIN, "ocr", "test", model, x, *shared)}
    if not flags.no_peer:
        sides["ketos"] = partial(ketos, flags, *for_ketos, "-m", model, *shared, "-e")
    for side, test in sides.items():
        short, long = map(test, lists)
        rate = more / (long["total s"] - short["total s"])
        yield race.row(job, side, long) | {
            "rate": rate,
            "a CPU s": more / (long["CPU s"] - short["CPU s"]),
        }


def all_cores() -> tuple:
    """Return ketos's flags for a network that is large enough to share out."""
    from jaxtrain._base import usable_cores

    return "--threads", usable_cores(), "--workers", min(usable_cores() - 1, 1)


def in_memory(flags: argparse.Namespace) -> race.Rows:
    spec, epochs = (TINY, 2) if flags.quick else (SMALL, 6)
    seen = race.measure(sys.executable, __file__, "--fit", spec, flags.batch_size or 8, epochs)
    yield race.row("in memory", race.OURS, seen, LINES_PER_EPOCH) | {"flop": seen["flop"]}
    if not flags.no_peer:
        python = harness.peer_environment(flags, "kraken") / "python"
        sizes = flags.torch_batch_size, epochs, LINES_PER_EPOCH, WIDTH, CLASSES, LABELS
        seen = race.measure(python, harness.HERE / "peers/torch_recognizer.py", *sizes)
        yield race.row("in memory", "PyTorch", seen, LINES_PER_EPOCH)


def fit(spec: str, batch_size: int, epochs: int) -> None:
    """The process is set up as the command line's is."""
    from jaxtrain._cli._process import tune_process

    tune_process()
    from flax import nnx
    from probe import Probe

    import jaxtrain as jt
    from jaxtrain._cli._runtime import set_up_cpu

    def objective(net: jt.zoo.VGSL, batch: dict) -> jt.Loss:
        return net.loss(batch["images"] / 255, batch["widths"], batch["labels"])

    set_up_cpu(most_by_default=batch_size)
    probe, rng, count = Probe(), np.random.default_rng(0), LINES_PER_EPOCH
    lines = {
        "images": rng.integers(256, size=(count, 48, WIDTH, 1), dtype=np.uint8),
        "widths": np.full(count, WIDTH, np.int32),
        "labels": rng.integers(1, CLASSES, (count, LABELS), np.int32),
    }
    net = jt.zoo.VGSL(CLASSES, vgsl=spec, rngs=nnx.Rngs(0))
    batches = jt.data.arrays(lines, batch_size=batch_size)
    jt.fit(jt.Model("recognizer", net), objective, batches, epochs=epochs)
    probe.save(flop=6 * products(net, WIDTH))


def ctc(flags: argparse.Namespace) -> race.Rows:
    """The loss and its gradient, for lines of 208 frames and 50 labels."""
    import jax
    import optax

    import jaxtrain as jt

    rng, rows = np.random.default_rng(0), flags.batch_size or 4
    logits, labels = rng.normal(size=(rows, 208, CLASSES)), rng.integers(1, CLASSES, (rows, 50))
    frames, lengths = np.full(rows, 208), np.full(rows, 50)
    sides = {
        race.OURS: lambda x, y: jt.layers.ctc_loss(x, frames, y, lengths).values.sum(),
        "Optax": lambda x, y: optax.ctc_loss(x, 0 * x[..., 0], y, 0.0 * y).sum(),
    }
    given = jax.device_put((logits, labels))
    for side, loss in sides.items():
        step = jax.jit(jax.value_and_grad(loss))
        times = timeit.repeat(lambda f=step: jax.block_until_ready(f(*given)), repeat=200, number=1)
        yield {"job": "CTC", "side": side, "rate": rows / np.median(times)}


def ketos(flags: argparse.Namespace, *arguments: object) -> dict:
    python = harness.peer_environment(flags, "kraken") / "python"
    return race.measure(python, harness.HERE / "peers/timed_ketos.py", *arguments)


def mean_products(model: Path, lines: Path) -> float:
    import jaxtrain as jt
    from jaxtrain.ocr._input._find import find_lines
    from jaxtrain.ocr._input._prepare import prepared

    recognizer = jt.ocr.load(model)
    some = prepared(find_lines(lines)[::5], recognizer._recipe.image)
    return products(recognizer.model.module, np.mean([line.pixels.shape[1] for line in some]))


def products(net: object, width: float) -> float:
    """Count the multiplications for one line in a spec without branches, by direct convolution."""
    from flax import nnx

    total = 0.0
    for block in net.spec.body.items:
        layer = net.layers[block.name]
        width = layer.widths(width)
        kernels = (x for path, x in nnx.iter_graph(layer) if path and "kernel" in str(path[-1]))
        total += layer.shape.height * width * sum(math.prod(x.shape) for x in kernels)
    return total


PARTS = {
    "train": partial(training, job="train", preset=SMALL, count=1000, batch=4),
    "memory": in_memory,
    "read": reading,
    "ctc": ctc,
    "large": partial(training, job="train, large", preset="kraken", count=48, batch=2),
    "ppocr-train": training_ppocr,
    "ppocr-read": reading_ppocr,
}


def main() -> None:
    parser = race.parser(__doc__, list(PARTS))
    parser.add_argument(
        "--batch-size", type=int, help="jaxtrain's; by default its best for each part"
    )
    parser.add_argument("--torch-batch-size", type=int, default=8, help="the PyTorch loop's")
    parser.add_argument("--fit", nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.fit:
        return fit(flags.fit[0], *map(int, flags.fit[1:]))
    if flags.quick:  # The others differ from these in their networks, which take long to compile.
        flags.only = [part for part in flags.only if part in ("train", "memory", "read", "ctc")]
    return race.run(flags, PARTS)


if __name__ == "__main__":
    main()
