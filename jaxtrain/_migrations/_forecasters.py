"""The runs of forecasters."""

import copy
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


def forecaster_to_format_5(info: dict[str, Any]) -> dict[str, Any]:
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
        # Such a run was trained with its outliers, and must go on so. Forecasts mask them.
        outliers = task["notes"].get("outliers", "keep")
        task["recipe"] = _recipe(task["recipe"], is_format_1)
        task["notes"] = {"outliers": "mask", "spreads": None} | task["notes"]
        # So these formats read any text that was not Unicode.
        task["notes"]["encoding"] = task["notes"].get("encoding") or "cp1252"
        task["options"] = _training_options(config) | {"outliers": outliers}
    return info | {"config": config | {"task": task}}


def forecaster_to_format_6(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json of format 5, with its head and transforms as parts."""
    config, task = info["config"], dict(info["config"]["task"])
    if info["kind"] == "refit":
        task["notes"] = {"transforms": None}  # It has those of the run that it goes on from.
    elif "members" not in task:
        recipe, notes = dict(task["recipe"]), dict(task["notes"])
        notes["transforms"] = _transforms(recipe, notes)
        task["options"] = task["options"] | {"head": recipe["head"], "transforms": []}
        levels = recipe.pop("levels")
        if levels:
            recipe["head"] = _part("zoo:FixedQuantiles", levels={"kind": "tuple", "value": levels})
        recipe |= {"covariates_as_series": bool(levels), "any_length": bool(levels)}
        recipe |= {"slots": None, "fitted_on_validation": True}
        task |= {"recipe": recipe, "notes": notes}
    return info | {"config": config | {"task": task}}


def forecaster_to_format_7(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json of format 6, as format 7 has it."""
    info = copy.deepcopy(info)
    task = info["config"]["task"]
    for part in task.get("notes", {}).get("transforms") or ():
        if part["class"] == "jaxtrain.forecast:HolidayEffects":
            # It knew a holiday by its text alone, and an observed day as another holiday.
            shared = part["fields"]["shared"]
            part["fields"]["dates"] = {key.rpartition("|")[0]: [] for key in shared[2]}
            shared.append({})
            part["fields"]["joint"] = False
    if info["kind"] == "refit":
        return info
    task["options"]["effects"] = False
    if "members" in task:
        return info
    # Windows were drawn from the series in the data's order, and a resume must go on so.
    task["notes"] |= {"absent": "missing", "order": "data"}
    if task["recipe"]["head"] not in ("quantiles", "mae", "mse", "huber", "mape"):
        info["needs_calibration"] = False  # It may have finished without one.
    return info


def _transforms(recipe: dict[str, Any], notes: dict[str, Any]) -> list[dict[str, Any]]:
    """Take what the transforms have learnt out of the two, and return it as their fields."""
    support = {name: recipe.pop(name) for name in ("non_negative", "exact_zeros")}
    transforms = [
        _part("forecast:Support", counts=recipe["head"] == "negative-binomial", **support),
        _part("forecast:NewItems", horizon=recipe["horizon"], spreads=notes.pop("spreads")),
    ]
    effects = notes.pop("holidays", None)
    if effects:
        transforms.insert(0, _part("forecast:HolidayEffects", code=recipe["holidays"], **effects))
    return transforms


def _part(name: str, **fields: Any) -> dict[str, Any]:
    return {"class": f"jaxtrain.{name}", "fields": fields}


def migrate_calibration(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the content of any calibration.json, with a list of members."""
    own = {name: value for name, value in fields.items() if name != "source"}
    members = [{"naive_share": 0, "recent_horizons": 0} | x for x in own.get("members", [own])]
    for member in members:
        stretch = member.pop("stretch", None)  # Up to format 6, one served all five intervals.
        if stretch is not None:
            member["stretches"] = [stretch] * 5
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
