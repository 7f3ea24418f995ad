"""Saving and resuming a sharded run, in one process and in two on 127.0.0.1."""

import contextlib
import dataclasses
import json
import random
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from cli.test_hosts import finish, hosts
from regression import assert_same, fit, mlp, snapshot

import jaxtrain as jt
from jaxtrain._run import _orbax, _run

pytestmark = pytest.mark.cpu_only

OPTIONS = {"optimizer": optax.adam(0.01), "ema": 0.5, "stopper": jt.EarlyStopping("loss")}
SHARDED = {"shard": True, "devices": 4}


def net(seed=0):
    return mlp(width=8, seed=seed)


def parts_of(model):
    kernel = model.get_parameters(grad_only=False)["hidden/kernel"]
    return kernel.size // kernel.addressable_data(0).size


@contextlib.contextmanager
def reads():
    """Gives the sharding with which each array is read, by Orbax's name for it."""
    seen, restore = {}, _orbax.restore

    def watched(step, shardings, largest):
        seen.update(shardings)
        return restore(step, shardings, largest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_orbax, "restore", watched)
        yield seen


@dataclasses.dataclass
class Saved:
    folder: Path
    after: dict  # The variables after each epoch.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run of two epochs on four devices, and what it would have become in a third."""
    folder, model, after = tmp_path_factory.mktemp("sharded") / "run", net(), {}

    def note(record):
        after[record["epoch"]] = snapshot(model)

    fit(model, epochs=3, on_epoch=note, **OPTIONS, **SHARDED)
    fit(net(), epochs=2, workdir=folder, keep_every=1, **OPTIONS, **SHARDED)
    return Saved(folder, after)


def test_a_run_resumes_exactly_and_each_device_reads_its_shard(saved, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "run")
    with reads() as seen:
        fit(model := net(seed=1), epochs=3, workdir=folder, resume=True, **OPTIONS, **SHARDED)
    assert_same(model, saved.after[3])
    kernels = [x.shard_shape((3, 8)) for name, x in seen.items() if "hidden/kernel" in name]
    assert kernels == [(3, 2)] * 5  # The trained ones, their average, the best, and two moments.
    fit(net(), epochs=1, workdir=folder, overwrite=True, **OPTIONS, **SHARDED)
    assert not list(folder.rglob("kept-from-*"))


def test_a_run_goes_from_four_shards_to_one_device_and_on_to_two_shards(saved, tmp_path):
    options = OPTIONS | {"workdir": shutil.copytree(saved.folder, tmp_path / "run"), "resume": True}
    fit(model := net(seed=1), epochs=3, devices=1, **options)
    assert_same(model, saved.after[3], 1e-4)
    fit(again := net(seed=2), epochs=3, devices=2, shard=True, **options)
    assert_same(again, model)
    assert (parts_of(model), parts_of(again)) == (1, 2)


def test_a_run_resumes_on_a_mesh_and_off_it_but_not_with_other_code(saved, tmp_path):
    options = OPTIONS | {"workdir": shutil.copytree(saved.folder, tmp_path / "run"), "resume": True}
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    fit(net(seed=1), epochs=3, devices=mesh, shard=True, **options)
    fit(model := net(seed=2), epochs=3, devices=1, **options)
    assert_same(model, saved.after[3], 1e-4)
    with pytest.raises(ValueError, match="the objective or the network changed"):
        fit(net(), lambda net, batch: jt.Loss(net(batch["x"])), epochs=3, devices=1, **options)


@pytest.mark.parametrize("is_large", [False, True])
def test_restoring_keeps_a_model_split_and_reads_no_optimiser(saved, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(_run, "_MOST_BYTES_AT_ONCE", 100)
    split, whole = jt.Model("q", jt.sharded(lambda: net(seed=1).module, devices=2)), net(seed=1)
    with reads() as seen:
        run = jt.load_run(saved.folder)
        for model, epoch, number in [(whole, "best", 2), (split, 1, 1), (split, "latest", 2)]:
            run.restore(model, epoch)
            assert_same(model, saved.after[number])
    assert (parts_of(split), parts_of(whole)) == (2, 1)
    assert not any(name.startswith("trainer") for name in seen)
    with pytest.raises(ValueError, match=r"hidden/kernel is float32\[3, 8\]"):
        run.restore(mlp(width=4))


def test_a_large_run_is_not_held_on_the_host_and_tells_if_it_is_gone(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(_run, "_MOST_BYTES_AT_ONCE", 100)
    run = jt.load_run(shutil.copytree(saved.folder, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(FileNotFoundError, match="load_run again"):
        run.restore(net())


SCRIPT = """
import sys, time, jax, numpy as np, optax, pytest, jaxtrain as jt
from unittest import mock
phase, *_, address, _, count, _, me = sys.argv[1:]
jt.connect_hosts(address, int(count), int(me))
from flax import nnx
from jaxtrain._run import _writer
from regression import fit, mlp
_writer.SECONDS_BETWEEN_SAVES = 0

def train(workdir, **options):
    model = mlp(width=8, dropout=0.2)
    model.module.table = nnx.Param(jax.numpy.arange(2.0**14))  # Large enough to be stored apart.
    model.freeze("table")
    options |= {"optimizer": optax.adam(0.01), "stopper": jt.EarlyStopping("loss", patience=99)}
    return fit(model, workdir=workdir, resume=True, shard=True, epochs=6, **options)

if phase == "first":
    with jt.Checkpoints(f"own-{me}") as saved:  # What is not split needs no shared folder.
        saved.save(1, {"me": int(me)})
        assert saved.latest({"me": 9}) == {"me": 0}
    with pytest.raises(ValueError, match="Process 1 does not see"):
        train(f"apart-{me}")
    rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    array = jax.make_array_from_callback((4,), rows, np.ones(4).__getitem__)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        if me == "1":
            patch.setattr("tensorstore.open", mock.Mock(side_effect=OSError(28, "No space left")))
        with jt.Checkpoints("full") as saved:
            saved.save(1, array)
    assert saved.latest(array) is array
    train("whole")

def wait_for_the_kill(record):
    print("epoch", record["epoch"], flush=True)
    if phase == "first" and record["epoch"] == 6:
        time.sleep(300)

train("killed", on_epoch=wait_for_the_kill, keep_every=2)
"""


def test_two_processes_that_are_killed_resume_bit_identically(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hosts("first", ("-c", SCRIPT)) as processes:
        # By then, keeping epoch 2 has waited for a snapshot.
        assert "epoch 3\n" in processes[0].stdout, processes[0].stderr.read()
        time.sleep(random.uniform(0, 0.3))
    assert 0 < len(jt.load_run("killed").history) < 6
    with hosts("second", ("-c", SCRIPT)) as processes:
        finish(processes)
    whole, killed = (_run.read_snapshot(_run.RunFolder(name)) for name in ("whole", "killed"))
    for group in ("latest", "best", "trainer"):
        np.testing.assert_equal(getattr(killed, group), getattr(whole, group))
    lines = Path("killed/history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == whole.progress.history
    assert list(Path("killed/checkpoints/frozen").rglob("ocdbt.process_1"))
    assert not list(Path().glob("apart-*"))
