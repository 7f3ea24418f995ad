"""`--config` files, whose settings become the defaults of a command's flags."""

from typing import Any

import click

from jaxtrain._base import InputError, local_path, suggest


def read_config(context: click.Context, _: click.Parameter, file: str | None) -> None:
    if file is None:
        return
    known = {
        spelling.lstrip("-").replace("-", "_"): parameter
        for parameter in context.command.params
        if isinstance(parameter, click.Option) and parameter.expose_value
        for spelling in (*parameter.opts, parameter.name or "")
    }
    context.default_map, context.meta["config"] = {}, file
    for key, value in _settings_in(file).items():
        parameter = known.get(key.strip().lower().lstrip("-").replace("-", "_"))
        if parameter is None:
            raise InputError(f"{file}: there is no option {key!r}.{suggest(key, known)}")
        if value in ("", "~", "null", None):
            continue
        if parameter.metavar == "KEY=VALUE" and isinstance(value, dict):
            value = [f"{name}={_as_text(item)}" for name, item in value.items()]
        if (parameter.metavar or "").endswith(",...") and isinstance(value, list):
            value = ",".join(map(_as_text, value))
        values = value if isinstance(value, list) and parameter.multiple else [value]
        try:
            if any(isinstance(item, list | dict) for item in values):
                raise click.BadParameter("give a single value.")
            values = [parameter.type.convert(str(item).strip(), None, None) for item in values]
        except click.BadParameter as error:
            raise InputError(f"{file}: option {key!r}: {error.message}") from None
        context.default_map[parameter.name or ""] = values if parameter.multiple else values[0]


def _as_text(value: Any) -> str:
    return f"[{', '.join(map(_as_text, value))}]" if isinstance(value, list) else str(value)


def _settings_in(file: str) -> dict[str, Any]:
    from jaxtrain._text import read_yaml

    # Values stay text until their flag converts them, so a column named `no` or `007` survives.
    settings = read_yaml(local_path(file), as_text=True)
    if not isinstance(settings or {}, dict):
        raise InputError(f"{file} must map options to values, with lines such as `epochs: 20`.")
    return settings or {}
