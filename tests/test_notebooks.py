import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.one_python

FOLDER = Path(__file__).parents[1] / "docs/notebooks"
# What each must have learnt, as a last cell.
CHECKS = {
    "forecasting": "assert scores['mase'] < 0.7 * scores['seasonal_naive']['mase'], scores",
    "recognition": "assert report['cer'] < 0.05, report",
    "own-network": "assert scores['mase'] < 0.5 * scores['seasonal_naive']['mase'], scores",
    "benchmark": "assert (results['mase'] / results['naive_mase'])[:2].max() < 0.5, results",
    "scopes": "np.testing.assert_allclose(values, [0.6561, 0.729, 0.81, 0.9, 1], atol=0.05)",
}


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_is_clean_runs_and_shows_its_plots(file, tmp_path, monkeypatch):
    notebook = nbformat.read(file, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)

    monkeypatch.setenv("JUPYTER_PATH", f"{sys.prefix}/share/jupyter")  # This Python's kernel.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[file.stem]))
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    plots = [cell for cell in code if ".plot(" in cell.source]
    assert plots and all("image/png" in cell.outputs[-1]["data"] for cell in plots)
    assert not [cell.source for cell in code if " at 0x" in str(cell.outputs)]
