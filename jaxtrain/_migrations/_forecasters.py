"""The runs of forecasters."""

from typing import Any

_FORMAT_KEY = "jaxtrain_format"  # In `config.task`, from format 2 on.
_LATER_RECIPE_FIELDS = {
    "found_season": None,
    "profile": None,
    "exact_zeros": False,
    "holidays": None,
    "levels": None,
    "together": 1,
    "lora_rank": None,
}
# The default network of format 1. Later formats stored it under this name.
_FIRST_BLEND, _BLEND = {"model": "blend-1"}, {"model": "blend"}


def migrate_forecaster(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json of formats 1 to 4, as format 5 has it."""
    if info["kind"] == "refit":
        return info
    config = info["config"]
    task = {name: value for name, value in config["task"].items() if name != _FORMAT_KEY}
    if "members" in task:
        members = [_BLEND if network == _FIRST_BLEND else network for network in task["members"]]
        task |= {"members": members, "options": {}}
    else:
        is_format_1 = _FORMAT_KEY not in config["task"]
        # Such a run was trained with its wild values, and must go on so. Forecasts mask them.
        outliers = task["notes"].get("outliers", "keep")
        task["recipe"] = _recipe(task["recipe"], is_format_1)
        task["notes"] = {"outliers": "mask", "spreads": None} | task["notes"]
        # So these formats read any text that was not Unicode.
        task["notes"]["encoding"] = task["notes"].get("encoding") or "cp1252"
        task["options"] = _training_options(config) | {"outliers": outliers}
    return info | {"config": config | {"task": task}}


def migrate_calibration(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the content of any calibration.json as format 5 has it, with a list of members."""
    own = {name: value for name, value in fields.items() if name != "source"}
    members = [{"naive_share": 0} | member for member in own.get("members", [own])]
    return {"source": fields["source"], "members": members}


def _recipe(recipe: dict[str, Any], is_format_1: bool) -> dict[str, Any]:
    recipe = _LATER_RECIPE_FIELDS | recipe
    if recipe["network"] == _FIRST_BLEND or (is_format_1 and recipe["network"] == _BLEND):
        recipe |= {"network": _BLEND, "model_options": recipe["model_options"] | {"robust": False}}
    return recipe


def _training_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `forecast.train` that can be told from what `fit` recorded."""
    if "epochs" not in config:  # A pretrained network, as it is.
        return {}
    optimizer, stopper = config["optimizer"], config["stopper"]
    options = {name: config[name] for name in ("epochs", "seed", "accumulate", "precision")}
    options |= {name: config[name] or 0 for name in ("clip_norm", "ema")}
    options |= {name: optimizer[name] for name in ("schedule", "momentum", "weight_decay")}
    options |= {name: stopper[name] for name in ("monitor", "patience", "min_delta", "min_epochs")}
    options |= {
        "optimizer": optimizer["name"],
        "quit": "fixed" if stopper["patience"] is None else "early",
        "sampling": "balanced" if config["train"].get("balanced") else "uniform",
        "member_lr": config.get("learning_rates") or [],
    }
    if "gradient" in config:
        estimator = config["gradient"]
        options |= {name: estimator[name] for name in ("refresh_every", "gamma")}
        options["gradient"] = estimator["name"]
    return options
