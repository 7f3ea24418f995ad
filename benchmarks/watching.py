"""How much of a step's time does `watch=True` take?

Each run is timed from its step 256, when both programs are compiled and the gaps have settled.
`seconds_to_start` is the time until then. Runs with and without watching take turns.
"""

import itertools
import sys
import tempfile
import time

import harness
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

# The width, the layers and the batch size. In "wide" the histograms cost the most beside the step.
NETWORKS = {"tiny": (32, 2, 32), "medium": (256, 4, 256), "wide": (1024, 4, 32)}
WARM_UP, EPOCH = 256, 256


def timed(width: int, layers: int, batch_size: int, seconds: float, watch: bool) -> dict:
    rngs = nnx.Rngs(0)
    pairs = ((nnx.Linear(width, width, rngs=rngs), nnx.gelu) for _ in range(layers))
    model = jt.Model("mlp", nnx.Sequential(*itertools.chain(*pairs)))
    rows = np.random.default_rng(0).normal(size=(EPOCH * batch_size, width)).astype(np.float32)
    marks = [(0, time.perf_counter())]

    def mark(record: dict) -> None:
        marks.append((record["step"], time.perf_counter()))
        if marks[-1][1] - marks[1][1] > seconds:
            raise jt.Stop

    with tempfile.TemporaryDirectory() as folder:
        jt.fit(
            model,
            lambda net, x: jt.Loss((net(x) - x) ** 2),
            jt.data.arrays(rows, batch_size),
            optimizer=optax.adamw(1e-4),
            epochs=10**6,
            eval_every=10**9,
            on_step=mark,
            on_step_every=WARM_UP,
            workdir=folder,
            watch=watch,
            devices=1,
            progress=False,
        )
    (_, started), (first, settled), *_, (last, ended) = marks
    return {
        "ms_a_step": 1000 * (ended - settled) / (last - first),
        "seconds_to_start": settled - started,
    }


def main() -> None:
    parser = harness.parser(__doc__, list(NETWORKS), data=False, peer=False)
    parser.add_argument("--seconds", type=float, default=5, help="the least length of a run")
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    rows = []
    for name, _ in itertools.product(flags.only, range(flags.runs)):
        plain, watched = (timed(*NETWORKS[name], flags.seconds, watch) for watch in (False, True))
        overhead = 100 * (watched["ms_a_step"] / plain["ms_a_step"] - 1)
        rows.append({"network": name, "watch": False, **plain})
        rows.append({"network": name, "watch": True, **watched, "overhead_%": overhead})
        print(*rows[-2:], sep="\n", file=sys.stderr, flush=True)
    harness.report(rows, ["network", "watch"], flags.json)


if __name__ == "__main__":
    main()
