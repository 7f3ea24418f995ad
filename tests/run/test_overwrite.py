"""Overwriting loses neither the old run before the new one has finished, nor any user's file."""

import optax
import pytest
from regression import assert_same, fit, linear

import jaxtrain as jt
from jaxtrain._run import RunFolder, _writer


def loaded(folder):
    model = linear(seed=9)
    jt.load_run(folder).restore(model)
    return model


def raising(error):
    def callback(_):
        raise error

    return callback


@pytest.fixture
def old(tmp_path):
    fit(model := linear(), workdir=tmp_path / "run", keep_every=1)
    return model


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_old_run_is_used_until_the_new_one_is_resumed(tmp_path, old, caplog, error):
    folder = tmp_path / "run"
    for _ in range(2):
        with pytest.raises(error):
            fit(linear(seed=1), workdir=folder, overwrite=True, seed=1, on_step=raising(error))
        assert_same(loaded(folder), old)
    assert "the one that it replaces is used" in caplog.text
    jt.load_run(folder).restore(linear(), 1)

    fit(new := linear(seed=1), workdir=folder, resume=True, seed=1)
    fit(alone := linear(seed=1), seed=1)
    assert_same(new, alone)
    assert_same(loaded(folder), new)
    assert not (folder / "checkpoints/replaced").exists()


def test_a_new_run_that_blows_up_leaves_the_old_one(tmp_path, old):
    with pytest.raises(FloatingPointError, match="diverged"):
        fit(linear(), workdir=tmp_path / "run", overwrite=True, optimizer=optax.sgd(1e4), epochs=40)
    assert_same(loaded(tmp_path / "run"), old)


def test_the_old_run_is_used_until_the_new_one_has_finished(tmp_path, old, monkeypatch):
    monkeypatch.setattr(_writer, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(jt.Checkpoints, "_is_busy", lambda self: bool(self._wait()))
    seeds = []

    def look(_=None):
        seeds.append(jt.load_run(tmp_path / "run").config["seed"])

    fit(linear(), workdir=tmp_path / "run", overwrite=True, seed=5, epochs=3, on_epoch=look)
    look()
    assert seeds == [0, 0, 0, 5]


def test_a_file_with_the_name_of_another_jobs_is_the_users(tmp_path, old):
    mine = tmp_path / "run" / "calibration.json"
    mine.write_text("mine")
    fit(new := linear(seed=1), workdir=mine.parent, overwrite=True)
    with pytest.raises(FileExistsError, match=r"would replace .*calibration\.json"):
        fit(linear(), workdir=mine.parent, overwrite=True, kind="forecast")
    assert mine.read_text() == "mine"
    assert_same(loaded(mine.parent), new)


@pytest.mark.parametrize("name", ["run", "lr[3]"])  # Orbax has another format for the second.
def test_only_jaxtrains_own_files_are_removed_at_any_depth(tmp_path, name):
    fit(linear(), workdir=(folder := tmp_path / name), keep_every=1)
    own = {str(x) for x in folder.rglob("*") if x.is_file()}
    assert set(map(str, RunFolder(folder).own_files())) == own
    places = [folder, *(x for x in folder.rglob("*") if x.is_dir())]
    places += [folder / "checkpoints/state/2024", folder / "checkpoints/state/mine"]
    for number, place in enumerate(places):
        place.mkdir(exist_ok=True)
        (place / "notes.txt").write_text(str(number))

    fit(new := linear(seed=1), workdir=folder, overwrite=True, epochs=3, keep_every=2)
    kept = sorted(int(x.read_text()) for x in folder.rglob("notes.txt"))
    assert kept == list(range(len(places)))
    assert (folder / "checkpoints/epochs/notes.txt").exists()
    assert_same(loaded(folder), new)


def test_a_loss_that_ends_far_above_its_best_is_warned_of(caplog):
    fit(linear(), epochs=3)
    assert "diverged" not in caplog.text
    fit(linear(), optimizer=optax.sgd(2.0), epochs=4)
    assert "The run diverged" in caplog.text
