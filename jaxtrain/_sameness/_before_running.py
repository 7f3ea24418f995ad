"""The fingerprint of code as it was before any task or training ran it."""

from typing import Any, NamedTuple

from jaxtrain._sameness._fingerprint import Texts, fingerprint, texts_of


class Code(NamedTuple):
    fingerprint: str
    texts: Texts


# Running it may fill a cache or a counter that the code names, which is no edit. This maps the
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
