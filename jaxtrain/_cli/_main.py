"""The `jaxtrain` command: finding a sub-command, and turning its outcome into an exit status."""

import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from jaxtrain._base import DivergedError, JaxtrainError
from jaxtrain._cli._output import guard_standard_output
from jaxtrain._cli._process import tune_process
from jaxtrain._cli._signals import end_on_signals
from jaxtrain._version import __version__

_COMMANDS = {
    "demo": "Train a forecaster and a recogniser on data that comes with jaxtrain.",
    "forecast": "Train, use and test forecasters.",
    "ocr": "Train, use and test text-line recognisers.",
    "benchmark": "Score models on leaderboards' tasks, beside the published results.",
    "tasks": "Run lists of training tasks, on one machine or many.",
    "info": "Describe a run folder.",
}
_NOT_THE_INPUT = (DivergedError, TimeoutError, ConnectionError, MemoryError)
_OUT_OF_MEMORY = "There is not enough memory. Use less data, or a smaller batch or network."


class _Root(click.Group):
    """Imports a command's file only when that command is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(importlib.import_module(f"jaxtrain._cli._{cmd_name}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(
    cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="jaxtrain", message="%(prog)s %(version)s")
def root() -> None:
    """Train forecasters and text-line recognisers with JAX."""


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    log, handler = logging.getLogger("jaxtrain"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Warning: %(message)s"))
    log.addHandler(handler)
    propagated, log.propagate = log.propagate, False
    try:
        return root.main(arguments, "jaxtrain", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return 128 + signal.SIGINT
    except JaxtrainError as error:
        click.echo(f"Error: {error}", err=True)
        return 1 if isinstance(error, _NOT_THE_INPUT) else 2
    except Exception as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        click.echo(f"Error: {_OUT_OF_MEMORY}", err=True)
        return 1
    finally:
        log.removeHandler(handler)
        log.propagate = propagated


def main() -> NoReturn:
    """The entry point, which also settles what only a whole process may."""
    end_on_signals()
    tune_process()
    guard_standard_output(1 if sys.stdout else os.open(os.devnull, os.O_RDONLY))  # It is closed.
    # So that `--model module:Class` finds a file in the current folder. It comes last, so that a
    # file there can't stand in for an installed package.
    sys.path.append(os.curdir)
    try:
        status: Any = run()
    except SystemExit as stop:
        status = stop.code
    hosts = sys.modules.get("jaxtrain._parallel._hosts")
    if status and hosts and hosts.host_count() > 1:
        hosts.leave(status)
    gc.freeze()  # Or Python spends its last moments looking through all of JAX for garbage.
    sys.exit(status)
