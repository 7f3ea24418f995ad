import json
import os
import subprocess
import sys

import pytest
from flax import nnx
from series import LINEAR, Linear, weekly_sales

import jaxtrain as jt
from jaxtrain.zoo import _registry

OWN = """
import jaxtrain as jt
from flax import nnx

@jt.zoo.register("own")
class Own(nnx.Module):
    default_head = "mse"

    def __init__(self, spec, *, gain=1.0, rngs):
        self.layer, self.gain = nnx.Linear(spec.context, spec.horizon, rngs=rngs), gain

    def __call__(self, window):
        return self.gain * self.layer(window.target)
"""


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(_registry, "_REGISTERED", {})


def test_a_run_of_a_registered_network_opens_in_a_new_process(tmp_path, monkeypatch):
    (tmp_path / "own_networks.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("own_networks")
    weekly_sales().to_csv(tmp_path / "sales.csv", index=False)
    options = LINEAR | {"model": "own", "model_options": {"gain": 0.5}}
    forecaster = jt.forecast.train(tmp_path / "sales.csv", workdir=tmp_path / "run", **options)
    script = (
        "import jaxtrain as jt; print(list(jt.forecast.load('run').predict('sales.csv').forecast))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    expected = forecaster.predict(tmp_path / "sales.csv")["forecast"]
    assert json.loads(printed) == pytest.approx(list(expected), rel=1e-5)


def test_an_installed_package_can_offer_a_network(tmp_path, monkeypatch):
    record = tmp_path / "plugin-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[jaxtrain.zoo]\nplugged = series:Linear\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "plugged" in jt.zoo.names()
    assert _registry.find_network("plugged") is Linear


def test_a_name_can_be_registered_again_unless_it_is_built_in():
    jt.zoo.register("mine")(nnx.Linear)
    jt.zoo.register("mine")(Linear)
    assert _registry.find_network("mine") is Linear
    with pytest.raises(ValueError, match="built-in"):
        jt.zoo.register("deepar")


def test_a_network_that_cannot_be_imported_says_how_to_supply_it():
    with pytest.raises(jt.JaxtrainError, match="run that definition first"):
        _registry.find_network("gone", "__main__:Gone")
    with pytest.raises(jt.JaxtrainError, match=r"subclass of flax\.nnx\.Module"):
        _registry.find_network("json:loads")


def test_a_wrong_output_shape_is_explained():
    class Wrong(Linear):
        def __call__(self, window):
            return super().__call__(window)[:, 0]

    with pytest.raises(jt.JaxtrainError, match=r"Wrong must return shape .* \(16, 7, 11\)"):
        jt.forecast.train(weekly_sales(), **LINEAR | {"model": Wrong})
