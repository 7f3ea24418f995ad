"""`jaxtrain ocr`."""

from typing import Any

import click

import jaxtrain.ocr as library
from jaxtrain._cli._flags import json_flag, option_flags, training_flags
from jaxtrain._cli._output import print_summary, run_summary
from jaxtrain._cli._runtime import set_up_cpu
from jaxtrain.ocr._options import GT_SUFFIX, OcrOptions
from jaxtrain.ocr._text import FORMS

_inputs = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
_MOST_DEVICES_TO_READ_ON = 8


@click.group()
def ocr() -> None:
    """Train, use and test text-line recognisers.

    An INPUT is an image, a folder of images, or a .txt list of paths.
    """


@ocr.command()
@_inputs
@click.option("--out", required=True, metavar="RUN", help="The run folder.")
@click.option("--valid", multiple=True, metavar="INPUT", help="Lines to validate on.")
@option_flags(OcrOptions)
@training_flags
def train(
    inputs: tuple[str, ...],
    out: str,
    valid: tuple[str, ...],
    threads: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a recogniser on transcribed lines."""
    # Convolutions scale better over CPU devices than over one device's threads.
    set_up_cpu(
        devices=options["devices"],
        threads=threads,
        resuming=out if options["resume"] else None,
        most_by_default=max(options["batch_size"], 1),
    )
    recognizer = library.train(inputs, valid=valid or None, workdir=out, **options)
    print_summary(run_summary(recognizer.run), as_json)


@ocr.command()
@click.argument("model")
@_inputs
def predict(model: str, inputs: tuple[str, ...]) -> None:
    """Read lines, and print each one's path, a tab and its text."""
    set_up_cpu(most_by_default=_MOST_DEVICES_TO_READ_ON)
    for line in library.load(model).predict(inputs):
        click.echo(f"{line.name}\t{line.text}")


@ocr.command()
@click.argument("model")
@_inputs
@click.option("--normalization", metavar=f"[{'|'.join(FORMS)}]", help="[default: the model's]")
@click.option("--gt-suffix", default=GT_SUFFIX, show_default=True, help="How transcriptions end.")
@json_flag
def test(model: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score a recogniser on transcribed lines."""
    set_up_cpu(most_by_default=_MOST_DEVICES_TO_READ_ON)
    print_summary(library.load(model).test(inputs, **options), as_json)
