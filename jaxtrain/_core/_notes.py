"""Telling the user what is going on."""

import sys


def note(line: str, enabled: bool = True) -> None:
    """Write a line on standard error."""
    if enabled:
        print(line, file=sys.stderr, flush=True)
