"""`jaxtrain ocr`."""

import dataclasses
from typing import Any

import click

import jaxtrain.ocr as library
from jaxtrain._base import note
from jaxtrain._cli._flags import given_flags, option_flags, training_flags
from jaxtrain._cli._output import (
    check_outputs,
    file_flag,
    json_flag,
    print_json,
    print_summary,
    run_summary,
)
from jaxtrain._cli._runtime import set_up_cpu, set_up_cpu_to_predict
from jaxtrain._tables import format_of
from jaxtrain.ocr import AlignOptions, OcrOptions, PredictOptions, SynthOptions, TestOptions

_USUAL_BATCH = 4
_KETOS_FLAGS = {
    "batch_size": ("-B",),
    "codec": ("-c",),
    "epochs": ("-N",),
    "load": ("-i",),
    "lr": ("--lrate", "-r"),
    "momentum": ("-m",),
    "normalization": ("-u",),
    "padding": ("--pad",),
    "partition": ("-p",),
    "patience": ("--lag",),
    "quit": ("-q",),
    "spec": ("-s",),
    "verbose": ("-v",),
    "weight_decay": ("-w",),
}

_inputs = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
# ketos must be told the kind of its inputs. Here each file says so itself.
_format_type = click.option(
    "-f",
    "--format-type",
    type=click.Choice(["path", "xml", "alto", "page"]),
    hidden=True,
    expose_value=False,
)


@click.group()
def ocr() -> None:
    """Train, use and test text-line recognisers.

    An INPUT is an image, a folder, an ALTO or PAGE file, or a .txt list of paths. A MODEL is a run
    folder, a kraken model file, or handwriting: the base model that comes with jaxtrain.
    """


@ocr.command()
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("--out", "-o", "--output", required=True, metavar="RUN", help="The run folder.")
@click.option("--training-data", "-t", multiple=True, metavar="INPUT", help="More lines.")
@click.option(
    "--valid", "-e", "--evaluation-data", multiple=True, metavar="INPUT", help="Validation lines."
)
@_format_type
@option_flags(OcrOptions, aliases=_KETOS_FLAGS | {"model_options": ("--model-option",)})
@training_flags
def train(
    inputs: tuple[str, ...],
    out: str,
    training_data: tuple[str, ...],
    valid: tuple[str, ...],
    threads: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a recogniser on transcribed lines."""
    if not inputs and not training_data:
        raise click.UsageError("Give at least one INPUT to train on.")
    # Convolutions scale better over CPU devices than over one device's threads.
    set_up_cpu(
        devices=options["devices"],
        threads=threads,
        resuming=out if options["resume"] else None,
        most_by_default=max(options["batch_size"] or _USUAL_BATCH, 1),
        shard=options["shard"],
    )
    lines = [*inputs, *training_data]
    run = library.train(lines, valid=valid or None, workdir=out, **given_flags(options)).run
    assert run is not None
    print_summary(run_summary(run), as_json)


@ocr.command()
@click.argument("model")
@_inputs
@option_flags(PredictOptions, aliases=_KETOS_FLAGS)
@click.option("--unsure", is_flag=True, help="List the pages instead, the most doubtful first.")
@json_flag
def predict(
    model: str, inputs: tuple[str, ...], unsure: bool, as_json: bool, **options: Any
) -> None:
    """Read lines, and print each one's path, a tab and its text.

    With --json, each character also has its confidence and position.
    """
    set_up_cpu_to_predict()
    lines = library.load(model).predict(inputs, **options)
    if unsure:
        doubts = library.unsure_pages(lines).items()
        pages = [{"page": page, "doubt": doubt} for page, doubt in doubts]
        _print_lines(lines, [f"{page}\t{x:.4f}" for page, x in doubts], as_json, pages=pages)
    else:
        _print_lines(lines, [f"{x.name}\t{x.text}" for x in lines if not x.problem], as_json)


@ocr.command()
@click.argument("model")
@_inputs
@option_flags(AlignOptions, aliases=_KETOS_FLAGS)
@json_flag
def align(model: str, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find word boxes for the text that is there, and print the lines that it doesn't fit.

    With --json, every line is printed, with the position of each character.
    """
    set_up_cpu_to_predict()
    lines = library.load(model).align(inputs, **options)
    _print_lines(lines, [f"{x.name}\t{x.problem}" for x in lines if x.problem], as_json)


def _print_lines(
    lines: list[library.Prediction], rows: list[str], as_json: bool, **more: Any
) -> None:
    if as_json:
        print_json({"lines": [dataclasses.asdict(line) for line in lines], **more})
    elif rows:
        click.echo("\n".join(rows))


@ocr.command()
@click.argument("model")
@_inputs
@_format_type
@option_flags(TestOptions, aliases=_KETOS_FLAGS)
@click.option("--html", metavar="FILE", help="Also write a page that shows the worst lines.")
@file_flag("--per-line", format_of, "Also write every line, worst first, as CSV, Parquet or .xlsx.")
@json_flag
def test(
    model: str,
    inputs: tuple[str, ...],
    html: str | None,
    per_line: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score a recogniser on transcribed lines that it has not learnt."""
    check_outputs([html, per_line], [*inputs, options["ngram_text"]], model)
    set_up_cpu_to_predict()
    report = library.load(model).test(inputs, per_line=per_line, **options)
    if as_json:
        print_json(report)
    else:
        click.echo(report)
    if html is not None:
        report.write_html(html)
    learnt = report["learnt_left_out"] + report["learnt_scored"]
    if per_line is not None and learnt:
        note(f"{per_line} includes {learnt} lines that the model has learnt, and marks them.")


@ocr.command()
@click.argument("run")
@click.argument("file", metavar="FILE.safetensors")
@click.option("--overwrite", is_flag=True, help="Replace the file, if there is one.")
@json_flag
def export(run: str, file: str, overwrite: bool, as_json: bool) -> None:
    """Write the best epoch of RUN as a model for kraken 7."""
    check_outputs([file], [], run)
    recognizer = library.load(run)
    recognizer.export(file, overwrite=overwrite)
    member = {"member": recognizer.best} if isinstance(recognizer, library.Ensemble) else {}
    print_summary({"file": file} | member, as_json)


@ocr.command()
@click.argument("text")
@click.option("--out", required=True, metavar="DIR", help="The folder for the lines.")
@option_flags(SynthOptions)
@json_flag
def synth(text: str, out: str, as_json: bool, **options: Any) -> None:
    """Draw the lines of the file TEXT as worn print or handwriting, to train on."""
    print_summary({"folder": out, "lines": len(library.synth(text, out, **options))}, as_json)
