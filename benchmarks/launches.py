"""How many kernels does a network launch on an H100, and how much memory does it take?

It needs neither a card nor data: the programs that training and prediction would run are compiled
for that card. A launch costs 2 to 4 microseconds whatever it computes, and that bounds a small
network's speed. The exit status is 1 if a count is over its budget.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import h100
import harness
import jax
import numpy as np
import pandas as pd
from stand_ins import stand_in

import jaxtrain as jt
from jaxtrain._parallel import AXIS, Devices
from jaxtrain.zoo import find_network

BUDGETS = {"ctc_loss": 250, "default": 2200, "conformer": 900, "deepar": 1000, "blend": 348}
SHALLOW = "shallow-"  # Before a pretrained network's name, for its stand-in.
BUDGETS |= {"shallow-chronos-2": 400, "shallow-timesfm-2.5": 260, "ppocrv6": 2400}
SPECS = ("default", "kraken")
# As in a batch of the French lines.
LINES, COLUMNS, FRAMES, LABELS, CLASSES = 16, 832, 208, 50, 100
HORIZON, SEASON = 48, 24

Costs = Iterator[tuple[str, h100.Cost]]


class Caught(BaseException):
    """Carries a pmapped function and its arguments out of the code that was about to run them."""


def first_program(work: Callable[[], object]) -> h100.Cost:
    """Start `work`, and compile for the card the first program that it gives to the devices."""

    def pmap(_: Devices, function: Callable, *, in_axes: Any, out_axes: Any, **__: Any) -> Callable:
        def catch(*arguments: Any) -> None:
            raise Caught(jax.pmap(function, AXIS, in_axes=in_axes, out_axes=out_axes), *arguments)

        return catch

    try:
        with mock.patch.object(Devices, "pmap", pmap):
            work()
    except Caught as caught:
        return h100.cost(*caught.args)
    raise RuntimeError("Nothing was run on the devices.")


def train_and_predict(kind: type, train: Callable[[], object], inputs: Any) -> Costs:
    """`kind` is the class of what `train` would return. Its untrained instance predicts."""
    with mock.patch.object(kind, "__init__", autospec=True, side_effect=kind.__init__) as made:
        yield "train", first_program(train)
    yield "predict", first_program(lambda: made.call_args.args[0].predict(inputs))


def forecaster(options: dict[str, Any]) -> Costs:
    hours, rng = np.arange(800), np.random.default_rng(0)
    values = 100 + 9 * np.sin(2 * np.pi * hours / SEASON) + rng.normal(size=(32, len(hours)))
    times = pd.date_range("2024-01-01", periods=len(hours), freq="h")
    series = pd.DataFrame(values.T, times).add_prefix("series ")
    options |= {"horizon": HORIZON, "season": SEASON}
    if not issubclass(find_network(options["model"]), jt.zoo.PretrainedNet):
        train = functools.partial(jt.forecast.train, series, **options)
        yield from train_and_predict(jt.forecast.Forecaster, train, series)
        return
    # Fine-tuning would begin with a forecast, of the validation windows.
    with (
        mock.patch("jaxtrain._train._loop.Loop._evaluate"),
        mock.patch("jaxtrain._train._loop.Loop._report"),
    ):
        yield "train", first_program(lambda: jt.forecast.train(series, epochs=1, **options))
    yield "predict", first_program(lambda: jt.forecast.train(series, **options).predict(series))


def shallow(model: str, options: dict[str, Any]) -> Costs:
    with stand_in(model) as own:
        yield from forecaster(options | own)


def recognizer(options: dict[str, Any]) -> Costs:
    """Lines are as wide as `COLUMNS` with their margins, for a network that is 48 pixels high."""
    rng, letters = np.random.default_rng(0), [chr(0x100 + x) for x in range(CLASSES - 1)]
    images = rng.integers(256, size=(LINES, 48, COLUMNS - 32), dtype=np.uint8)
    lines = [(image, "".join(rng.choice(letters, LABELS))) for image in images]
    return train_and_predict(
        jt.ocr.Recognizer,
        lambda: jt.ocr.train(lines, valid=lines, allow_learnt=True, batch_size=LINES, **options),
        list(images),
    )


def ctc() -> Costs:
    def loss(*arguments: Any) -> jax.Array:
        return jt.layers.ctc_loss(*arguments).values.sum()

    logits, labels = np.zeros((LINES, FRAMES, CLASSES), "f"), np.ones((LINES, LABELS), "i")
    counts = np.ones(LINES, "i")
    yield "train", h100.cost(jax.value_and_grad(loss), logits, counts, labels, counts)


def costs(name: str, precision: str) -> Costs:
    options = {"precision": precision, "devices": 1, "progress": False}
    if name == "ctc_loss":
        return ctc()
    if name.startswith(SHALLOW):
        return shallow(name.removeprefix(SHALLOW), options)
    if name in SPECS or name.startswith("["):
        return recognizer(options if name == "default" else options | {"spec": name})
    if name == "ppocrv6":
        return recognizer(options | {"model": name, "model_options": {"variant": "tiny"}})
    is_recognizer = issubclass(find_network(name), jt.zoo.RecognizerNet)
    return (recognizer if is_recognizer else forecaster)(options | {"model": name})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks",
        nargs="*",
        default=["ctc_loss", *SPECS, *jt.zoo.network_names()],
        help="names in the zoo, VGSL specs or your own package.module:Class; by default all",
    )
    parser.add_argument("--budgeted", action="store_true", help="only what has a budget")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument(
        "--peers", type=Path, default=harness.PEERS_FOLDER, help="the folder for the compiler"
    )
    flags = parser.parse_args()
    h100.use_compiler(flags.peers)
    sys.path.append(str(Path.cwd()))  # For a user's module.

    rows = []
    print(f"{'network':22} {'call':8} {'launches':>8} {'budget':>8} {'MB':>8}")
    for name in BUDGETS if flags.budgeted else flags.networks:
        for call, cost in costs(name, flags.precision):
            budget = BUDGETS.get(name) if call == "train" else None
            rows.append({"network": name, "call": call, "budget": budget, **vars(cost)})
            print(f"{name:22} {call:8} {cost.launches:8} {budget or '':>8} {cost.megabytes:8.1f}")
            if flags.budgeted:  # Training comes first.
                break
    if flags.json is not None:
        flags.json.write_text(json.dumps({"jax": jax.__version__, "programs": rows}, indent=1))
    if over := [row["network"] for row in rows if row["launches"] > (row["budget"] or np.inf)]:
        sys.exit(f"Over budget: {', '.join(over)}.")


if __name__ == "__main__":
    main()
