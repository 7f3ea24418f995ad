"""`jt.forecast.pretrain`, and its folder as a model."""

import json
import shutil

import numpy as np
import optax
import pandas as pd
import pytest
from laws.commands import succeed
from series import Linear, split, weekly_sales

import jaxtrain as jt
from jaxtrain._base import InputError, MissingFileError
from jaxtrain.experiments._builtin._sources import sources_of_model
from jaxtrain.forecast._series import _learnt

QUIET = {"devices": 1, "progress": False}
TINY = QUIET | {"model": Linear, "horizon": 7, "context": 14, "batch_size": 32, "lr": 0.03}
SEEN = weekly_sales([f"shop {n}" for n in range(40)], days=60, seed=1)
FINE = 1e9 + np.random.default_rng(0).normal(size=60)
NEW = weekly_sales(["shop 0", "shop 1"], days=60, seed=2)  # Other series under the same ids.
FILES = ("config.json", "model.safetensors", "learnt.json.gz")


def pretrain(workdir, sources=SEEN, **options):
    return jt.forecast.pretrain(sources, workdir=workdir, **TINY | {"steps": 200} | options)


def use(model, data=NEW, **options):
    return jt.forecast.train(data, model=model, **QUIET | {"horizon": 7} | options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sources = [jt.forecast.DataSet(SEEN, name="shops"), FINE]
    return pretrain(tmp_path_factory.mktemp("runs") / "base", sources, weights=[99, 1]).workdir


@pytest.fixture(scope="module")
def as_it_is(base):
    return use(base)


def copy_of(base, folder, **changes):
    """Only the files that a repository would have."""
    folder.mkdir(parents=True)
    for name in FILES:
        shutil.copy(base / name, folder)
    if changes:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("horizon", [3, 17])
def test_it_forecasts_new_series_at_shorter_and_longer_horizons(base, horizon):
    past, actual = split(NEW, horizon)
    frame = use(str(base), past, horizon=horizon).predict(past)
    assert np.abs(frame["forecast"] - actual["y"].to_numpy()).mean() < 1.5  # The noise has 0.5.
    assert (frame["q0.1"] < frame["forecast"]).all() and (frame["forecast"] < frame["q0.9"]).all()


def test_a_short_history_is_one_whose_start_is_missing(as_it_is):
    short = [4.0, 9.0, 5.0]
    frame = as_it_is.predict([short, [np.nan] * 20 + short])
    np.testing.assert_allclose(*frame["forecast"].to_numpy().reshape(2, -1), rtol=1e-5)


def test_only_data_with_negative_values_gets_negative_forecasts(base, as_it_is):
    counts = np.random.default_rng(0).poisson(0.4, (40, 2)).astype(float)
    assert as_it_is.predict(counts)["q0.1"].min() == 0
    assert as_it_is.predict(counts - 1e-3)["q0.1"].min() < -0.01


@pytest.mark.parametrize("way", ["lora", "full"])
def test_fine_tuning_learns_what_pretraining_did_not_and_is_stored(base, way, tmp_path):
    sales = np.tile([10.0, 40.0, 20.0], 30)
    options = {"epochs": 2, "lr": 0.03, "batch_size": 16, "fine_tune": way}
    tuned = use(base, sales, workdir=tmp_path / "run", **options)
    assert tuned.run.best_value < tuned.run.history[0]["val_loss"] / 2
    loaded = jt.forecast.load(tmp_path / "run", devices=1)
    pd.testing.assert_frame_equal(loaded.predict(sales), tuned.predict(sales))


def test_it_is_combined_with_other_networks(base):
    both = use(f"seasonal-naive+{base}", season=5)  # Seasonal naive has the wrong cycle.
    assert both.weights[1] > 0.9


def test_the_command_line_backtests_it(base, as_it_is, tmp_path):
    NEW.to_csv(tmp_path / "new.csv", index=False)
    line = f"forecast backtest new.csv --windows 1 --horizon 7 --model {base} --devices 1 --json"
    expected = as_it_is.test(*split(NEW, 7))["mase"]
    assert json.loads(succeed(line, tmp_path))["mase"] == pytest.approx(expected)


def test_a_run_finds_it_from_elsewhere_and_refuses_other_weights(base, tmp_path, monkeypatch):
    copy_of(base, tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    expected = use("mine", workdir="run").predict(NEW)
    monkeypatch.chdir(base)
    pd.testing.assert_frame_equal(
        jt.forecast.load(tmp_path / "run", devices=1).predict(NEW), expected
    )
    weights = tmp_path / "mine/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="have changed since this run was made"):
        jt.forecast.load(tmp_path / "run")


def test_it_lists_its_data(base):
    shops, fine = json.loads((base / "config.json").read_text())["data"]
    assert (shops["name"], shops["series"], shops["points"]) == ("shops", 40, 2400)
    assert (shops["frequencies"], shops["weight"], fine["name"]) == (["D"], 0.99, "data set 2")


@pytest.mark.parametrize(
    "seen",
    [SEEN[:60], SEEN[70:110].assign(unique_id="renamed"), SEEN[:60].assign(y=SEEN["y"] * 1000)],
)
def test_steps_that_it_was_pretrained_on_are_not_scored(base, as_it_is, seen):
    with pytest.raises(InputError, match="has learnt from the steps"):
        as_it_is.test(*split(seen, 7))
    with pytest.raises(InputError, match="has learnt from the steps"):
        jt.forecast.backtest(seen, horizon=7, windows=1, model=base, **QUIET)


def test_so_are_those_of_a_series_too_fine_for_float32(as_it_is):
    with pytest.raises(InputError, match="has learnt from the steps"):
        as_it_is.test(FINE[:-7], FINE[-7:])


def test_the_steps_that_follow_them_are_scored(as_it_is):
    later = SEEN[53:60].assign(ds=SEEN["ds"][53:60] + pd.Timedelta(days=7))
    assert as_it_is.test(SEEN[:60], later)["mae"] < 1.5


def test_the_benchmark_scores_new_series_and_refuses_those(base, tmp_path):
    for name, data in {"new": NEW, "seen": SEEN[:120]}.items():
        jt.experiments.make_task(data, tmp_path / "tasks" / name, horizon=7)
    model = {"model": base, "devices": 1}
    table = jt.experiments.benchmark(tmp_path / "tasks", model, progress=False)
    assert table.set_index("task")["mase"].notna().to_dict() == {"new": True, "seen": False}


def test_a_benchmark_is_made_from_the_code_of_the_network_that_was_pretrained(base):
    assert Linear in sources_of_model(str(base), {}).values()


def test_a_record_that_had_to_be_thinned_says_so(monkeypatch):
    monkeypatch.setattr(_learnt, "_MOST_IN_A_CORPUS", 10)
    record = _learnt.CorpusRecord()
    record.add(jt.forecast.read(SEEN))
    assert 10 <= len(record.learnt().pretrained) <= 20 and not record.learnt().is_complete


def test_an_interrupted_run_resumes_exactly_and_only_on_the_same_data(tmp_path):
    def interrupt(record):
        if record["step"] == 7:
            raise KeyboardInterrupt

    sources, options = [SEEN, jt.forecast.synthetic()], {"steps": 12, "steps_per_epoch": 5}
    pretrain(tmp_path / "whole", sources, **options)
    with pytest.raises(KeyboardInterrupt):
        pretrain(tmp_path / "cut", sources, on_step=interrupt, **options)
    with pytest.raises(InputError, match="has not finished pretraining"):
        use(tmp_path / "cut")
    again = {"workdir": tmp_path / "cut", "resume": True, **QUIET}
    with pytest.raises(InputError, match=r"data_set\.1\.checksum was"):
        jt.forecast.pretrain([SEEN.assign(y=SEEN["y"] + (SEEN.index == 9)), sources[1]], **again)
    jt.forecast.pretrain(sources, **again)
    for name in FILES:
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_wild_future_does_not_blow_the_loss_up(tmp_path):
    quiet = 1e-9 * np.random.default_rng(0).normal(size=20)
    run = pretrain(tmp_path / "run", np.r_[quiet, 1e9 + quiet * 1e17], steps=5, outliers="keep")
    assert run.skipped_steps == 0 and run.history[-1]["loss"] < 100


@pytest.mark.parametrize("head", ["normal", "mae"])
def test_any_head_gives_intervals_that_cover_and_can_be_fine_tuned(head, tmp_path):
    noise = np.random.default_rng(0).normal(size=(100, 120))
    own = {"head": head, "optimizer": optax.adam(0.01), "lr": None, "validation": 7}
    pretrain(tmp_path / "run", noise[:, :60], **own)
    forecaster = use(tmp_path / "run", noise[:, 60:], epochs=1, steps_per_epoch=1)
    assert forecaster.run.history[0]["val_coverage"] == pytest.approx(0.8, abs=0.06)
    assert forecaster.run.history[1]["grad_norm"] > 0


@pytest.fixture
def on_the_hub(base, tmp_path, monkeypatch):
    """Puts a repository in Hugging Face's cache, and lets nothing be downloaded."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def put(**changes):
        repository = tmp_path / "models--someone--base"
        copy_of(base, repository / "snapshots" / ("a" * 40), **changes)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        return "someone/base"

    return put


def test_a_repository_with_the_same_files_is_the_same_model(on_the_hub, as_it_is, monkeypatch):
    monkeypatch.setattr("jaxtrain.zoo._registry._REGISTERED", {"any name": Linear})
    forecaster = use(on_the_hub())
    pd.testing.assert_frame_equal(forecaster.predict(NEW), as_it_is.predict(NEW))
    assert forecaster.config.model_options["revision"] == "a" * 40
    with pytest.raises(InputError, match="has learnt from the steps"):
        forecaster.test(*split(SEEN, 7))


FUNCTION = {"kind": "function", "value": "planted:Part"}


@pytest.mark.parametrize(
    "changes",
    [
        {"network": {"model": "planted:Part", "path": "planted:Part"}},
        {"network": {"model": "chronos-2"}},
        {"head": {"class": "planted:Part", "fields": {}}},
        {"head": {"class": "series:Bins", "fields": {"centres": [FUNCTION]}}},
    ],
)
def test_a_repository_cant_have_code_imported(on_the_hub, changes, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise AssertionError('It was imported.')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="can't make jaxtrain import code"):
        use(on_the_hub(**{"network": {"model": "dlinear"}} | changes))


def test_a_misspelt_name_or_folder_gets_a_suggestion(base, on_the_hub, monkeypatch):
    monkeypatch.chdir(base.parents[1])
    with pytest.raises(InputError, match="Did you mean 'chronos-2'"):
        use("chronos2")
    with pytest.raises(MissingFileError, match="Did you mean 'base'"):
        use(f"{base.parent.name}/bsae")


def test_it_is_not_taken_for_a_forecaster_nor_a_forecaster_for_it(base, tmp_path):
    with pytest.raises(InputError, match=r"is a pretrained model.*--model"):
        jt.forecast.load(base)
    with pytest.raises(InputError, match=r"is a pretrained model.*--model"):
        jt.forecast.train(NEW, load=base)
    use(base, workdir=tmp_path / "run")
    with pytest.raises(InputError, match="give it as --load"):
        use(tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "deepar"}, "draws sample paths"),
        ({"model": "itransformer"}, "is multivariate"),
        ({"model": "chronos-2"}, "is pretrained"),
        ({"model": "dlinear+nhits"}, "one network at a time"),
        ({"head": "negative-binomial"}, "head for counts"),
        ({"epochs": 3}, "Give steps"),
        ({"known": "y"}, "can't have covariates"),
    ],
)
def test_what_cant_be_pretrained_is_refused_and_leaves_no_folder(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pretrain(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
