"""A result is reused only if it was made from the same data, code and weights."""

import importlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import toys
from lines import glyph_lines, write_lines
from toys import means, task

import jaxtrain as jt
from jaxtrain._migrations import migrate_path
from jaxtrain.experiments import Experiment, LocalTrainer, PoolTrainer, _contents
from jaxtrain.experiments._made_from import Survey, changes
from jaxtrain.experiments._specs import imported, path_of
from jaxtrain.experiments._tasks import check_tasks, identity

CLASSES = """
from pathlib import Path
import toys
from jaxtrain._base import InputError

GAIN = 1
READ = []

class Files:
    def __init__(self, path, separator="/"):
        self.files = sorted(Path(path).rglob("*.txt")) or [Path(path)]

    @property
    def values(self):
        READ.append(self.files)
        return [GAIN * float(file.read_text()) for file in self.files]

class Fixed(Files):
    def __init__(self):
        super().__init__("data")

    @staticmethod
    def made_from():
        return {"numbers": Path("data")}

class Strict(Fixed):
    @staticmethod
    def made_from():
        if not Path("data/a.txt").read_text().isdecimal():
            raise InputError("That is no number.")
        return {"numbers": Path("data")}

class Loaded(toys.Mean):
    def __init__(self, weights):
        super().__init__(shift=float(Path(weights).read_text()))

class Check:
    def generate(self):
        return {"checked": 1 / 1}

def mark(task, recorder):
    recorder.log_metrics(mark=10)
"""


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the module `own_classes`, with one edit, and imports it afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        (tmp_path / "own_classes.py").write_text(CLASSES.replace(old, new))
        sys.modules.pop("own_classes", None)
        importlib.invalidate_caches()
        return importlib.import_module("own_classes")

    yield write
    sys.modules.pop("own_classes", None)


@pytest.fixture
def make(tmp_path, monkeypatch, define):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/a.txt").write_text("1")
    define()
    return partial(PoolTrainer, "study", "runs", progress=False, attempts=1)


def reading(path="data", **model):
    return task(**model) | {"dataset": {"class": "own_classes:Files", "kwargs": {"path": path}}}


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize(
    "given", [reading(), reading("data/a.txt"), task() | {"dataset": "own_classes:Fixed"}]
)
def test_changed_data_gets_a_new_recorder_and_the_old_one_stays(make, given, delay):
    trainer = make(delay=delay)
    (old,) = trainer(given)
    Path("data/a.txt").write_text("5")
    (new,) = trainer(given)
    assert means([old, new]) == [1, 5] and new.id == f"{old.id}-2"
    assert trainer.experiment.table()["replaced_by"][0] == new.id
    assert trainer(given) == [new]

    Path("data/a.txt").write_text("1")
    assert trainer(given) == [old] and old.metrics["fits"] == 1
    assert (old.tags["replaced_by"], new.tags["replaced_by"]) == (None, old.id)


def test_a_file_that_is_added_to_a_folder_counts_but_the_trainers_own_do_not(make):
    trainer = PoolTrainer("study", "data/runs", progress=False)
    first = trainer([reading(), reading(shift=1)])
    assert trainer([reading(), reading(shift=1)]) == first
    Path("data/b.txt").write_text("3")
    assert means(trainer(reading())) == [2]


def test_edited_code_counts_but_what_it_keeps_as_it_runs_does_not(make, define):
    tasks = [reading(), reading(shift=1)]
    first = make()(tasks)
    assert sys.modules["own_classes"].READ and make()(tasks) == first
    define("GAIN = 1", "GAIN = 1  # A comment.")
    assert make()(tasks) == first
    define("GAIN = 1", "GAIN = 3")
    assert means(make()(tasks)) == [3, 4]


def test_a_file_that_a_model_reads_counts_but_one_that_it_writes_does_not(make):
    loading = task() | {"model": {"class": "own_classes:Loaded", "kwargs": {"weights": "w"}}}
    for weight in (10, 20):
        Path("w").write_text(str(weight))
        assert means(make()([loading, task(log="log"), task(log="log", shift=1)]))[0] == weight + 2
    assert Path("log").read_text().split() == ["0", "1"]


def test_data_that_changed_while_the_task_ran_matches_neither_version(make):
    def meddle(given, recorder):
        jt.experiments.run_task(given, recorder)
        Path("data/a.txt").unlink()
        Path("data/a.txt").hardlink_to("other")  # Unseen, as another process's write is.

    Path("other").write_text("7")
    (mixed,) = make()(reading(), meddle)
    assert means(make()(reading(), meddle)) == [7]
    assert mixed.made_from["dataset data"] == "changed while the task ran"


@pytest.mark.parametrize("delay", [False, True])
def test_other_keywords_or_an_edited_function_get_a_new_recorder(make, define, delay):
    trainer = make(delay=delay)
    assert [means(trainer(task(), scale=scale)) for scale in (2, 3, 2)] == [[4], [6], [4]]
    assert len(trainer.experiment.recorders()) == 2
    for mark in (10, 11):
        function = {"end_train_func" if delay else "train_func": define("10", str(mark)).mark}
        assert trainer(task(), **function)[0].metrics["mark"] == mark


def test_end_train_refuses_other_keywords_for_a_finished_task(make):
    trainer = make(delay=True)
    recorders = trainer.end_train(trainer.train(task()), scale=2)
    assert trainer.end_train(recorders, scale=2) == recorders
    with pytest.raises(ValueError, match="not fitted with this call's train function and keywords"):
        trainer.end_train(recorders, scale=3)


def test_a_workers_own_function_stands_for_the_usual_one(make):
    recorders = make().add(task())
    make().worker(toys.mark)
    assert make()(task()) == recorders


def test_a_result_of_a_worker_with_other_code_is_refused_and_then_made_again(
    make, define, monkeypatch
):
    trainer = make()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Restart any workers"):
        patch.setattr(
            trainer, "_see_through", lambda *_: (define("GAIN = 1", "GAIN = 3"), make().worker())
        )
        trainer(reading())
    define()
    assert means(trainer(reading())) == [1]


def test_a_failed_task_whose_data_was_mended_starts_afresh(make):
    Path("data/a.txt").write_text("one")
    (recorder,) = make()(reading())
    assert make()(reading()) == [recorder] and recorder.status == "failed"
    Path("data/a.txt").write_text("1")
    assert make()(reading()) == [recorder]
    assert (means([recorder]), recorder.metrics["fits"]) == ([1], 1)
    assert (recorder.path / "earlier/1/work/fits").read_text() == "1"


@pytest.mark.parametrize(("edit", "fits"), [("1 / 0", 2), ("GAIN = 1", 1)])
def test_a_local_task_resumes_after_an_edit_only_if_that_was_of_a_record(make, define, edit, fits):
    define("1 / 1", "1 / 0")
    trainer = LocalTrainer(delay=True, progress=False)
    (recorder,) = trainer(reading() | {"record": "own_classes:Check"})
    assert "ZeroDivisionError" in recorder.error
    define(edit, "GAIN = 2")
    trainer.end_train(recorder)
    assert (recorder.status, recorder.metrics["fits"]) == ("finished", fits)


@pytest.mark.parametrize(
    "lost", ["metrics.json", "made_from.json", "artifacts/predictions.parquet"]
)
def test_a_result_that_lacks_a_file_is_made_again(make, lost):
    given = task() | {"record": "predictions"}
    (old,) = make()(given)
    (old.path / lost).unlink()
    (new,) = make()(given)
    assert new != old and new.metrics["fits"] == 1 and new.artifacts == ["predictions.parquet"]


def test_deleting_a_stale_recorder_keeps_its_successor(make):
    (old,) = make()(reading())
    Path("data/a.txt").write_text("5")
    recorders = make()(reading())
    shutil.rmtree(old.path)
    assert make()(reading()) == recorders


@pytest.mark.parametrize("edited", ["table.csv", "lines/*.gt.txt", "base/run.json", "words.txt"])
def test_built_in_classes_name_their_files(make, edited):
    write_lines(Path("lines"), glyph_lines(1))
    Path("list.txt").write_text(str(next(Path("lines").glob("*.png"))))
    Path("base").mkdir()
    for name in ("table.csv", "base/run.json", "words.txt"):
        Path(name).write_text("a")
    segments = {"train": [0, 1], "test": [2, 3]}
    forecasting = {
        "model": {"class": "forecaster", "kwargs": {"horizon": 1}},
        "dataset": {"class": "series", "kwargs": {"data": "table.csv"}},
    }
    ranking = {
        "model": {"class": "ranker"},
        "dataset": {
            "class": "cross-section",
            "kwargs": {"data": "table.csv", "segments": segments},
        },
    }
    recognition = {
        "model": {"class": "recognizer", "kwargs": {"load": "base"}},
        "dataset": {"class": "lines", "kwargs": {"train": "list.txt"}},
        "record": [{"class": "ocr-report", "kwargs": {"ngram_text": "words.txt"}}],
    }
    tasks = [forecasting, ranking, recognition]
    before = Survey().of(tasks, None, {})
    next(Path().glob(edited)).write_text("b")
    counts = [
        len(changes(*pair)) for pair in zip(before, Survey().of(tasks, None, {}), strict=True)
    ]
    assert counts == ([1, 1, 0] if edited == "table.csv" else [0, 0, 1])


@pytest.mark.parametrize("role", ["model", "dataset"])
def test_transcriptions_count_whatever_their_suffix_and_so_does_the_order_of_a_list(make, role):
    write_lines(Path("lines"), glyph_lines(2))
    for file in Path("lines").glob("*.gt.txt"):
        file.rename(str(file).replace(".gt.txt", ".truth"))
    images = sorted(map(str, Path("lines").glob("*.png")))
    Path("list.txt").write_text("\n".join(images))
    given = {
        "model": {"class": "recognizer", "kwargs": {}},
        "dataset": {"class": "lines", "kwargs": {"train": "list.txt"}},
    }
    given[role]["kwargs"]["gt_suffix"] = ".truth"
    (first,) = Survey().of([given], None, {})
    next(Path("lines").glob("*.truth")).write_text("corrected")
    (second,) = Survey().of([given], None, {})
    Path("list.txt").write_text("\n".join(reversed(images)))
    (third,) = Survey().of([given], None, {})
    assert changes(first, second) == changes(second, third) == ["dataset train"]


def test_data_that_can_no_longer_be_read_has_no_old_result(make):
    given = task() | {"dataset": "own_classes:Strict"}
    (old,) = make()(given)
    Path("data/a.txt").write_text("one")
    (new,) = make()(given)
    assert (old.status, new.status) == ("finished", "failed")


def test_large_data_is_read_again_only_after_a_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(_contents, "_BYTES_WORTH_A_CACHE", 0)
    monkeypatch.setattr(_contents, "_SECONDS_TO_SETTLE", -np.inf)
    file = tmp_path / "large"
    file.write_text("1")
    first = _contents.digest_of_files([file])
    with monkeypatch.context() as patch:
        patch.delattr(_contents, "_read")
        assert _contents.digest_of_files([file]) == first
    file.write_text("22")
    assert _contents.digest_of_files([file]) != first


def test_jaxtrains_own_classes_and_functions_are_stored_by_public_names():
    from jaxtrain.experiments._builtin._ranker import Ranker

    stored = [path_of(x) for x in (jt.EarlyStopping, jt.experiments.run_task, Ranker)]
    assert stored == ["jaxtrain:EarlyStopping", "jaxtrain.experiments:run_task", "ranker"]


def test_a_network_without_a_public_path_keeps_its_own():
    network = jt.zoo.find_network("nbeats")
    assert imported(migrate_path(path_of(network))) is network


def test_a_finished_task_that_was_stored_with_private_paths_is_still_finished(make):
    def naming(path):
        return reading(seed={"class": path})

    (stored,) = check_tasks(naming("jaxtrain._core._stopper:EarlyStopping"))
    id = identity(stored, "study", "study")
    folder = Path("runs/study", id)
    folder.mkdir(parents=True)
    info = {"format": 1, "name": "Mean", "created": "2026-01-01", "task": stored}
    (folder / "recorder.json").write_text(json.dumps(info))
    (folder / "status.json").write_text('{"status": "finished", "error": null}')
    call = json.dumps({"function": "jaxtrain.experiments._running:run_task", "keywords": {}})
    row = {"id": id, "experiment": "study", "task": json.dumps(stored), "state": "done"}
    row |= {"priority": 0, "delayed": False, "max_attempts": 1}
    make()._pool.add([row | {"train_call": call, "end_call": call}])

    run = partial(make().train, naming(jt.EarlyStopping), jt.experiments.run_task)
    (recorder,) = run()
    assert recorder.id == id and not recorder.workdir.exists()
    assert recorder.task["model"]["kwargs"]["seed"] == {"class": "jaxtrain:EarlyStopping"}
    Path("data/a.txt").write_text("5")
    assert means(run()) == [5] and len(Experiment("study").recorders()) == 2


@pytest.mark.parametrize(
    ("shift", "kwargs", "edited"),
    [
        ("Path(default).read_text()", {}, "w.txt"),
        ("(Path(__file__).parent / 'v.txt').read_text()", {}, "v.txt"),
        ("Path(f'store/{given}.txt').read_text()", {"given": "w"}, "store/w.txt"),
        ("logged(given)", {"given": "store"}, "store/w.txt"),
        ("logged('store')", {}, "store/w.txt"),
        ("imported(given)()", {"given": "own_shift:f"}, "own_shift.py"),
        ("importlib.import_module(given).f()", {"given": "own_shift"}, "own_shift.py"),
    ],
)
def test_files_and_code_that_a_text_names_count(make, define, shift, kwargs, edited):
    source = f"""
import importlib
from jaxtrain.experiments._specs import imported

def logged(folder):
    with open(folder + "/log.txt", "a") as log, open("all.log", "a") as other:
        log.write("x"), other.write("x")
    return Path(folder, "w.txt").read_text()

class Named(toys.Mean):
    def __init__(self, number, given=None, default="w.txt"):
        super().__init__(shift=float({shift}))
"""
    Path("store").mkdir()
    model = {"class": "own_classes:Named"}
    tasks = [task() | {"model": model | {"kwargs": kwargs | {"number": x}}} for x in (1, 2)]
    for value in (10, 200):
        Path(edited).write_text(f"def f(): return {value}" if ".py" in edited else str(value))
        sys.modules.pop("own_shift", None)
        define("class Check:", f"{source}\nclass Check:")
        recorders = make()(tasks)
        assert means(recorders) == [value + 2] * 2 and make()(tasks) == recorders
