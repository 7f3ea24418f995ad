"""`jt.Checkpoints`, and what a passing fault may and may not do to a checkpoint."""

import contextlib
import errno
import logging
import os
import re
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from machine import UP_TO_TWO
from regression import assert_same, fit, linear, mlp, squared_error, table

import jaxtrain as jt

BLANK = {"number": 0}
MISLEADING = re.compile("damaged|overwrite|afresh")


def os_error(number):
    return OSError(number, os.strerror(number))


def wrapped(cause):
    error = ValueError("Could not restore the arrays.")
    error.__cause__ = cause
    return error


FAULTS = {
    "EMFILE": os_error(errno.EMFILE),
    "EIO": os_error(errno.EIO),
    "EACCES": os_error(errno.EACCES),
    "memory": MemoryError(),
    "thread": RuntimeError("can't start new thread"),
    "wrapped": wrapped(os_error(errno.ESTALE)),
    "tensorstore-EMFILE": ValueError("Failed to open file [OS error 24: Too many open files]"),
    "tensorstore-outage": ValueError("UNAVAILABLE: Error reading from the store"),
}


@contextlib.contextmanager
def failing(owner, name, error, times=None):
    """Make a method raise: so many times, or else throughout."""
    real, calls = getattr(owner, name), []
    sleep = time.sleep

    def faulty(*given, **options):
        calls.append(name)
        if times is None or len(calls) <= times:
            raise error
        return real(*given, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, faulty)
        patch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.001)))
        yield
    assert calls, f"{name} was never called"


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def on_disk(folder):
    return sorted(int(x.name) for x in (folder / "state").iterdir() if x.name.isdigit())


def round_trip(folder, tree, like):
    with jt.Checkpoints(folder) as saved:
        saved.save(0, tree)
    with jt.Checkpoints(folder) as saved:
        return saved.latest(like)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with jt.Checkpoints(folder) as saved:
        for number in (1, 2):
            saved.save(number, {"number": number}, best=number == 1)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """Holds checkpoint 1, which is the best, and checkpoint 2."""
    return shutil.copytree(original, tmp_path / "copy")


def test_any_pytree_comes_back_with_its_values_and_types(tmp_path):
    stopper = jt.EarlyStopping()

    def tree(n):
        return {
            "numbers": [n, n / 3, n > 0, 2**40 * n, np.float64(n / 7), None],
            "text": ("žluť " * n, b"\x00\xff" * n, ""),
            "arrays": {"a.b": np.arange(3) * n, "a/b": jnp.full((2, 1), n, jnp.bfloat16)},
            "empty": np.zeros((0, 4), np.float32),
            "by number": {1: n, 2: -n},
            "keys": (jax.random.split(jax.random.key(n)), jax.random.PRNGKey(n)),
            "stopper": stopper.update(stopper.init(), 0.5) if n else stopper.init(),
        }

    found = round_trip(tmp_path, tree(5), like=tree(0))
    assert jax.tree.structure(found) == jax.tree.structure(tree(5))
    for got, expected in zip(jax.tree.leaves(found), jax.tree.leaves(tree(5)), strict=True):
        assert type(got) is type(expected)
        assert getattr(got, "dtype", None) == getattr(expected, "dtype", None)
        assert np.all(got == expected)


def test_a_numpy_generators_state_is_kept_with_its_long_integers(tmp_path):
    rng, fresh = np.random.default_rng(1), np.random.default_rng(2)
    like = fresh.bit_generator.state
    fresh.bit_generator.state = round_trip(tmp_path, rng.bit_generator.state, like)
    assert fresh.random() == rng.random()


def test_a_tree_may_be_changed_as_soon_as_it_is_saved(tmp_path):
    array = np.ones(1000)
    with jt.Checkpoints(tmp_path) as saved:
        saved.save(1, array)
        array[:] = 2
        assert (saved.latest(array) == 1).all()


def test_with_nothing_saved_the_tree_comes_back_and_no_folder_is_made(tmp_path, caplog):
    with jt.Checkpoints(tmp_path / "new") as saved:
        assert saved.latest(BLANK) is BLANK and caplog.messages == []
        with pytest.raises(FileNotFoundError, match="no best"):
            saved.best(BLANK)
    assert not (tmp_path / "new").exists()


def test_the_best_and_the_latest_are_kept_from_one_opening_to_the_next(folder):
    with jt.Checkpoints(folder) as saved:
        saved.save(3, {"number": 3})
        assert (saved.best(BLANK), saved.latest(BLANK)) == ({"number": 1}, {"number": 3})
    assert on_disk(folder) == [1, 3]
    with jt.Checkpoints(folder, keep=2) as saved:
        for number in (4, 5, 10):
            saved.save(number, {"number": number}, best=number == 4)
    assert on_disk(folder) == [4, 5, 10]
    assert jt.Checkpoints(folder).best(BLANK) == {"number": 4}


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"number": np.zeros(3, int)}, r"number.*\[3\]"),
        ({"number": np.float32(0)}, "number.*float32"),
        ({"number": 0, "more": 0}, "more.* is missing"),
        ({}, "number.* is not in"),
    ],
)
def test_a_tree_that_does_not_fit_is_told_where(original, like, message):
    with pytest.raises(jt.JaxtrainError, match=message) as raised:
        jt.Checkpoints(original).latest(like)
    assert str(original) in str(raised.value) and "damaged" not in str(raised.value)


def test_what_cannot_be_saved_is_refused_and_costs_nothing(folder):
    with jt.Checkpoints(folder) as saved:
        for number, tree, message in [
            (2, BLANK, "already has checkpoint 2"),
            (-1, BLANK, "number"),
            (3, {"model": linear()}, r"\['model'\] can't be saved"),
        ]:
            with pytest.raises(jt.JaxtrainError, match=message):
                saved.save(number, tree, best=True)
        with pytest.raises(FileExistsError, match="Another"), jt.Checkpoints(folder) as second:
            second.save(3, BLANK)
        assert (saved.best(BLANK), saved.latest(BLANK)) == ({"number": 1}, {"number": 2})


def own_loop(folder, epochs, *, devices, dropout, seed=0):
    model, stopper = mlp(dropout=dropout, seed=seed), jt.EarlyStopping("loss")
    step = jt.Step(model, squared_error, optax.adam(0.05), ema=0.5, devices=devices)
    tree = {"epoch": 0, "state": step.init(seed), "stopper": stopper.init()}
    with jt.Checkpoints(folder) as saved:
        tree = saved.latest(tree)
        for epoch in range(tree["epoch"] + 1, epochs + 1):
            state, metrics = step(tree["state"], table(7, epoch))
            judged = stopper.update(tree["stopper"], metrics["loss"])
            tree = {"epoch": epoch, "state": state, "stopper": judged}
        saved.save(epochs, tree)
    step.write(tree["state"])
    return model, tree


def test_a_resumed_loop_of_ones_own_is_bit_identical(tmp_path):
    options = {"devices": UP_TO_TWO, "dropout": 0.3}
    expected_model, expected = own_loop(tmp_path / "whole", 4, **options)
    own_loop(tmp_path / "broken", 2, **options)
    model, tree = own_loop(tmp_path / "broken", 4, seed=9, **options)
    assert_same(model, expected_model)
    assert jax.tree.all(jax.tree.map(np.array_equal, tree, expected))


def test_a_state_comes_back_exactly_on_other_devices_and_trains_on(tmp_path):
    steps = [jt.Step(linear(), squared_error, optax.adam(0.1), devices=n) for n in (4, 1)]
    state, _ = steps[0](steps[0].init(), table(7))
    moved = round_trip(tmp_path, state, like=steps[1].init())
    assert jax.tree.all(jax.tree.map(np.array_equal, moved, state))
    got, expected = steps[1](moved, table(7, 1)), steps[0](state, table(7, 1))
    assert jax.tree.all(jax.tree.map(np.allclose, *jax.device_get((got, expected))))


def test_a_state_saved_after_freezing_resumes_in_a_model_frozen_alike(tmp_path):
    models = [linear(), linear(seed=9)]
    steps = [jt.Step(model, squared_error, optax.adam(0.1), devices=1) for model in models]
    state = steps[0].init()
    for model in models:
        model.freeze("bias")
    state, _ = steps[0](state, table(7))
    steps[0].write(state)
    steps[1].write(round_trip(tmp_path, state, like=steps[1].init()))
    assert_same(*models)


def test_a_fault_that_passes_at_once_is_not_noticed(original, caplog):
    with failing(ocp.Checkpointer, "restore", FAULTS["EIO"], times=1):
        assert jt.Checkpoints(original).latest(BLANK) == {"number": 2}
    assert caplog.messages == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_reading_is_not_called_damage_and_changes_nothing(fault, folder):
    before = contents(folder)
    with jt.Checkpoints(folder) as saved:
        for read in (saved.latest, saved.best):
            faulty = failing(ocp.Checkpointer, "restore", FAULTS[fault])
            with faulty, pytest.raises(jt.JaxtrainError, match="try again") as raised:
                read(BLANK)
            assert not MISLEADING.search(str(raised.value))
        assert saved.latest(BLANK) == {"number": 2}
    assert contents(folder) == before


def test_no_unreadable_file_or_folder_is_taken_for_damage(folder, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    latest = folder / "state/2"
    for path in [latest, *latest.rglob("*")]:
        mode = path.stat().st_mode
        path.chmod(0)
        try:
            if os.access(path, os.R_OK):
                pytest.skip("This user may read any file")
            assert jt.Checkpoints(folder).latest(BLANK) == {"number": 2}, path
        except OSError as error:
            assert not MISLEADING.search(str(error)), path
        finally:
            path.chmod(mode)


def test_real_damage_gives_way_to_the_checkpoint_before_and_its_number_is_free(folder, caplog):
    for path in (folder / "state/2").rglob("*"):
        if path.is_file():
            path.write_bytes(b"")
    with jt.Checkpoints(folder) as saved:
        assert saved.latest(BLANK) == {"number": 1} and "damaged" in caplog.text
        saved.save(2, {"number": 20})
        assert (saved.best(BLANK), saved.latest(BLANK)) == ({"number": 1}, {"number": 20})


def test_a_failed_save_of_a_new_best_does_not_cost_the_old_best(folder):
    with jt.Checkpoints(folder) as saved:
        faulty = failing(ocp.CheckpointManager, "save", os_error(errno.ENOSPC))
        with faulty, pytest.raises(jt.JaxtrainError, match="No space"):
            saved.save(3, {"number": 3}, best=True)
        saved.save(4, {"number": 4})
    assert on_disk(folder) == [1, 4]
    assert jt.Checkpoints(folder).best(BLANK) == {"number": 1}


def test_a_save_that_failed_to_open_the_folder_can_be_tried_again(folder):
    with jt.Checkpoints(folder) as saved:
        faulty = failing(ocp.CheckpointManager, "__init__", FAULTS["EMFILE"])
        with faulty, pytest.raises(jt.JaxtrainError, match="Too many open files"):
            saved.save(3, {"number": 3})
        saved.save(3, {"number": 3})
    assert on_disk(folder) == [1, 3]


def test_faults_in_resuming_a_fit_cost_no_epoch_and_no_file(tmp_path):
    options = {"workdir": tmp_path, "resume": True, "devices": 1}
    fit(linear(), epochs=2, **options)
    before = contents(tmp_path)
    for fault in FAULTS.values():
        for read in (lambda: fit(linear(), epochs=3, **options), lambda: jt.load_run(tmp_path)):
            faulty = failing(ocp.Checkpointer, "restore", fault)
            with faulty, pytest.raises(jt.JaxtrainError) as raised:
                read()
            assert not MISLEADING.search(str(raised.value))
    assert contents(tmp_path) == before
    trained = []
    fit(linear(), epochs=3, on_epoch=trained.append, **options)
    assert [record["epoch"] for record in trained] == [3]


def test_a_bare_root_logger_stays_bare(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with jt.Checkpoints(tmp_path) as saved:
        saved.save(1, BLANK)
        saved.latest(BLANK)
    assert logging.root.handlers == []


def test_logging_that_is_set_up_while_checkpoints_are_open_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    handler = logging.StreamHandler()
    with jt.Checkpoints(tmp_path) as saved:
        saved.save(1, BLANK)
        logging.root.addHandler(handler)
    assert logging.root.handlers == [handler]
