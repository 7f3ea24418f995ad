"""What commands print, and the flags that several of them share."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from jaxtrain._base import format_of, plain

if TYPE_CHECKING:
    from jaxtrain._run import Run

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def file_flag(name: str, check: Callable[[str], Any], help: str) -> Callable:
    """Return a flag for a file to write, whose name is checked before the work is done."""

    def checked(_: click.Context, __: click.Parameter, file: str | None) -> str | None:
        if file:
            check(file)
        return file

    return click.option(name, callback=checked, metavar="FILE", help=help)


def plot_flag(what: str) -> Callable:
    return file_flag("--plot", format_of, f"Also draw {what}, as PNG, SVG or PDF.")


def as_indices(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is not None and not all(part.strip().isdecimal() for part in text.split(",")):
        raise click.BadParameter("give whole numbers, such as 0,1,2,3.")
    return None if text is None else [int(part) for part in text.split(",")]


def print_json(summary: Mapping[str, Any]) -> None:
    click.echo(json.dumps(plain(summary), ensure_ascii=False))


def print_summary(summary: Mapping[str, Any], as_json: bool) -> None:
    """Print a JSON object, or a line for each entry that has a value."""
    if as_json:
        return print_json(summary)
    shown = {name: value for name, value in summary.items() if value is not None}
    width = max(map(len, shown)) + 2
    return click.echo("\n".join(f"{name:{width}}{_as_text(x)}" for name, x in shown.items()))


def run_summary(run: "Run") -> dict[str, Any]:
    shown = ("status", "epochs", "best_epoch", "best_value")
    members = [{name: run_summary(member)[name] for name in shown} for member in run.members]
    return {
        "run": str(run.workdir),
        "kind": run.kind,
        "status": run.status,
        "epochs": run.history[-1]["epoch"] if run.history else 0,
        "stopped_early": run.stopped_early,
        "best_epoch": run.best_epoch,
        "monitor": (run.config["stopper"] or {}).get("monitor"),
        "best_value": run.best_value,
        "skipped_steps": run.skipped_steps,
    } | ({"members": members} if members else {})


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_as_text(item)}" for name, item in value.items())
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return "".join(f"\n  {index}: {_as_text(item)}" for index, item in enumerate(value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
