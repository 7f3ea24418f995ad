"""How much sooner does one command train an ensemble than one command for each member?"""

import subprocess
import sys
import tempfile
import time

import harness

import jaxtrain as jt


def timed(line: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "jaxtrain", *line], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = harness.parser(__doc__, ["m4"], peer=False)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    train, test = (
        harness.data(flags, f"series/m4_hourly/Hourly-{x}.csv") for x in ("train", "test")
    )
    line = ["forecast", "train", str(train), "--horizon=48", "--season=24", "--model=feedforward"]
    rows = []
    for _ in range(flags.runs):
        with tempfile.TemporaryDirectory() as folder:
            ways = {
                "separate": [[f"--seed={i}", f"--out={folder}/{i}"] for i in range(flags.members)],
                "ensemble": [[f"--ensemble={flags.members}", f"--out={folder}/all"]],
            }
            for way, commands in ways.items():
                seconds = sum(timed(line + command) for command in commands)
                runs = [jt.forecast.load(command[-1].partition("=")[2]) for command in commands]
                scores = [run.test(train, test) for run in runs]
                means = {x: sum(each[x] for each in scores) / len(scores) for x in ("mase", "wql")}
                rows.append({"way": way, "seconds": seconds, **means})
                print(rows[-1], file=sys.stderr, flush=True)
    harness.report(rows, ["way"], flags.json)


if __name__ == "__main__":
    main()
