"""Run a notebook, and turn it with its outputs into a page of the site.

No output is committed. A run is kept in .notebook_cache for as long as the notebook, jaxtrain's
source and the installed packages stay the same, so the site can show what the tests have just made.
"""

import base64
import hashlib
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import nbclient
import nbformat
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / ".notebook_cache"
INSTALL_CELL = "install"  # Its id
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def run(file: Path, check: str = "") -> NotebookNode:
    """Run a notebook in an empty folder, keep the result, and return it.

    Args:
        file: The notebook.
        check: Code to run after the last cell. It is not part of the result.
    """
    kept = _kept_run(file)
    notebook = nbformat.read(file, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        client = nbclient.NotebookClient(
            notebook, timeout=600, coalesce_streams=True, resources={"metadata": {"path": folder}}
        )
        # The kernel's command is `python`, which must be this one.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        client.execute(env=os.environ | {"PATH": path, "IPYTHONDIR": str(folder / ".ipython")})
    notebook.cells.pop()

    text = nbformat.writes(notebook).replace(f"{folder}/", "")
    for place in (folder, ROOT, sys.prefix):
        if re.search(rf"(?<![\w.+/-]){re.escape(str(place))}\b", text):
            raise ValueError(f"An output of {file.name} has this machine's path {place}.")
    CACHE.mkdir(exist_ok=True)
    for stale in CACHE.glob(f"{file.stem}.*"):
        stale.unlink()
    kept.write_text(text, encoding="utf-8")
    return nbformat.reads(text, as_version=4)


def with_outputs(file: Path) -> NotebookNode:
    """Return a notebook with outputs that are up to date, running it if need be."""
    kept = _kept_run(file)
    if kept.exists():
        return nbformat.read(kept, as_version=4)
    return run(file)


def to_markdown(notebook: NotebookNode, name: str) -> tuple[str, dict[str, bytes]]:
    """Return the page of the notebook `name`.ipynb, and its images by their file names."""
    blocks, images = [], {}
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            blocks.append(cell.source)
        elif cell.id == INSTALL_CELL:
            blocks.append(f"[Download this notebook]({name}.ipynb). Its first cell is folded here.")
            code = _fenced(cell.source, "python")
            blocks.append(f"<details markdown><summary>Install</summary>\n\n{code}\n\n</details>")
        else:
            blocks.append(_fenced(cell.source, "python"))

        for output in cell.get("outputs", []):
            data = output.get("data") or {"text/plain": output.text}
            if "image/png" in data:
                image = f"{name}-{len(images) + 1}.png"
                images[image] = base64.b64decode(data["image/png"])
                blocks.append(f"![The cell's output]({image})")
            elif "text/markdown" in data:
                blocks.append("\n".join(f"> {x}" for x in data["text/markdown"].splitlines()))
            elif "text/html" in data:
                blocks.append(f'<div class="rst-content">{data["text/html"]}</div>')
            else:
                blocks.append(_fenced(_COLOUR.sub("", data["text/plain"]), "text"))
    return "\n\n".join(blocks) + "\n", images


def _fenced(text: str, language: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def _kept_run(file: Path) -> Path:
    """Return the file for a run of this notebook with today's code."""
    packages = sorted({f"{x.name}=={x.version}" for x in metadata.distributions()})
    digest = hashlib.sha256(" ".join(packages).encode())
    for source in [file, Path(__file__), *sorted(ROOT.glob("jaxtrain/**/*.py"))]:
        digest.update(source.read_bytes())
    return CACHE / f"{file.stem}.{digest.hexdigest()[:16]}.json"
