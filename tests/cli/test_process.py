import json
import os
import platform
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from series import weekly_sales

import jaxtrain as jt
from jaxtrain._cli._process import has_accelerator

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1])}


def start(folder, flags):
    line = "forecast train sales.csv --out run --horizon 7 --model series:Linear --quit fixed"
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"} | ENVIRONMENT
    command = [sys.executable, "-m", "jaxtrain", *line.split(), *flags.split()]
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_jax(flag):
    command = [sys.executable, "-X", "importtime", "-m", "jaxtrain", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "jaxtrain" in done.stdout
    assert not {"jax", "numpy"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.cpu_only
def test_signals_stop_a_run_cleanly_and_it_resumes_on_the_same_devices(tmp_path):
    weekly_sales().to_csv(tmp_path / "sales.csv", index=False)
    for number, flags in [(signal.SIGTERM, "--devices 3"), (signal.SIGINT, "--resume")]:
        with start(tmp_path, f"--epochs 100000 {flags}") as process:
            next(line for line in process.stderr if line.startswith("epoch"))
            process.send_signal(number)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode == 128 + number
        info = json.loads((tmp_path / "run/run.json").read_text())
        assert (info["status"], info["devices"]) == ("interrupted", 3)
    epochs = [line["epoch"] for line in jt.load_run(tmp_path / "run").history]
    assert len(epochs) > 1 and epochs == list(range(1, len(epochs) + 1))


def test_compiled_programs_are_kept_and_a_damaged_or_unwritable_cache_does_no_harm(tmp_path):
    weekly_sales().to_csv(tmp_path / "sales.csv", index=False)
    line = "forecast train sales.csv --out run --horizon 7 --model feedforward --epochs 1 --json"
    environment = {
        k: v for k, v in os.environ.items() if k == "JAX_PLATFORMS" or not k.startswith("JAX_")
    }

    def train(cache):
        command = [sys.executable, "-m", "jaxtrain", *line.split(), "--overwrite", "--no-refit"]
        own = environment | {"XDG_CACHE_HOME": str(tmp_path / cache)}
        done = subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, check=True)
        assert b"Warning" not in done.stderr
        return json.loads(done.stdout)

    first = train("cache")
    entries = list((tmp_path / "cache/jaxtrain/xla").glob("*/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert train("cache") == train("sales.csv") == first
    assert max(entry.stat().st_size for entry in entries if entry.exists()) > 100


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "moment",
    [
        "gc.callbacks.append(lambda *_: signal.raise_signal(number)); gc.collect()",
        "import swallows_everything",
    ],
)
def test_a_signal_is_not_lost_in_the_garbage_collector_or_an_import(tmp_path, number, moment):
    (tmp_path / "swallows_everything.py").write_text(
        f"import signal\ntry: signal.raise_signal({number})\nexcept BaseException: pass\n"
    )
    script = (
        "import gc, signal; from jaxtrain._cli import _main\n"
        f"def run(number={number}): {moment}\n"
        "_main.run = run; _main.main()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (128 + number, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("line", ["{} >/dev/full", "{} >&-", "ulimit -f 1; {} >>nearly-full"])
def test_output_that_cannot_be_written_is_an_error(tmp_path, unbuffered, line):
    (tmp_path / "nearly-full").write_text("x" * 1000)
    command = ["bash", "-c", line.format(f"{shlex.quote(sys.executable)} -B -m jaxtrain --help")]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: The output could not be") and done.stderr.count("\n") == 1


HOLE_IN_THE_HEAP = """
import ctypes, time
from jaxtrain._cli._process import tune_process

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096

tune_process()
libc, size = ctypes.CDLL(None), 2**28
libc.malloc.restype = ctypes.c_void_p
first, pin = libc.malloc(size), libc.malloc(2**24)
ctypes.memset(first, 1, size)
libc.free(ctypes.c_void_p(first))
libc.malloc(size + 2**20)
deadline = time.time() + 30
while resident() > size and time.time() < deadline:
    time.sleep(0.01)
print(resident() < size)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or has_accelerator(), reason="Not tuned.")
def test_a_hole_that_the_heap_has_outgrown_is_given_back():
    printed = subprocess.check_output([sys.executable, "-c", HOLE_IN_THE_HEAP], text=True)
    assert printed == "True\n"
