"""PP-OCRv6. `kraken/make_ppocr.py` recorded what kraken writes and computes."""

import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors
from flax import nnx
from lines import QUICK, glyph_lines
from machine import UP_TO_TWO
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxtrain as jt
from jaxtrain.ocr._batches import stack_images
from jaxtrain.ocr._design import Design
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.zoo._ppocr._layers import Pointwise, gelu, real_columns

MADE_BY_KRAKEN = Path(__file__).parent / "kraken"
seeded_tensor = runpy.run_path(str(MADE_BY_KRAKEN / "seeded.py"))["seeded_tensor"]


def recorded(name):
    with np.load(MADE_BY_KRAKEN / "ppocr.npz") as arrays:
        return arrays[name]


def as_kraken_wrote(variant):
    metadata, shapes = json.loads(recorded(f"{variant} file").item())
    return metadata, {name: seeded_tensor(name, shape) for name, shape in shapes.items()}


def write(file, metadata, tensors):
    tensors = {f"model.{name}": array for name, array in tensors.items()}
    save_file(tensors, file, {"kraken_meta": json.dumps({"model": metadata})})
    return file


@pytest.mark.parametrize(("variant", "columns"), [("tiny", 150), ("small", 61), ("medium", 150)])
def test_a_padded_line_gets_krakens_logits_and_the_export_is_krakens_file(
    variant, columns, tmp_path
):
    metadata, tensors = as_kraken_wrote(variant)
    recognizer = jt.ocr.load(write(tmp_path / "given.safetensors", metadata, tensors), devices=1)
    image = Image.open(MADE_BY_KRAKEN / "line.png").crop((0, 0, columns, 44))
    batch = stack_images([recognizer._recipe.image.pixels(image, is_level=False)], 128)
    logits, frames = jax.jit(lambda *x: recognizer.model(*x))(
        batch["images"] / 255, batch["widths"]
    )
    np.testing.assert_allclose(logits[0, : frames[0]], recorded(f"{variant} logits"), atol=2e-5)

    recognizer.export(again := tmp_path / "again.safetensors")
    with safetensors.safe_open(again, "numpy") as file:
        (written,) = json.loads(file.metadata()["kraken_meta"]).values()
    assert {key: written[key] for key in metadata} == metadata
    exported = {name.partition(".")[2]: array for name, array in load_file(again).items()}
    assert exported.keys() == tensors.keys()
    assert all(np.array_equal(exported[name], tensors[name]) for name in tensors)


def test_a_file_in_bfloat16_that_leaves_out_krakens_defaults_is_read(tmp_path):
    metadata, tensors = as_kraken_wrote("tiny")
    del metadata["height"], metadata["seg_type"]
    narrow = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items() if x.ndim}
    recognizer = jt.ocr.load(write(tmp_path / "narrow.safetensors", metadata, narrow))
    assert recognizer._recipe.image.height == 96 and recognizer._recipe.image.black_surround
    bias = recognizer.model.get_parameters()["output/bias"]
    np.testing.assert_array_equal(bias, np.float32(narrow["nn.head.fc2.bias"]), strict=True)


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        ({}, {"nrtr_head.input_proj.weight": np.ones(2, "f")}, "no place for.*nrtr_head"),
        ({}, {"nn.head.fc1.bias": np.ones(2, "f")}, "does not fit"),
        ({"variant": "huge"}, {}, "variant.*tiny"),
        ({"height": 0}, {}, "height"),
        ({"codec": None}, {}, "no codec"),
    ],
)
def test_a_file_that_kraken_could_not_use_is_refused(changes, extra, message, tmp_path):
    metadata, tensors = as_kraken_wrote("tiny")
    with pytest.raises(ValueError, match=f"odd.safetensors.*{message}"):
        jt.ocr.load(write(tmp_path / "odd.safetensors", metadata | changes, tensors | extra))


def test_a_layer_trains_on_two_devices_as_flaxs_norm_does_without_the_padding():
    """The second device has one real row, and one that only fills the batch up."""

    class Layer(nnx.Module):
        def __init__(self):
            self.layer, self.rows = Pointwise(3, 4, gelu, nnx.Rngs(0)), jt.RowMask()

    def objective(net, batch):
        real = real_columns(jnp.where(net.rows.read(len(batch["x"])), batch["widths"], 0), 5)
        return (net.layer(jnp.where(real, batch["x"], 0), real) ** 3).sum((1, 2, 3))

    x, widths = np.random.default_rng(0).normal(1, 1, (3, 2, 5, 3)).astype("f"), np.int32([5, 2, 3])
    places = np.concatenate(
        [row[:, :width].reshape(-1, 3) for row, width in zip(x, widths, strict=True)]
    )
    norm = nnx.BatchNorm(4, momentum=0.9, rngs=nnx.Rngs(0))
    model = jt.Model("layer", Layer())
    kernel = np.array(model.module.layer.kernel[...])

    def plain(kernel, norm):
        return (jax.nn.gelu(norm(places @ kernel), approximate=False) ** 3).sum() / len(x)

    d_kernel, d_norm = nnx.jit(nnx.grad(plain, argnums=(0, 1)))(kernel, norm)
    batches = jt.data.arrays({"x": x, "widths": widths}, batch_size=4)
    jt.fit(model, objective, batches, optimizer=optax.sgd(1), epochs=1, devices=UP_TO_TWO)
    found = model.get_parameters(grad_only=False)
    expected = {"kernel": kernel - d_kernel, "norm/mean": norm.mean[...], "norm/var": norm.var[...]}
    expected |= {"norm/scale": 1 - d_norm["scale"][...], "norm/bias": -d_norm["bias"][...]}
    for name, array in expected.items():
        np.testing.assert_allclose(found[f"layer/{name}"], array, atol=1e-4)


def test_a_network_learns_and_goes_on_from_its_export_with_a_new_letter(miniature_ppocr, tmp_path):
    options = QUICK | {"spec": None, "optimizer": "adam"}
    network = {"model": "ppocrv6", "model_options": {"variant": "tiny", "height": 48}}
    trained = jt.ocr.train(glyph_lines(60), epochs=12, **options | network)
    trained.export(file := tmp_path / "tiny.safetensors")
    assert jt.ocr.load(file, devices=UP_TO_TWO).test(glyph_lines(16, seed=1))["cer"] < 0.1

    design = Design(OcrOptions(load=file, resize="add"))
    recipe = design.recipe({None: "abcd"}, trained._recipe.image, trained._recipe.text)
    old, new = (x.model.get_parameters(False) for x in (trained, design.recognizer(recipe, 0)))
    assert recipe.image.height == 48 and new["output/kernel"].shape == (16, 5)
    assert old.keys() - set(design.backbone(recipe)) == {"output/kernel", "output/bias"}
    assert all(np.array_equal(new[name][..., : x.shape[-1]], x) for name, x in old.items())
