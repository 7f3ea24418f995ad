"""Starting from a trained run, on longer or other series."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrain._base import InputError, PathLike, plain
from jaxtrain._model import Model, assign
from jaxtrain._parallel import on_leader
from jaxtrain._run import RunFolder
from jaxtrain.forecast import _saved
from jaxtrain.forecast._encoding import Encoding, embedding_size, learn_encodings
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._frequency import Frequency
from jaxtrain.forecast._holidays import checked_code
from jaxtrain.forecast._input._options import COVARIATE_ROLES, names_in
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._panel import Panel
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.zoo import identify_network, model_for, networks_in

_SHARE_OF_THE_EPOCHS, _PATIENCE = 1 / 4, 2


def with_model_of(workdir: PathLike, given: dict[str, Any]) -> dict[str, Any]:
    """Add a run's networks, and what they share, to the options. Raises for any contradiction."""
    configs = [config for _, config in networks_of(workdir)]
    recipes = [Recipe.from_config(config["task"]) for config in configs]
    models = [model_for(recipe.network) for recipe in recipes]
    each = [settings_of(*pair) for pair in zip(recipes, configs, strict=True)]
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        theirs = [own[name] for own in each if name in own]
        if name == "model":
            _check(workdir, name, _names_of(value), [_names_of(models)])
        elif name == "model_options":
            for key, x in dict(value).items():
                _check(workdir, key, x, [own.get(key, "its default") for own in theirs])
        elif name in COVARIATE_ROLES:
            _check(workdir, name, sorted(names_in(value)), list(map(sorted, theirs)))
        elif name == "freq" and (freq := recipes[0].schema.get("freq")):
            _check(workdir, name, str(Frequency.parse(value)), [freq])
        elif theirs:
            _check(workdir, name, checked_code(value) if name == "holidays" else value, theirs)
    shared = {role: max((own[role] for own in each), key=len) for role in COVARIATE_ROLES}
    shared |= {"horizon": recipes[0].horizon, "holidays": recipes[0].holidays}
    # These have defaults of their own, so later on nothing tells whether they were given.
    trained = next((config for config in configs if "epochs" in config), None)
    usual = {} if trained is None else _optimising(trained)
    return usual | given | shared | {"model": models}


def with_settings_of(options: ForecastOptions) -> ForecastOptions:
    """Take over the settings of the one network that `options.load` has."""
    ((_, config),) = networks_of(options.load)
    recipe = Recipe.from_config(config["task"])
    options = options.with_defaults(**_training(config, recipe))
    return dataclasses.replace(options, **settings_of(recipe, config))


def networks_of(workdir: PathLike) -> list[tuple[str, dict[str, Any]]]:
    """Return the folder and the configuration of a run's network, or of each in a combination."""
    return on_leader(lambda: _saved.networks_of(RunFolder(workdir)))


def settings_of(recipe: Recipe, config: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the network was built with."""
    same = "horizon context season head scaling holidays together model_options"
    settings = {name: getattr(recipe, name) for name in same.split()}
    settings |= {
        role: recipe.schema[role] if recipe.encodings[role] else [] for role in COVARIATE_ROLES
    }
    if recipe.is_pretrained and "epochs" in config:
        settings["fine_tune"] = "lora" if recipe.lora_rank else "full"
        settings |= {"lora_rank": recipe.lora_rank} if recipe.lora_rank else {}
    return settings | {"ensemble": config.get("members", 1)}


def _optimising(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "optimizer": config["optimizer"]["name"],
        "clip_norm": config["clip_norm"] or 0,
        "monitor": config["stopper"]["monitor"],
    }


def _training(config: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Return the options that the run was trained with, but for a shorter time."""
    if "epochs" not in config:
        return {}
    optimizer, train = config["optimizer"], config["train"]
    fresh = recipe.schema.get("fresh_epochs", config["epochs"])
    return {
        "epochs": max(int(_SHARE_OF_THE_EPOCHS * fresh), 1),
        "patience": _PATIENCE,
        "lr": optimizer["lr"],
        "weight_decay": optimizer["weight_decay"],
        "batch_size": train["batch_size"],
        "sampling": "balanced" if train.get("balanced") else "uniform",
        "ema": config["ema"] or 0,
    }


def _names_of(model: Any) -> str:
    return "+".join(identify_network(each)["model"] for each in networks_in(model))


def _check(workdir: PathLike, name: str, value: Any, theirs: list[Any]) -> None:
    if plain(value) not in plain(theirs):
        raise InputError(
            f"{name} is {value!r}, but {workdir} was trained with {theirs[0]!r}. Leave it out, or "
            "train afresh without --load."
        )


def updated_recipe(start: Forecaster, panel: Panel) -> Recipe:
    """Keep a run's recipe, with any new categories after the ones that it has."""
    recipe, config, found = start._recipe, start.run.config, learn_encodings(panel)
    encodings = {role: _grown(own, found[role]) for role, own in recipe.encodings.items()}
    notes = {
        # So that each update of an update is as long as the first.
        "fresh_epochs": recipe.schema.get("fresh_epochs", config.get("epochs")),
        # An update is soon at its best, but has as much to learn in its refit as its start had.
        "refit_epochs": start.refit_run.config["epochs"] if start.refit_run else 1,
    }
    return dataclasses.replace(
        recipe,
        encodings=encodings,
        non_negative=recipe.non_negative and bool(np.nanmin(panel.values) >= 0),
        schema=panel.schema | (notes if notes["fresh_epochs"] else {}),
    )


def _grown(encoding: Encoding, found: Encoding) -> Encoding:
    grown = dict(encoding)
    for name, how in encoding.items():
        old = how.get("categories", [])
        if "categories" in how and (new := sorted({*found[name].get("categories", ())} - {*old})):
            grown[name] = {
                "categories": old + new,
                "size": how.get("size", embedding_size(len(old))),
            }
    return grown


def copy_parameters(start: Forecaster, target: Model) -> None:
    """Give `target` the validated parameters. A refit has seen what will be validated on again.

    A new category's row of an embedding starts at zeros, which is how it was read till now.
    """
    if start.refit_run is not None:
        start.run.restore(start.model)
    given, own = (model.get_parameters(grad_only=False) for model in (start.model, target))
    for name in given.keys() & own.keys():
        rows = len(own[name]) - len(given[name]) if own[name].ndim else 0
        own[name] = np.pad(given[name], [(0, rows), (0, 0)]) if rows else given[name]
    assign(target, own)
