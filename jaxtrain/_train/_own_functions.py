"""The functions that a user gives a job: checking them, and calling them with the job's model."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxtrain._base import InputError, InputTypeError


def check_callback(name: str, function: Any, keyword: str) -> None:
    """Raise unless the option `name` takes one argument, and perhaps a second called `keyword`."""
    if not callable(function):
        raise InputTypeError(f"{name} must be a function; got {function!r:.60}.")
    more = {keyword: None} if takes_keyword(function, keyword) else {}
    try:
        inspect.signature(function).bind(None, **more)
    except ValueError:  # Some built-in functions have no signature.
        return
    except TypeError as error:
        raise InputTypeError(
            f"{name} must take one argument, and any second one must be called {keyword}."
        ) from error


def takes_keyword(callback: Callable, keyword: str) -> bool:
    try:
        return keyword in list(inspect.signature(callback).parameters)[1:]
    except ValueError:  # Some built-in functions have no signature.
        return False


def with_keyword(callback: Callable, keyword: str, value: Any) -> Callable[[Any], Any]:
    """Return a function of one argument, which also passes `value` if the callback takes it."""
    if takes_keyword(callback, keyword):
        return lambda argument: callback(argument, **{keyword: value})
    return callback


def own_metrics(result: Any, taken: Collection[str]) -> dict[str, Any]:
    """Return what a user's `evaluate` gave, without any `val_`. No name may be among `taken`."""
    if not isinstance(result, Mapping):
        raise InputTypeError(f"evaluate must return a dict of metrics; got {result!r:.60}.")
    metrics = {str(name).removeprefix("val_"): value for name, value in result.items()}
    for name in taken:
        if name in metrics:
            raise InputError(
                f"The history has a val_{name} already. Give your metric another name."
            )
    return metrics


def check_monitor_is_a_name(monitor: Any, argument: str) -> None:
    """`argument` is what the job's `evaluate` is given."""
    if not isinstance(monitor, str):
        raise InputTypeError(
            f"monitor must be a metric's name; got {monitor!r:.60}. For a metric of your own, "
            f'give evaluate=lambda {argument}: {{"mine": ...}} and monitor="val_mine".'
        )


def check_given_again(run: object, recorded: Mapping[str, Any], given: Collection[str]) -> None:
    """Raise unless a resume was `given` all that the run's `recorded` options could not hold."""
    for name in recorded.get("to_give_again", ()):
        if name not in given:
            raise InputError(
                f"{run} was trained with {name}= of your own, which a run can't store. Give the "
                "same again to resume it."
            )
