import json
import types

import pytest
from lines import TINY, glyph_lines
from series import LINEAR, weekly_sales

import jaxtrain as jt
from jaxtrain._train import TrainOptions, _options

QUICK = {"spec": TINY, "valid": glyph_lines(2), "progress": False}


def recorded(workdir):
    config = json.loads((workdir / "run.json").read_text())["config"]
    return config["train"]["batch_size"], config["optimizer"]["lr"]


def test_every_device_gets_a_line_and_a_resume_on_fewer_keeps_the_batch_and_rate(tmp_path):
    jt.ocr.train(glyph_lines(8), workdir=tmp_path, devices=4, epochs=1, **QUICK)
    first = recorded(tmp_path)
    assert first == (4, pytest.approx(3e-3 * 2**0.5))
    run = jt.ocr.train(
        glyph_lines(8), workdir=tmp_path, devices=1, epochs=2, resume=True, **QUICK
    ).run
    assert recorded(tmp_path) == first
    assert [record["step"] for record in run.history] == [2, 4]


def test_a_forecasters_default_batch_is_a_multiple_of_the_devices(tmp_path):
    options = LINEAR | {"batch_size": None, "devices": 3, "lr": 0.01}
    jt.forecast.train(weekly_sales(), workdir=tmp_path, **options)
    assert recorded(tmp_path) == (129, 0.01)


@pytest.mark.parametrize(
    ("platform", "count", "given", "affordable", "expected"),
    [
        ("cpu", 2, {}, 1000, (4, 1.0)),
        ("gpu", 1, {}, 3, (4, 1.0)),
        ("gpu", 1, {}, 9, (9, 1.5)),
        ("tpu", 8, {}, 1000, (256, 2.0)),
        ("tpu", 8, {"batch_size": 2}, 1000, (2, 1.0)),
    ],
)
def test_accelerators_get_what_the_run_can_afford(
    platform, count, given, affordable, expected, monkeypatch
):
    devices = types.SimpleNamespace(platform=platform, local=[None] * count)
    monkeypatch.setattr(_options, "Devices", lambda _: devices)
    usual = {"batch_size": 4, "lr": 1.0}
    found = TrainOptions(**given).with_defaults_for_devices(usual, None, affordable=affordable)
    assert (found.batch_size, found.lr) == expected
