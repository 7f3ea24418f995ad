"""`jaxtrain info`."""

import click

from jaxtrain._cli._output import check_outputs, json_flag, plot_flag, print_summary, run_summary
from jaxtrain._run import RunFolder, load_run


@click.command()
@click.argument("run")
@plot_flag("its curves")
@json_flag
def info(run: str, plot: str | None, as_json: bool) -> None:
    """Describe the run folder RUN. With --json, that includes its whole configuration."""
    check_outputs([plot], [], run)
    loaded = load_run(run)
    recorded = RunFolder(loaded.workdir or run).read_info()
    summary = run_summary(loaded) | {"best": loaded.best}
    shown = ("devices", "processes", "format", "versions", *["config"] * as_json)
    print_summary(summary | {name: recorded.get(name) for name in shown}, as_json)
    if plot:
        loaded.plot(file=plot)
