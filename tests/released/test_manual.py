"""The programs in the released manual still run.

They are read from git. One that today's manual has too is left to the tests of that.
"""

import ast
import doctest
import functools
import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import click
import pytest
from test_docstrings import FLAGS, NAMES

import jaxtrain as jt
from jaxtrain._cli._main import root

RELEASE = "77e0e7d"
ROOT = Path(__file__).parents[2]
# The steps of CHANGELOG.md that these programs need, as old and new text.
UPGRADES = {
    "valid=lines, spec": "valid=lines, allow_learnt=True, spec",
    "recognizer.test(lines)": "recognizer.test(lines, allow_learnt=True)",
    'recognizer.test("lines")': 'recognizer.test("lines", allow_learnt=True)',
    "report.per_line.columns": 'report.per_line.columns.drop("learnt")',
    "forecaster.backtest(sales, ": "forecaster.backtest(sales, allow_learnt=True, ",
}


@functools.cache
def released():
    """Return the text of the release's files, by their paths."""
    paths = ["README.md", "docs/*.md", "docs/*.ipynb", "examples/*.py", "jaxtrain/*.py"]
    with_git = ["git", "archive", RELEASE, *paths]
    done = subprocess.run(with_git, cwd=ROOT, capture_output=True, check=False)
    if done.returncode:
        pytest.skip(f"This needs a clone that has commit {RELEASE}.", allow_module_level=True)
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        return {x.name: archive.extractfile(x).read().decode() for x in archive if x.isfile()}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def program_in(path, text):
    """Return the pieces of code that a page, a notebook or an example runs."""
    if path.endswith(".ipynb"):
        return ["".join(x["source"]) for x in json.loads(text)["cells"] if x["cell_type"] == "code"]
    if path.endswith(".md"):
        return blocks(text, "python")
    return [text] if path.startswith("examples/") else []


def is_in_todays_manual(path):
    """Comments and layout may differ."""

    def syntax(text):
        return (ast.dump(ast.parse(piece)) for piece in program_in(path, text))

    file = ROOT / path
    todays = syntax(file.read_text()) if file.exists() else ()
    return all(piece in todays for piece in syntax(released()[path]))


def upgraded(code):
    for old, new in UPGRADES.items():
        code = code.replace(old, new)
    return code


def docstring_examples(sources):
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    defined = (x for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef))
    texts = ((x.name, ast.get_docstring(x) or "") for x in defined)
    return {text[text.index(">>> ") :]: name for name, text in texts if ">>> " in text}


PAGES = {path: text for path, text in released().items() if path.endswith(".md")}
PROGRAMS = [path for path, text in released().items() if program_in(path, text)]


@pytest.mark.parametrize("path", [path for path in PROGRAMS if not is_in_todays_manual(path)])
def test_a_released_program_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxtrain.zoo._registry._REGISTERED", {})
    monkeypatch.setattr("sys.argv", [path])
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    names = vars(sys.modules["__main__"])
    exec(compile(upgraded("\n".join(program_in(path, released()[path]))), path, "exec"), names)
    assert "jt" in names


def test_the_released_docstrings_print_what_they_said(tmp_path, monkeypatch):
    then = docstring_examples(x for path, x in released().items() if path.startswith("jaxtrain/"))
    now = docstring_examples(file.read_text() for file in ROOT.glob("jaxtrain/**/*.py"))
    assert len(then) > 50
    report = []
    for number, text in enumerate(sorted(then.keys() - now.keys())):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        monkeypatch.setattr("jaxtrain.zoo._registry._REGISTERED", {})
        names = NAMES | {"__name__": "example"}
        test = doctest.DocTestParser().get_doctest(upgraded(text), names, then[text], None, None)
        doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(test, out=report.append)
    assert not report, "".join(report)


def test_the_released_names_are_there():
    """Some programs need a user's data, so they can't be run."""
    names = {name for text in PAGES.values() for name in re.findall(r"\bjt\.([\w.]*\w)", text)}
    table = PAGES["docs/reference.md"].partition("## Python")[2].partition("## Commands")[0]
    for package, listed in re.findall(r"^\| (?:`(jt[\w.]*)` )?\| (`.*?) \|", table, re.MULTILINE):
        if package:
            prefix = f"{package}.".removeprefix("jt.")
        names |= {prefix + name for name in re.findall(r"`(\w+)`", listed)}
    assert len(names) > 60
    for name in names:
        assert functools.reduce(getattr, name.split("."), jt) is not None


def test_the_released_command_lines_are_understood():
    scripts = (x.replace("\\\n", "") for text in PAGES.values() for x in blocks(text, "sh"))
    lines = [line for x in scripts for line in x.splitlines() if line.startswith("jaxtrain ")]
    assert len(lines) > 30
    for line in lines:
        words, command = shlex.split(re.split(r" [>&|]", upgraded(line))[0], True)[1:], root
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        assert command is not None, line
        command.make_parser(click.Context(command)).parse_args(words)
