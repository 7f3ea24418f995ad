"""Going on with a run: what it recorded is the default of all that the user does not give."""

import dataclasses
from typing import Any

from jaxtrain._base import differences
from jaxtrain._parallel import on_leader
from jaxtrain._run import RunFolder, cant_resume
from jaxtrain._train import check_given_again, recorded_options
from jaxtrain.forecast._io._options import COVARIATE_ROLES
from jaxtrain.forecast._predict._assembling import has_trained
from jaxtrain.forecast._train._options import ForecastOptions
from jaxtrain.forecast._train._saved import KIND
from jaxtrain.forecast._train._updating import settings_of
from jaxtrain.zoo import identify_network, model_for, networks_in

Config = dict[str, Any]
# Unless they were given. The run has recorded them.
_FROM_THE_DATA = ("context", "season", "together")
_DIFFERS = "its configuration differs"


def config_to_resume(folder: RunFolder | None) -> Config:
    """Return the configuration of the run in `folder`, or {} if it has nothing to go on from."""

    def read(folder: RunFolder) -> Config:
        if not folder.has_progress():
            return {}
        info = folder.read_info()
        return info["config"] if info["kind"] == KIND else {}

    return {} if folder is None else on_leader(lambda: read(folder))


def networks_to_resume(folder: RunFolder) -> list[Config]:
    """Return the configuration of the run's network, or of each member that has begun."""
    config = config_to_resume(folder)
    if not config:
        return []
    if "members" not in config["task"]:
        return [config]
    members = map(folder.member, range(len(config["task"]["members"])))
    return [own for own in map(config_to_resume, members) if own]


def with_recorded(folder: RunFolder, config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Add the run's options to those that were given. Raises if they name another network."""
    task = config["task"]
    networks = task.get("members") or [task["recipe"]["network"]]
    given = {name: value for name, value in given.items() if value is not None}
    if "model" in given:
        _check_networks(folder, networks, given["model"])
    else:
        given["model"] = [model_for(network) for network in networks]
    check_given_again(folder, task["options"], given)
    return _joined(_recorded(folder, config), given)


def member_options(
    own: ForecastOptions, whole: ForecastOptions, folder: RunFolder, index: int
) -> ForecastOptions:
    """Return the options of a member that has begun: as recorded, but for those that are new.

    Args:
        own: The member's share of `whole`.
        whole: The options that the combination is resumed with.
        folder: The combination's.
        index: The member's.
    """
    recorded = _recorded(folder, config_to_resume(folder))
    before = ForecastOptions.from_keywords(recorded).as_recorded()
    changed = [name for name, value in whole.as_recorded().items() if value != before.get(name)]
    member = folder.member(index)
    # What can't be stored can't be compared either, and so is taken as it is given now.
    changed += whole.as_recorded()["to_give_again"]
    given = {name: getattr(own, name) for name in changed if name != "to_give_again"}
    return dataclasses.replace(own, **_joined(_recorded(member, config_to_resume(member)), given))


def check_settings(options: ForecastOptions, config: Config, folder: RunFolder | None) -> None:
    """Raise if the options contradict the network that the run goes on with."""
    settings = settings_of(config)
    now = options.with_defaults(**settings).as_recorded()
    changes = differences(settings, {name: now[name] for name in settings})
    if changes:
        raise cant_resume(_DIFFERS, changes, str(folder))


def _recorded(folder: RunFolder, config: Config) -> dict[str, Any]:
    options = recorded_options(folder, KIND)
    options.pop("to_give_again", None)
    if has_trained(config):  # Unless they were given, these came from its data and its devices.
        train, optimizer = config["train"], config["optimizer"]
        options |= {"batch_size": train["batch_size"], "steps_per_epoch": train["steps"]}
        options |= {name: optimizer[name] for name in ("lr", "warmup") if name in optimizer}
    if "members" not in config["task"]:
        settings = settings_of(config)
        return options | {name: x for name, x in settings.items() if name not in _FROM_THE_DATA}
    for member in networks_to_resume(folder):
        options |= {name: member["task"]["recipe"][name] for name in ("horizon", "holidays")}
        options |= {role: member["task"]["notes"][role] for role in COVARIATE_ROLES}
    return options


def _joined(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    joined = recorded | given
    if isinstance(given.get("model_options"), dict):
        joined["model_options"] = recorded.get("model_options", {}) | given["model_options"]
    return joined


def _check_networks(folder: RunFolder, recorded: list[dict[str, str]], model: Any) -> None:
    given = [identify_network(each) for each in networks_in(model)]
    was, now = ("+".join(x.get("path", x["model"]) for x in side) for side in (recorded, given))
    if was != now:
        raise cant_resume(_DIFFERS, [f"model was {was}, and is now {now}"], str(folder))
