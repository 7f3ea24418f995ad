"""Is jaxtrain right on this machine's device, and how fast is it there beside PyTorch?

For each network this compares results with a CPU's, kills and resumes a run, and times training
on one device. It needs no data and no network. Whatever does not fit in --budget is left out, and
listed. The exit status is 0 if every check was made and passed; speed has no part in it.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import pandas as pd
from jobs import Failed, Job, Jobs, OutOfTime

NETWORKS = ("recognizer", "conformer", "deepar", "blend")
OURS, GOAL = "jaxtrain", 1.5
# The relative errors that are allowed. Accelerators multiply even float32 in fewer bits.
TOLERANCES = {"float32": 0.02, "bfloat16": 0.1}
TWIN_TOLERANCE = 1e-3  # With both sides on the CPU.
TORCH_MODES = ("eager", "graphed", "compiled")  # Each adds to the last, if there is time.

# 832 columns are 208 frames of the default recogniser.
SIZES = {"spec": "residual", "lines": 16, "width": 832, "labels": 50, "line_steps": 48}
SIZES |= {"windows": 128, "horizon": 48, "window_steps": 500}
QUICK_SIZES = {"spec": "[1,16,0,1 Mp2,4 S1(1x0)1,3 Do0.1]", "lines": 2, "width": 64, "labels": 4}
QUICK_SIZES |= {"line_steps": 2, "windows": 8, "horizon": 8, "window_steps": 4}

_SECONDS_TO_CLEAN_UP = 15
_SECONDS_AROUND_A_TURN = 3  # To warm up, and for the process to end.
_OUR_SHARE = 0.65  # Of the budget, if PyTorch has to follow.
_ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "CUDA_VISIBLE_DEVICES": ""}
_DETERMINISM = "--xla_gpu_deterministic_ops=true"


class Results:
    """Prints each result, and rewrites the JSON file, as soon as it comes from any thread."""

    def __init__(self, file: Path | None) -> None:
        self.checks: list[dict[str, Any]] = []
        self.timings: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.about: dict[str, Any] = {}
        self._file, self._lock, self._start = file, threading.Lock(), time.monotonic()

    def check(self, network: str, what: str, outcome: str, detail: str = "") -> None:
        row = {"network": network, "check": what, "outcome": outcome, "detail": detail}
        self._add(self.checks, row, f"{network}, {what}: {outcome}. {detail}")

    def compare(self, network: str, what: str, errors: dict[str, float], most: float) -> bool:
        is_close = all(x <= most for x in errors.values())
        outcome = "passed" if is_close else "FAILED"
        listing = ", ".join(f"{name} {x:.1e}" for name, x in errors.items())
        self.check(network, what, outcome, f"Off by: {listing}; at most {most:g}")
        return is_close

    def timing(self, row: dict[str, Any]) -> None:
        name = ", ".join(row[x] for x in ("network", "side", "precision"))
        self._add(self.timings, row, f"{name}: {row['examples/s']:,.0f} examples a second")

    def note(self, line: str) -> None:
        self._add(self.notes, line, line)

    @contextlib.contextmanager
    def guarding(self, network: str, what: str, *, is_check: bool) -> Iterator[None]:
        """Record why something has no result, and carry on."""
        try:
            yield
        except OutOfTime:
            if is_check:
                self.check(network, what, "LEFT OUT", "There was no time.")
            else:
                self.note(f"Left out for lack of time: {network}, {what}.")
        except Exception as error:
            detail = str(error) if isinstance(error, Failed) else repr(error)
            if is_check:
                self.check(network, what, "FAILED", detail)
            else:
                self.note(f"Left out because it failed: {network}, {what}.\n{detail}")

    @property
    def all_passed(self) -> bool:
        return bool(self.checks) and all(x["outcome"] == "passed" for x in self.checks)

    def save(self) -> None:
        if self._file is not None:
            saved = self.about | {"seconds": time.monotonic() - self._start, "checks": self.checks}
            saved |= {"timings": self.timings, "ratios": ratios(self.timings), "notes": self.notes}
            draft = self._file.with_name(f"{self._file.name}.new")
            strict = json.loads(json.dumps(saved), parse_constant=lambda _: None)  # No NaN.
            draft.write_text(json.dumps(strict, indent=1))
            draft.replace(self._file)

    def sum_up(self) -> None:
        checks = [x | {"detail": x["detail"].rpartition("\n")[2][:90]} for x in self.checks]
        for rows in (checks, self.timings, ratios(self.timings)):
            if rows:
                table = pd.DataFrame(rows).sort_values("network", kind="stable")
                print(f"\n{table.to_string(index=False, float_format=_figure, na_rep='')}")
        print("", *(note.partition("\n")[0] for note in self.notes), sep="\n")
        passed = sum(x["outcome"] == "passed" for x in self.checks)
        seconds = time.monotonic() - self._start
        print(f"{passed} of {len(self.checks)} checks passed, in {seconds:.0f} seconds.")
        self.save()

    def _add(self, results: list, result: Any, line: str) -> None:
        with self._lock:
            results.append(result)
            print(f"{time.monotonic() - self._start:4.0f} s  {line}", flush=True)
            self.save()


class Entry(NamedTuple):
    """One way to train one network."""

    network: str
    side: str
    precision: str

    def __str__(self) -> str:
        return f"{self.side}, {self.precision}"


class Benchmark:
    """Compiling takes most of the time, so jobs compile side by side, and are timed one by one.

    This process never touches the device, and PyTorch starts only when all of JAX's jobs are gone.
    """

    def __init__(self, flags: argparse.Namespace, folder: Path, end: float) -> None:
        self.flags, self.folder, self.jobs, self.end = flags, folder, Jobs(folder), end
        self.results = Results(flags.json)
        self.sizes = dict(QUICK_SIZES if flags.quick else SIZES)
        self.sizes |= {name: x for name in ("lines", "windows") if (x := getattr(flags, name))}
        self.torch = find_torch(flags)
        self.our_end = end if self.torch is None else end - (1 - _OUR_SHARE) * flags.budget
        self.machine: dict[str, Any] = {}
        self.at_once = 1
        self.flop: dict[str, float] = {}  # To train on one example.
        self.twins: dict[str, dict[str, Any]] = {}  # What the twins that are right have told.

    def run(self) -> None:
        with self.jobs:
            with self.results.guarding("all", "JAX starts", is_check=True):
                self.machine = self.ours("device", "device").finish(self.our_end)
            if self.machine:
                self.introduce()
                self.race_ours()
                self.race_torch()

    def race_ours(self) -> None:
        """While the device's programs compile, the CPU's results and the killed runs are made."""
        flags, pool = self.flags, concurrent.futures.ThreadPoolExecutor(self.at_once)
        tasks = [partial(self.check_resume, x) for x in flags.only[: 1 if flags.quick else None]]
        tasks += [partial(self.on_the_cpu, x) for x in flags.only]
        others = [pool.submit(task) for task in tasks]
        pool.shutdown(wait=self.at_once == 1)
        entries = [Entry(x, OURS, precision) for precision in flags.precision for x in flags.only]
        self.race(entries, self.our_end, others)

    def introduce(self) -> None:
        machine, results = self.machine, self.results
        # A TPU can be held by only one process.
        usual = 1 if machine["platform"] == "tpu" else min(max(machine["cores"] // 2, 1), 8)
        self.at_once = self.flags.jobs or usual
        results.about = {"machine": machine, "sizes": self.sizes, "jobs": self.at_once}
        shown = ("device", "cores", "python", "jaxtrain", "jax", "flax")
        results.note(", ".join(f"{name} {machine[name]}" for name in shown))
        results.note(f"The peak, {machine['peak'] / 1e12:.3g} TFLOP/s, is {machine['peak_is']}.")
        sizes = "A batch has {lines} lines of {width} columns, or {windows} windows."
        results.note(sizes.format(**self.sizes))
        if machine["platform"] == "cpu":
            results.note("JAX found no accelerator, so this compares the CPU with itself.")
        if self.torch is None:
            results.note("Without PyTorch, jaxtrain is timed alone. Name a Python with --torch.")

    # Starting jobs.

    def ours(self, job: str, cache: str, more: dict[str, str] | None = None, **given: Any) -> Job:
        """`cache` names the compilation cache, which starts empty."""
        paths = [harness.HERE.parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = {
            "PYTHONPATH": os.pathsep.join(str(Path(x).resolve()) for x in paths if x),
            "JAX_COMPILATION_CACHE_DIR": str(self.folder / "compiled" / cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or the first would take most of the card.
        }
        if job != "device":
            given["sizes"] = self.sizes
        command = sys.executable, harness.HERE / "accelerator_jobs.py", job, json.dumps(given)
        return self.jobs.start(command, environment | (more or {}), self.last_call(self.our_end))

    def twin(self, network: str, deadline: float, *given: object, **environment: str) -> Job:
        script, file = harness.HERE / "peers/torch_twin.py", self.file(network, "twin")
        return self.jobs.start([self.torch, script, file, *given], environment, deadline)

    def start(self, entry: Entry) -> Job:
        network, side, precision = entry
        seconds = self.flags.seconds
        if side == OURS:
            given = {"precision": precision, "file": self.file(network, precision)}
            cache = f"{network}-{precision}"
            return self.ours("train", cache, network=network, seconds=seconds, **given)
        device = "cuda" if self.machine["platform"] == "gpu" else "cpu"
        mode, caches = side.split()[-1], str(self.folder / "torch")
        return self.twin(
            network,
            self.last_call(self.end),
            *(device, mode, precision, seconds),
            TORCHINDUCTOR_CACHE_DIR=caches,
            TORCHINDUCTOR_COMPILE_THREADS="2",
        )

    def file(self, network: str, name: str) -> str:
        return str(self.folder / f"{network}-{name}.npz")

    # The checks.

    def check_against_cpu(self, entry: Entry) -> None:
        network, what = entry.network, f"{entry.precision} matches the CPU"
        with self.results.guarding(network, what, is_check=True):
            files = [Path(self.file(network, x)) for x in (entry.precision, "cpu")]
            if not all(file.exists() for file in files):
                self.results.check(network, what, "LEFT OUT", "A job that it needs gave no result.")
                return
            found, expected = (dict(np.load(file)) for file in files)
            errors = {name: relative_error(x, expected[name]) for name, x in found.items()}
            self.results.compare(network, what, errors, TOLERANCES[entry.precision])

    def check_resume(self, network: str) -> None:
        what, folder = "a killed run ends alike", self.folder / f"{network}-runs"
        flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISM}".strip()}

        def run(out: str, *, die: bool = False) -> dict[str, Any]:
            given = {"network": network, "folder": str(folder), "out": out, "die": die}
            job = self.ours("run", folder.name, flags, **given)
            return job.finish(self.last_call(self.our_end), -signal.SIGKILL if die else 0)

        with self.results.guarding(network, what, is_check=True):
            whole = run("whole")
            run("killed", die=True)
            resumed = run("killed")
            is_same, epoch = resumed["fingerprint"] == whole["fingerprint"], resumed["first_epoch"]
            detail = f"It went on in epoch {epoch}. Bit-identical: {is_same}"
            outcome = "passed" if is_same and epoch > 1 else "FAILED"
            self.results.check(network, what, outcome, detail)

    def on_the_cpu(self, network: str) -> None:
        """Make the results that the device must match, and check that the twin gives ours."""
        deadline, twin = self.last_call(self.our_end), self.torch and self.file(network, "twin")
        given = {"network": network, "file": self.file(network, "cpu"), "for_twin": twin}
        with self.results.guarding(network, "the CPU's results", is_check=True):
            job = self.ours("reference", f"{network}-float32", _ON_THE_CPU, **given)
            self.flop[network] = job.finish(deadline)["flop"]
        if not twin or network not in self.flop:
            return
        what = "PyTorch's twin is the same"
        with self.results.guarding(network, what, is_check=True):
            found = self.twin(network, deadline, **_ON_THE_CPU).finish(deadline)
            if self.results.compare(network, what, found["errors"], TWIN_TOLERANCE):
                self.twins[network] = found

    # The timings.

    def last_call(self, deadline: float) -> float:
        """Return when jobs must be ready, for all of them to have their turns by the deadline."""
        turns = min(self.at_once, len(self.flags.only) * len(self.flags.precision))
        seconds = turns * (self.flags.seconds + _SECONDS_AROUND_A_TURN)
        return deadline - min(seconds, self.flags.budget / 4)

    def race(self, entries: Sequence[Entry], deadline: float, others: Sequence = ()) -> None:
        """Let as many as may run at once get ready. When the `others` are done too, time each."""
        for first in range(0, len(entries), self.at_once):
            group, started, ready = entries[first : first + self.at_once], {}, {}
            for entry in group:
                with self.guarding(entry):
                    started[entry] = self.start(entry)
            for entry, job in started.items():
                with self.guarding(entry):
                    job.wait_until_ready(self.last_call(deadline))
                    ready[entry] = job
            concurrent.futures.wait(others)
            for entry in group:
                if entry.side == OURS:
                    self.check_against_cpu(entry)
            for entry, job in ready.items():
                with self.guarding(entry):
                    self.record(entry, job.finish(deadline))
            for job in started.values():
                job.kill()

    @contextlib.contextmanager
    def guarding(self, entry: Entry) -> Iterator[None]:
        """A timing may be left out, but jaxtrain may not fail."""
        with self.results.guarding(entry.network, f"timing {entry}", is_check=False):
            try:
                yield
            except Failed as error:
                if entry.side != OURS:
                    raise
                self.results.check(entry.network, f"{entry.precision} trains", "FAILED", str(error))

    def record(self, entry: Entry, found: dict[str, Any]) -> None:
        if not found.get("error", 0) <= TOLERANCES["bfloat16"]:
            raise Failed(f"Its losses are off by {found['error']:.1e}.")
        flop, memory = self.flop.get(entry.network, np.nan), found["memory"] or np.nan
        self.results.timing(
            entry._asdict()
            | {
                "examples/s": found["rate"],
                "% of peak": 100 * flop * found["rate"] / self.machine["peak"],
                "first steps, s": found["first_steps"],
                "GB": memory / 1e9,
            }
        )

    def race_torch(self) -> None:
        platform, networks = (
            self.machine["platform"],
            [x for x in self.flags.only if x in self.twins],
        )
        if not networks:
            return
        told = self.twins[networks[0]]
        self.machine["torch"] = told["version"]
        if platform != "cpu" and not (platform == "gpu" and told["has_cuda"]):
            self.results.note(
                f"PyTorch {told['version']} can't use this device, so it is not timed."
            )
            return
        self.results.note(f"The peer is PyTorch {told['version']}.")
        usual = TORCH_MODES if platform == "gpu" else TORCH_MODES[:1]
        for mode in self.flags.torch_modes or usual:
            side, precisions = f"PyTorch {mode}", self.flags.precision[::-1]
            self.race([Entry(x, side, each) for each in precisions for x in networks], self.end)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Of a few steps' figures, the worst. Of predictions, the typical error over their spread."""
    if expected.ndim == 1:
        return float(np.max(np.abs(found / expected - 1)))
    return float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std(0).mean())


def ratios(timings: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return how many times as fast jaxtrain is, with each side in its quicker precision."""
    rows = []
    for network in NETWORKS:
        rising = sorted((x["examples/s"], x["side"]) for x in timings if x["network"] == network)
        best = {side: rate for rate, side in rising}
        if (ours := best.pop(OURS, None)) is not None and best:
            fastest = max(best, key=best.__getitem__)
            ratio = ours / best[fastest]
            row = {"network": network} | {f"x {side}": ours / best[side] for side in sorted(best)}
            rows.append(row | {"x its fastest": ratio, f"reaches {GOAL}": ratio >= GOAL})
    return rows


def find_torch(flags: argparse.Namespace) -> str | None:
    """Return a Python that has PyTorch. Nothing is installed."""
    if flags.no_peer or flags.torch or flags.quick:
        return None if flags.no_peer else flags.torch
    if importlib.util.find_spec("torch"):
        return sys.executable
    folder = flags.peers.resolve() / "gluonts"
    return str(folder / "bin/python") if (folder / "installed").exists() else None


def _figure(x: float) -> str:
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.3g}"


def parse_flags() -> argparse.Namespace:
    parser = harness.parser(__doc__, NETWORKS, data=False)
    add = parser.add_argument
    add("--precision", nargs="+", choices=TOLERANCES, help="by default both")
    add("--budget", type=float, default=480, help="the most seconds for the whole command")
    add("--seconds", type=float, help="how long each timing lasts; by default 2")
    add("--lines", type=int, help=f"in a recogniser's batch; by default {SIZES['lines']}")
    add("--windows", type=int, help=f"in a forecaster's batch; by default {SIZES['windows']}")
    add("--jobs", type=int, help="how many compile at once; 1 if the device can't be shared")
    add("--torch", metavar="PYTHON", help="by default this one, or else the peers' if installed")
    add("--torch-modes", nargs="+", choices=TORCH_MODES, help="by default all on a GPU")
    add("--quick", action="store_true", help="tiny sizes and no peer, to check this script")
    parser.set_defaults(only=None)
    flags = parser.parse_args()
    for name in ("budget", "seconds", "lines", "windows", "jobs"):
        if (value := getattr(flags, name)) is not None and value <= 0:
            parser.error(f"--{name} must be positive")
    if flags.json is not None and not flags.json.parent.is_dir():
        parser.error(f"--json: there is no folder {flags.json.parent}")
    if flags.torch is not None:
        if (python := shutil.which(flags.torch)) is None:
            parser.error(f"--torch: there is no program {flags.torch}")
        flags.torch = str(Path(python).absolute())  # Not resolved, which would leave its venv.
    flags.only = flags.only or (["recognizer", "deepar"] if flags.quick else list(NETWORKS))
    flags.precision = flags.precision or (["float32"] if flags.quick else list(TOLERANCES))
    flags.seconds = flags.seconds or (0.05 if flags.quick else 2.0)
    return flags


def main() -> None:
    flags = parse_flags()
    end = time.monotonic() + flags.budget - min(_SECONDS_TO_CLEAN_UP, flags.budget / 10)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        benchmark = Benchmark(flags, Path(folder), end)
        try:
            benchmark.run()
        finally:
            benchmark.results.sum_up()
    sys.exit(not benchmark.results.all_passed)


if __name__ == "__main__":
    main()
