import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from lines import untrained
from safetensors.numpy import load_file, save_file

import jaxtrain as jt
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._prepare import prepared

MADE_BY_KRAKEN = Path(__file__).parent / "kraken"
LINE = MADE_BY_KRAKEN / "line.png"


def logits(recognizer):
    (line,) = prepared(find_lines(LINE), recognizer._recipe.image)
    widths = np.array([line.pixels.shape[1]])
    return jax.jit(lambda x: recognizer.model(x, widths)[0][0])(line.pixels[None] / 255)


def content(file):
    with safetensors.safe_open(file, "numpy") as tensors:
        (metadata,) = json.loads(tensors.metadata()["kraken_meta"]).values()
        names = tensors.keys()
        return metadata, {x.partition(".")[2]: tensors.get_tensor(x).shape for x in names}


@pytest.mark.parametrize(
    "file",
    [
        *(f"{name}.safetensors" for name in ("misread", "nested", "colour", "columns")),
        *("misread.mlmodel", "nested.mlmodel"),
    ],
)
def test_an_imported_model_computes_what_kraken_does(file):
    recognizer = jt.ocr.load(MADE_BY_KRAKEN / file)
    expected = np.load(MADE_BY_KRAKEN / "logits.npz")[Path(file).stem]
    np.testing.assert_allclose(logits(recognizer), expected, atol=2e-3)
    assert recognizer.codec.encode("chaé") == [2, 1, 3, 1]


def test_the_ketos_model_makes_the_errors_that_ketos_counts(real_data):
    if not (model := real_data / "ocr/kraken_model/french.safetensors").exists():
        pytest.skip("that model is not among the downloads")
    recognizer = jt.ocr.load(model, devices=1)
    report = recognizer.test(real_data / "ocr/french/test.txt")
    assert report["chars"] == 11477
    assert report["errors"] == pytest.approx(805, abs=5)


def test_an_export_has_the_names_and_shapes_that_kraken_writes(tmp_path):
    recognizer = jt.ocr.load(MADE_BY_KRAKEN / "nested.safetensors")
    recognizer.export(tmp_path / "again.safetensors")
    (ours, our_shapes), (theirs, their_shapes) = map(
        content, (tmp_path / "again.safetensors", MADE_BY_KRAKEN / "nested.safetensors")
    )
    assert our_shapes == their_shapes
    assert all(ours[key] == theirs[key] for key in ("vgsl", "seg_type", "_tasks", "_model"))
    with pytest.raises(FileExistsError, match="overwrite"):
        recognizer.export(tmp_path / "again.safetensors")


@pytest.mark.parametrize(
    "spec",
    ["[1,16,0,1 Cr3,3,4 Gn2 S1(1x0)1,3 Lbx3]", "[1,16,0,1 Mp2,2 Lfys3]", "[1,1,0,16 Lfx3]"],
)
def test_a_model_that_does_not_dewarp_is_exported_in_colour_so_that_kraken_does_not(spec, tmp_path):
    recognizer = untrained(spec)
    recognizer.export(tmp_path / "model.safetensors")
    assert content(tmp_path / "model.safetensors")[0]["vgsl"].startswith("[1,16,0,3 ")
    again = jt.ocr.load(tmp_path / "model.safetensors")
    np.testing.assert_allclose(logits(again), logits(recognizer), atol=0.05)


@pytest.mark.parametrize(
    ("layers", "codec", "reason"),
    [
        ("Lfys2 Gbx2", "ab", "LSTM for G"),
        ("Lfys2 Lrx2", "ab", "ignores r"),
        ("Cs3,3,2 Lfys2", "ab", "sigmoid"),
        ("Lfx2 Lfys2", "ab", "only at height 1"),
        ("S2(0x2)2,3 Lfys2", "ab", "miscounts"),
        ("(S1(1x0)1,3 Lfys3)", "ab", "size the branches"),
        ("Lfys2", {"e": [1], "é": [1, 2]}, "labels of 'é' start with"),
    ],
)
def test_an_export_that_kraken_would_misread_is_refused(layers, codec, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        untrained(f"[1,8,0,1 {layers}]", codec).export(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_an_export_avoids_spellings_that_kraken_cannot_parse(tmp_path):
    untrained("[1,8,0,3 [[Cr{eval}3,3,2] Lfys2] O1sa3]").export(tmp_path / "model.safetensors")
    expected = "[1,8,0,3 [Cr{eval_layer}3,3,2 Lfys{L_1}2] O{O_2}1s3 O{O_3}1c4]"
    assert content(tmp_path / "model.safetensors")[0]["vgsl"] == expected


@pytest.mark.parametrize("name", ["nested.safetensors", "nested.mlmodel", "line.png"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_model_is_named(name, share, tmp_path):
    whole = (MADE_BY_KRAKEN / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(jt.JaxtrainError, match=f"{name} is damaged, or is not a kraken model"):
        jt.ocr.load(tmp_path / name)


def test_labels_that_a_model_has_no_outputs_for_are_dropped(tmp_path):
    source, longer = MADE_BY_KRAKEN / "nested.safetensors", tmp_path / "long.safetensors"
    with safetensors.safe_open(source, "numpy") as tensors:
        models = json.loads(tensors.metadata()["kraken_meta"])
    next(iter(models.values()))["codec"] |= {"k": [98], "w": [1, 99]}
    save_file(load_file(source), longer, {"kraken_meta": json.dumps(models)})
    assert jt.ocr.load(longer).codec == jt.ocr.load(source).codec


@pytest.mark.parametrize("extra", ["nn.C_99.co.weight", "nn.{layer}.norm.weight"])
def test_a_weight_that_the_spec_has_no_place_for_is_refused(extra, tmp_path):
    with safetensors.safe_open(MADE_BY_KRAKEN / "colour.safetensors", "numpy") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    model, _, layer, *_ = next(iter(tensors)).split(".")
    tensors[f"{model}.{extra.format(layer=layer)}"] = np.ones(2, np.float32)
    save_file(tensors, tmp_path / "more.safetensors", metadata)
    with pytest.raises(ValueError, match="has no place for"):
        jt.ocr.load(tmp_path / "more.safetensors")
