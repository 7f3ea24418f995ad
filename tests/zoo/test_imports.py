"""The contract that holds the zoo's networks to public names."""

import runpy
import shutil
import tomllib
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("from jaxtrain.layers import dense", None),
        ("from jaxtrain.zoo import trait", "imports trait from jaxtrain.zoo."),
        ("from jaxtrain._base import some", "imports some from jaxtrain._base."),
        ("from ._smoothers import Bank", "imports Bank from jaxtrain.zoo._smoothers."),
        ("def later():\n    import jaxtrain.forecast", "imports * from jaxtrain.forecast."),
    ],
)
def test_a_new_network_may_import_only_public_names(line, fault, tmp_path, monkeypatch):
    for package in ("jaxtrain", "jaxtrain/layers", "jaxtrain/zoo"):
        (tmp_path / package).mkdir()
        shutil.copy(ROOT / package / "__init__.py", tmp_path / package)
    (tmp_path / "jaxtrain/zoo/_new.py").write_text(line)
    monkeypatch.chdir(tmp_path)
    graph = grimp.ImportGraph()
    for module in ("jaxtrain.zoo", "jaxtrain.zoo._new"):
        graph.add_module(module)

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [options] = (each for each in settings["contracts"] if each["type"] == "public_names_only")
    contract = runpy.run_path(str(ROOT / "scripts/import_rules.py"))["PublicNamesOnly"]
    faults = contract("public", {}, options).faults(graph)
    assert [fault in found for found in faults] == ([True] if fault else [])
