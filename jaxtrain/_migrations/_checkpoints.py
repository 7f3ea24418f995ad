"""The snapshots of a run."""

from typing import Any

from jaxtrain._migrations._lora import with_wide_factors


def migrate_snapshot(
    arrays: dict[str, Any], notes: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays and the notes of a snapshot, in the newest format.

    A resumed run may hold snapshots of two formats, so each has its own `format` from 5 on.
    """
    if "format" not in notes:
        arrays = with_wide_factors(arrays)
    return arrays, notes
