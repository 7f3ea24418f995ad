"""`shard=True` on the jobs. Each is compared with the replicated run on the same devices."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import AxisType, Mesh
from lines import glyph_lines
from series import Linear, weekly_sales

import jaxtrain as jt
from jaxtrain._parallel import is_split

pytestmark = pytest.mark.cpu_only

SALES = weekly_sales(days=60)
BRIEFLY = {"horizon": 4, "context": 8, "batch_size": 8, "steps_per_epoch": 2, "progress": False}
FORECAST = BRIEFLY | {"model": Linear, "epochs": 1}
OCR = {"epochs": 1, "batch_size": 4, "augment": False, "progress": False, "optimizer": "sgd"}
SPEC = "[1,8,0,1 Mp2,2 S1(1x0)1,3]"


class Annotated(jt.zoo.ForecastNet):
    def __init__(self, spec, *, rngs):
        draw = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.spec, outputs = spec, spec.horizon * spec.outputs
        self.layer = nnx.Linear(spec.context, outputs, kernel_init=draw, rngs=rngs)

    def __call__(self, window):
        return self.layer(window.target).reshape(len(window.target), self.spec.horizon, -1)


def arrays(job):
    return job.model.get_parameters(grad_only=False)


def assert_split(job):
    """Every array that can be is in four parts, and has left no whole copy on the host."""
    divisible = [x for x in arrays(job).values() if any(size % 4 == 0 for size in x.shape)]
    assert divisible
    assert all(4 * x.addressable_data(0).size == x.size for x in divisible)
    assert all(x._npy_value is None for x in divisible)


def assert_same_weights(first, second):
    assert arrays(first).keys() == arrays(second).keys()
    for name, array in arrays(first).items():
        np.testing.assert_allclose(array, arrays(second)[name], atol=1e-4, err_msg=name)


def assert_same_forecasts(first, second):
    pd.testing.assert_frame_equal(first.predict(SALES), second.predict(SALES), rtol=1e-3)


@pytest.fixture
def outer_mesh():
    """One that has nothing to do with the job's devices."""
    with jax.set_mesh(Mesh(jax.devices()[:1:-1], ("x",), axis_types=(AxisType.Explicit,))):
        yield


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    return jt.forecast.train(SALES, workdir=tmp_path_factory.mktemp("run"), **FORECAST)


def test_a_sharded_forecaster_is_the_replicated_one(replicated, tmp_path, outer_mesh):
    sharded = jt.forecast.train(SALES, workdir=tmp_path, shard=True, **FORECAST)
    assert_split(sharded)
    assert sharded.refit_run is not None
    assert_same_weights(sharded, replicated)
    assert_same_forecasts(sharded, replicated)

    alone = jt.forecast.load(tmp_path, devices=1)
    assert alone.refit_run is not None  # So its checksum is that of the whole arrays.
    assert not any(map(is_split, arrays(alone).values()))
    assert_same_forecasts(alone, replicated)
    assert_split(jt.forecast.load(replicated.run.workdir, shard=True))
    assert jt.forecast.jax_export(sharded, platforms=["cpu"]).nr_devices == 1
    assert any(map(is_split, arrays(sharded).values()))


def test_a_replicated_run_is_resumed_sharded_and_then_updated(replicated, tmp_path):
    shutil.copytree(replicated.run.workdir, tmp_path / "run")
    options = {"progress": False, "shard": True}
    resumed = jt.forecast.train(SALES, workdir=tmp_path / "run", resume=True, **options)
    assert_split(resumed)
    assert resumed.refit_run.history == replicated.refit_run.history
    assert_same_forecasts(resumed, replicated)

    class Began(Exception):
        pass

    def look(_, forecaster):
        raise Began(forecaster)

    with pytest.raises(Began) as caught:
        jt.forecast.train(weekly_sales(days=70), load=tmp_path / "run", evaluate=look, **options)
    resumed.run.restore(resumed.model)  # An update starts from before the refit.
    assert_split(caught.value.args[0])
    assert_same_weights(caught.value.args[0], resumed)


def test_a_job_follows_annotations_on_a_mesh_and_its_run_opens_without_one(tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    options = FORECAST | {"model": Annotated, "refit": False}
    forecaster = jt.forecast.train(SALES, workdir=tmp_path, devices=mesh, **options)
    assert arrays(forecaster)["net/layer/kernel"].sharding.spec == jax.P(None, "model")
    assert_same_forecasts(forecaster, jt.forecast.load(tmp_path, devices=1))


def test_pretrained_weights_are_split_as_they_are_read(tiny_chronos):
    options = tiny_chronos | {"horizon": 4, "context": 8}
    sharded = jt.forecast.train(SALES, shard=True, **options)
    assert_split(sharded)
    assert_same_forecasts(sharded, jt.forecast.train(SALES, **options))


def test_sharded_pretraining_writes_the_same_model_which_lora_tunes(tmp_path):
    options = BRIEFLY | {"model": Linear, "steps": 2, "head": "mae"}
    for name, shard in {"plain": False, "sharded": True}.items():
        jt.forecast.pretrain(SALES, workdir=tmp_path / name, shard=shard, **options)
    file = tmp_path / "sharded/model.safetensors"
    expected, found = map(safetensors.numpy.load_file, (tmp_path / "plain" / file.name, file))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), expected, found)
    assert file.read_bytes() == safetensors.numpy.save(found)

    plain = jt.forecast.train(SALES, model=str(tmp_path / "plain"), horizon=4, progress=False)
    options = BRIEFLY | {"epochs": 1, "lora_rank": 4, "lr": 1e-9, "allow_learnt": True}
    sharded = jt.forecast.train(SALES, model=str(file.parent), shard=True, **options)
    assert_split(sharded)
    assert any("_lora" in name for name in sharded.model.get_parameters())
    for name, array in arrays(plain).items():
        np.testing.assert_allclose(arrays(sharded)[name], array, atol=1e-5)


def test_a_sharded_recogniser_grows_its_codec_and_resumes_from_its_copy(tmp_path, outer_mesh):
    lines, base = glyph_lines(10, shapes={"a": (8, 20), "b": (20, 30)}), tmp_path / "base"
    jt.ocr.train(lines, spec=SPEC, workdir=base, shard=True, **OCR)
    lines, options = glyph_lines(10, seed=1), OCR | {"load": base, "resize": "add"}
    plain = jt.ocr.train(lines, **options)
    sharded = jt.ocr.train(lines, workdir=tmp_path / "run", shard=True, **options)
    assert_split(sharded)
    assert_same_weights(sharded, plain)
    assert sharded.run.config["task"]["loaded"] == plain.run.config["task"]["loaded"]
    assert jt.ocr.jax_export(sharded, dewarp=False, platforms=["cpu"]).nr_devices == 1
    sharded.export(tmp_path / "kraken.safetensors")
    images = [image for image, _ in lines]
    texts = [x.text for x in plain.predict(images)]
    for other in (sharded, jt.ocr.load(tmp_path / "run", devices=1)):
        assert [x.text for x in other.predict(images)] == texts

    shutil.rmtree(base)
    resumed = jt.ocr.train(lines, workdir=tmp_path / "run", resume=True, progress=False)
    assert not any(map(is_split, arrays(resumed).values()))
    assert_same_weights(resumed, plain)


@pytest.mark.parametrize("job", ["forecast", "ocr"])
def test_a_sharded_ensemble_is_refused_before_any_data_is_read(job):
    options = {"ensemble": 2} | ({"horizon": 4} if job == "forecast" else {})
    for way in ({"shard": True}, {"devices": jax.make_mesh((4,), ("data",))}):
        with pytest.raises(ValueError, match="can't be sharded"):
            getattr(jt, job).train("no such file", **options, **way)


def test_the_refusal_for_memory_counts_shares_and_suggests_sharding(monkeypatch):
    class Reached(Exception):
        pass

    def build(*_, **__):
        raise Reached

    # It has 1e8 parameters. Four replicas need over 6 GB, and four shares under 3.
    options = {"model": "feedforward", "model_options": {"hidden": [5000, 5000]}}
    monkeypatch.setattr("jaxtrain._base._limits.memory_at_hand", lambda: 4e9)
    monkeypatch.setattr("jaxtrain.forecast._train._from_scratch.build_model", build)
    with pytest.raises(ValueError, match=r"parameters would take .* with --shard"):
        jt.forecast.train(SALES, **BRIEFLY, **options)
    with pytest.raises(Reached):
        jt.forecast.train(SALES, shard=True, **BRIEFLY, **options)
