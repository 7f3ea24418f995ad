"""Pretrain on synthetic series alone, and score GIFT-Eval's tasks with no further training.

Run it again to go on from where it stopped.
"""

import json
import time
from pathlib import Path

import harness
import numpy as np
import pandas as pd

import jaxtrain as jt

RECIPE = {
    "model": "cycles",
    "context": 1024,
    "horizon": 64,
    "optimizer": "muon",
    "lr": 2e-3,
    "weight_decay": 0.05,
    "batch_size": 512,
    "accumulate": 16,  # Small parts stay in a CPU's cache.
}


def gift_eval_tasks(suite: Path) -> list[Path]:
    boards = {
        file.parent: json.loads(file.read_text()).get("board") for file in suite.glob("*/task.json")
    }
    return sorted(folder for folder, board in boards.items() if board == "gift-eval")


def draws_a_second(batches: int = 20, rows: int = 512, length: int = 1024 + 64) -> float:
    source, rng = jt.forecast.synthetic(), np.random.default_rng(0)
    start = time.process_time()
    for _ in range(batches):
        source.draw(rng, rows, length)
    return batches * rows / (time.process_time() - start)


def relative_scores(results: pd.DataFrame) -> pd.DataFrame:
    """Return each task's scores over seasonal naive's, and their geometric mean."""
    scores = results.set_index("task")[["coverage"]]
    for name in ("wql", "mase"):
        scores.insert(0, name, (results[name] / results[f"naive_{name}"]).to_numpy())
    means = np.exp(np.log(scores).mean(skipna=False))
    means["coverage"] = scores["coverage"].mean()
    scores.loc["all"] = means
    return scores


def main() -> None:
    parser = harness.parser(__doc__, ["draw", "train", "score"], peer=False)
    parser.add_argument("--steps", type=int, default=8000, help="batches to train on")
    parser.add_argument("--out", type=Path, default="runs/pretraining", help="the folder to fill")
    parser.add_argument(
        "--validation", action="store_true", help="score the windows before the test"
    )
    flags = parser.parse_args()
    tasks = gift_eval_tasks(harness.data(flags, "series/suite"))
    model = flags.out.resolve() / "model"

    if "draw" in flags.only:
        print(f"A CPU-second draws {draws_a_second():,.0f} synthetic windows.")
    if "train" in flags.only:
        start = time.process_time()
        source = jt.forecast.synthetic()
        jt.forecast.pretrain(source, steps=flags.steps, workdir=model, resume=True, **RECIPE)
        print(f"Pretraining took {(time.process_time() - start) / 60:.1f} CPU-minutes this time.")
    if "score" in flags.only:
        entrant = {"model": str(model), "name": "pretrained"}
        results = jt.experiments.benchmark(
            tasks, entrant, workdir=flags.out / "scores", validation=flags.validation
        )
        if len(errors := results["error"].dropna()):
            raise SystemExit(f"{len(errors)} tasks failed: {errors.iloc[0]}")
        print(f"The network has {results['parameters'].max():,.0f} parameters.")
        rows = relative_scores(results).reset_index().to_dict("records")
        harness.report(rows, ["task"], flags.json)


if __name__ == "__main__":
    main()
