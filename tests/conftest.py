import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxtrain._base import InputError
from jaxtrain._cli._process import has_accelerator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)
# XLA reads its flags as it starts, so JAX can't yet be asked what it will run on.
if has_accelerator() and os.environ.get("JAX_PLATFORMS") != "cpu":
    # Tests compare with NumPy to float32's last digits, and two runs with each other bit for bit.
    flags = ["--xla_gpu_deterministic_ops=true"]
    jax.config.update("jax_default_matmul_precision", "highest")
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the card.
else:
    # The tests' programs are tiny, so optimising their machine code takes longer than it saves.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]  # So does sharing it out among threads.
    if jax.__version__.startswith("0.10."):  # Its older code generator takes half the time.
        flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
gc.set_threshold(50_000, 20, 20)  # Tracing makes millions of objects, and few are garbage.


def pytest_sessionfinish():
    gc.freeze()  # Or pytest and Python each search all that JAX has traced for garbage.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") and jax.default_backend() != "cpu":
        pytest.skip("It needs the CPU's devices. Run it with JAX_PLATFORMS=cpu.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an accelerator, skip a test that asks for more devices than there are."""
    try:
        return (yield)
    except InputError as error:
        if jax.default_backend() != "cpu" and "devices were asked for" in str(error):
            pytest.skip("It needs more devices. Run it with JAX_PLATFORMS=cpu.")
        raise


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once(tmp_path_factory):
    """Compiling is most of the tests' time, so workers and subprocesses share their programs."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    settings = {
        "jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", f"{folder}/xla"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session")
def real_data():
    """The benchmark data, which is not part of the repository."""
    folder = os.environ.get("JAXTRAIN_DATA")
    if not folder:
        pytest.skip("JAXTRAIN_DATA does not name a folder of benchmark data")
    return Path(folder)


@pytest.fixture(autouse=True)
def no_bucket_is_ever_opened(monkeypatch):
    """Orbax installs a bucket's client, so a `gs://` path in a test would reach the network."""
    monkeypatch.setattr("jaxtrain._run._storage._BUCKET_CLIENTS", ())


@pytest.fixture(scope="session")
def tiny_chronos(tmp_path_factory):
    """The options of `forecast.train` for a tiny Chronos-2 with random weights."""
    from pretrained import write_model

    folder = write_model(tmp_path_factory.mktemp("chronos"))
    return {"model": "chronos-2", "model_options": {"repository": str(folder)}, "progress": False}


@pytest.fixture(scope="session")
def tiny_pretrained(tiny_chronos, tmp_path_factory):
    """Such options for each pretrained network of the zoo, by its name."""
    import tiny_chronos3
    from tiny_timesfm import write_model

    folder = write_model(tmp_path_factory.mktemp("timesfm"))
    timesfm = {"model": "timesfm-2.5", "model_options": {"repository": str(folder)}}
    folder = tiny_chronos3.write_model(tmp_path_factory.mktemp("chronos3"))
    chronos3 = {"model": "chronos-3", "model_options": {"repository": str(folder)}}
    return {x["model"]: tiny_chronos | x for x in (tiny_chronos, chronos3, timesfm)}


@pytest.fixture
def miniature_ppocr(monkeypatch):
    """Cut PP-OCRv6's sizes down to two narrow blocks, one of each kind, with their own ends."""
    from jaxtrain.zoo._ppocr._network import PPOCR_VARIANTS, Stage

    stages = Stage(8, 1, gated=(0,)), Stage(16, 1, gated=(), stride=2)
    for name, variant in PPOCR_VARIANTS.items():
        monkeypatch.setitem(PPOCR_VARIANTS, name, variant._replace(stages=stages, features=16))
