"""Does the pool lose or repeat a task when its workers are killed, and what does it cost a task?

A trigger in the database logs every commit, so the count does not rest on the pool's own word.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import harness
import sqlalchemy as sql

from jaxtrain.experiments import PoolTrainer

LEASE, MOST_SECONDS = 3, 900
TRIGGER = """CREATE TRIGGER audit AFTER UPDATE OF state ON jaxtrain_tasks FOR EACH ROW
    WHEN (NEW.state = 'done') """
LOG = "BEGIN INSERT INTO commits VALUES (NEW.id);"
AUDITS = {
    "sqlite": [f"{TRIGGER} {LOG} END"],
    "postgresql": [
        f"CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ {LOG} RETURN NEW; END $$",
        f"{TRIGGER} EXECUTE FUNCTION audit()",
    ],
}


def tasks(count: int, seconds: float) -> list[dict[str, Any]]:
    return [
        {
            "model": {"class": "pool_task:Square", "kwargs": {"number": n, "seconds": seconds}},
            "dataset": "builtins:dict",
        }
        for n in range(count)
    ]


def execute(trainer: PoolTrainer, statement: str) -> list[Any]:
    def action(connection: sql.Connection) -> list[Any]:
        result = connection.exec_driver_sql(statement)
        return list(result) if result.returns_rows else []

    return trainer._pool.database.run(action)


def start_worker(root: str, url: str | None) -> subprocess.Popen:
    line = f"-m jaxtrain tasks worker --experiment faults --wait --lease {LEASE} --root".split()
    environment = os.environ | {"JAXTRAIN_POOL_URL": url or ""}
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        [sys.executable, *line, root], env=environment, cwd=harness.HERE, **quiet
    )


def under_fire(root: str, url: str | None, flags: argparse.Namespace) -> dict[str, float]:
    trainer = PoolTrainer("faults", root, url, attempts=10, progress=False)
    recorders = trainer.add(tasks(flags.tasks, 0.2))
    for statement in ("CREATE TABLE commits (id TEXT)", *AUDITS[trainer._pool.database.kind]):
        execute(trainer, statement)
    rng, kills, started = random.Random(0), 0, time.perf_counter()
    workers = [start_worker(root, url) for _ in range(flags.workers)]
    try:
        while any(worker.poll() is None for worker in workers):
            if time.perf_counter() - started > MOST_SECONDS:
                sys.exit(f"The pool hangs, at {trainer.status()}.")
            time.sleep(rng.uniform(0, 1.5))
            counts, victim = trainer._pool.counts(), rng.randrange(len(workers))
            if counts["waiting"] and counts["done"]:
                workers[victim].send_signal(signal.SIGKILL)
                workers[victim].wait()
                workers[victim], kills = start_worker(root, url), kills + 1
    finally:
        for worker in workers:
            worker.kill()
    commits = collections.Counter(id for (id,) in execute(trainer, "SELECT id FROM commits"))
    right = [
        x.id in commits and x.status == "finished" and x.load_model().square == n**2
        for n, x in enumerate(recorders)
    ]
    return {
        "kills": kills,
        "taken over": execute(trainer, "SELECT COUNT(*) FROM jaxtrain_tasks WHERE attempts > 1")[0][
            0
        ],
        "lost": right.count(False),
        "committed twice": sum(count > 1 for count in commits.values()),
        "seconds": time.perf_counter() - started,
    }


def overhead(root: str, url: str | None, count: int) -> dict[str, float]:
    """Add, run and end tasks that do nothing. This includes writing their recorders."""
    started = time.perf_counter()
    recorders = PoolTrainer("overhead", root, url, progress=False)(tasks(count, 0))
    seconds = time.perf_counter() - started
    assert all(recorder.status == "finished" for recorder in recorders)
    return {"ms a task": 1000 * seconds / count}


def measure(kind: str, flags: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as root:
        url, schema = None, f"benchmark_{uuid.uuid4().hex}"
        if kind == "postgresql":
            owner = PoolTrainer("owner", root, flags.url)
            execute(owner, f"CREATE SCHEMA {schema}")
            own = sql.make_url(flags.url).update_query_dict({"options": f"-csearch_path={schema}"})
            url = own.render_as_string(hide_password=False)
        try:
            row = {"database": kind} | under_fire(root, url, flags)
            return row | overhead(root, url, flags.tasks)
        finally:
            if url:
                execute(owner, f"DROP SCHEMA {schema} CASCADE")


def main() -> None:
    parser = harness.parser(__doc__, list(AUDITS), data=False, peer=False)
    parser.add_argument("--url", default=os.environ.get("JAXTRAIN_TEST_POSTGRES"))
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=8)
    flags = parser.parse_args()
    if "postgresql" in flags.only and not flags.url:
        sys.exit(
            f"Give --url or --only sqlite, or run: scripts/postgres.sh python {Path(__file__)}"
        )
    rows = [measure(kind, flags) for kind in flags.only]
    harness.report(rows, ["database"], flags.json)
    sys.exit(any(row["lost"] or row["committed twice"] for row in rows))


if __name__ == "__main__":
    main()
