"""A fingerprint changes with all that code can reach, and with nothing else."""

import importlib
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain._sameness import fingerprint, own_fingerprint

FILES = {
    "__init__": "",
    "top": """
import importlib
from . import settings

class Net:
    def __call__(self, x):
        from .inner import prepare
        import reached.dotted
        dynamic = importlib.import_module("reached.dynamic")
        return prepare(x) + reached.dotted.shift() + dynamic.LIMIT + settings.RATE

def neighbour():
    return "unused"
""",
    "inner": """
import numpy as np, pandas as pd
TABLE, LONG = np.full(300_000, 11.0), [0] * 999 + [12]
PRICES = pd.Series([13.0], index=["tea"])
NAMES = {"alpha", "beta"}

def prepare(x, power=14):
    return x**power + TABLE[0] + LONG[-1] + PRICES.iloc[0] + len(NAMES)
""",
    "dotted": "def shift():\n    return 15\n",
    "dynamic": "LIMIT = 16\n",
    "settings": "RATE, OTHER = 17, 18\n",
}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the package `reached` in a new folder, with one text replaced, and gives its class."""

    def forget():
        for name in [x for x in sys.modules if x.partition(".")[0] == "reached"]:
            del sys.modules[name]

    def define(old="", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir()))) / "reached"
        folder.mkdir(parents=True)
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
        forget()
        monkeypatch.syspath_prepend(folder.parent)
        return importlib.import_module("reached.top").Net

    yield define
    forget()


@pytest.mark.parametrize("old", ["11", "12", "13", "14", "15", "16", "17", "tea", "beta"])
def test_an_edit_behind_an_import_inside_a_function_is_noticed(old, define):
    assert fingerprint(define()) != fingerprint(define(old, "99"))


@pytest.mark.parametrize(
    "edit",
    [("", ""), ("18", "99"), ("unused", "edited"), ("class Net", "# A comment.\n\nclass Net")],
    ids=["moved", "other-setting", "neighbour", "comment"],
)
def test_what_the_code_does_not_reach_changes_nothing(edit, define):
    assert fingerprint(define()) == fingerprint(define(*edit))


def test_an_array_that_was_donated_does_not_stop_a_fingerprint():
    array = jnp.ones(3)
    array.delete()
    assert fingerprint([array]) != fingerprint([jnp.ones(3)])


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Each Python has its own bytecode.")
def test_the_fingerprint_of_a_users_own_code_is_as_runs_have_stored_it():
    """If it changed, an upgrade of jaxtrain would make a resume refuse the same code."""
    space = {"__name__": "__main__", "SCALE": {"loss": 2.0}, "absolute": jnp.abs}
    exec("def objective(x, power=3): return SCALE['loss'] * absolute(x) ** power", space)
    assert (
        own_fingerprint([("objective", space["objective"])])
        == "cpython-311-cf58a1e94bdfa623966a6c39c6925689"
    )


@pytest.mark.parametrize(
    "source",
    [
        "def pick(name): return getattr(settings, name)\nsettings.UNNAMED = 7",
        "def pick(name): return globals()[name]\ndef other(): return 7",
        "import sys\ndef pick(name): return getattr(sys.modules[__name__], name)\nOTHER = 7",
        "import functools\npick = functools.singledispatch(abs)\npick.register(str, lambda x: 7)",
        "import numpy\npick = numpy.random.default_rng(7)",
        "import numpy\npick = numpy.random.RandomState(7)",
        "import random\npick = random.Random(7)",
        "import numpy\npick = numpy.poly1d([7])",
        "import numpy\npick = numpy.vectorize(lambda x: 7)",
        "import scipy.sparse\npick = scipy.sparse.csr_matrix([[7]])",
        "import scipy.stats\npick = scipy.stats.norm(7)",
    ],
)
def test_what_is_reached_by_a_computed_name_or_is_in_a_librarys_object_counts(source, define):
    def with_value(value):
        use = "\nclass Net:\n    def use(self): return pick\n\nclass Old:"
        return fingerprint(define("class Net:", source.replace("7", value) + use))

    first = with_value("7")
    np.random.random()
    assert first == with_value("7") != with_value("8")


def test_a_generator_without_a_seed_is_no_edit():
    assert fingerprint(np.random.default_rng()) == fingerprint(np.random.default_rng())
