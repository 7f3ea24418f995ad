"""`jt.Checkpoints` with arrays that are split over devices, and with abstract ones."""

import shutil
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint._src.serialization import replica_slices

import jaxtrain as jt
from jaxtrain._model import digest_of
from jaxtrain._run import _orbax
from jaxtrain._run._shards import checksum_of

pytestmark = pytest.mark.cpu_only

WHOLE = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)


def split(*spec, devices=4):
    return NamedSharding(Mesh(np.array(jax.devices()[:devices]), ("x",)), P(*spec))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Checkpoint N has N * WHOLE, split by rows, and was donated as soon as it was saved."""
    folder = tmp_path_factory.mktemp("split") / "lr[3]"
    keys = jax.device_put(jax.random.split(jax.random.key(7, impl="rbg"), 4), split("x"))
    spoil = jax.jit(lambda x: x * jnp.nan, donate_argnums=0)
    with jt.Checkpoints(folder, keep=2) as saved:
        for number in (1, 2):
            weights = jax.device_put(number * WHOLE, split("x"))
            saved.save(number, {"w": weights, "keys": keys, "number": number}, best=number == 1)
            spoil(weights)
            assert weights.is_deleted()
    return folder


def abstract(sharding=None):
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0, impl="rbg"), 4))
    weights = jax.ShapeDtypeStruct(WHOLE.shape, WHOLE.dtype, sharding=sharding)
    return {"w": weights, "keys": keys, "number": 0}


@pytest.mark.parametrize(("spec", "devices"), [(("x",), 4), ((None, "x"), 2), ((), 4), ((), 1)])
def test_split_arrays_come_back_into_any_sharding(folder, spec, devices):
    sharding = split(*spec, devices=devices)
    concrete = abstract() | {"w": jax.device_put(0 * WHOLE, sharding)}
    for like, read, number in [(abstract(sharding), "latest", 2), (concrete, "best", 1)]:
        found = getattr(jt.Checkpoints(folder), read)(like)
        assert found["w"].sharding == sharding and found["number"] == number
        np.testing.assert_array_equal(found["w"], number * WHOLE)


def test_abstract_arrays_need_no_sharding_and_may_be_random_keys(folder):
    expected = jax.random.split(jax.random.key(7, impl="rbg"), 4)
    found = jt.Checkpoints(folder).latest(abstract())
    assert isinstance(found["w"], jax.Array) and (found["w"] == 2 * WHOLE).all()
    assert (found["keys"] == expected).all()
    like = abstract() | {"keys": jax.ShapeDtypeStruct((4,), expected.dtype, sharding=split("x"))}
    found = jt.Checkpoints(folder).latest(like)
    assert found["keys"].sharding.shard_shape((4,)) == (1,) and (found["keys"] == expected).all()


def test_the_shapes_that_jax_infers_under_a_mesh_are_restored_on_that_mesh(folder, tmp_path):
    with jax.set_mesh(jax.make_mesh((2,), ("y",), (AxisType.Explicit,))):
        weights = jax.eval_shape(lambda: jnp.zeros(WHOLE.shape, out_sharding=P("y")))
        found = jt.Checkpoints(folder).latest(abstract() | {"w": weights})
        with jt.Checkpoints(tmp_path) as saved:  # And an array of another mesh is no trouble.
            saved.save(1, [found["w"], jax.device_put(WHOLE, split("x"))])
    assert found["w"].sharding.shard_shape(WHOLE.shape) == (32, 256)
    np.testing.assert_array_equal(saved.latest([WHOLE, WHOLE]), [2 * WHOLE, WHOLE])
    with pytest.raises(ValueError, match=r"under jax\.set_mesh"):
        jt.Checkpoints(folder).latest(abstract() | {"w": weights})


def test_abstract_arrays_are_checked_and_never_saved(folder, tmp_path):
    like = abstract() | {"w": jax.ShapeDtypeStruct((64, 256), jnp.bfloat16, sharding=split("x"))}
    with pytest.raises(ValueError, match=r"is float32\[64, 256\], but bfloat16"):
        jt.Checkpoints(folder).latest(like)
    with pytest.raises(TypeError, match="no values"):
        jt.Checkpoints(tmp_path).save(1, like)


@pytest.mark.parametrize(("harm", "sharding"), [("swap", None), ("swap", "x"), ("delete", None)])
def test_a_shard_with_other_values_gives_way_to_the_checkpoint_before(
    folder, harm, sharding, tmp_path, caplog
):
    copy = shutil.copytree(folder, tmp_path / "lr[3]")
    first, second = (copy / "state/2/arrays/['w']" / chunk for chunk in ("0.0", "1.0"))
    first.unlink() if harm == "delete" else first.write_bytes(second.read_bytes())
    found = jt.Checkpoints(copy).latest(abstract(split(sharding)))
    np.testing.assert_array_equal(found["w"], WHOLE)
    assert "damaged" in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "bool", "complex64", "int4"])
def test_a_checksum_does_not_depend_on_the_sharding_and_notices_a_swap(dtype):
    whole = np.clip(3 * np.tile(WHOLE, 5), 0, 7).astype(jnp.dtype(dtype))
    assert checksum_of(jax.device_put(whole, split(None, "x"))) == checksum_of(whole)
    assert checksum_of(whole[::-1]) != checksum_of(whole)


def test_a_split_array_has_the_digest_of_the_whole_one():
    expected = zlib.crc32(b"float32[64, 256]" + WHOLE.tobytes())
    assert digest_of(jax.device_put(WHOLE, split(None, "x"))) == f"{expected:08x}"


def test_shards_reach_the_host_a_few_at_a_time_and_frozen_ones_are_not_written_again(
    tmp_path, monkeypatch
):
    def fetch(arrays, *given, **options):
        fetched.append(sum(array.nbytes for array in arrays))
        return usual(arrays, *given, **options)

    fetched, usual = [], replica_slices.transfer_arrays_to_host
    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", fetch)
    monkeypatch.setattr(_orbax, "_GB_ON_THE_HOST", 2.5 * WHOLE.nbytes / 1e9)
    frozen = [jax.device_put(n * WHOLE, split("x")) for n in range(6)]
    with jt.Checkpoints(tmp_path, keep=None) as saved:
        for number in range(4):
            saved.save(number, frozen)
    # The first save can't tell that they are frozen, and the second sets them apart.
    assert fetched == [2 * WHOLE.nbytes] * 6
    np.testing.assert_array_equal(saved.latest(frozen[::-1]), frozen)
