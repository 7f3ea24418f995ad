"""The programs in examples/, each run as a reader would run it."""

import contextlib
import re
import runpy
import signal
import sqlite3
import time
from pathlib import Path

import forks
import numpy as np
import pytest
from flax import nnx

import jaxtrain as jt

ROOT = Path(__file__).parents[1]
TIMEOUT = 600  # Only so that a hung example can't hang the tests.

# Runs an example, and then says how many rows it read from its Grain source.
COUNTING_READS = """
import runpy, sys, grain
reads, source = [], grain.MapDataset.source
grain.MapDataset.source = lambda rows: source(rows).map(lambda row: reads.append(1) or row)
runpy.run_path(sys.argv[1], run_name="__main__")
print("Rows read:", len(reads))
"""


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY", "false")


@pytest.fixture
def optimized_code(monkeypatch):
    """For an example that trains a recurrent network for so long that optimising its code pays."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=1", prepend=" ")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "false")


@contextlib.contextmanager
def started(name, folder, *wrapper):
    folder.mkdir(exist_ok=True)
    program, *arguments = *wrapper, ROOT / "examples" / f"{name}.py"
    process = forks.start(program, folder, *arguments)
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run(name, folder, *wrapper):
    """Return what an example printed. It must succeed, and warn of nothing."""
    with started(name, folder, *wrapper) as process:
        process.join(TIMEOUT)
    errors = (folder / "err").read_text()
    assert process.exitcode == 0, errors
    assert [x for x in errors.splitlines() if not x.startswith(("Training on ", "epoch "))] == []
    return (folder / "out").read_text()


def kill_after_a_checkpoint(name, folder, checkpoints):
    """A checkpoint's folder has a number for its whole name only once it is complete."""
    deadline = time.monotonic() + TIMEOUT
    with started(name, folder) as process:
        while not any(path.name.isdigit() for path in folder.glob(f"{checkpoints}/state/*")):
            assert process.is_alive(), (folder / "err").read_text()
            assert time.monotonic() < deadline, "No checkpoint appeared."
            time.sleep(0.01)
    assert process.exitcode == -signal.SIGKILL


def numbers(pattern, output):
    """Return each number that stands where `pattern` has `#`."""
    return [float(x) for x in re.findall(pattern.replace("#", r"(\d+\.?\d*)"), output)]


def number(pattern, output):
    (found,) = numbers(pattern, output)
    return found


def test_the_recurrent_actor_wins_more_than_a_policy_with_no_memory_could(tmp_path):
    # Of 1,000 coin tosses, 60% heads is already six standard deviations above the mean.
    assert number("Win rate: #%", run("dqn", tmp_path)) > 90


def test_the_gan_finds_most_modes_resumes_after_a_kill_and_ends_on_its_best(tmp_path):
    unbroken = run("gan", tmp_path / "unbroken")
    qualities = numbers("quality #%", unbroken)
    assert number("Starting after epoch #", unbroken) == 0
    # Each of the eight modes can give 12.5% at most, so this takes five of them.
    assert number("Quality: #%", unbroken) == max(qualities) > 50

    kill_after_a_checkpoint("gan", tmp_path / "killed", "runs/gan")
    resumed = run("gan", tmp_path / "killed")
    done = int(number("Starting after epoch #", resumed))
    assert 0 < done < len(qualities)
    assert resumed.splitlines()[1:] == unbroken.splitlines()[1 + done :]

    again = run("gan", tmp_path / "unbroken").splitlines()
    assert again == [f"Starting after epoch {len(qualities)}.", unbroken.splitlines()[-1]]


def test_the_encoder_finds_partners_and_its_loss_is_the_same_on_one_device(tmp_path):
    output = run("contrastive", tmp_path)
    assert number("Retrieval: #%", output) > 80  # Chance is 1 in 300.
    on_four = number("devices=4: loss #", output)
    assert on_four == pytest.approx(number("devices=1: loss #", output), abs=1e-4)


def test_the_contrastive_loss_leaves_padding_out():
    info_nce = runpy.run_path(str(ROOT / "examples/contrastive.py"))["info_nce"]
    model = jt.Model("encoder", nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    alike = {"left": np.ones((11, 2), np.float32), "right": np.ones((11, 2), np.float32)}
    # Among n identical candidates the loss is log(n). The batches have 8 and 3 real rows.
    expected = (8 * np.log(8) + 3 * np.log(3)) / 11
    scores = jt.evaluate(model, info_nce, jt.data.arrays(alike, batch_size=8))
    assert scores["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("optimized_code")
def test_the_language_model_learns_and_a_kill_changes_nothing(tmp_path):
    output = run("language_model", tmp_path / "unbroken")
    unbroken = jt.load_run(tmp_path / "unbroken/runs/language_model")
    # English letters and spaces, taken one at a time, have an entropy of just over 4 bits.
    assert number("Bits a character: #", output) < 3 < 4 < number("frequency alone #", output)

    workdir = tmp_path / "killed/runs/language_model"
    kill_after_a_checkpoint("language_model", tmp_path / "killed", "runs/*/checkpoints")
    done, steps = jt.load_run(workdir).history[-1]["step"], unbroken.history[-1]["step"]
    assert 0 < done < steps

    (counting := tmp_path / "counting.py").write_text(COUNTING_READS)
    rest = run("language_model", tmp_path / "killed", counting)
    resumed = jt.load_run(workdir)
    assert numbers("step #:", rest) == [x for x in numbers("step #:", output) if x > done]
    assert number("Rows read: #", rest) == (steps - done) * 32
    assert resumed.history == unbroken.history
    assert bytes_of_parameters(resumed) == bytes_of_parameters(unbroken) != {}


def bytes_of_parameters(run):
    return {name: array.tobytes() for name, array in run._variables["latest"].items()}


def test_the_search_prunes_some_trials_early_and_finds_a_good_one(tmp_path):
    output = run("optuna_search", tmp_path)
    pruned = numbers("pruned after epoch #", output)
    finished = numbers("finished after epoch #", output)
    assert set(finished) == {20}
    assert pruned
    assert min(pruned) < 20
    assert number("Accuracy: #%", output) > 90  # Chance is 50%.


def test_mlflow_gets_the_settings_each_epoch_some_steps_and_the_parameters(tmp_path):
    output = run("mlflow_tracking", tmp_path)
    error = number("Squared error: #", output)
    assert error < 0.2 * number("mean alone #", output)
    with contextlib.closing(sqlite3.connect(tmp_path / "runs/mlflow/mlflow.db")) as store:
        query = "SELECT step, value FROM metrics WHERE key = ? ORDER BY step"
        epochs, batches = (dict(store.execute(query, [x])) for x in ("val_loss", "batch_loss"))
        assert ("width", "32") in list(store.execute("SELECT key, value FROM params"))
    assert list(epochs) == list(range(100, 1001, 100))
    assert list(batches) == list(range(50, 1001, 50))
    assert epochs[1000] == pytest.approx(error, abs=1e-3)
    assert list(tmp_path.glob("runs/mlflow/artifacts/*/artifacts/wave.safetensors"))


@pytest.mark.usefixtures("optimized_code")
def test_the_listener_reads_morse_code(tmp_path):
    output = run("morse", tmp_path)
    assert number("Letter error rate: #%", output) < 10 < 50 < number("untrained #%", output)


@pytest.mark.usefixtures("optimized_code")
def test_the_attention_decoder_learns_to_spell_numbers(tmp_path):
    output = run("attention_decoder", tmp_path)
    assert number("error rate: #%", output) < 10 < 50 < number("one epoch #%", output)


@pytest.mark.usefixtures("optimized_code")
def test_masked_pretraining_learns_and_then_few_transcriptions_are_enough(tmp_path):
    output = run("masked_pretraining", tmp_path)
    assert number("Redrawing loss: #", output) < 0.4 * number("at first #", output)
    assert number("error rate: #%", output) < 15 < 50 < number("one epoch #%", output)


def test_reconciled_means_add_up_at_every_level(real_data, capsys):
    main = runpy.run_path(str(ROOT / "examples/reconcile.py"))["main"]
    main(real_data / "series/stallion/stallion.parquet")
    output = capsys.readouterr().out
    assert len(set(numbers("as forecast: the sum is #", output))) == 4
    assert np.ptp(sums := numbers("reconciled: the sum is #", output)) <= 1 and len(sums) == 4
    assert max(numbers("the error #%", output)) < 30
