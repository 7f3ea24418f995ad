import importlib.metadata
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted(ROOT.glob("docs/notebooks/*.ipynb"))
SCRIPT = runpy.run_path(str(ROOT / "scripts/notebooks.py"))
INSTALL = nbformat.read(FILES[0], as_version=4).cells[1].source
# What each must have learnt, as a last cell.
CHECKS = {
    "forecasting": "assert scores['mase'] < 0.7 * scores['seasonal_naive']['mase'], scores",
    "recognition": "assert report['cer'] < 0.05, report",
    "own-network": "assert scores['mase'] < 0.5 * scores['seasonal_naive']['mase'], scores",
    "benchmark": "assert results['mse'][0] < 0.8 * results['mse'][1], results",
    "scopes": "np.testing.assert_allclose(values, [0.6561, 0.729, 0.81, 0.9, 1], atol=0.05)",
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_notebook_is_clean_runs_and_gives_the_site_its_plots(file, monkeypatch):
    stored = code_cells(nbformat.read(file, as_version=4))
    assert not any(cell.outputs or cell.execution_count for cell in stored)
    assert stored[0].source == INSTALL

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    notebook = SCRIPT["run"](file, CHECKS[file.stem])
    code = code_cells(notebook)
    plots = [cell for cell in code if ".plot(" in cell.source]
    assert plots and all("image/png" in cell.outputs[-1]["data"] for cell in plots)
    page, images = SCRIPT["to_markdown"](notebook, file.stem)
    assert len(images) >= len(plots) and all(f"]({name})" in page for name in images)
    assert " at 0x" not in page and CHECKS[file.stem] not in page
    assert SCRIPT["with_outputs"](file) == notebook


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Run the install cell over the given packages, and return what pip was asked for."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jaxtrain-1-py3-none-any.whl").touch()

    def install(packages, conflicts=(), replaces=None):
        requests = []

        def pip(command, **_):
            source, *more = command[command.index("--quiet") + 1 :]
            assert source == str(tmp_path / "jaxtrain-1-py3-none-any.whl")
            requests.append(more)
            if replaces:
                os.utime(replaces, (0, time.time() + 1))
            return SimpleNamespace(returncode=len({*more} & {*conflicts}), stderr="No.")

        present = [SimpleNamespace(name=x, version=y) for x, y in packages.items()]
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda: present)
            patch.setattr(subprocess, "run", pip)
            exec(INSTALL, {})
        return requests

    return install


def test_the_install_cell_changes_nothing_that_will_do(install):
    assert install({"jaxtrain": "0.1", "jax": "0.12.1"}) == []
    assert install({"jax": "0.11.2", "libtpu": "0.0.50"}) == [["jax==0.11.2"]]


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [("jax-cuda12-plugin", "cuda12"), ("jax_cuda13_plugin", "cuda13"), ("libtpu", "tpu")],
)
def test_the_install_cell_upgrades_an_accelerators_plugin_with_jax(install, plugin, extra):
    packages = {"jax": "0.7.2", "numpy": "2.0.2", plugin: "0.7.2"}
    assert install(packages, ["jax==0.7.2"])[-1] == [f"jax[{extra}]", "numpy==2.0.2"]
    assert install(packages, ["jax==0.7.2", "numpy==2.0.2"])[-1] == [f"jax[{extra}]"]
    with pytest.raises(RuntimeError, match="pip could not install"):
        install(packages, ["jax==0.7.2", f"jax[{extra}]"])


def test_the_install_cell_asks_for_a_restart_if_it_replaced_a_loaded_module(
    install, tmp_path, monkeypatch
):
    (file := tmp_path / "loaded.py").touch()
    monkeypatch.setitem(sys.modules, "loaded", SimpleNamespace(__file__=str(file)))
    with pytest.raises(RuntimeError, match=r"loaded was in use. Restart"):
        install({}, replaces=file)


def test_the_install_cell_never_falls_back_on_the_bare_name(install, tmp_path):
    (tmp_path / "jaxtrain-1-py3-none-any.whl").unlink()
    with pytest.raises(FileNotFoundError, match="Set SOURCE"):
        install({})
