"""`jaxtrain benchmark`."""

from typing import Any

import click

from jaxtrain._base import local_path, note, usable_cores
from jaxtrain._cli._output import as_indices, json_flag, print_json
from jaxtrain._cli._runtime import set_up_cpu
from jaxtrain.experiments import TERMS, run_benchmark, table_folders


@click.command()
@click.argument("tasks", nargs=-1, required=True)
@click.option(
    "--model",
    "models",
    multiple=True,
    default=["default"],
    metavar="NAME",
    help="A network's name or package.module:Class, with any options: 'nbeats width=128 epochs=9'.",
)
@click.option("--seeds", default=1, show_default=True, help="Runs of each model on each task.")
@click.option(
    "--out",
    default="runs/benchmark",
    show_default=True,
    metavar="DIR",
    help="Keeps the runs, and gets the tables and a plot.",
)
@click.option("--validation", is_flag=True, help="Score what comes before the test data instead.")
@click.option("--term", type=click.Choice(list(TERMS)), help="Only these tasks of GIFT-Eval.")
@click.option(
    "--horizon", "horizons", type=int, multiple=True, metavar="H", help="Only the tasks with this."
)
@click.option("--published", multiple=True, metavar="FILE", help="More results to compare with.")
@click.option("--workers", type=click.IntRange(min=1), help="Train in this many processes.")
@click.option("--accelerators", callback=as_indices, metavar="I,...", help="Or in one on each.")
@click.option(
    "--url",
    envvar="JAXTRAIN_POOL_URL",
    show_envvar=True,
    help="A PostgreSQL database, for many machines.  [default: SQLite in --out]",
)
@json_flag
def benchmark(
    tasks: tuple[str, ...],
    models: tuple[str, ...],
    seeds: int,
    out: str,
    workers: int | None,
    accelerators: list[int] | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Score models on TASKS, beside the published results.

    TASKS is a task's folder, a folder of them, GIFT-Eval's download, or files of the ETT data set.
    What --out has finished is not run again.
    """
    if workers:
        set_up_cpu(threads=max(usable_cores() // workers, 1))
    report = run_benchmark(tasks, models, seeds, out, workers=accelerators or workers, **settings)
    if as_json:
        print_json({"results": report.results.to_dict("records"), "summary": report.summary()})
    else:
        click.echo(report)
    note(f"The tables and a plot are in {table_folders(local_path(out), report.validation)[0]}.")
    return int(report.results["error"].notna().any())
