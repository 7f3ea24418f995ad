"""Lists every public name, parameter and flag.

`python tests/released/interface.py` adds the new ones to interface.txt, and never removes a line.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import click

import jaxtrain as jt
from jaxtrain._cli._main import root
from jaxtrain.experiments._builtin._ranker import RankerOptions
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.ocr._options import OcrOptions, TestOptions
from jaxtrain.ocr._synth import SynthOptions
from jaxtrain.zoo._registry import _BUILT_IN, _YIELDING

FILE = Path(__file__).with_name("interface.txt")
# Only jaxtrain makes these, so their constructors are its own business.
MADE_BY_JAXTRAIN = {"Run", "Ensemble", "Forecaster", "Recognizer", "Scores", "Report", "Prediction"}
MADE_BY_JAXTRAIN.add("Context")
KEYWORDS = {
    "jt.forecast.train": ForecastOptions,
    "jt.ocr.train": OcrOptions,
    "jt.ocr.Recognizer.test": TestOptions,
    "jt.ocr.synth": SynthOptions,
    "ranker": RankerOptions,
}


def public_names(module=jt, prefix="jt"):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def parameters(name, function):
    """A parameter that may be given by position keeps that position."""
    found = inspect.signature(function).parameters.values()
    for place, each in enumerate(x for x in found if x.name != "self"):
        if each.kind == each.KEYWORD_ONLY:
            yield f"{name}({each.name}=)"
        elif each.kind != each.VAR_KEYWORD:
            yield f"{name}({place}: {each.name})"


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("jaxtrain.")]
    if any("__init__" in vars(base) for base in own) and cls.__name__ not in MADE_BY_JAXTRAIN:
        yield from parameters(name, cls.__init__)
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    described = (cls.__doc__ or "").partition("Attributes:\n")[2].partition("\n\n")[0]
    attributes = re.findall(r"(?m)^ +(\w+): ", described)
    for member in {*fields, *attributes, *(x for base in own for x in vars(base))}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(cls, member, None)):
                yield from parameters(f"{name}.{member}", value)


def flags(command=root, name="jaxtrain"):
    yield name
    for each in command.params:
        if isinstance(each, click.Option):
            yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts))
    for inner in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from flags(command.get_command(None, inner), f"{name} {inner}")


def interface():
    found = {*flags(), *(f"--model {name}" for name in _BUILT_IN | _YIELDING)}
    for name, options in KEYWORDS.items():
        found.update(f"{name}({field.name}=)" for field in dataclasses.fields(options))
    for name, value in public_names():
        found.add(name)
        if inspect.isclass(value):
            found.update(members(name, value))
        elif callable(value):
            found.update(parameters(name, value))
    return found


if __name__ == "__main__":
    earlier = FILE.read_text().splitlines() if FILE.exists() else []
    FILE.write_text("".join(f"{line}\n" for line in sorted({*earlier, *interface()})))
