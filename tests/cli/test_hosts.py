"""Two real processes of two CPU devices each, on 127.0.0.1."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from events import logged
from flax import nnx
from lines import TINY, glyph_lines, write_lines
from PIL import Image
from regression import assert_same, fit, mlp
from series import weekly_sales

import jaxtrain as jt
from jaxtrain._parallel._connect import SECONDS_TO_NOTICE_A_DEATH

pytestmark = pytest.mark.cpu_only

PACKAGES = Path(jt.__file__).parents[1]
FORECAST = (
    "forecast train sales.csv --horizon 7 --model series:Linear --batch-size 10 "
    "--steps-per-epoch 5 --gradient scott --json"
)
FIRST_OF_TWO = "--coordinator 127.0.0.1:1 --num-processes 2 --process-id 0"
SCRIPT = """
import sys, numpy as np, jaxtrain as jt
*_, address, _, count, _, me = sys.argv
jt.connect_hosts(address, int(count), int(me))
from regression import fit, mlp, snapshot, squared_error, table
model = mlp(seed=int(me))
log = None if int(me) else lambda _: None
run = fit(model, on_step=log, evaluate=lambda _: {"rate": (int(me), 1 + 2 * int(me))})
assert run.history[-1]["val_rate"] == 0.75
np.savez(f"{me}.npz", **snapshot(model))
try:
    fit(model, train=jt.data.arrays(table(seed=int(me))))
except ValueError as error:
    print(error)
try:
    fit(model, train=[table(8, int(me))])
except ValueError as error:
    print(error)
augmented = table(8) | {"x": table(8, int(me))["x"]}

leads = not int(me)
if leads:
    jt.evaluate(model, squared_error, table())  # It needs no other process.
def evaluate(_):
    if leads:
        raise jt.Stop
    return {}
run = fit(model, train=[augmented], evaluate=evaluate, stopper=jt.EarlyStopping("val_cer"))
assert run.stopped_early and len(run.history) == 1

def edit(_):
    model.module.head.bias[...] += int(me)
try:
    fit(model, on_epoch=edit)
except ValueError as error:
    print(error)

from flax import nnx
whole = mlp(norm=nnx.BatchNorm)  # It needs the rows of both processes at once.
fit(whole, workdir="watched", watch=True)
np.savez(f"whole-{me}.npz", **snapshot(whole))

bad = table(16)
bad["x"][13] = np.nan  # Only the second process is given this row.
fit(mlp(), train=[bad], epochs=1)
"""
CACHED = """
import sys, jax, jaxtrain as jt
*_, address, _, count, _, me = sys.argv
jax.config.update("jax_compilation_cache_dir", "cache")
jt.connect_hosts(address, int(count), int(me), coordinator_bind_address=address)
jax.jit(jax.numpy.sin)(1.0)
"""


@contextlib.contextmanager
def hosts(line, program=("-m", "jaxtrain"), folders=(".", "."), without=()):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = f"--coordinator 127.0.0.1:{free.getsockname()[1]} --num-processes 2 --process-id"
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), str(PACKAGES)]),
    }
    environment = {name: value for name, value in environment.items() if name not in without}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = line.split() if isinstance(line, str) else line
    processes = [
        subprocess.Popen(
            [sys.executable, *program, *words, *place.split(), me],
            env=environment,
            cwd=folder,
            **pipes,
        )
        for me, folder in zip("01", folders, strict=True)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def finish(processes, status=0):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [status] * 2, outputs
    return outputs


def assert_same_history(first, second):
    for one, two in zip(*(jt.load_run(x).history for x in (first, second)), strict=True):
        assert one == pytest.approx(two, rel=1e-3)


def test_two_hosts_forecast_like_one_and_only_the_first_speaks(jaxtrain, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("home").absolute()))
    weekly_sales().to_csv("sales.csv", index=False)
    line = f"{FORECAST} --epochs 4 --monitor mase --strata series --no-refit"
    with hosts(f"{line} --out two", without=["JAX_COMPILATION_CACHE_DIR"]) as processes:
        (summary, told), silent = finish(processes)
    assert "Training on 4 CPU devices, in 2 processes." in told and "Warning" not in told
    assert not list(Path("home").rglob("*-cache"))  # Each host would have its own.
    assert json.loads(summary)["best_epoch"] == jaxtrain(f"{line} --out one").json["best_epoch"]
    assert silent == ("", "")
    assert_same_history("one", "two")
    assert_same(*(jt.forecast.load(x).model for x in ("one", "two")), 1e-4)
    info = jaxtrain("info two --json").json
    assert (info["devices"], info["processes"]) == (4, 2)
    assert jaxtrain(f"{line} --out two --resume --devices 1 --epochs 5").json["epochs"] == 5


def test_two_hosts_recognise_like_one(jaxtrain):
    pairs = glyph_lines(45)
    write_lines(Path("lines"), pairs)
    for number in range(0, 45, 3):  # A second width, on which the hosts must agree.
        Image.fromarray(pairs[number][0]).resize((9000, 48)).save(f"lines/{number:03}.png")
    words = ["ocr", "train", "lines", "--spec", TINY, "--epochs", "2", "--partition", "0.8"]
    with hosts([*words, "--out", "two"]) as processes:
        finish(processes)
    one = jt.ocr.train("lines", spec=TINY, epochs=2, partition=0.8, workdir="one", progress=False)
    assert_same_history("one", "two")
    assert_same(one.model, jt.ocr.load("two", devices=1).model, 1e-3)


def test_two_hosts_validate_a_sharded_recogniser_together(jaxtrain):
    write_lines(Path("lines"), glyph_lines(12))
    line = ["ocr", "train", "lines", "--spec", "[1,8,0,1 Mp2,2 S1(1x0)1,3]", "--partition", "0.75"]
    with hosts([*line, "--epochs", "1", "--shard", "--out", "run"]) as processes:
        finish(processes)
    recognizer = jt.ocr.load("run", devices=1)
    report = recognizer.test("lines")  # It leaves out all but the validation lines.
    assert report["lines"] == 3
    assert recognizer.run.history[-1]["val_cer"] == pytest.approx(report["cer"])


def test_a_signal_stops_both_a_death_ends_the_other_and_a_restart_resumes(jaxtrain):
    weekly_sales().to_csv("sales.csv", index=False)
    line = f"{FORECAST} --gradient plain --quit fixed --schedule constant"
    for number in (signal.SIGTERM, signal.SIGKILL):
        with hosts(f"{line} --out two --resume --epochs 100000") as processes:
            next(text for text in processes[0].stderr if text.startswith("epoch"))
            processes[1].send_signal(number)
            if number == signal.SIGTERM:
                finish(processes, 128 + number)
                assert jt.load_run("two").status == "interrupted"
            else:
                processes[0].communicate(timeout=4 * SECONDS_TO_NOTICE_A_DEATH)
                assert processes[0].returncode not in (0, None)
    epochs = len(jt.load_run("two").history) + 2
    with hosts(f"{line} --out two --resume --epochs {epochs}") as processes:
        finish(processes)
    assert jaxtrain(f"{line} --out one --epochs {epochs}").status == 0
    assert_same_history("one", "two")


def test_a_script_starts_from_the_first_hosts_parameters_and_weighs_its_metrics(jaxtrain):
    with hosts("", ("-c", SCRIPT)) as processes:
        outputs = finish(processes)
    fit(expected := mlp())
    assert_same(dict(np.load("0.npz")), dict(np.load("1.npz")))
    assert_same(dict(np.load("1.npz")), expected, 1e-5)
    fit(expected := mlp(norm=nnx.BatchNorm), devices=1, workdir="alone", watch=True)
    two, one = (logged(Path(x))["gradient_norm/head/kernel"] for x in ("watched", "alone"))
    assert two == pytest.approx(one, rel=1e-3)
    assert_same(dict(np.load("whole-1.npz")), expected, 1e-4)
    assert all("differently in different" in out for out, _ in outputs)
    assert all("train.checksum" in out for out, _ in outputs)
    assert all("first batches of train differ" in out for out, _ in outputs)
    assert "in batch['x']. Rows of the batch: 13." in outputs[0][1]


@pytest.mark.parametrize("folders", [("a", "a"), ("a", "b")])
def test_a_compilation_cache_is_used_only_if_the_hosts_share_it(jaxtrain, folders):
    for folder in folders:
        Path(folder).mkdir(exist_ok=True)
    with hosts("", ("-c", CACHED), folders) as processes:
        (_, first), (_, second) = finish(processes)
    is_shared = folders[0] == folders[1]
    assert any(Path("a/cache").glob("*-cache")) == is_shared
    assert ("cache is off" in first) != is_shared and "cache is off" not in second
    assert not list(Path().rglob(".jaxtrain-*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator 127.0.0.1:1", "Give all of"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "counts from 0"),
        ("--local-device-ids 0,1", "Give all of"),
        (f"{FIRST_OF_TWO} --local-device-ids 1,1", "each once"),
        (f"{FIRST_OF_TWO} --local-device-ids all", "such as 0,1,2,3"),
        (f"{FIRST_OF_TWO} --coordinator-bind-address 127.0.0.1", "bind address must be"),
    ],
)
def test_a_wrong_place_is_refused_before_anything_is_contacted(jaxtrain, flags, message):
    outcome = jaxtrain(f"{FORECAST} --out run {flags}")
    assert outcome.status == 2 and message in outcome.err
