"""How well does the default recogniser read, fine-tune and travel to and from kraken?"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness

Rows = Iterator[dict[str, Any]]


def jaxtrain(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "jaxtrain", "ocr", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def train(data: Path, out: Path, epochs: int, seed: int, *more: object) -> float:
    """Return the seconds that the whole command took."""
    start, lists = time.perf_counter(), (data / "train.txt", "--valid", data / "val.txt")
    jaxtrain("train", *lists, "--out", out, "--epochs", epochs, "--seed", seed, "--resume", *more)
    return time.perf_counter() - start


def score(name: str, model: Path, lines: Path, *more: object) -> dict[str, Any]:
    report = jaxtrain("test", model, lines, *more)
    return {"model": name} | {
        key: report[key] for key in ("cer", "wer", "errors", "chars", "lines")
    }


def ketos_score(name: str, model: Path, lines: Path, flags: argparse.Namespace) -> dict[str, Any]:
    ketos = harness.peer_environment(flags, "kraken") / "ketos"
    command = [ketos, "--workers", "0", "test", "-m", model, "-f", "path", "-u", "NFD", "-e", lines]
    done = subprocess.run(command, cwd=lines.parent, capture_output=True, text=True)
    found = re.search(r"(\d+)\s+Characters\s+(\d+)\s+Errors", done.stdout)
    if not found:
        sys.exit(f"ketos failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    chars, errors = map(int, found.groups())
    return {"model": f"{name}, in ketos", "cer": errors / chars, "errors": errors, "chars": chars}


def french(flags: argparse.Namespace, work: Path, seed: int) -> Rows:
    data, run = harness.data(flags, "ocr/french"), work / "french"
    seconds = train(data, run, 6, seed)
    yield score("default", run, data / "test.txt") | {"seconds": seconds}
    yield score("default, --ngram 6", run, data / "test.txt", "--ngram", 6)


def conformer(flags: argparse.Namespace, work: Path, seed: int) -> Rows:
    data, run = harness.data(flags, "ocr/french"), work / "conformer"
    seconds = train(data, run, 14, seed, "--model", "conformer")  # Its default for these lines.
    yield score("conformer", run, data / "test.txt") | {"seconds": seconds}


def greek(flags: argparse.Namespace, work: Path, seed: int) -> Rows:
    """Both models learn NFD, as the French one has, so that their rates count the same things."""
    data = harness.data(flags, "ocr/greek")
    train(harness.data(flags, "ocr/french"), work / "french", 6, seed)
    starts = {"from scratch": (), "fine-tuned": ("--load", work / "french", "--resize", "both")}
    for name, start in starts.items():
        seconds = train(data, work / name, 4, seed, "--normalization", "NFD", *start)
        yield score(name, work / name, data / "test.txt") | {"seconds": seconds}


def interchange(flags: argparse.Namespace, work: Path, seed: int) -> Rows:
    data, exported = harness.data(flags, "ocr/french"), work / "french.safetensors"
    train(data, work / "french", 6, seed)
    jaxtrain("export", work / "french", exported, "--overwrite")
    models = {
        "by ketos": harness.data(flags, "ocr/kraken_model/french.safetensors"),
        "exported": exported,
    }
    for name, model in models.items():
        yield score(name, model, data / "test.txt")
        if not flags.no_peer:
            yield ketos_score(name, model, data / "test.txt", flags)


def pages(flags: argparse.Namespace, work: Path, seed: int) -> Rows:
    """The French model has seen no typescript, so the count of lines matters more than the rate."""
    train(harness.data(flags, "ocr/french"), work / "french", 6, seed)
    for kind in ("alto", "page"):
        yield score(kind.upper(), work / "french", harness.data(flags, "ocr/pages") / kind)


PARTS = {part.__name__: part for part in (french, conformer, greek, interchange, pages)}


def main() -> None:
    parser = harness.parser(__doc__, list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--runs", type=Path, help="keep the runs in this folder, and reuse them")
    flags = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in flags.seeds:
            work = Path(flags.runs or scratch, f"seed-{seed}").resolve()
            for name in flags.only:
                for row in PARTS[name](flags, work, seed):
                    rows.append({"part": name, "seed": seed} | row)
                    print(rows[-1], file=sys.stderr, flush=True)
    harness.report(rows, ["part", "model"], flags.json)


if __name__ == "__main__":
    main()
