"""Flags made from the library's option classes."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from jaxtrain._cli._config import read_config
from jaxtrain._cli._output import as_indices, json_flag
from jaxtrain._cli._programs import keep_no_programs
from jaxtrain._parallel import connect_hosts
from jaxtrain._text import parse_setting
from jaxtrain._train import declaration

_ONE_WAY = (
    "resume",
    "force_resume",
    "overwrite",
    "verbose",
    "full_batch",
    "profile",
    "watch",
    "keep_text",
    "plain_text",
)
_PLACE = (
    "coordinator",
    "num_processes",
    "process_id",
    "local_device_ids",
    "coordinator_bind_address",
)


def option_flags(
    options: type,
    *,
    without: Collection[str] = (),
    aliases: Mapping[str, tuple[str, ...]] | None = None,
) -> Callable:
    """Return a decorator that adds a flag for each field. A job's own come first in the help."""
    hints = typing.get_type_hints(options)
    order = [name for cls in options.__mro__ for name in _declared_in(cls)]
    fields = [field for field in dataclasses.fields(options) if field.name in order]
    fields.sort(key=lambda field: order.index(field.name))

    def add(command: Callable) -> Callable:
        for field in reversed(fields):
            if field.name not in without:
                declared = declaration(options, field.name)
                flags = (*declared["flags"], *(aliases or {}).get(field.name, ()))
                command = _flag(field, hints[field.name], {**declared, "flags": flags})(command)
        return command

    return add


def training_flags(command: Callable) -> Callable:
    """Add the flags that only a process has, to a command that trains."""
    threads = click.option("--threads", type=click.IntRange(min=1), help="CPU threads to use.")
    config = click.option(
        "--config",
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=read_config,
        help="A YAML or JSON file of these options. Flags override it.",
    )
    hosts = [
        click.option("--coordinator", metavar="HOST:PORT", help="Train on many hosts: process 0."),
        click.option("--num-processes", type=int, metavar="N", help="How many processes join."),
        click.option("--process-id", type=int, metavar="I", help="Which this one is, from 0."),
        click.option("--distributed", is_flag=True, help="Let JAX find those three by itself."),
        click.option(
            "--local-device-ids",
            metavar="I,...",
            callback=as_indices,
            help="This process's GPUs.  [default: all, or one under Slurm or Open MPI]",
        ),
        click.option(
            "--coordinator-bind-address",
            metavar="HOST:PORT",
            help="Where process 0 listens.  [default: --coordinator, if that is its address]",
        ),
    ]

    @functools.wraps(command)
    def connected(**given: Any) -> Any:
        place = {name: given.pop(name) for name in _PLACE}
        detect = given.pop("distributed")
        if detect or any(value is not None for value in place.values()):
            keep_no_programs()
            connect_hosts(**place, detect=detect)
        if given.get("force_resume"):
            given["resume"] = True
            source = click.core.ParameterSource.COMMANDLINE
            click.get_current_context().set_parameter_source("resume", source)
        return command(**given)

    flags = [threads, *hosts, config, json_flag]
    return functools.reduce(lambda inner, flag: flag(inner), reversed(flags), connected)


def _declared_in(cls: type) -> list[str]:
    fields = getattr(cls, "__dataclass_fields__", {})
    return [name for name in vars(cls).get("__annotations__", ()) if fields[name].metadata]


def _flag(field: dataclasses.Field, hint: Any, declared: Mapping[str, Any]) -> Callable:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    flag = f"--{field.name.replace('_', '-')}"
    settings: dict[str, Any] = {"help": declared["help"], "metavar": declared["metavar"]}
    if field.default is dataclasses.MISSING:
        settings["required"] = True
    else:
        settings |= {"default": field.default, "show_default": bool(field.default)}
    if hint is bool:
        flag += "" if field.name in _ONE_WAY else f"/--no-{flag[2:]}"
        settings["is_flag"] = True
    elif typing.get_origin(hint) is tuple:
        settings |= {"multiple": True, "type": str}
    elif typing.get_origin(hint) is Mapping:
        settings |= {"multiple": True, "type": str, "metavar": "KEY=VALUE", "callback": _as_mapping}
    else:
        # The library checks choices, since it also knows their other spellings.
        settings["type"] = hint if hint in (int, float) else str
        if declared["choices"]:
            settings["metavar"] = f"[{'|'.join(declared['choices'])}]"
    return click.option(flag, *declared["flags"], field.name, **settings)


def _as_mapping(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    mapping = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} must be written KEY=VALUE.")
        mapping[key.strip().replace("-", "_")] = parse_setting(text)
    return mapping


def given_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the flags that are at their defaults, since a run that goes on has its own."""
    source = click.get_current_context().get_parameter_source
    unset = click.core.ParameterSource.DEFAULT
    return {name: value for name, value in options.items() if source(name) is not unset}
