"""The command lines that the laws range over, and the files that they work on.

A new command, or a new way of writing files, joins the laws with an entry here.
"""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from lines import TINY, glyph_lines, write_lines
from pages import write_page
from series import split, weekly_sales
from toys import task

from jaxtrain._cli._main import run

QUICK = "--epochs 2 --devices 1 --no-progress"
FORECASTER = f"--horizon 7 --context 14 --model series:Linear --steps-per-epoch 3 {QUICK}"
PRETRAINED = "--horizon 7 --context 14 --model series:Linear --steps 3 --devices 1 --no-progress"
RECOGNIZER = f"--config ocr.yaml -B 4 --no-augment {QUICK}"


class Command(NamedTuple):
    line: str
    files: tuple[str, ...] = ()  # Named as outputs, so it may replace them.
    folder: str | None = None  # It may add files here, and replace only those that it wrote.


COMMANDS = [
    Command(f"forecast train sales.csv --out new --overwrite {FORECASTER}", folder="new"),
    Command(f"forecast pretrain sales.csv --out new --overwrite {PRETRAINED}", folder="new"),
    Command("forecast predict forecaster sales.csv --out f.csv --plot f.png", ("f.csv", "f.png")),
    Command("forecast explain forecaster sales.csv --out f.csv --plot f.png", ("f.csv", "f.png")),
    Command("forecast test forecaster sales.csv next.csv --per-series s.csv", ("s.csv",)),
    Command(
        f"forecast backtest sales.csv --windows 1 --out new --overwrite {FORECASTER}", folder="new"
    ),
    Command("forecast make-task sales.csv --horizon 7 --out new", folder="new"),
    Command(f"ocr train lines --out new --overwrite {RECOGNIZER}", folder="new"),
    Command("ocr predict recognizer page/p.xml --write new", folder="new"),
    Command("ocr predict recognizer page/p.xml --write new --plain-text", folder="new"),
    Command("ocr align recognizer page/p.xml --write new", folder="new"),
    Command("ocr test recognizer page/p.xml --html r.html --per-line r.csv", ("r.html", "r.csv")),
    Command("ocr export recognizer m.safetensors", ("m.safetensors",)),
    Command("ocr synth ocr.yaml --out new --count 1", folder="new"),
    Command("benchmark task --model seasonal-naive --out new", folder="new"),
    Command("tasks run tasks.json --root new", folder="new"),
    Command("tasks add tasks.json --root new", folder="new"),
    Command("tasks worker --root pool", folder="pool"),
    Command("tasks retry --root pool", folder="pool"),
    Command("tasks status --root pool", folder="pool"),
    Command("tasks table --root pool"),
    Command("info forecaster --plot curves.png", ("curves.png",)),
]


class Training(NamedTuple):
    line: str  # It trains in `folder`, and is given --overwrite or --resume.
    folder: str
    serve: str  # Prints what the run in `folder` predicts.


FORECAST, READ = "forecast predict {} later.csv", "ocr predict {} page/p.xml --json"
TRAININGS = {
    "forecaster": Training(f"forecast train sales.csv {FORECASTER}", "new", FORECAST),
    "update in place": Training(
        f"forecast train later.csv --load forecaster {QUICK}", "forecaster", FORECAST
    ),
    "combination": Training(
        f"forecast train later.csv {FORECASTER} --model series:Linear+seasonal-naive --no-refit",
        "forecaster",
        FORECAST,
    ),
    "recogniser": Training(f"ocr train lines {RECOGNIZER} --keep-every 1", "new", READ),
    "ensemble of recognisers": Training(
        f"ocr train lines {RECOGNIZER} --ensemble 2", "recognizer", READ
    ),
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def jaxtrain(line, folder):
    """Run a command line in this process, in `folder`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run(line.split())
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(line, folder):
    outcome = jaxtrain(line, folder)
    assert outcome.status == 0, f"{line}\n{outcome.err}"
    return outcome.out


def make_workspace(folder: Path):
    later = weekly_sales(days=70)
    for name, frame in zip(["later", "sales", "next"], [later, *split(later, 7)], strict=True):
        frame.to_csv(folder / f"{name}.csv", index=False)
    distinct = {text: image for image, text in glyph_lines(12)}
    write_lines(folder / "lines", [(image, text) for text, image in distinct.items()])
    write_page("page", ["abcab", "cbaca"], folder=folder / "page")
    (folder / "ocr.yaml").write_text(f"spec: '{TINY}'\n")
    (folder / "tasks.json").write_text(json.dumps([task(shift=1)]))
    succeed(f"forecast train sales.csv --out forecaster {FORECASTER}", folder)
    succeed(f"ocr train lines --out recognizer {RECOGNIZER}", folder)
    succeed("forecast make-task sales.csv --horizon 7 --out task", folder)
    succeed("tasks add tasks.json --root pool", folder)
    return folder
