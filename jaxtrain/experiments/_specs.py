"""A spec names a class and its arguments: `{"class": "package.module:Name", "kwargs": {...}}`."""

import contextlib
import copy
import inspect
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain._base import InputError, JaxtrainError, suggest

Spec = dict[str, Any]

PLACEHOLDERS = {"<MODEL>": "model", "<DATASET>": "dataset", "<PRED>": "pred"}
_OFFERED = ("recorder", *PLACEHOLDERS.values())
_METHODS = {"model": ("fit", "predict"), "record": ("generate",)}
_BUILT_IN_PACKAGE = "jaxtrain.experiments._builtin"
BUILT_IN = {
    "model": {
        "forecaster": "_forecasting:ForecastModel",
        "recognizer": "_recognition:RecognitionModel",
        "ranker": "_ranker:Ranker",
        "joined": "_joined:Joined",
        "benchmark-entrant": "_benchmark:Scored",
    },
    "dataset": {
        "series": "_forecasting:Series",
        "lines": "_recognition:Lines",
        "cross-section": "_cross_section:CrossSection",
        "benchmark-task": "_benchmark:TaskData",
    },
    "reweighter": {"recency": "_reweighters:Recency", "by-value": "_reweighters:ByValue"},
    "record": {
        "predictions": "_records:Predictions",
        "forecast-metrics": "_records:ForecastMetrics",
        "ocr-report": "_records:RecognitionReport",
        "signal": "_records:Signal",
        "portfolio": "_records:Portfolio",
    },
}


def check_spec(spec: Any, role: str) -> Spec:
    """Return a spec in its usual form. Raises unless its class exists and takes its arguments."""
    spec = {"class": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, dict):
        raise InputError(f"give a class and its kwargs, or just a name; got {spec!r:.60}.")
    check_keys(spec, ("class", "kwargs"), required=("class",))
    kwargs = {} if spec.get("kwargs") is None else spec["kwargs"]
    if not isinstance(kwargs, dict):
        raise InputError(f"kwargs must map names to values; got {kwargs!r:.60}.")
    made = find(spec["class"], role)
    for method in _METHODS.get(role, ()) if isinstance(made, type) else ():
        if not hasattr(made, method) and not hasattr(made, "__getattr__"):
            raise InputError(f"{spec['class']} is no {role}, since it has no method {method}.")
    _check_arguments(made, kwargs, _OFFERED if role == "record" else ())
    if spec["class"] in BUILT_IN[role]:
        made(**kwargs)  # These read no data yet, and check their values.
    return {key: value for key, value in spec.items() if key == "class" or kwargs}


def check_keys(given: Mapping[str, Any], known: Any, required: Any = ()) -> None:
    for key in given:
        if key not in known:
            listing = f"The keys are {', '.join(known)}." if known else "It takes none."
            raise InputError(f"there is no key {key!r}.{suggest(key, known)} {listing}")
    for key in required:
        if key not in given:
            raise InputError(f"the key {key!r} is missing. Add it.")


def find(name: Any, role: str) -> Any:
    """Import the class that a spec names."""
    short = BUILT_IN[role]
    if isinstance(name, str) and name in short:
        return imported(f"{_BUILT_IN_PACKAGE}.{short[name]}")
    if not isinstance(name, str) or ":" not in name:
        raise InputError(
            f"there is no built-in {role} {name!r}.{suggest(name, short)} "
            f"Choose from {', '.join(short)}, or write package.module:Name."
        )
    return imported(name)


def imported(path: str) -> Any:
    module, _, name = path.partition(":")
    loaded = None
    try:
        loaded = pkgutil.resolve_name(f"{module}:")
        found = pkgutil.resolve_name(f"{module}:{name}")
    except JaxtrainError:
        raise
    except Exception as error:  # Importing runs the user's code.
        advice = suggest(name, dir(loaded)) if loaded else " Put its module on the Python path."
        raise InputError(f"{path} can't be imported ({error}).{advice}") from error
    if not callable(found):
        raise InputError(f"{path} is not a class or a function.")
    return found


def path_of(named: Any) -> str | None:
    """Return the path by which a class or function can be imported, if there is one.

    One of jaxtrain's goes by its short name or its public path, which no release changes.
    """
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", None)
    paths = [f"{module}:{name}"]
    if str(module).startswith("jaxtrain."):
        for short, place in itertools.chain(*map(dict.items, BUILT_IN.values())):
            if paths[0] == f"{_BUILT_IN_PACKAGE}.{place}":
                return short
        paths.insert(0, f"{str(module).partition('._')[0]}:{name}")
    for path in paths:
        with contextlib.suppress(InputError):
            if imported(path) is named:
                return path
    return None


def specs_of(task: Mapping[str, Any]) -> list[tuple[str, Spec]]:
    """Return the role and the spec of each class that a checked task names."""
    specs = [(role, task[role]) for role in ("model", "dataset", "reweighter") if role in task]
    return specs + [("record", spec) for spec in task.get("record", ())]


def build(spec: Spec, role: str, offers: Mapping[str, Callable[[], Any]] | None = None) -> Any:
    """Make what a spec names. `offers` fill placeholders, and arguments of the same names."""
    made, kwargs = find(spec["class"], role), copy.deepcopy(spec.get("kwargs", {}))
    if offers is None:
        return made(**kwargs)
    return made(**wanted(made, offers, but=kwargs), **_filled(kwargs, offers))


def wanted(
    function: Callable, offers: Mapping[str, Callable[[], Any]], but: Any = (), rest: Any = ()
) -> dict[str, Any]:
    """Return the offers that `function` names, and if it takes any keyword, also the `rest`."""
    named, takes_any = _parameters(function)
    taken = [x for x in offers if x not in but and (x in named or (takes_any and x in rest))]
    return {name: offers[name]() for name in taken}


def _filled(value: Any, offers: Mapping[str, Callable[[], Any]]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, offers) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, offers) for item in value]
    return offers[PLACEHOLDERS[value]]() if value in PLACEHOLDERS else value


def _check_arguments(made: Callable, kwargs: dict[str, Any], offered: Any) -> None:
    named, takes_any = _parameters(made)
    required = [name for name, x in named.items() if x.default is x.empty and name not in offered]
    check_keys(kwargs, [*named, *kwargs] if takes_any else named, required)


def _parameters(function: Callable) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that can be given by name, and whether any other name is taken."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}, True
    named = {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    return named, any(x.kind is x.VAR_KEYWORD for x in parameters)
