import dataclasses
import importlib
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from flax import nnx
from lines import TINY, glyph_lines, write_lines
from series import weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.experiments import run_benchmark
from jaxtrain.experiments._benchmark import _boards
from jaxtrain.experiments._benchmark._entrants import enter
from jaxtrain.experiments._benchmark._report import Report
from jaxtrain.experiments._benchmark._tasks import ForecastTask, find_tasks
from jaxtrain.experiments._benchmark._variates import count_variates, with_variates
from jaxtrain.experiments._builtin._benchmark import _earlier_seconds

BRIEFLY = "epochs=1 steps_per_epoch=3 batch_size=8 devices=1 refit=false"
NETWORK = """
import jaxtrain as jt
from flax import nnx

GAIN = 1.0

def scaled(x):
    return GAIN * x

class Net(jt.zoo.ForecastNet):
    train_defaults = {"lr": 0.01}

    def __init__(self, spec, *, rngs, fails_on=0):
        if spec.horizon == fails_on:
            raise RuntimeError("not this one")
        self.layer = nnx.LinearGeneral(spec.history, (spec.horizon, spec.outputs), rngs=rngs)

    def __call__(self, window):
        return self.layer(scaled(window.target))
"""


def benchmark(*arguments, **settings):
    return jt.experiments.benchmark(*arguments, progress=False, **settings)


@pytest.fixture
def suite(tmp_path):
    jt.experiments.make_task(weekly_sales(), tmp_path / "suite/week", horizon=7, windows=2)
    jt.experiments.make_task(weekly_sales(seed=1), tmp_path / "suite/short", horizon=3)
    return tmp_path / "suite"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the module `own_network`, imports it afresh, and gives its class."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source=NETWORK):
        (tmp_path / "own_network.py").write_text(source)
        sys.modules.pop("own_network", None)
        importlib.invalidate_caches()
        return importlib.import_module("own_network").Net

    yield write
    sys.modules.pop("own_network", None)


def test_seasonal_naive_has_the_published_scores_of_every_task(real_data):
    folder = real_data / "series/suite"
    found = benchmark(folder, "seasonal-naive").set_index("task")
    published = pd.read_csv(folder / "published.csv").query("model == 'Seasonal naive'")
    expected = published.set_index("task").loc[found.index, ["mase", "wql"]]
    assert len(found) == 19
    np.testing.assert_allclose(found[["mase", "wql"]], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("board", "mase", "wql"),
    [
        # Forecasts 2, 8 and 10, 30 for 8, 4 and 30, 20. Units 1, 3.5 and 5, 12.5.
        ("chronos-zeroshot", (6 / 1 + 4 / 3.5 + 20 / 5 + 10 / 12.5) / 4, 40 / 62),
        ("fev-bench", (6 / 1 + 4 / 3.5 + 20 / 5 + 10 / 12.5) / 4, None),
    ],
)
def test_scores_are_those_worked_out_by_hand(board, mase, wql, tmp_path):
    series = {"a": [1, 2, 8, 4], "b": [5, 10, 30, 20]}
    task = jt.experiments.make_task(series, tmp_path / "t", horizon=1, windows=2)
    facts = json.loads((task / "task.json").read_text())
    (task / "task.json").write_text(json.dumps(facts | {"board": board}))
    row = benchmark(task, "seasonal-naive").iloc[0]
    assert row["mase"] == pytest.approx(mase) and row["nd"] == pytest.approx(40 / 62)
    assert wql is None or row["wql"] == pytest.approx(wql)


def test_no_training_sees_a_test_window_and_no_forecast_a_later_value(tmp_path, monkeypatch):
    """Long enough for the default's yearly profile, which is made from the values."""
    forecasts, original = [], _boards.score

    def spy(*arguments):
        forecasts.append(arguments[-1].reshape(2, 3, 7, -1))
        return original(*arguments)

    monkeypatch.setattr(_boards, "score", spy)
    sales = with_promotions(weekly_sales("ab", days=560))
    left = sales.groupby("unique_id").cumcount(ascending=False)
    for spoilt in (0, 21, 14):
        frame = sales.copy()
        frame.loc[left < spoilt, ["y", "visits"]] = -1e6
        folder = tmp_path / f"spoilt-{spoilt}"
        jt.experiments.make_task(frame, folder, horizon=7, windows=3, known="promo", past="visits")
        benchmark(folder, f"blend width=8 {BRIEFLY}")
    clean, all_three, last_two = forecasts[1::2]  # The others are seasonal naive's.
    np.testing.assert_array_equal(all_three[:, 0], clean[:, 0])
    np.testing.assert_array_equal(last_two[:, :2], clean[:, :2])
    assert not np.allclose(all_three[:, 1], clean[:, 1])


def test_only_what_is_new_or_edited_is_run_again(suite, define, tmp_path):
    def runs(*models, **settings):
        results = benchmark(suite / "short", models, workdir=tmp_path / "out", **settings)
        assert results["error"].isna().all()
        return results.set_index(["model", "seed"])[["run", "seconds"]]

    define()
    own = f"own_network:Net {BRIEFLY}"
    first = runs(own)
    define(f"# A comment.\n{NETWORK}\nclass Other(Net):\n    pass\n")
    second = runs(own, "seasonal-naive", seeds=2)
    assert second.loc[first.index].equals(first) and second.loc[own, "run"].nunique() == 2

    define(NETWORK.replace("GAIN = 1.0", "GAIN = 2.0"))
    third = runs(own, "seasonal-naive")
    assert third.loc[(own, 0), "run"] != first.loc[(own, 0), "run"]
    assert third.loc["seasonal-naive"].equals(second.loc["seasonal-naive"][:1])

    frame = pd.read_parquet(suite / "short/series.parquet")
    frame.assign(y=frame["y"] + 1).to_parquet(suite / "short/series.parquet")
    assert runs("seasonal-naive")["run"].iloc[0] not in third["run"].tolist()


PRETRAINED = """
import os, jax.numpy as jnp, jaxtrain as jt, numpy as np
from flax import nnx

class Net(jt.zoo.PretrainedNet):
    def __init__(self, spec, *, rngs, shift=0.0):
        self.steps = nnx.Param(jnp.array([-1.0, 0.0, 1.0]) + shift)

    @classmethod
    def pin(cls, **options):
        with open(os.path.join(os.path.dirname(__file__), "latest.txt")) as file:
            return jt.zoo.Pinned({"shift": float(file.read())}, (0.1, 0.5, 0.9), 32, 64)

    def __call__(self, window, *, together=False):
        horizon = window.known.shape[1] - window.target.shape[1]
        return jnp.tile(window.target[:, -1:], horizon)[..., None] + self.steps[...]
"""


def test_new_weights_are_scored_anew_and_so_is_a_task_that_lost_its_scores(suite, define, tmp_path):
    run = partial(benchmark, suite / "short", define(PRETRAINED), workdir=tmp_path / "out")
    (tmp_path / "latest.txt").write_text("0")
    old = run()
    (tmp_path / "latest.txt").write_text("9")
    new = run()
    assert new["mase"][0] > old["mase"][0]
    (Path(new["run"][0]).parent / "metrics.json").unlink()
    assert run()["mase"].equals(new["mase"])


@pytest.mark.parametrize("name", ["table.tex", "gift-eval/seasonal-naive/all_results.csv"])
def test_a_users_file_is_refused_before_any_work_and_so_is_an_edited_table(
    name, gift_eval, tmp_path
):
    out = tmp_path / "paper"
    run = partial(benchmark, gift_eval / "m4_yearly", "seasonal-naive", workdir=out)
    file = out / name
    file.parent.mkdir(parents=True)
    for has_run in (False, True):
        file.write_text("mine")
        with pytest.raises(FileExistsError, match=f"would replace .*{name}"):
            run()
        assert file.read_text() == "mine" and (out / "recorders").exists() == has_run
        file.unlink()
        run()
    shutil.rmtree(out / ".written")  # As in the folder of an earlier release.
    run()
    with pytest.raises(ValueError, match="would replace the input"):
        run(published=out / "gift-eval/seasonal-naive/all_results.csv")


def test_seconds_count_the_work_that_was_kept_of_earlier_attempts(tmp_path):
    workdir = tmp_path / "work"
    workdir.mkdir()
    assert _earlier_seconds(workdir) == 0
    (workdir / "checkpoint").touch()
    for started, saved, expected in [(1000, 1030, 30), (5000, 5020, 50), (9000, 5020, 50)]:
        os.utime(tmp_path / "seconds.txt", (started, started))
        os.utime(workdir / "checkpoint", (saved, saved))
        assert _earlier_seconds(workdir) == expected


def test_a_zoo_class_is_stored_by_its_name():
    _, (entrant,) = enter(jt.zoo.find_network("dlinear"), {"forecasting"})
    assert entrant.network == {"model": "dlinear"}


def test_a_failed_task_is_shown_and_leaves_its_model_without_a_mean(
    suite, define, tmp_path, caplog
):
    define()
    models = [f"own_network:Net name=mine fails_on=3 {BRIEFLY}", "seasonal-naive"]
    report = run_benchmark(suite, models, 1, tmp_path / "out", progress=False, attempts=1)
    results = report.results.set_index(["task", "model"])
    assert results.loc[("short", "mine"), "error"] == "RuntimeError: not this one"
    assert "The same benchmark tries them again." in caplog.text
    assert results["mase"].notna().tolist() == [False, True, True, True]
    mine, naive = report.summary()
    assert np.isnan(mine["relative_mase"]) and mine["failed"] == 1
    assert naive["relative_mase"] == naive["relative_wql"] == 1
    assert "failed on 1" in str(report)
    assert results.loc[("week", "mine"), "parameters"] == (35 + 1) * 7 * 11


def test_a_class_and_its_options_can_be_a_dict_and_its_run_can_be_loaded(suite, define, tmp_path):
    model = {"model": define(), "epochs": 1, "steps_per_epoch": 3, "refit": False, "devices": 1}
    (row,) = benchmark(suite / "short", model, workdir=tmp_path / "out").to_dict("records")
    assert row["model"] == "Net epochs=1 steps_per_epoch=3 refit=False devices=1"
    assert len(jt.forecast.load(row["run"]).predict(weekly_sales())) == 9


def test_validation_scores_the_windows_before_the_test_ones(suite, tmp_path):
    sales = weekly_sales()
    jt.experiments.make_task(
        sales[sales["ds"] < "2024-04-16"], tmp_path / "t", horizon=7, windows=2
    )
    found = benchmark(suite / "week", "seasonal-naive", validation=True)
    assert found["mase"].tolist() == benchmark(tmp_path / "t", "seasonal-naive")["mase"].tolist()


def test_tables_of_validation_scores_say_so(suite, tmp_path):
    report = run_benchmark(suite, "seasonal-naive", 1, tmp_path, validation=True, progress=False)
    assert str(report).startswith("Each task (validation): ")
    assert pd.read_csv(tmp_path / "table.csv")["tasks"][0] == "2 forecasting tasks (validation)"

    tested = benchmark(suite, "seasonal-naive", workdir=tmp_path)
    benchmark(suite, "seasonal-naive", workdir=tmp_path, validation=True)
    for folder, results in ((tmp_path, tested), (tmp_path / "validation", report.results)):
        assert pd.read_csv(folder / "results.csv")["run"].tolist() == results["run"].tolist()


def report_of(ratios, published=()):
    """`ratios` gives each model's scores, by seed and then task. Seasonal naive has 2 on each."""
    tasks = [ForecastTask(name=x, folder=x, horizon=1, windows=1, season=1) for x in "ab"]
    rows = [
        {"task": task, "model": model, "seed": seed, "mase": 2 * ratio, "wql": 2 * ratio}
        for model, seeds in ratios.items()
        for seed, pair in enumerate(seeds)
        for task, ratio in zip("ab", pair, strict=True)
    ]
    same = {"naive_mase": 2, "naive_wql": 2, "coverage": 0.8, "seconds": 3, "parameters": 1200}
    others = pd.DataFrame(published, columns=["task", "model", "mase", "wql"])
    return Report(tasks, pd.DataFrame(rows).assign(**same, error=None), others)


def test_means_are_geometric_and_a_difference_within_the_spread_is_pointed_out():
    published = [(task, "Near", 1.1, 0.2) for task in "ab"] + [("a", "Partial", 0.1, 0.1)]
    report = report_of(
        {"mine": [(0.25, 1), (0.36, 1)], "other": [(0.8, 0.8), (0.82, 0.82)]}, published
    )
    assert report.summary()[0]["relative_mase"] == pytest.approx(0.55)
    overall = str(report).split("\n\n")[-1]
    assert "0.550 (0.500–0.600)" in overall and "1,200" in overall and "Partial" not in overall
    assert overall.splitlines()[-1].startswith("In MASE, mine differs from Near by no more than")
    assert overall.count("differs") == 1


def test_a_task_that_has_no_ratio_is_named_below_the_means():
    report = report_of({"mine": [(0.25, 3)]})
    report.results.loc[1, "naive_mase"] = 0
    assert report.summary()[0]["relative_mase"] == pytest.approx(0.25)
    assert str(report).endswith(
        "chance.\nMASE leaves out b, where seasonal naive's is 0 or undefined."
    )


def test_names_stay_text_in_each_table():
    tables = report_of({"=a_b & $c|d%": [(0.5, 0.5)]}).tables()
    assert rb"=a\_b \& \$c\textbar{}d\%" in tables["table.tex"]
    assert rb"=a_b \& \$c\|d%" in tables["table.md"]
    assert b",'=a_b & $c|d%," in tables["table.csv"]
    assert tables["table.png"].startswith(b"\x89PNG")


def write_set(folder, freq, items, files=1):
    """As Hugging Face's `save_to_disk` does."""
    folder.mkdir(parents=True)
    start = pa.scalar(pd.Timestamp("2020-01-31"), pa.timestamp("s"))
    columns = {"item_id": [f"item_{n}" for n in range(len(items))], "start": [start] * len(items)}
    table = pa.table(columns | {"freq": [freq] * len(items), "target": [x.tolist() for x in items]})
    for number, rows in enumerate(np.array_split(np.arange(len(items)), files)):
        name = f"data-{number:05}-of-{files:05}.arrow"
        with pa.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(table.take(rows))
    (folder / "state.json").write_text("{}")


@pytest.fixture
def gift_eval(tmp_path):
    rng, root = np.random.default_rng(0), tmp_path / "GiftEval"
    write_set(root / "ett1/H", "H", [rng.normal(9, 1, (7, 7300))])
    write_set(root / "ett1/W", "W-THU", [rng.normal(9, 1, (7, 103))])
    write_set(root / "m4_yearly", "A-DEC", [np.arange(n) + 1.0 for n in (19, 30, 841)], files=2)
    write_set(root / "car_parts_with_missing", "M", [np.append(np.arange(50.0), np.nan)])
    write_set(root / "LOOP_SEATTLE/5T", "5T", [rng.normal(9, 1, 2000)])
    return root


def test_gift_evals_download_has_the_boards_tasks(gift_eval):
    found = {x.name: (x.horizon, x.windows, x.season) for x in find_tasks([gift_eval])}
    assert found == {
        "car_parts/M/short": (12, 1, 12),
        "ett1/H/short": (48, 16, 24),
        "ett1/H/medium": (480, 2, 24),
        "ett1/H/long": (720, 2, 24),
        "ett1/W/short": (8, 2, 1),
        "loop_seattle/5T/short": (48, 5, 288),
        "loop_seattle/5T/medium": (480, 1, 288),
        "loop_seattle/5T/long": (720, 1, 288),
        "m4_yearly/A/short": (6, 1, 1),
    }


def test_gift_eval_scores_a_window_without_history_as_a_forecast_of_zero(define, tmp_path):
    values = np.full((2, 130), 4.0)
    values[1, :-18] = np.nan  # It starts halfway through the first of two windows of 12.
    write_set(tmp_path / "hospital", "M", list(values))
    (tmp_path / "latest.txt").write_text("0")
    found = benchmark(tmp_path / "hospital", ["seasonal-naive", define(PRETRAINED)])
    assert found["mae"].tolist() == pytest.approx([6 * 4 / (24 + 18)] * 2, abs=1e-4)


def test_a_copy_beside_a_sets_frequencies_hides_none_of_them(tmp_path):
    for name, freq in [("", "10T"), ("10T", "10T"), ("H", "H"), ("D", "D")]:
        write_set(tmp_path / "jena_weather" / name, freq, [np.arange(800.0)])
    short = [x.name for x in find_tasks([tmp_path]) if x.name.endswith("short")]
    assert short == [f"jena_weather/{freq}/short" for freq in ("10T", "D", "H")]


def test_gift_evals_results_file_is_written_and_can_be_compared_with(gift_eval, tmp_path):
    benchmark(gift_eval, "seasonal-naive", workdir=tmp_path / "out")
    file = tmp_path / "out/gift-eval/seasonal-naive/all_results.csv"
    frame = pd.read_csv(file, index_col="dataset")
    assert frame.shape == (9, 14)
    yearly = frame.loc["m4_yearly/A/short"]  # A line, so the errors are 1 to 6.
    assert yearly["eval_metrics/MASE[0.5]"] == yearly["eval_metrics/MAE[0.5]"] == 3.5
    assert yearly["eval_metrics/MSE[mean]"] == pytest.approx(91 / 6)
    assert frame.loc["ett1/H/long", ["domain", "num_variates"]].tolist() == ["Energy", 7]

    copy = shutil.copy(file, tmp_path)
    settings = {"term": "long", "published": copy, "progress": False}
    text = str(run_benchmark(gift_eval, "seasonal-naive", 1, None, **settings))
    assert "2 GIFT-Eval tasks" in text and "seasonal-naive (published)  1.000  1.000" in text

    (gift_eval / "m4_yearly/data-00001-of-00002.arrow").unlink()
    with pytest.raises(ValueError, match=r"m4_yearly is not a whole set .* 1 of its 2 files"):
        find_tasks([gift_eval])


def test_models_whose_names_differ_late_each_keep_their_results_file(gift_eval, tmp_path):
    names = ["long" * 25 + end for end in "ab"]
    models = [{"model": "seasonal-naive", "name": name} for name in names]
    benchmark(gift_eval / "m4_yearly", models, workdir=tmp_path / "out")
    files = (tmp_path / "out").glob("gift-eval/*/all_results.csv")
    assert sorted(pd.read_csv(file)["model"][0] for file in files) == names


def test_a_recognition_task_has_error_rates_beside_the_published_one(tmp_path):
    folder = tmp_path / "glyphs"
    for seed, name in enumerate(("train", "val", "test")):
        write_lines(folder / name, glyph_lines(8, seed=seed))
        names = sorted(f"{name}/{file.name}" for file in (folder / name).glob("*.png"))
        (folder / f"{name}.txt").write_text("\n".join(names))
    (folder / "published.csv").write_text("task,model,cer\nglyphs,Theirs,7.83%\n")
    model = f"{TINY} name=tiny epochs=1 batch_size=4 devices=1 augment=false ngram=2"
    report = run_benchmark(folder, model, 1, tmp_path / "out", progress=False)
    (row,) = report.results.to_dict("records")
    expected = jt.ocr.load(row["run"], devices=1).test(folder / "test.txt", ngram=2)
    assert (row["cer"], row["wer"]) == (expected["cer"], expected["wer"]) and "mase" not in row
    assert "Theirs (published)  7.83%" in str(report)

    # Another task tests on one of the lines that this model has learnt.
    other = shutil.copytree(folder, tmp_path / "other")
    learnt, *rest = (other / "train.txt").read_text().split()
    (other / "train.txt").write_text("\n".join(rest))
    (other / "test.txt").write_text((other / "test.txt").read_text() + f"\n{learnt}")
    loading = {"load": row["run"], "epochs": 1, "batch_size": 4, "devices": 1, "augment": False}
    (error,) = benchmark(other, loading)["error"]
    assert "has learnt 1 of the lines" in error


def test_a_task_keeps_the_tables_times_gaps_and_covariates(tmp_path):
    sales = with_promotions(weekly_sales("ab", days=30)).drop(index=[3, 4])
    sales["code"] = sales["unique_id"].map({"a": 7, "b": 9})
    columns = {"known": "promo", "past": "visits", "static": ["region", "code"]}
    jt.experiments.make_task(sales, tmp_path / "t", horizon=2, categorical="code", **columns)
    (task,) = find_tasks([tmp_path / "t"])
    panel = task.read()
    assert (task.season, panel.ids, panel.clock.freq) == (7, ("a", "b"), "D")
    np.testing.assert_array_equal(panel.values, sales["y"].reindex(range(60)))
    assert panel.static["code"].categories == ("7", "9") and list(panel.past) == ["visits"]
    with pytest.raises(FileExistsError, match=r"task\.json exists"):
        jt.experiments.make_task(sales, tmp_path / "t", horizon=2)
    with pytest.raises(ValueError, match="take up 30 points"):
        jt.experiments.make_task(sales, tmp_path / "u", horizon=10, windows=3, target="y")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("nbeets", "Did you mean"),
        ("nbeats widht=3", "no option 'widht'"),
        ("nbeats horizon=3", "leave out horizon"),
        ("nbeats known=promo", "up to the task"),
        ("conformer", "it is for recognition"),
    ],
)
def test_a_wrong_model_is_refused_before_anything_runs(model, message):
    with pytest.raises(ValueError, match=f"The model '{model}'.*{message}"):
        enter(model, {"forecasting"})


def test_a_misspelt_key_and_half_a_task_are_refused(suite):
    (suite / "week/task.json").write_text('{"horizon": 7, "window": 4, "source": "the till"}')
    with pytest.raises(ValueError, match=r"no key 'window'\. Did you mean 'windows'"):
        find_tasks([suite])
    (suite / "week/task.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"week is a task without its task\.json"):
        find_tasks([suite])


def test_a_wrong_task_is_named_and_a_stray_folder_is_not_dropped_in_silence(suite, caplog):
    (suite / "notes").mkdir()
    assert len(find_tasks([suite])) == 2 and "left out: notes" in caplog.text
    with pytest.raises(ValueError, match="notes has no tasks"):
        find_tasks([suite / "notes"])
    (suite / "week/task.json").write_text('{"horizon": "7 days"}')
    with pytest.raises(jt.JaxtrainError, match=r"week/task\.json: horizon"):
        find_tasks([suite])


def test_a_task_of_ones_own_trains_on_nothing_after_its_first_test_window_starts(tmp_path):
    sales = with_promotions(weekly_sales("abc", days=60))
    days = sales["ds"].unique()
    sales = sales[
        sales["ds"] <= sales["unique_id"].map({"a": days[59], "b": days[55], "c": days[30]})
    ]
    folder = jt.experiments.make_task(sales, tmp_path / "t", horizon=7, windows=2, known="promo")
    (task,) = find_tasks([folder])
    panel = task.read()
    assert list(task.before_test(panel).lengths) == [46, 46, 31]
    assert list(zip(*task.origins(panel), strict=True)) == [(0, 46), (0, 53), (1, 46), (1, 53)]
    (mase,) = jt.experiments.benchmark(folder, f"feedforward {BRIEFLY}", progress=False)["mase"]
    assert mase > 0

    for rule in ({"board": "gift-eval"}, {"cutoffs": "own"}):
        assert list(dataclasses.replace(task, **rule).before_test(panel).lengths) == [46, 42, 17]


def variates_in(folder):
    """Return the size of the largest group that a multivariate network would get in each task."""
    sizes = {}
    for task in find_tasks([folder]):
        panel, together = with_variates(task, task.read())
        sizes[task.name] = count_variates(task, panel, together or 1)
    return sizes


def test_the_suites_multivariate_tasks_have_their_boards_variates(real_data, caplog):
    for name, size in {"ett_h": 7, "bizitobs_l2c_h": 7, "bizitobs_application": 2}.items():
        assert variates_in(real_data / "series/suite" / name) == {name: size}
    assert not caplog.text


def test_each_item_of_gift_evals_download_is_a_group(tmp_path):
    write_set(tmp_path / "bitbrains_rnd/H", "H", [np.ones((2, 200))] * 3)
    assert variates_in(tmp_path) == {"bitbrains_rnd/H/short": 2}


def test_a_task_without_variates_is_grouped_aloud_or_refused(suite, tmp_path, caplog):
    assert variates_in(suite / "week") == {"week": 3}
    assert "week names no variates. Its 3 series share one clock" in caplog.text
    lone = jt.experiments.make_task(np.arange(30.0), tmp_path / "lone", horizon=2)
    assert variates_in(lone) == {"lone": 1} and "only one series at a time" in caplog.text
    series = {"a": np.arange(30.0), "b": np.arange(20.0)}
    apart = jt.experiments.make_task(series, tmp_path / "apart", horizon=2)
    (error,) = benchmark(apart, Summing)["error"]
    assert "apart has no variates for a multivariate network" in error


class Summing(jt.zoo.ForecastNet):
    """Forecasts the last value, plus one standard deviation for each other series in the group."""

    multivariate, default_head = True, "mse"

    def __init__(self, spec, *, rngs):
        self.horizon, self.unused = spec.horizon, nnx.Param(jnp.zeros(1))

    def __call__(self, window):
        others = window.observed[..., -1:].sum(1, keepdims=True) - 1
        return jnp.repeat(window.target[..., -1:] + others, self.horizon, axis=-1)[..., None]


def test_a_multivariate_network_gets_the_groups_that_a_task_names(tmp_path):
    sales = weekly_sales("abcde", days=40)
    sales["y"] = np.tile([9.0, 11.0], 100)
    sales["store"] = sales["unique_id"].map(dict(zip("abcde", "xxxyy", strict=True)))
    task = jt.experiments.make_task(sales, tmp_path / "t", horizon=1, together="store")
    model = {"model": Summing, "context": 4, "epochs": 1, "devices": 1, "refit": False}
    (row,) = benchmark(task, model).to_dict("records")
    # From 9, three series get 11, which is right, and two get 10.
    assert row["variates"] == 3 and row["mae"] == pytest.approx(2 / 5, abs=1e-3)
    with pytest.raises(ValueError, match="no column 'shop'"):
        jt.experiments.make_task(sales, tmp_path / "u", horizon=1, target="y", together="shop")
