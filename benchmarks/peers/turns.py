"""A job's side of `jobs.py`. Both sides of a benchmark use this, so it needs no package."""

import json
import sys
from typing import Any

MARK = "found: "


def tell(**found: Any) -> None:
    """Hand results to the parent at once, so that they outlive a later failure."""
    print(f"\n{MARK}{json.dumps(found)}", flush=True)


def wait_for_turn() -> None:
    """Say that all is compiled, and return when no other job is at work."""
    tell(ready=True)
    if not sys.stdin.readline():
        sys.exit("The benchmark has gone.")
