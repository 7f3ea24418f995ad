"""The run.json of a run folder."""

from typing import Any

from jaxtrain._migrations._forecasters import (
    forecaster_to_format_5,
    forecaster_to_format_6,
    forecaster_to_format_7,
)
from jaxtrain._migrations._lora import with_wide_factors_described
from jaxtrain._migrations._recognizers import migrate_recognizer

FORMAT = 8


def migrate_run(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of run.json in the newest format. `format` still says what is on disk."""
    is_forecaster = info["kind"] in ("forecast", "refit")
    if info["format"] < 5:
        info = with_wide_factors_described(info)
        if is_forecaster:
            info = forecaster_to_format_5(info)
        elif info["kind"] == "ocr":
            info = migrate_recognizer(info)
    if info["format"] < 6 and is_forecaster:
        info = forecaster_to_format_6(info)
    if info["format"] < 7 and is_forecaster:
        info = forecaster_to_format_7(info)
    return info
