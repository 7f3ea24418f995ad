"""Finding a network by its name or import path, and building it."""

import importlib.metadata
import inspect
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from flax import nnx

from jaxtrain._base import InputError, InputTypeError, PathLike, local_path, suggest
from jaxtrain._run import CONFIG

ENTRY_POINTS = "jaxtrain.zoo"

_BUILT_IN = {
    "blend": "jaxtrain.zoo._blend:Blend",
    "chronos-2": "jaxtrain.zoo._chronos:Chronos2",
    "chronos-3": "jaxtrain.zoo._chronos3:Chronos3",
    "conformer": "jaxtrain.zoo._conformer:Conformer",
    "cycles": "jaxtrain.zoo._cycles:Cycles",
    "deepar": "jaxtrain.zoo._deepar:DeepAR",
    "dlinear": "jaxtrain.zoo._dlinear:DLinear",
    "feedforward": "jaxtrain.zoo._feedforward:FeedForward",
    "itransformer": "jaxtrain.zoo._itransformer:ITransformer",
    "nbeats": "jaxtrain.zoo._nbeats:NBeats",
    "nbeats-interpretable": "jaxtrain.zoo._nbeats:InterpretableNBeats",
    "nhits": "jaxtrain.zoo._nhits:NHiTS",
    "patchtst": "jaxtrain.zoo._patchtst:PatchTST",
    "ppocrv6": "jaxtrain.zoo._ppocr._network:PPOCRv6",
    "seasonal-naive": "jaxtrain.zoo._seasonal_naive:SeasonalNaive",
    "tide": "jaxtrain.zoo._tide:TiDE",
    "timesfm-2.5": "jaxtrain.zoo._timesfm:TimesFM",
    "tsmixer": "jaxtrain.zoo._tsmixer:TSMixer",
}
_COMBINATIONS = {"best": "blend+chronos-2+timesfm-2.5"}
_REGISTERED: dict[str, type] = {}
_PRETRAINED_RUN = "jaxtrain.zoo._pretrained_run:PretrainedRun"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")

Network = TypeVar("Network", bound=type)


def register(name: str) -> Callable[[Network], Network]:
    """Return a class decorator that makes a Flax module available as `model=name`.

    Registering a name again replaces the earlier class, so a notebook cell can be re-run.

    Args:
        name: Any name without a colon, other than a built-in network's.

    Examples:
        >>> @jt.zoo.register("my-linear")
        ... class Linear(jt.zoo.ForecastNet):
        ...     def __init__(self, spec, *, rngs):
        ...         shape = (spec.horizon, spec.outputs)
        ...         self.layer = nnx.LinearGeneral(spec.history, shape, rngs=rngs)
        ...
        ...     def __call__(self, window):
        ...         return self.layer(window.target)
        >>> "my-linear" in jt.zoo.names()
        True
    """
    if not isinstance(name, str) or not name or ":" in name:
        raise InputError(f'Give a name without a colon: @jt.zoo.register("name"); got {name!r}.')
    if name in _BUILT_IN or name in _COMBINATIONS:
        raise InputError(f"{name!r} is a built-in network. Choose another name.")

    def add(network: Network) -> Network:
        _REGISTERED[name] = _checked(network, name)
        return network

    return add


def names() -> list[str]:
    """Return the names of the built-in, registered and installed networks, sorted.

    One of them, `best`, stands for a combination.

    Examples:
        >>> [name for name in jt.zoo.names() if name.startswith("nbeats")]
        ['nbeats', 'nbeats-interpretable']
    """
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS).names
    return sorted({*_BUILT_IN, *_COMBINATIONS, *_REGISTERED, *installed})


def network_names() -> list[str]:
    """Return those of `names` that stand for one network."""
    return [name for name in names() if name not in _COMBINATIONS]


def find_network(model: str | type, path: str | None = None) -> Any:
    """Return the class that `model` stands for. `path` is where a run recorded it to be."""
    if isinstance(model, os.PathLike):
        model = _absolute(model)
    if not isinstance(model, str):
        return _checked(model, "model")
    if model in _REGISTERED:
        return _REGISTERED[model]
    if model in _BUILT_IN:  # A recorded path means the user's own network, whatever its name.
        return _imported(path or _BUILT_IN[model])
    if ":" in model and "://" not in model and not Path(model).is_dir():
        return _imported(model)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS, name=model):
        return _imported(entry.value)
    if path is not None:
        return _imported(path)
    if model in _COMBINATIONS:
        raise InputError(
            f"{model!r} is the combination {_COMBINATIONS[model]}, and here only one network will "
            "do. Name one."
        )
    if "/" in model or any(Path(model, name).is_file() for name in (CONFIG, "run.json")):
        return _imported(_PRETRAINED_RUN).bound_to(_folder_or_repository(model))
    raise InputError(
        f"There is no network {model!r}.{suggest(model, names())} "
        f"Choose from {', '.join(names())}, or give package.module:Class or a pretrained "
        "model's folder."
    )


def _folder_or_repository(model: str) -> str:
    """`runs/bsae` is a misspelt folder, and nothing to download, if `runs` has other runs."""
    is_local = Path(model).exists() or any(Path(model).parent.glob("*/run.json"))
    return model if _REPOSITORY.fullmatch(model) and not is_local else _absolute(model)


def _absolute(folder: PathLike) -> str:
    return str(local_path(folder).resolve())


def registered_at(path: str | None) -> Any:
    """Return the built-in or registered network that has this import path, or else None."""
    if path in _BUILT_IN.values():
        return _imported(str(path))
    return next((x for x in _REGISTERED.values() if _path_of(x) == path), None)


def _path_of(network: type) -> str:
    return f"{network.__module__}:{network.__qualname__}"


def networks_in(model: Any) -> list[Any]:
    """Return the members of a combination, which is `"a+b"` or a list, or else the one network."""
    if isinstance(model, list | tuple) and model:
        return [network for part in model for network in networks_in(part)]
    if isinstance(model, os.PathLike):
        return [_absolute(model)]
    if isinstance(model, str) and "+" in model and not (model in names() or Path(model).is_dir()):
        return networks_in([part.strip() for part in model.split("+")])
    if isinstance(model, str) and model in _COMBINATIONS:
        return networks_in(_COMBINATIONS[model])
    return [model]


def identify_network(model: str | type) -> dict[str, str]:
    """Return the arguments with which `find_network` gives this network in another process."""
    network = find_network(model)
    if hasattr(network, "pretrained_at"):
        return {"model": network.pretrained_at}
    path = _path_of(network)
    if isinstance(model, str):
        return {"model": model} if model in _BUILT_IN else {"model": model, "path": path}
    registered = [name for name, other in _REGISTERED.items() if other is network]
    return {"model": registered[0] if registered else path, "path": path}


def model_for(identity: Mapping[str, str]) -> str | type:
    """Return a `model` for what `identify_network` gave: its name if that will do, or its class."""
    network, name = find_network(**identity), identity["model"]
    is_known = name in network_names() and find_network(name) is network
    return name if is_known else network


def options_of(network: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `options` that the network's constructor takes."""
    parameters = inspect.signature(network.__init__).parameters  # type: ignore[misc]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def check_network_options(network: type, options: Mapping[str, Any]) -> None:
    """Raise unless the network's constructor takes these options, of these kinds."""
    parameters = list(inspect.signature(network.__init__).parameters.values())[2:]  # type: ignore[misc]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = {each.name: each.default for each in parameters if each.name != "rngs"}
    if len(known) == len(parameters):
        raise InputTypeError(f"{network.__name__} must be built as (spec, *, rngs, **options).")
    for name, value in options.items():
        if name not in known:
            listing = f"It takes {', '.join(known)}." if known else "It takes none."
            raise InputError(f"{network.__name__} has no option {name!r}. {listing}")
        if network.__module__.startswith("jaxtrain.") and not _is_like(value, known[name]):
            kind = "text" if isinstance(known[name], str) else "a positive value"
            raise InputError(
                f"{network.__name__}'s option {name} must be {kind} like its default, "
                f"{known[name]!r}; got {value!r}."
            )


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, tuple):
        is_list = isinstance(value, list | tuple) and len(value) > 0
        return is_list and all(_is_like(item, default[0]) for item in value)
    if isinstance(default, float):
        return isinstance(value, int | float) and value >= 0
    if isinstance(default, str):
        return isinstance(value, str | os.PathLike)
    return type(value) is type(default) and (type(value) is not int or value > 0)


def _imported(path: str) -> Any:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Can't import the network {path} ({error}). Put its module on the Python path or, "
            "if a script or notebook defines it, run that definition first."
        ) from error
    return _checked(found, path)


def _checked(network: Any, name: str) -> Any:
    if not (isinstance(network, type) and issubclass(network, nnx.Module)):
        raise InputTypeError(f"{name} must be a subclass of flax.nnx.Module; got {network!r:.60}.")
    return network
