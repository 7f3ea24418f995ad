"""The run.json of a run folder."""

from typing import Any

from jaxtrain._migrations._forecasters import migrate_forecaster
from jaxtrain._migrations._lora import with_wide_factors_described
from jaxtrain._migrations._recognizers import migrate_recognizer

FORMAT = 5


def migrate_run(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of run.json as format 5 has it. `format` still says what is on disk."""
    if info["format"] == FORMAT:
        return info
    info = with_wide_factors_described(info)
    if info["kind"] in ("forecast", "refit"):
        return migrate_forecaster(info)
    if info["kind"] == "ocr":
        return migrate_recognizer(info)
    return info
