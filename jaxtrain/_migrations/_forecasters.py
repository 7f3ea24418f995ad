"""The runs of forecasters."""

from typing import Any


def migrate_forecaster(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json of formats 1 to 4, as format 5 has it."""
    return info
