"""Recorders, the tasks and train functions in pools, and a benchmark's folder."""

import pkgutil
from pathlib import Path
from typing import Any

RECORDER_FORMAT = 2

_BUILT_IN = {
    "_forecasting:ForecastModel": "forecaster",
    "_forecasting:Series": "series",
    "_recognition:RecognitionModel": "recognizer",
    "_recognition:Lines": "lines",
    "_ranker:Ranker": "ranker",
    "_cross_section:CrossSection": "cross-section",
    "_joined:Joined": "joined",
    "_reweighters:Recency": "recency",
    "_reweighters:ByValue": "by-value",
    "_records:Predictions": "predictions",
    "_records:ForecastMetrics": "forecast-metrics",
    "_records:RecognitionReport": "ocr-report",
    "_records:Signal": "signal",
    "_records:Portfolio": "portfolio",
}
# A benchmark's tasks told their data and code apart by these arguments.
_DROPPED_KWARGS = {"benchmark-entrant": ("code", "version"), "benchmark-task": ("checksum",)}


def unmarked_tables(folder: Path) -> list[Path]:
    """Return the tables in the folder of a benchmark that did not yet mark what it wrote."""
    if not any(folder.glob("recorders/*/recorder.json")):
        return []
    patterns = ("results.csv", "table.*", "gift-eval/*/all_results.csv")
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def migrate_recorder(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of recorder.json as format 2 has it.

    Format 1 did not record what a result was made from, so such a result `is_trusted`.
    """
    if info["format"] >= RECORDER_FORMAT:
        return info
    return info | {"task": migrate_task(info["task"]), "is_trusted": True}


def migrate_task(task: Any) -> Any:
    """Return a task, or any part of one, with public names for jaxtrain's classes."""
    if isinstance(task, list):
        return [migrate_task(item) for item in task]
    if not isinstance(task, dict):
        return task
    migrated = {key: migrate_task(value) for key, value in task.items()}
    for key, value in task.items():
        if key.endswith("class") and isinstance(value, str):
            migrated[key] = migrate_path(value)
            for name in _DROPPED_KWARGS.get(value, ()):
                migrated["kwargs"].pop(name, None)
    return migrated


def migrate_path(path: str) -> str:
    """Return the public name, if there is one, of what was stored by its private module."""
    module, _, name = path.partition(":")
    if not module.startswith("jaxtrain.") or "._" not in module:
        return path
    if short := _BUILT_IN.get(path.removeprefix("jaxtrain.experiments._builtin.")):
        return short
    public = f"{module.partition('._')[0]}:{name}"
    try:
        pkgutil.resolve_name(public)
    except (ImportError, AttributeError, ValueError):
        return path
    return public
