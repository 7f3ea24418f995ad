"""Does this machine's device train like a CPU, and how fast? It needs no data.

Each job runs in a process of its own: once on whatever JAX finds, and briefly on one CPU device.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from typing import Any

import harness
import numpy as np

JOBS = ("feedforward", "deepar", "blend", "recognizer")
TOLERANCE = {"float32": 0.02, "bfloat16": 0.1}  # Accelerators multiply float32 in fewer bits.


def train(job: str, precision: str, epochs: int) -> dict[str, Any]:
    import jax
    from probe import Probe

    import jaxtrain as jt

    probe = Probe()
    options = {"epochs": epochs, "quit": "fixed", "schedule": "constant", "precision": precision}
    if job == "recognizer":
        rng = random.Random(0)
        text = ["e".join(rng.choices("etaoinshr ", k=15)) for _ in range(72)]
        # Without dropout, whose masks depend on the number of devices.
        spec = "[1,48,0,1 Cr3,3,16 Mp2,2 Cr3,3,32 Mp2,2 S1(1x0)1,3 Lbx100]"
        with tempfile.TemporaryDirectory() as folder:
            jt.ocr.synth(text, folder)
            run = jt.ocr.train(folder, spec=spec, batch_size=8, progress=False, **options).run
    else:
        rng, steps = np.random.default_rng(0), np.arange(2000)[:, None]
        waves = 10 + np.sin(steps * np.pi / 12 + rng.random(32)) + rng.normal(0, 0.2, (2000, 32))
        options |= {"horizon": 24, "season": 24, "batch_size": 128, "steps_per_epoch": 20}
        run = jt.forecast.train(waves, model=job, progress=False, **options).run
    first, last, device = run.history[0], run.history[-1], jax.local_devices()[0]
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 ** (
        sys.platform != "darwin"
    )
    examples = last["gradient_evaluations"] - first["gradient_evaluations"]
    return {
        "device": f"{jax.device_count()} x {device.device_kind}",
        "loss": first["loss"],
        "examples/s": examples / max(probe.epoch_ends[-1] - probe.epoch_ends[0], 1e-9),
        "compile s": probe.compile_seconds(),
        "peak GB": (device.memory_stats() or {}).get("peak_bytes_in_use", process) / 1e9,
    }


def in_new_process(job: str, precision: str, epochs: int, **environment: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--train", job, precision, str(epochs)]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = harness.parser(__doc__, JOBS, data=False, peer=False)
    parser.add_argument("--precision", nargs="+", choices=TOLERANCE, default=list(TOLERANCE))
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train:
        return print(json.dumps(train(*flags.train[:2], int(flags.train[2]))))
    rows = []
    for job in flags.only:
        cpu = in_new_process(job, "float32", 1, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1")
        for precision in flags.precision:
            found = in_new_process(job, precision, 4)
            error = abs(found.pop("loss") / cpu["loss"] - 1)
            checked = {"loss differs by": error, "agrees": error <= TOLERANCE[precision]}
            rows.append({"job": job, "precision": precision} | found | checked)
    harness.report(rows, ["job", "precision", "device"], flags.json)
    return sys.exit(not all(row["agrees"] for row in rows))


if __name__ == "__main__":
    main()
