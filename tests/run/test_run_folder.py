import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from events import read_events
from flax import nnx
from regression import assert_same, fit, linear, scripted, snapshot, table

import jaxtrain as jt
from jaxtrain._run import _writer


@pytest.fixture
def save_always(monkeypatch):
    """Save each epoch, and wait for it."""
    monkeypatch.setattr(_writer, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(jt.Checkpoints, "_is_busy", lambda self: False)


def states(workdir):
    folders = (workdir / "checkpoints" / "state").glob("[0-9]*")
    return sorted(folders, key=lambda path: int(path.name))


def test_the_folder_has_the_documented_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(linear(), workdir="runs/q", evaluate=scripted([np.nan, 1]))
    folder = tmp_path / "runs" / "q"
    names = {"run.json", "history.jsonl", "checkpoints", "tensorboard"}
    assert {path.name for path in folder.iterdir()} == names
    info = json.loads((folder / "run.json").read_text())
    expected = {"format": 8, "kind": "custom", "status": "finished", "processes": 1}
    assert info["devices"] == jax.local_device_count()
    assert expected.items() <= info.items()
    assert {"jax", "jaxtrain"} <= set(info["versions"])
    first = (folder / "history.jsonl").read_text().splitlines()[0]
    assert json.loads(first)["val_loss"] is None


def test_the_best_the_latest_and_requested_epochs_are_kept(tmp_path, save_always):
    model, seen = linear(), {}
    fit(
        model,
        epochs=7,
        stopper=jt.EarlyStopping(),
        evaluate=scripted([5, 1, np.nan, 2, 3, 1, 4]),
        on_epoch=lambda record: seen.update({record["epoch"]: snapshot(model)}),
        workdir=tmp_path,
        keep_every=3,
    )
    assert len(states(tmp_path)) == 2
    run, loaded = jt.load_run(tmp_path), linear(seed=1)
    for which, epoch in (("best", 2), ("latest", 7), (3, 3), (6, 6)):
        run.restore(loaded, which)
        assert_same(loaded, seen[epoch])
    with pytest.raises(FileNotFoundError, match="It has 3, 6"):
        run.restore(loaded, 4)


def test_quick_epochs_share_a_save_and_the_best_still_arrives(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "SECONDS_BETWEEN_SAVES", 1e9)
    model, values = linear(), [*range(20, 0, -1), 5]
    fit(model, epochs=21, stopper=jt.EarlyStopping(), evaluate=scripted(values), workdir=tmp_path)
    assert [path.name for path in states(tmp_path)] == ["1", "2"]
    run, loaded = jt.load_run(tmp_path), linear(seed=1)
    run.restore(loaded)
    assert run.best_epoch == 20
    assert_same(loaded, model)


def test_awkward_names_dtypes_and_empty_arrays_survive(tmp_path):
    def make(value):
        model = linear()
        model.module.a = nnx.Dict({"b": nnx.Variable(jnp.full(2, value, jnp.bfloat16))})
        setattr(model.module, "a.b", nnx.Variable(jnp.asarray(value + 1)))
        model.module.nothing = nnx.Param(jnp.zeros((0, 3)))
        return model

    model, loaded = make(1), make(7)
    fit(model, workdir=tmp_path, optimizer="adam")
    fit(loaded, workdir=tmp_path, optimizer="adam", resume=True)
    assert_same(model, loaded)


def test_a_failed_write_is_raised_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    import orbax.checkpoint as ocp

    fit(linear(), workdir=tmp_path)

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        # This runs in Orbax's background thread, after save() has returned True.
        patch.setattr(ocp.CompositeCheckpointHandler, "finalize", full_disk)
        with pytest.raises(jt.JaxtrainError, match="No space left"):
            fit(linear(), workdir=tmp_path, resume=True, epochs=3)
    run = jt.load_run(tmp_path)
    assert (run.status, len(run.history)) == ("failed", 2)
    assert len(fit(linear(), workdir=tmp_path, resume=True, epochs=3).history) == 3


def test_a_damaged_or_stray_checkpoint_gives_way_to_an_earlier_one(tmp_path, save_always, caplog):
    fit(linear(), workdir=tmp_path, epochs=3)
    for file in (states(tmp_path)[-1] / "arrays").rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    (tmp_path / "checkpoints" / "state" / "4").mkdir()
    assert len(jt.load_run(tmp_path).history) == 2
    assert "damaged" in caplog.text
    model, expected = linear(), linear()
    fit(model, workdir=tmp_path, epochs=5, resume=True)
    fit(expected, epochs=5)
    assert_same(model, expected)
    assert len(jt.load_run(tmp_path).history) == 5


def test_an_occupied_folder_needs_consent_and_overwrite_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jt.JaxtrainError, match="not empty"):
        fit(linear(), workdir=tmp_path)
    fit(linear(), workdir=tmp_path, overwrite=True, epochs=3, keep_every=1)
    with pytest.raises(jt.JaxtrainError, match="resume"):
        fit(linear(), workdir=tmp_path)
    mine = [tmp_path / folder / "notes.txt" for folder in ("", "checkpoints", "tensorboard")]
    for file in mine:
        file.write_text("mine")
    fit(linear(), workdir=tmp_path, overwrite=True, epochs=1, seed=1)
    assert all(file.read_text() == "mine" for file in mine)
    assert len(jt.load_run(tmp_path).history) == 1
    assert len(list((tmp_path / "tensorboard").glob("events*"))) == 1
    assert not (tmp_path / "checkpoints" / "epochs").exists()


def test_a_mistake_in_the_call_does_not_cost_the_run_to_be_overwritten(tmp_path):
    fit(linear(), workdir=tmp_path)
    with pytest.raises(KeyError):
        fit(linear(), lambda net, batch: batch["typo"], workdir=tmp_path, overwrite=True)
    assert len(jt.load_run(tmp_path).history) == 2


def test_another_programs_files_are_never_replaced(tmp_path):
    (tmp_path / "run.json").write_text('{"theirs": 1}')
    with pytest.raises(jt.JaxtrainError, match="not written by jaxtrain"):
        fit(linear(), workdir=tmp_path, overwrite=True)


def test_a_second_trainer_is_refused(tmp_path):
    with pytest.raises(jt.JaxtrainError, match="Another process"):
        fit(
            linear(),
            workdir=tmp_path,
            on_epoch=lambda _: fit(linear(), workdir=tmp_path, resume=True),
        )


def test_loading_names_a_missing_folder_without_making_it_and_refuses_a_newer_format(tmp_path):
    with pytest.raises(FileNotFoundError, match="typo"):
        jt.load_run(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99"):
        jt.load_run(tmp_path)


def test_tensorboard_gets_every_epoch_of_a_resumed_run_and_the_configuration(tmp_path):
    options = {"valid": [table()], "workdir": tmp_path, "config": {"sizes": [1, 2], "x": None}}
    fit(linear(), **options)
    run = fit(linear(), epochs=3, resume=True, **options)
    values = [v for event in read_events(tmp_path / "tensorboard") for v in event.summary.value]
    for tag in ("loss", "val_loss", "learning_rate", "grad_norm"):
        assert [v.simple_value for v in values if v.tag == tag] == [x[tag] for x in run.history]
    assert all(v.simple_value > 0 for v in values if v.tag == "examples_per_second")
    (text,) = (v.tensor.string_val[0] for v in values if v.tag.startswith("config"))
    assert b'"batch_size": 16' in text
    hyperparameters = b"".join(v.metadata.plugin_data.content for v in values if "hparams" in v.tag)
    assert b"task.sizes" in hyperparameters
    assert b"task.x" in hyperparameters
