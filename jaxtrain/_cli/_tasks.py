"""`jaxtrain tasks`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from jaxtrain._base import MissingFileError, note
from jaxtrain._cli._output import as_indices, json_flag, print_json, print_pieces, print_summary
from jaxtrain._tables import as_csv as csv_pieces
from jaxtrain._text import ENCODING_HELP
from jaxtrain.experiments import (
    ATTEMPTS,
    DEFAULT_EXPERIMENT,
    DEFAULT_ROOT,
    LEASE,
    STATES,
    STATUSES,
    Experiment,
    PoolTrainer,
    Work,
    joining_tasks,
    pin,
    read_studies,
    read_tasks,
    table_of,
    tasks_of,
)

_option = functools.partial(click.option, show_default=True)
_lease = _option(
    "--lease", default=LEASE, metavar="SECONDS", help="When a silent worker counts as dead."
)
_attempts = _option("--attempts", default=ATTEMPTS, help="Tries before a task has failed.")
_encoding = _option("--encoding", metavar="NAME", help=ENCODING_HELP)
_timeout = _option("--timeout", type=float, metavar="SECONDS", help="Give up waiting after this.")


def _place(command: Callable) -> Callable:
    """Add the flags that say which pool is meant."""
    flags = [
        _option("--root", default=DEFAULT_ROOT, metavar="DIR", help="The folder of experiments."),
        _option("--experiment", default=DEFAULT_EXPERIMENT, metavar="NAME", help="The one to use."),
        _option("--pool", metavar="NAME", help="The pool.  [default: the experiment's name]"),
        _option(
            "--url",
            envvar="JAXTRAIN_POOL_URL",
            show_envvar=True,
            help="A PostgreSQL database.  [default: SQLite under the root]",
        ),
    ]
    return functools.reduce(lambda inner, flag: flag(inner), reversed(flags), command)


@click.group()
def tasks() -> None:
    """Run lists of training tasks, on one machine or many.

    A task file or a pool names code to import, so trust it as you would a script.
    """


@tasks.command()
@click.argument("file")
@_encoding
@_place
@_option("--workers", type=int, help="Train in this many processes.  [default: in this one]")
@_option(
    "--accelerators", callback=as_indices, metavar="I,...", help="Train in one process on each."
)
@_option("--skip-run", is_flag=True, help="Train nothing here, but wait for workers.")
@_attempts
@_lease
@_timeout
@json_flag
def run(
    file: str, encoding: str | None, accelerators: Any, workers: Any, as_json: bool, **settings: Any
) -> int:
    """Train the tasks in FILE that are not done yet, and print their results."""
    trainer = PoolTrainer(workers=accelerators or workers, **settings)
    studies = read_studies(file, encoding)
    recorders = trainer(tasks_of(studies))
    if joining := joining_tasks(studies, recorders):
        recorders += trainer(joining)
    _print_table(list(dict.fromkeys(recorders)), as_json=as_json)
    return int(any(recorder.status == "failed" for recorder in recorders))


@tasks.command()
@click.argument("file")
@_encoding
@_place
@_option("--priority", default=0, help="Tasks with a higher one go first.")
@_attempts
@json_flag
def add(file: str, encoding: str | None, priority: int, as_json: bool, **settings: Any) -> None:
    """Put the tasks in FILE in the pool, for workers to take."""
    given = read_tasks(file, encoding=encoding)
    recorders, new = PoolTrainer(**settings)._add(given, Work(), Work(), priority)
    print_summary({"added": new, "already_there": len(recorders) - new}, as_json)


@tasks.command()
@_place
@_lease
@_option("--wait", is_flag=True, help="Stay until every task is done or has failed.")
@_option("--accelerator", type=int, metavar="I", help="Use only this GPU or TPU chip.")
@_timeout
@json_flag
def worker(wait: bool, accelerator: int | None, as_json: bool, **settings: Any) -> None:
    """Train tasks from the pool, until none can be claimed."""
    if accelerator is not None:
        pin(accelerator)
    trainer = PoolTrainer(**settings)
    print_summary({"attempts": trainer.worker(wait=wait) if _exists(trainer) else 0}, as_json)


@tasks.command()
@_place
@json_flag
def status(as_json: bool, **settings: Any) -> None:
    """Count the pool's tasks in each state, and say why any have failed."""
    trainer = PoolTrainer(**settings)
    counts = trainer.status() if _exists(trainer) else dict.fromkeys(STATES, 0)
    print_summary(counts, as_json)
    for row in trainer._pool.rows(states=["failed"])[:10] if counts["failed"] else ():
        note(f"\n{trainer.experiment.root / row.experiment / row.id} failed:\n{row.error}".rstrip())


@tasks.command()
@_place
@json_flag
def retry(as_json: bool, **settings: Any) -> None:
    """Put the failed tasks back in the pool."""
    trainer = PoolTrainer(**settings)
    print_summary({"retried": trainer.retry() if _exists(trainer) else 0}, as_json)


@tasks.command()
@_place
@_option("--status", type=click.Choice(STATUSES), help="Show only the recorders with this status.")
@_option("--csv", "as_csv", is_flag=True, help="Print CSV, with every parameter.")
@json_flag
def table(
    experiment: str, root: str, status: str | None, as_csv: bool, as_json: bool, **_: Any
) -> None:
    """Print each recorder's metrics, beside the parameters that differ between them."""
    chosen = Experiment(experiment, root)
    if not chosen.path.is_dir():
        raise MissingFileError(f"{chosen.path} does not exist. Check --root and --experiment.")
    _print_table(chosen.recorders(status=status), as_json=as_json, as_csv=as_csv)


def _exists(trainer: PoolTrainer) -> bool:
    """A mistyped root must not gain a database."""
    file = trainer._pool.database.file
    if missing := file is not None and not file.exists():
        note(f"There is no pool at {file} yet. Add tasks, or check --root and --url.")
    return not missing


def _print_table(recorders: list[Any], *, as_json: bool, as_csv: bool = False) -> None:
    frame = table_of(recorders, only_varying=not (as_json or as_csv))
    if as_json:
        print_json({"recorders": frame.to_dict("records")})
    elif as_csv:
        print_pieces(csv_pieces(frame))
    else:
        shown = frame.rename(columns=lambda key: key.replace(".kwargs.", "."))
        text = shown.to_string(
            index=False, na_rep="", float_format="{:.4g}".format, max_colwidth=40
        )
        click.echo(text if recorders else "There are no recorders.")
