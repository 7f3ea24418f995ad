"""No command destroys an input or a sound run, prints nonsense, or starts the impossible."""

import gzip
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lines import TINY, glyph_lines, write_lines
from series import LINEAR, weekly_sales

import jaxtrain as jt
from jaxtrain._base import _limits
from jaxtrain._text import _unpacking
from jaxtrain.forecast._train import _from_scratch

SETTINGS = "--horizon 7 --model series:Linear --context 14 --epochs 2 --devices 1 --no-progress"
TRAIN = f"forecast train sales.csv --out run --overwrite {SETTINGS}"
PREDICT = "forecast predict run sales.csv"
OCR = "ocr train lines --valid lines --config c.yaml --devices 2 -N 2 -B 4 --no-progress"


@pytest.fixture
def sales(jaxtrain):
    weekly_sales().to_csv("sales.csv", index=False)


@pytest.fixture
def forecast(jaxtrain, sales):
    assert jaxtrain(TRAIN).status == 0
    return jaxtrain(PREDICT).out


@pytest.fixture
def recognizer(jaxtrain):
    write_lines(Path("lines"), glyph_lines(8))
    Path("c.yaml").write_text(f"spec: '{TINY}'\naugment: no\nwarmup: 0\n")
    assert jaxtrain(f"{OCR} --out run").status == 0


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(jaxtrain, lines):
    before = contents()
    for line in lines:
        outcome = jaxtrain(line)
        assert (outcome.status, outcome.out) == (2, ""), line
        assert "would replace the input" in outcome.err, line
    assert contents() == before


def test_no_forecasting_output_replaces_an_input(jaxtrain, forecast):
    Path("shops").mkdir()
    for name in ("sales.svg", "next.csv", "shops/a.csv"):
        shutil.copy("sales.csv", name)
    Path("c.txt").write_text("seed: 1")
    Path("link.csv").symlink_to("sales.csv")
    Path("history.png").symlink_to("run/history.jsonl")
    os.link("sales.csv", "twin.csv")
    spellings = [
        "sales.csv",
        "./run/../sales.csv",
        Path("sales.csv").absolute(),
        "link.csv",
        "twin.csv",
    ]
    backtest = f"forecast backtest sales.csv --windows 1 {SETTINGS}"
    lines = [f"{PREDICT} --out {name}" for name in (*spellings, "missing/../sales.csv")]
    lines += [
        "forecast predict run link.csv --out sales.csv",
        "forecast predict run sales.svg --plot sales.svg",
        "forecast predict run shops --out shops/a.csv",
        f"{PREDICT} --future next.csv --out next.csv",
        f"{PREDICT} --plot history.png",
        "forecast test run sales.csv next.csv --per-series next.csv",
        "forecast test run sales.csv sales.svg --plot sales.svg",
        f"{backtest} --per-series sales.csv",
        f"{backtest} --config c.txt --per-series c.txt",
        "info run --plot history.png",
    ]
    assert_refused(jaxtrain, lines)
    with pytest.raises(ValueError, match="would replace the input"):
        jt.forecast.load("run").plot("sales.svg", file="sales.svg")
    for _ in range(2):
        assert jaxtrain(f"{PREDICT} --out run/forecast.csv").status == 0


def test_no_recognition_output_replaces_an_input(jaxtrain, recognizer):
    Path("inner.lst").write_text("lines/000.png\n")
    Path("outer.lst").write_text("inner.lst\n")
    jaxtrain("ocr export run m.safetensors")
    jaxtrain("ocr synth inner.lst --out made")
    assert_refused(
        jaxtrain,
        [
            "ocr test run outer.lst --html outer.lst",
            "ocr test run lines --html run/run.json",
            "ocr test m.safetensors lines --html m.safetensors",
            "ocr export m.safetensors ./m.safetensors --overwrite",
            "ocr synth made/line-000001.gt.txt --out made --overwrite",
            "ocr train lines --load run --out ./run --overwrite",
        ],
    )
    before, report = contents(), jt.ocr.load("run").test("outer.lst", allow_learnt=True)
    for file in ("inner.lst", "lines/000.png", "lines/000.gt.txt"):
        with pytest.raises(ValueError, match="would replace the input"):
            report.write_html(file)
    assert contents() == before


def test_a_users_file_under_one_of_our_names_is_not_replaced(jaxtrain, sales):
    Path("run").mkdir()
    Path("run/calibration.json").write_text('{"gain": 2}')
    assert "would replace" in jaxtrain(TRAIN).err
    assert Path("run/calibration.json").read_text() == '{"gain": 2}'


@pytest.mark.parametrize("rate", ["1e4", "1e12", "1e30"])
def test_a_forecaster_that_diverges_says_so_and_leaves_the_old_run(jaxtrain, forecast, rate):
    outcome = jaxtrain(f"{TRAIN} --lr {rate}")
    assert (outcome.status, outcome.out) == (1, "") and "diverged" in outcome.err
    assert jaxtrain(PREDICT).out == forecast


def test_a_recogniser_that_diverges_says_so_and_leaves_the_old_run(jaxtrain, recognizer):
    before = jaxtrain("ocr predict run lines --json").json
    outcome = jaxtrain(f"{OCR} --out run --overwrite --lr 1e6")
    assert outcome.status == 1 and "diverged" in outcome.err
    assert jaxtrain("ocr predict run lines --ngram 2").status == 0
    assert jaxtrain("ocr predict run lines --json").json == before


def test_an_absurd_forecast_is_not_printed(jaxtrain, sales):
    assert jaxtrain(f"{TRAIN} --lr 1e9").status == 1
    assert jaxtrain("info run --json").json["status"] == "failed"
    outcome = jaxtrain(PREDICT)
    assert (outcome.status, outcome.out) == (1, "") and "diverged" in outcome.err


def test_an_outlier_in_the_data_is_no_divergence():
    frame = weekly_sales()
    frame.loc[frame.index[-3], "y"] = 1e9
    assert jt.forecast.train(frame, **LINEAR | {"refit": True}).refit_run.status == "finished"


def test_a_member_that_diverges_is_left_out_of_its_ensemble():
    frame = weekly_sales()
    both = jt.forecast.train(frame, **LINEAR, ensemble=2, member_lr=[0.01, 1e5])
    alone = jt.forecast.train(frame, **LINEAR, lr=0.01)
    np.testing.assert_allclose(
        both.predict(frame)["forecast"], alone.predict(frame)["forecast"], 1e-3
    )


@pytest.mark.parametrize("lost", ["checkpoints/state/*/arrays/*/d/*", "run.json", "checkpoints"])
def test_a_damaged_refit_gives_way_to_the_validated_model(jaxtrain, forecast, lost):
    jaxtrain(f"forecast train sales.csv --out plain {SETTINGS} --no-refit")
    validated = jaxtrain("forecast predict plain sales.csv").out
    for path in Path("run/refit").glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.write_text("{")
    outcome = jaxtrain(PREDICT)
    assert outcome.out == validated != forecast
    assert "The refit can't be used, so the validated model is" in outcome.err
    assert jaxtrain(TRAIN.replace("--overwrite", "--resume")).status == 0
    assert jaxtrain(PREDICT).out == forecast


def test_a_refit_that_diverges_gives_way_too(jaxtrain, sales, monkeypatch):
    jaxtrain(f"{TRAIN} --no-refit")
    validated = jaxtrain(PREDICT).out
    monkeypatch.setattr(_from_scratch, "_REFIT_RATE", 1e9)
    outcome = jaxtrain(TRAIN)
    assert outcome.status == 0 and "The refit diverged" in outcome.err
    assert jaxtrain(PREDICT).out == validated


def test_our_own_csv_is_safe_in_a_spreadsheet_and_is_read_back(jaxtrain):
    weekly_sales(["=1+1", "-5"]).to_csv("sales.csv", index=False)
    jaxtrain(TRAIN)
    jaxtrain(f"{PREDICT} --out next.csv")
    assert list(pd.read_csv("next.csv")["unique_id"].unique()) == ["'=1+1", "-5"]
    assert jaxtrain("forecast test run sales.csv next.csv --target forecast").status == 2
    pd.read_csv("next.csv").rename(columns={"forecast": "y"}).to_csv("next.csv", index=False)
    scores = jaxtrain("forecast test run sales.csv next.csv --json").json
    assert scores["series"] == 2 and scores["mae"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{PREDICT} --samples {10**18}", "--samples"),
        (f"{TRAIN} --context {10**9}", "--context"),
        (f"{TRAIN} --context 100000 --horizon 50 --batch-size 16", "--context"),
        (f"{TRAIN} --batch-size {2 * 10**9}", "--batch-size"),
        (f"{TRAIN} --batch-size {5 * 10**6}", "--batch-size"),
        (f"{TRAIN} --steps-per-epoch {10**9}", "--steps-per-epoch"),
        (f"{TRAIN} --ensemble {10**6}", "--ensemble"),
        (f"{TRAIN} --model deepar --season {10**9}", "--season"),
        (f"{TRAIN} --model feedforward --model-option hidden=99999,99999", "--model-option"),
        (f"{TRAIN} --devices {10**6}", "--devices"),
        (f"ocr train lines --out run --batch-size {10**9}", "--batch-size"),
        (f"ocr synth sales.csv --out lines --count {10**12}", "--count"),
    ],
)
def test_what_cannot_be_done_is_refused_in_one_line(jaxtrain, sales, monkeypatch, line, named):
    monkeypatch.setattr(_limits, "memory_at_hand", lambda: 10**9)
    outcome = jaxtrain(line)
    assert outcome.status == 2 and named in outcome.err and outcome.err.count("\n") == 1
    assert not Path("run").exists()


def test_too_many_paths_or_prefixes_are_refused(jaxtrain, sales, monkeypatch):
    monkeypatch.setattr(_limits, "memory_at_hand", lambda: 10**9)
    forecaster = jt.forecast.train("sales.csv", **LINEAR, head="normal")
    with pytest.raises(ValueError, match=r"900,000 sample paths would take over 2.3 GB"):
        forecaster.sample("sales.csv", 900_000)
    with pytest.raises(ValueError, match="beam can be at most 10,000"):
        jt.ocr.ReadOptions(beam=10**9)


@pytest.mark.parametrize(
    "make",
    [
        lambda task: jt.experiments.seeds(task, 10**18),
        lambda task: jt.experiments.grid(task, {f"model.kwargs.{x}": range(99) for x in "abcde"}),
    ],
)
def test_an_endless_grid_is_refused(make):
    with pytest.raises(ValueError, match="the limit is 100,000"):
        make({"model": "forecaster", "dataset": "series"})


@pytest.mark.parametrize("name", ["big.csv.gz", "big.zip", "big.xlsx", "big.tar.gz"])
def test_a_file_that_unpacks_without_end_is_refused(jaxtrain, monkeypatch, name):
    monkeypatch.setattr(_unpacking, "_FREELY_UNPACKED", 1000)
    Path("big.csv").write_bytes(content := b"ds,y\n" + b"0" * 10**7)
    Path("big.csv.gz").write_bytes(gzip.compress(content))
    shutil.make_archive("big", "gztar", ".", "big.csv")
    for archive in ("big.zip", "big.xlsx"):
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
            file.write("big.csv")
    outcome = jaxtrain(f"forecast train {name} --out run {SETTINGS}")
    assert outcome.status == 2 and f"{name} unpacks to over" in outcome.err


def test_a_limit_on_the_address_space_bounds_the_memory_at_hand(monkeypatch):
    resource, psutil = pytest.importorskip("resource"), pytest.importorskip("psutil")
    most = psutil.Process().memory_info().vms + 200_000_000
    monkeypatch.setattr(resource, "getrlimit", lambda _: (most, most))
    assert 0 < _limits.memory_at_hand() < 300_000_000
