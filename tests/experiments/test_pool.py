"""The pool, on SQLite and on PostgreSQL."""

import concurrent.futures
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from functools import partial

import pytest
import sqlalchemy as sql
import toys
from toys import means, task, until

import jaxtrain as jt
from jaxtrain.experiments import PoolTrainer


@pytest.fixture
def make(tmp_path, url):
    return partial(PoolTrainer, "study", tmp_path, url, progress=False, timeout=120)


@pytest.fixture
def start_worker(tmp_path, url):
    started = []

    def start(flags=""):
        line = f"-m jaxtrain tasks worker --experiment study --root {tmp_path} {flags}".split()
        environment = os.environ | {"JAXTRAIN_POOL_URL": url or ""}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, *line], env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def states(trainer):
    return {state: count for state, count in trainer.status().items() if count}


def at_once(call, count=6):
    barrier = threading.Barrier(count)
    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda _: (barrier.wait(), call())[1], range(count)))


def test_equal_tasks_added_at_once_are_stored_and_run_once(make, tmp_path):
    log = tmp_path / "log"
    tasks = [task(shift=n, log=log) for n in range(20)] + [task(log=log, shift=0.0)]
    added = at_once(lambda: make().add(tasks))
    assert all(recorders == added[0] for recorders in added) and added[0][0] == added[0][-1]
    assert states(make()) == {"waiting": 20}
    assert sum(at_once(lambda: make().worker())) == 20
    assert make().train(tasks) == added[0]
    assert sorted(map(float, log.read_text().split())) == list(range(20))


def test_the_highest_priority_goes_first_and_train_runs_only_its_own(make, tmp_path):
    log, trainer = tmp_path / "log", make()
    trainer.add([task(shift=1, log=log), task(shift=2, log=log) | {"priority": 9}])
    trainer.add([task(shift=3, log=log), task(shift=4, log=log)], priority=5)
    make(pool="other").add(task(shift=5, log=log))
    trainer.train(task(shift=0, log=log))
    assert states(trainer) == {"waiting": 4, "done": 1}
    trainer.worker()
    assert log.read_text().split() == ["0", "2", "3", "4", "1"]


def test_attempts_are_bounded_and_retry_grants_more(make):
    trainer = make(attempts=2)
    lucky, unlucky = trainer.train([task(fault="raise", times=n) for n in (1, 2)])
    assert (lucky.status, lucky.error, unlucky.status) == ("finished", None, "failed")
    assert "RuntimeError: No luck." in unlucky.error
    assert (trainer.retry(), unlucky.status) == (1, "scheduled")
    trainer.worker()
    assert (states(trainer), unlucky.metrics["fits"]) == ({"done": 2}, 3)


@pytest.mark.parametrize("delay", [False, True])
def test_a_dead_workers_task_returns_to_its_phase_and_resumes(make, start_worker, delay):
    trainer = make(delay=delay)
    (recorder,) = (trainer.train if delay else trainer.add)(task(fault="kill", times=1))
    assert start_worker("--lease 0.5").wait() == -signal.SIGKILL
    until(lambda: states(trainer) == {"part_done" if delay else "waiting": 1})
    trainer.worker()
    assert (recorder.metrics["fits"], recorder.workdir.name) == (2, "work")


def test_a_task_that_kills_every_worker_fails_and_the_rest_go_on(make):
    bad, good = make(workers=2, attempts=2).train([task(fault="kill"), task()])
    assert (bad.status, good.status) == ("failed", "finished")
    assert "died" in bad.error and (bad.workdir / "fits").read_text() == "2"


def test_a_lease_is_renewed_while_the_task_runs(make, tmp_path):
    log = tmp_path / "log"
    make().add(task(seconds=4, log=log))
    assert sorted(at_once(lambda: make(lease=2).worker(wait=True), 2)) == [0, 1]
    assert log.read_text() == "0\n"


def test_a_frozen_worker_stops_when_it_wakes_and_changes_nothing(make, start_worker):
    (recorder,) = make().add(task(fault="freeze", times=1))
    frozen = start_worker("--lease 2")
    os.waitpid(frozen.pid, os.WUNTRACED)
    make().worker(wait=True)
    frozen.send_signal(signal.SIGCONT)
    assert "lease was lost" in frozen.communicate(timeout=40)[1]
    assert (recorder.status, recorder.workdir.name) == ("finished", "work-2")
    assert (recorder.metrics["fits"], recorder.metrics["pid"]) == (2, os.getpid())


@pytest.mark.parametrize("then", ["returns", "writes", "hangs"])
def test_a_worker_in_any_thread_cannot_commit_a_task_that_was_taken(make, then, caplog):
    trainer = make(lease=0.4)
    (recorder,) = trainer.add(task())

    def robbed(_, own):
        trainer._pool.change([own.id], ["running"], token="thief", expires=1e12)
        if then == "writes":
            time.sleep(0.3)
            own.log_metrics(stale=1)
        if then == "hangs":
            until(lambda: False)

    assert at_once(lambda: trainer.worker(robbed), 1) == [1]
    assert (states(trainer), recorder.metrics) == ({"running": 1}, {})
    assert "lease was lost" in caplog.text


def test_sigterm_hands_the_task_back_without_using_an_attempt(make, start_worker):
    (recorder,) = make(attempts=1).add(task(fault="hang", times=1))
    worker = start_worker()
    until((recorder.workdir / "fits").exists)
    worker.terminate()
    assert worker.wait() == 128 + signal.SIGTERM
    assert (states(make()), recorder.status) == ({"waiting": 1}, "scheduled")


def test_skip_run_waits_for_a_worker_which_calls_the_given_function(make, start_worker):
    with pytest.raises(TimeoutError, match=r"1 waiting.*jaxtrain tasks worker"):
        make(skip_run=True, timeout=0.1).train(task(), toys.mark, word="far")
    start_worker("--wait")
    (recorder,) = make(skip_run=True).train(task(), toys.mark, word="far")
    assert recorder.tags["marked"] == "far"


def test_a_function_that_cannot_be_shared_is_not_replaced_by_the_usual_one(make):
    with pytest.raises(TimeoutError):
        make(skip_run=True, timeout=0).train(task(), lambda *_: None)
    assert (make().worker(), make().worker(word=""), make().worker(toys.mark)) == (0, 0, 1)


def test_each_local_worker_has_its_own_accelerator(make, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    recorders = make(workers=[0, 2]).train([task(shift=n) for n in range(2)])
    assert {recorder.metrics["card"] for recorder in recorders} == {"4", "7"}


def test_the_rest_go_on_when_a_task_breaks_a_process_pool(make):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as processes:
        recorders = make(executor=processes)([task(fault="kill", times=1), task(shift=1)])
    assert means(recorders) == [2, 3]


def test_dask_runs_the_tasks_and_survives_a_killed_worker(make):
    distributed = pytest.importorskip("distributed")
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    local |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        first = make(executor=client, lease=2)([task(fault="kill", times=1), task(shift=1)])
        second = make(executor=client.get_executor(), delay=True)(task(shift=2))
    assert means(first + second) == [2, 3, 4]
    assert os.getpid() not in [recorder.metrics["pid"] for recorder in first + second]


def test_a_deleted_result_is_made_again(make):
    (recorder,) = make().train(task())
    shutil.rmtree(recorder.path)
    assert means(make().train(task())) == [2]


def test_a_worker_with_the_wrong_root_harms_no_task(tmp_path, url):
    url = url or f"sqlite:///{tmp_path}/elsewhere.db"
    trainer = PoolTrainer("study", tmp_path, url, attempts=1)
    trainer.add(task())
    with pytest.raises(ValueError, match="that all the machines share"):
        PoolTrainer("study", tmp_path / "typo", url).worker()
    assert states(trainer) == {"waiting": 1}


def test_a_worker_leaves_what_it_cannot_import_to_others(make, monkeypatch):
    make(attempts=1).add([task() | {"model": "toys:Unsaved"}, task()])
    monkeypatch.delattr(toys, "Unsaved")
    with pytest.raises(ValueError, match=r"1 tasks were left for other workers.*toys:Unsaved"):
        make().worker(wait=True)
    assert states(make()) == {"waiting": 1, "done": 1}


def test_a_worker_that_is_quicker_than_end_train_still_gets_its_keywords(make, monkeypatch):
    trainer = make(delay=True)
    monkeypatch.setattr(trainer, "end_train", lambda *_, **__: make().worker())
    (recorder,) = trainer(task(), scale=10)
    assert (means([recorder]), recorder.params["keywords.scale"]) == ([20], 10)


def test_a_workers_keywords_go_to_the_tasks_own_function(make):
    (recorder,) = make(train_func=toys.mark).add(task())
    make().worker(word="mine")
    assert recorder.tags["marked"] == "mine"


def test_end_train_also_records_what_was_only_added(make):
    trainer = make(delay=True, train_func=lambda *_: None)
    assert means(trainer.end_train(trainer.add(task()))) == [2]


def test_a_newer_pool_is_refused(make):
    make().add(task())
    make()._pool.database.run(lambda x: x.exec_driver_sql("INSERT INTO jaxtrain_format VALUES (2)"))
    with pytest.raises(ValueError, match="pool format 2"):
        make().status()


def test_a_dropped_connection_is_made_again(make, url):
    if url is None:
        pytest.skip("SQLite has no connection to drop")
    trainer = make()
    pid = trainer._pool.database.run(lambda x: x.scalar(sql.text("SELECT pg_backend_pid()")))
    make()._pool.database.run(lambda x: x.exec_driver_sql(f"SELECT pg_terminate_backend({pid})"))
    assert means(trainer.train(task())) == [2]


def test_the_password_reaches_no_log_and_no_file(make, url, tmp_path, monkeypatch, caplog, capsys):
    if url is None:
        pytest.skip("SQLite has no password")
    monkeypatch.setenv("TOY_SECRET", url)
    trainer = make(progress=True)
    (recorder,) = trainer.train(task(fault="raise"))
    files = [x.read_text() for x in tmp_path.rglob("*") if x.is_file()]
    shown = [*files, *capsys.readouterr(), caplog.text, repr(trainer._worker({}))]
    assert "***" in recorder.error and sql.make_url(url).password not in "".join(shown)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:1/db",
        "postgresql://me@127.0.0.1:1/db?password=hunter2",
        "postgresql://me:x@hunter2@127.0.0.1:1/db",
        "postgresql:/me:hunter2",
        "postgresql://me:hunter2",
        "mysql://me:hunter2@127.0.0.1:1/db",
    ],
)
def test_a_wrong_url_is_refused_without_its_password(tmp_path, url):
    with pytest.raises(jt.JaxtrainError) as caught:
        PoolTrainer("study", tmp_path, url).add(task())
    assert "hunter" + "2" not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())
