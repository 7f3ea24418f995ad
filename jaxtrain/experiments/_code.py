"""The fingerprint of code as it was before any task ran it."""

import dataclasses
from typing import Any, NamedTuple

from jaxtrain._sameness import Texts, fingerprint, texts_of


class Code(NamedTuple):
    fingerprint: str
    texts: Texts


@dataclasses.dataclass(frozen=True)
class Instance:
    """An object that counts as code, though it can't be called: a head, say, or an optimiser."""

    value: Any


# Running a task may fill a cache or a counter that its code names, which is no edit. This maps the
# fingerprint that code had after a run to the code as it was before.
_BEFORE_RUNNING: dict[str, Code] = {}


def code_of(value: Any) -> Code:
    found = fingerprint(value)
    return _BEFORE_RUNNING.get(found) or Code(found, texts_of(value))


def note_run(value: Any, before: Code) -> None:
    """Take the state that a run has left `value` in for the one that it had before."""
    after = fingerprint(value)
    if after != before.fingerprint:
        _BEFORE_RUNNING.setdefault(after, before)
