import errno
import json
import signal

import jax
import optax
import pytest
from regression import assert_same, fit, linear, mlp, squared_error, table
from series import LINEAR, weekly_sales

import jaxtrain as jt
from jaxtrain._run import _storage, _writer
from jaxtrain._train._loop import Loop


def test_running_out_of_memory_suggests_a_smaller_batch_or_accumulation():
    def greedy(net, batch):
        huge = jax.numpy.sort(jax.numpy.arange(2**24)[:, None] * batch["y"].repeat(2**22), axis=0)
        return jt.Loss(squared_error(net, batch).values + huge[5, 7])

    with pytest.raises(MemoryError, match=r"smaller --batch-size.*--accumulate 2"):
        fit(model := linear(), greedy, devices=1)
    assert_same(model, linear())


def test_a_profile_is_written_and_changes_nothing(tmp_path):
    fit(model := linear(), workdir=tmp_path, profile=True)
    fit(expected := linear())
    assert_same(model, expected)
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_a_long_epoch_is_saved_on_a_timer_and_resumes_from_there(tmp_path, monkeypatch):
    def die(line):
        if line["step"] == 3:
            patch.setattr(Loop, "_snapshot", lambda *_, **__: None)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_writer, "SECONDS_BETWEEN_SAVES_WITHIN_AN_EPOCH", 0)
        patch.setattr(jt.Checkpoints, "_is_busy", lambda _: False)
        fit(linear(), workdir=tmp_path, on_step=die)
    steps, model, expected = [], linear(), linear()
    fit(model, workdir=tmp_path, resume=True, on_step=lambda line: steps.append(line["step"]))
    fit(expected)
    assert steps == [3, 4, 5, 6, 7, 8]
    assert_same(model, expected)


@pytest.mark.parametrize("name", [".run.json.partial", "history.jsonl", ".jaxtrain"])
def test_a_full_disk_is_named_and_leaves_the_run_whole(tmp_path, monkeypatch, name):
    def full(path, mode="r", **more):
        if str(path).endswith(name) and mode[0] != "r":
            raise OSError(errno.ENOSPC, "No space left on device")
        return usual(path, mode, **more)

    fit(linear(), workdir=tmp_path)
    kind = type(_storage.run_path(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"{tmp_path}.*No space left"):
        usual = kind.open
        patch.setattr(kind, "open", full)
        fit(linear(), workdir=tmp_path, resume=True, epochs=4)
    fit(model := linear(), workdir=tmp_path, resume=True, epochs=4)
    fit(expected := linear(), epochs=4)
    assert_same(model, expected)
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in lines] == [1, 2, 3, 4]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(jt.JaxtrainError, match="file/run: could not write"):
        fit(linear(), train=[table()], workdir=tmp_path / "file/run")


def test_a_run_that_is_still_training_can_predict(tmp_path, monkeypatch):
    def predict(writer, record, *_):
        if record["epoch"] == 2:
            writer._checkpoints._wait()
            loaded = jt.forecast.load(tmp_path)
            seen.append((loaded.run.status, loaded.predict(sales)["forecast"].notna().sum()))

    sales, seen = weekly_sales(), []
    monkeypatch.setattr(_writer.RunWriter, "log", predict)
    jt.forecast.train(sales, workdir=tmp_path, **LINEAR)
    assert seen == [("running", 21)]


def test_a_signal_is_not_lost_to_an_error_that_follows_it():
    def fail(_):
        signal.raise_signal(signal.SIGTERM)
        raise ValueError

    with pytest.raises(SystemExit, match="143"):
        fit(linear(), on_epoch=fail)


def test_a_flipped_bit_is_found_and_the_checkpoint_before_is_used(tmp_path, caplog):
    def wide():
        return mlp(width=4096)

    fit(first := wide(), workdir=tmp_path, epochs=1, optimizer=optax.sgd(1e-5))
    fit(wide(), workdir=tmp_path, epochs=2, optimizer=optax.sgd(1e-5), resume=True)
    files = (x for x in (tmp_path / "checkpoints/state/2").rglob("*") if x.is_file())
    largest = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    jt.load_run(tmp_path).restore(loaded := wide())
    assert_same(loaded, first)
    assert "damaged" in caplog.text


def test_a_refit_is_safe_from_a_second_trainer_and_from_a_refused_call(tmp_path, monkeypatch):
    def intrude(writer, *_):
        if writer._info["kind"] == "refit":
            with pytest.raises(FileExistsError, match="Another process"):
                jt.forecast.train(sales, overwrite=True, **options)

    sales, options = weekly_sales(), LINEAR | {"refit": True, "workdir": tmp_path}
    monkeypatch.setattr(_writer.RunWriter, "log", intrude)
    jt.forecast.train(sales, **options)
    with pytest.raises(ValueError, match="no label"):
        jt.forecast.train(sales, overwrite=True, gradient="scott", strata={"a": 1}, **options)
    assert jt.forecast.load(tmp_path).refit_run.status == "finished"


def test_a_run_that_diverged_resumes_once_its_data_is_mended(tmp_path):
    batches = [table(8), *(table(8, seed) for seed in range(3))]
    broken = [batches[0], *(x | {"y": x["y"] * jax.numpy.nan} for x in batches[1:3]), batches[3]]
    options = {"workdir": tmp_path, "resume": True, "max_nonfinite": 2, "on_step": bool}
    with pytest.raises(jt.JaxtrainError, match="2 steps in a row"):
        fit(linear(), train=broken, **options)
    run = fit(linear(), train=batches, **options)
    assert (run.status, run.skipped_steps, run.history[-1]["step"]) == ("finished", 2, 8)


def test_an_iterator_that_runs_out_is_reported_whatever_the_epochs(caplog):
    fit(linear(), train=iter([table(8)] * 3), epochs=5, steps=10)
    assert "ran out of batches after 3 of the 10 steps" in caplog.text
