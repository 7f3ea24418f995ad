"""Every public name has an example, and every example prints what it says."""

import doctest
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxtrain as jt

NAMES = {"jt": jt, "np": np, "jax": jax, "jnp": jnp, "optax": optax, "nnx": nnx, "pd": pd}
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def public_names(module=jt, prefix="jt"):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value, f"{prefix}.{name}")
        elif name != "__version__":
            yield f"{prefix}.{name}", value


PUBLIC = dict(public_names())


def docstrings(name):
    """Yield a name's docstring, and those of the public members that jaxtrain gives a class."""
    value = PUBLIC[name]
    yield name, value.__doc__
    if not inspect.isclass(value):
        return
    own = [base for base in value.__mro__ if base.__module__.startswith("jaxtrain.")]
    for member in sorted({member for base in own for member in vars(base)}):
        if member.startswith("_") and member != "__call__":
            continue
        found = inspect.getattr_static(value, member)
        if inspect.isroutine(found) or isinstance(found, property):
            yield f"{name}.{member}", inspect.getdoc(getattr(value, member))


def test_each_public_name_is_in_the_reference():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    assert [name for name in PUBLIC if f"`{name.rpartition('.')[2]}`" not in page] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_print_what_they_say(name, tmp_path, monkeypatch):
    report = []
    for title, text in docstrings(name):
        (tmp_path / title).mkdir()
        monkeypatch.chdir(tmp_path / title)
        # A network that an example registers must not reach other tests.
        monkeypatch.setattr("jaxtrain.zoo._registry._REGISTERED", {})
        names = NAMES | {"__name__": "example"}
        examples = doctest.DocTestParser().get_doctest(text or "", names, title, None, None)
        doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(examples, out=report.append)
    if report:
        pytest.fail("".join(report), pytrace=False)
