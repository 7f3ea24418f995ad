"""Reading the settings of an Optax optimiser, which keeps them only in closures.

Whatever can't be read for certain is left out of the logs, or refused: it is never guessed.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

_CHAINS = ("chain", "with_extra_args_support")
# These may follow the rate, since they scale as their input does.
_LINEAR = {"trace", "ema", "identity", "reduce_on_plateau"}
# These choose the size of a step themselves.
_OWN_RATE = {
    "scale_by_rprop",
    "scale_by_polyak",
    "scale_by_optimistic_gradient",
    "scale_by_zoom_linesearch",
    "scale_by_backtracking_linesearch",
    "cocob",
}


def settings(optimizer: optax.GradientTransformation) -> dict[str, Any]:
    """Return numbers such as `{"scale_by_adam.b1": 0.9}`, and the list of `parts`."""
    found: dict[str, Any] = {}
    parts = []
    # Runs record this, so it must not come to see more than it did.
    for part, captured in _closures(optimizer.update, only_optax=True):
        if part not in _CHAINS:
            parts.append(part)
        label = f"{part}_{parts.count(part)}" if parts.count(part) > 1 else part
        for name, value in captured.items():
            if isinstance(value, int | float):
                found[f"{label}.{name}"] = value
    if "scale.step_size" in found:
        found["learning_rate"] = -found.pop("scale.step_size")
    return {"parts": " ".join(parts), "settings": found}


def parts_of(optimizer: optax.GradientTransformation) -> list[str]:
    """Return the names of the transformations that it is made of, the outermost first."""
    return [part for part, _ in _closures(optimizer.update) if part not in _CHAINS]


def states_in(state: optax.OptState, *kinds: type) -> list[Any]:
    """Find the states of some kinds of transformation, at any depth."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def learning_rate(
    optimizer: optax.GradientTransformation, before: optax.OptState, after: optax.OptState
) -> Any:
    """Return the rate of the update between two states, or None unless there is exactly one."""
    injected = optax.tree_utils.tree_get_all_with_path(
        after, "learning_rate", filtering=lambda _, value: isinstance(value, jax.Array)
    )
    rates = [value for _, value in injected]
    # A schedule counts for itself, since a wrapper may not pass every update on to it.
    counts = [own.count for own in states_in(before, optax.ScaleByScheduleState)]
    set_elsewhere = injected or _OWN_RATE.intersection(parts_of(optimizer))
    for part, captured in _closures(optimizer.update):
        size = captured.get("step_size")
        is_a_sign = isinstance(size, int | float) and abs(size) == 1
        if part == "scale" and not (is_a_sign and set_elsewhere):
            rates.append(None if size is None else abs(size))
        elif part == "scale_by_schedule":
            schedule = captured.get("step_size_fn")
            rates.append(abs(schedule(counts[0])) if schedule and counts else None)
    if len(rates) != 1 or rates[0] is None:
        return None
    cuts = [own.scale for own in states_in(after, optax.contrib.ReduceLROnPlateauState)]
    return math.prod(cuts, start=rates[0])


def proportional_rate(optimizer: optax.GradientTransformation) -> float | None:
    """Return the optimiser's one constant rate, if its updates are in proportion to it."""
    parts = parts_of(optimizer)
    links = [part for part, _ in _closures(optimizer.update, within=_CHAINS) if part not in _CHAINS]
    if parts.count("scale") != 1 or "scale" not in links or "scale_by_schedule" in parts:
        return None
    if not set(links[links.index("scale") + 1 :]) <= _LINEAR or _OWN_RATE.intersection(parts):
        return None
    rate = settings(optimizer)["settings"].get("learning_rate", 0)
    return rate if rate > 0 else None


def injected_settings(state: optax.OptState) -> list[tuple[str, Any]]:
    """Return the constants that `inject_hyperparams` keeps in the state rather than in the code."""
    return [
        (name, value)
        for own in states_in(state, optax.InjectStatefulHyperparamsState)
        for name, value in [*sorted(own.hyperparams.items()), *injected_settings(own.inner_state)]
        if name not in own.hyperparams_states
    ]


def _closures(
    root: Callable, within: Any = None, *, only_optax: bool = False
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the maker's name and the captured values of each Optax function below `root`.

    With `within`, only functions of those makers are looked into.
    """
    packages = ["optax."] if only_optax else ["optax.", "jaxtrain.optim._optax"]
    seen: set[int] = set()
    waiting: list[Any] = [getattr(root, "stands_for", root)]  # See `with_nested_tree`.
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, optax.GradientTransformation):
            waiting.append(node.update)
            if not only_optax and not _is_from(node.update, "optax.", "jaxtrain."):
                yield "unknown", {}
        elif isinstance(getattr(node, "__self__", None), optax.MultiSteps) and not only_optax:
            waiting.append(node.__self__.inner_opt)
        elif isinstance(node, dict):
            waiting.extend(reversed(node.values()))
        elif isinstance(node, list | tuple):
            waiting.extend(reversed(node))
        elif inspect.isfunction(node) and _is_from(node, *packages):
            captured = dict(inspect.getclosurevars(node).nonlocals)
            yield (part := node.__qualname__.partition(".")[0]), captured
            if within is None or part in within:
                waiting.extend(reversed(captured.values()))


def _is_from(function: Any, *packages: str) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(packages)
