"""The models that a benchmark compares."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._text import parse_setting
from jaxtrain.experiments._own_parts import label_of, restore_parts, store_parts
from jaxtrain.experiments._specs import path_of
from jaxtrain.experiments._tasks import as_data, located
from jaxtrain.forecast import DataOptions, ForecastOptions, check_options
from jaxtrain.ocr import OcrOptions, ReadOptions, check_decoding
from jaxtrain.zoo import (
    ForecastNet,
    RecognizerNet,
    check_network_options,
    find_network,
    identify_network,
    network_names,
    networks_in,
)

DEFAULT, BASELINE = "default", "seasonal-naive"
_SET_BY_THE_BENCHMARK = {"horizon", "seed", "resume", "overwrite"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entrant:
    """A model with its options, for one kind of task. It is JSON data.

    Attributes:
        network: The arguments of `find_network`, or nothing for a VGSL recogniser. For a
            combination, it has a list of them as `members`.
        options: Those of training.
        reading: Those with which a recogniser is tested, such as `ngram`.
    """

    kind: str
    network: dict[str, Any]
    options: dict[str, Any]
    reading: dict[str, Any]

    @property
    def is_baseline(self) -> bool:
        return self.network == {"model": BASELINE} and not self.options

    def training_options(self) -> dict[str, Any]:
        """Return the options with `model`, in which a user's network is its class."""
        if not self.network:
            return dict(self.options)
        members = self.network.get("members", [self.network])
        models = [find_network(**x) if "path" in x else x["model"] for x in members]
        return {"model": models if len(models) > 1 else models[0], **self.options}


def enter(model: Any, kinds: set[str]) -> tuple[str, list[Entrant]]:
    """Return a model's label, and an entrant for each of these kinds of task that it can do."""
    label, model, options = _parts_of(model)
    with located(f"The model {label!r}"):
        if fixed := set(options) & _SET_BY_THE_BENCHMARK:
            raise InputError(f"leave out {min(fixed)}, which the benchmark sets.")
        options = as_data(store_parts(options))
        if model == DEFAULT:
            entrants = []
            if "forecasting" in kinds:
                entrants.append(_forecaster(_default_forecaster(options), options))
            if "recognition" in kinds:
                entrants.append(_recogniser(None, options))
            return label, entrants
        if isinstance(model, str) and (model == "kraken" or model.startswith("[")):
            entrant = _recogniser(None, options | {"spec": model})
        elif len(networks_in(model)) == 1 and _reads_lines(find_network(model), kinds):
            entrant = _recogniser(model, options)
        else:
            entrant = _forecaster(model, options)
        if entrant.kind not in kinds:
            raise InputError(f"it is for {entrant.kind}, and no task is. Leave it out, or add one.")
        return label, [entrant]


def parse_forecaster(text: str) -> tuple[str, dict[str, Any]]:
    """Return the label and the options of training that a text such as `nbeats width=8` gives."""
    label, model, options = _parts_of(text)
    options = _with_model_options(options, ForecastOptions)
    return label, options if model == DEFAULT else options | {"model": model}


def _default_forecaster(options: dict[str, Any]) -> Any:
    """A run to start from has its own networks."""
    if options.get("load"):
        return check_options({"load": options["load"]}, None).model
    return ForecastOptions.model


def _reads_lines(network: type, kinds: set[str]) -> bool:
    """A plain Flax module may be either kind of network."""
    is_plain = not issubclass(network, ForecastNet | RecognizerNet)
    return "forecasting" not in kinds if is_plain else issubclass(network, RecognizerNet)


def _parts_of(model: Any) -> tuple[str, Any, dict[str, Any]]:
    if isinstance(model, str):
        name, *pairs = re.split(r"\s+(?=[\w-]+=)", model.strip())
        texts = dict(pair.split("=", 1) for pair in pairs)
        label = texts.pop("name", model.strip()).strip("\"'")
        return label, name, {key.replace("-", "_"): parse_setting(x) for key, x in texts.items()}
    options = dict(model) if isinstance(model, Mapping) else {"model": model}
    model, label = options.pop("model", DEFAULT), options.pop("name", None)
    if not all(isinstance(each, str | type) for each in networks_in(model)):
        raise InputTypeError(f"A model is a name, a class or a dict; got {model!r:.60}.")
    name = "+".join(x if isinstance(x, str) else x.__name__ for x in networks_in(model))
    model = networks_in(model)[0] if len(networks_in(model)) == 1 else model
    words = [name, *(f"{key}={label_of(key, x)}" for key, x in options.items())]
    return str(label or " ".join(words)), model, options


def _forecaster(model: Any, options: dict[str, Any]) -> Entrant:
    if misplaced := set(options) & set(vars(DataOptions())):
        raise InputError(f"{min(misplaced)} says how to read the data, which is up to the task.")
    options = _with_model_options(options, ForecastOptions)
    # The task's horizon is not known yet. A run to start from has its own.
    horizon = {} if options.get("load") else {"horizon": 1}
    check_options({"model": model, **horizon, **restore_parts(options)}, None)
    return _entrant("forecasting", model, options, {})


def _recogniser(model: Any, options: dict[str, Any]) -> Entrant:
    reading = {
        key: options[key] for key in options if key in _names(ReadOptions) - _names(OcrOptions)
    }
    options = {key: options[key] for key in options if key not in reading}
    chosen = ReadOptions.from_keywords(reading)
    if model is not None:
        check_decoding(find_network(model), chosen)
        options = _with_model_options(options, OcrOptions)
        check_network_options(find_network(model), options.get("model_options", {}))
    restored = restore_parts(options)
    OcrOptions.check_own_optimizer(restored)
    OcrOptions.from_keywords({"model": model, **restored}).check(None)
    return _entrant("recognition", model, options, reading)


def _entrant(kind: str, model: Any, options: dict[str, Any], reading: dict[str, Any]) -> Entrant:
    network: dict[str, Any] = {}
    if model is not None:
        members = [_identified(member) for member in networks_in(model)]
        network = {"members": members} if len(members) > 1 else members[0]
    return Entrant(kind=kind, network=network, options=options, reading=reading)


def _identified(model: Any) -> dict[str, Any]:
    """Return the arguments of `find_network`. One of jaxtrain's own goes by a public name."""
    network, arguments = find_network(model), identify_network(model)
    if "<locals>" in arguments["model"]:
        raise InputError(
            "a class inside a function can't be found by its name. Define it at the top level, or "
            "give it one with @jt.zoo.register."
        )
    if find_network(**arguments) is not network:
        raise InputError(f"{arguments['model']} has been defined again since. Give the new class.")
    if "path" in arguments and network.__module__.startswith("jaxtrain."):
        named = (name for name in network_names() if find_network(name) is network)
        return {"model": next(named, path_of(network))}
    return arguments


def _with_model_options(options: dict[str, Any], training: type) -> dict[str, Any]:
    """What is not an option of training is an argument of the network."""
    own = {key: x for key, x in options.items() if key not in _names(training)}
    rest = {key: x for key, x in options.items() if key not in own}
    return rest | {"model_options": rest.get("model_options", {}) | own} if own else rest


def _names(options: type) -> set[str]:
    return {field.name for field in dataclasses.fields(options)}
