"""Errors that a user can mend, and the checks that raise them."""

import contextlib
import difflib
import math
import numbers
import re
import shlex
from collections.abc import Collection, Iterable
from typing import Any


class JaxtrainError(Exception):
    """Base of every error that a user can mend. Each also derives from the fitting built-in.

    Examples:
        >>> try:
        ...     jt.load_run("runs/typo")
        ... except jt.JaxtrainError as error:
        ...     print(isinstance(error, FileNotFoundError), error)
        True runs/typo does not exist. Give a folder that training wrote.
    """


class InputError(JaxtrainError, ValueError):
    """An argument, or the content of a file, is wrong.

    Raise it in a network or a transform of your own, and the command line prints only its message.

    Examples:
        >>> isinstance(jt.InputError("width must be a multiple of heads."), ValueError)
        True
    """


class InputTypeError(JaxtrainError, TypeError, ValueError):
    """An argument is the wrong kind of object."""


class MissingFileError(JaxtrainError, FileNotFoundError):
    """A file or folder is not there."""


class OccupiedError(JaxtrainError, FileExistsError, ValueError):
    """A run folder is already in use."""


class StorageError(JaxtrainError, OSError):
    """A file could not be read or written."""


class MissingExtraError(JaxtrainError, ImportError):
    """An optional dependency is not installed."""


class WaitingError(JaxtrainError, TimeoutError):
    """Tasks were not finished in the time allowed."""


class HostError(JaxtrainError, ConnectionError):
    """Another process of the run is gone."""


class OutOfMemoryError(JaxtrainError, MemoryError):
    """A device's memory is too small for the step."""


class DivergedError(JaxtrainError, FloatingPointError):
    """The loss or its gradient stayed non-finite."""


def error_named(name: str) -> type[JaxtrainError]:
    """Return the kind of error that another process has reported."""
    return globals().get(name, HostError)


def missing_extra(what: str, extra: str) -> MissingExtraError:
    """The command names the extra's packages, so that it works however jaxtrain was installed."""
    from importlib import metadata

    packages = []
    with contextlib.suppress(metadata.PackageNotFoundError):
        pairs = (line.partition(";") for line in metadata.requires("jaxtrain") or ())
        packages = [name.strip() for name, _, when in pairs if extra in re.findall(r"\w+", when)]
    command = shlex.join(["pip", "install", *(packages or [f".[{extra}]"])])
    return MissingExtraError(f"{what} needs jaxtrain's {extra} extra. Run: {command}")


def some(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first `limit` items, and say how many more there are."""
    texts = [str(item) for item in items]
    rest = f"{separator}and {len(texts) - limit} more" if len(texts) > limit else ""
    return separator.join(texts[:limit]) + rest


def suggest(word: object, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` when `word` is close to a known one, or else nothing."""
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(choices)}; got {value!r}.{suggest(value, choices)}"
        )


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise unless `value` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}; got {value!r}.")


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**32:
        raise InputError(f"seed must be below 2**32; got {seed}.")


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, strict: bool = False
) -> None:
    """Raise unless `value` is a finite number in [low, high], or in (low, high) if `strict`."""
    try:
        inside = low < value < high if strict else low <= value <= high
        fits = bool(inside) and math.isfinite(value)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        if math.isfinite(high):
            rule = f" between {low:g} and {high:g}{', exclusive' if strict else ''}"
        elif math.isfinite(low):
            rule = f" {'above' if strict else 'of at least'} {low:g}"
        else:
            rule = ""
        raise InputError(f"{name} must be a finite number{rule}; got {value!r}.")
