"""What commands print, and the flags that several of them share."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxtrain._base import StorageError, check_not_inputs, format_of, plain

if TYPE_CHECKING:
    from jaxtrain._run import Run

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class _StandardOutput(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            # Or Python would try again as it exits, and print a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` has.
                raise
            raise StorageError(
                f"The output could not be written ({error.strerror}), so it is not complete. "
                "Check the free disk space."
            ) from error


def guard_standard_output(descriptor: int) -> None:
    """Make a failed write an error. The buffer, unlike a bare file, goes on after a short one."""
    buffer = io.BufferedWriter(_StandardOutput(descriptor, "w", closefd=False))
    # Results are data, so they are UTF-8 whatever the locale. Odd bytes in paths pass through.
    sys.stdout = io.TextIOWrapper(buffer, "utf-8", "surrogateescape", line_buffering=True)


def print_pieces(pieces: Iterable[str]) -> None:
    sys.stdout.writelines(pieces)
    sys.stdout.flush()


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[Any], run: str | None) -> None:
    """Raise, before any work is done, if a file to write is an input, or is part of the run."""
    from jaxtrain._run import RunFolder

    if files := list(filter(None, outputs)):
        folders = [RunFolder(run), RunFolder(run).replaced] if run and Path(run).is_dir() else []
        config = click.get_current_context().meta.get("config")
        inputs = [*inputs, run, config, *(file for x in folders for file in x.own_files())]
        check_not_inputs(files, inputs)
        if len(set(map(os.path.realpath, files))) < len(files):
            raise click.UsageError(f"{files[0]} is named for two outputs. Give each its own file.")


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
