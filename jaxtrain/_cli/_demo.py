"""`jaxtrain demo`."""

import click

from jaxtrain._base import OccupiedError, local_path, write_whole
from jaxtrain._cli._runtime import set_up_cpu
from jaxtrain._demo import forecast_co2, read_lines

_REPORT = "report.txt"
_TITLE = "jaxtrain demo"
_WRITTEN = ("forecast", "forecast.png", "lines", "ocr", _REPORT)


@click.command()
@click.option("--out", default="runs/demo", show_default=True, metavar="DIR", help="Where to work.")
def demo(out: str) -> None:
    """Train a forecaster and a recogniser, reload them, and test them on held-out data."""
    folder = local_path(out)
    report = folder / _REPORT
    is_ours = report.is_file() and report.read_bytes().startswith(_TITLE.encode())
    for name in () if is_ours else _WRITTEN:
        if (folder / name).exists():
            raise OccupiedError(f"The demo would replace {folder / name}. Choose another --out.")
    write_whole(report, f"{_TITLE}\n".encode())
    set_up_cpu(most_by_default=4)
    text = "\n\n".join("\n".join(job(folder)) for job in (forecast_co2, read_lines))
    write_whole(report, f"{_TITLE}\n\n{text}\n".encode())
    click.echo(f"\n{text}")
