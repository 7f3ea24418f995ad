"""The runs of recognisers, and the settings in the files that they were exported to."""

from typing import Any

_OPTIMIZER_OPTIONS = ("lr", "schedule", "warmup", "momentum", "weight_decay")
_TEXT_OPTIONS = ("normalization", "normalize_whitespace", "reorder", "base_dir")


def migrate_recognizer(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json of formats 1 to 4, as format 5 has it."""
    config = info["config"]
    task = {name: value for name, value in config["task"].items() if name != "jaxtrain_format"}
    if "network" in task:  # An ensemble's settings are in its members' own runs.
        task["image"] = _with_cut(task["image"])
        task.setdefault("robust", False)
        task["options"] = _training_options(config) | _job_options(task)
    return info | {"config": config | {"task": task}}


def migrate_exported(settings: dict[str, Any]) -> dict[str, Any]:
    """Return jaxtrain's own entry in the metadata of a kraken model, as format 5 has it."""
    if "format" in settings:
        return settings
    return _with_cut(settings) | {"learnt": {"lines": [], "is_complete": False}}


def _with_cut(settings: dict[str, Any]) -> dict[str, Any]:
    """Bands came with format 4, in which none grew to hold the ink of its polygon."""
    band = settings.get("band", False)
    return settings | {"band": band, "clip_band": band}


def _training_options(config: dict[str, Any]) -> dict[str, Any]:
    optimizer, stopper = config["optimizer"], config["stopper"]
    options = {name: config[name] for name in ("seed", "epochs", "accumulate", "precision")}
    options |= {name: optimizer[name] for name in _OPTIMIZER_OPTIONS}
    options |= {name: stopper[name] for name in ("monitor", "min_delta", "min_epochs")}
    options |= {name: config["train"][name] for name in ("batch_size", "augment")}
    options |= {name: config[name] or 0.0 for name in ("clip_norm", "ema")}
    options |= {"optimizer": optimizer["name"], "freeze_backbone": optimizer["hold_steps"]}
    if stopper["patience"] is None:
        return options | {"quit": "fixed"}
    return options | {"quit": "early", "patience": stopper["patience"]}


def _job_options(task: dict[str, Any]) -> dict[str, Any]:
    options = {name: task["image"][name] for name in ("padding", "dewarp", "band", "clip_band")}
    options |= {name: task["text"][name] for name in _TEXT_OPTIONS}
    options |= {"robust": task["robust"]}
    # These runs split their lines with no regard to copies, learnt lines or a data set's marks.
    options |= {"allow_learnt": True, "fixed_splits": False}
    if "loaded" in task:  # The network and the codec come from that model.
        return options
    network, codec = task["network"], dict(task["codec"])
    if "spec" in network:
        options["spec"] = network["spec"]
    else:
        options |= {"model": network["model"], "model_options": network["options"]}
    alphabet = sorted(set("".join(codec)))
    if codec != {entry: [label] for label, entry in enumerate(alphabet, start=1)}:
        options["codec"] = codec
    return options
