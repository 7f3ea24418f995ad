"""Models, datasets and records for the experiments' tests. They don't import JAX."""

import os
import signal
import time
from pathlib import Path


class Numbers:
    def __init__(self, values=(1, 2, 3), segments=None):
        self.values, self.segments = list(values), segments


class Mean:
    """Logs each fit in the file `log`, and can misbehave in its first `times` fits."""

    def __init__(self, shift=0, log=None, fault=None, times=10**6, seconds=0, seed=None):
        self.shift, self.log, self.seconds = shift, log, seconds
        self.fault, self.times = fault, times

    def fit(self, dataset, *, workdir, reweighter=None, scale=1):
        checkpoint = workdir / "fits"
        fits = int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1
        checkpoint.write_text(str(fits))
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{self.shift}\n")
        fault = self.fault if fits <= self.times else None
        if fault == "raise":
            raise RuntimeError(f"No luck. {os.environ.get('TOY_SECRET', '')}".strip())
        if fault in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        if fault == "interrupt":
            raise KeyboardInterrupt
        if fault == "exit":
            raise SystemExit(0)
        for _ in range(3000 if fault in ("hang", "freeze") else 0):
            time.sleep(0.02)
        time.sleep(self.seconds)
        weights = reweighter.reweight(dataset.values) if reweighter else [1] * len(dataset.values)
        total = sum(w * x for w, x in zip(weights, dataset.values, strict=True))
        self.mean = scale * total / sum(weights) + self.shift
        card = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.fit_metrics = {"fits": fits, "pid": os.getpid(), "card": card}

    def predict(self, dataset):
        return [self.mean] * len(dataset.values)

    def save(self, folder):
        (folder / "mean").write_text(str(self.mean))

    def load(self, folder):
        self.mean = float((folder / "mean").read_text())


class Unsaved:
    def fit(self, dataset, *, workdir, reweighter=None):
        pass

    def predict(self, dataset):
        return dataset.values


class Momentum(Unsaved):
    def predict(self, dataset):
        return dataset.segment("test").set_index(["date", "instrument"])["return_1"]


class LastOnly:
    def reweight(self, values):
        return [0] * (len(values) - 1) + [1]


class Inspect:
    """Logs what it was given."""

    def __init__(self, given, model):
        self.given, self.model = given, model

    def generate(self, recorder, dataset):
        assert self.given["model"] is self.model and self.given["data"] == [dataset]
        return {"first": self.given["pred"][0], "before": recorder.artifacts}


def mark(task, recorder, word="none"):
    recorder.set_tags(marked=word)


def task(**kwargs):
    return {"model": {"class": "toys:Mean", "kwargs": kwargs}, "dataset": {"class": "toys:Numbers"}}


def means(recorders):
    return [recorder.load_model().mean for recorder in recorders]


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")
