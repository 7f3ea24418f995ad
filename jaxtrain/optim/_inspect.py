"""Reading the settings of an Optax optimiser, which keeps them only in closures.

This serves the logs and the check on resuming. Whatever can't be read is left out; training
never depends on it.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax


def settings(optimizer: optax.GradientTransformation) -> dict[str, Any]:
    """Return numbers such as `{"scale_by_adam.b1": 0.9}`, and the list of `parts`."""
    found: dict[str, Any] = {}
    parts = []
    for part, captured in _closures(optimizer.update):
        if part not in ("chain", "with_extra_args_support"):
            parts.append(part)
        label = f"{part}_{parts.count(part)}" if parts.count(part) > 1 else part
        for name, value in captured.items():
            if isinstance(value, int | float):
                found[f"{label}.{name}"] = value
    if "scale.step_size" in found:
        found["learning_rate"] = -found.pop("scale.step_size")
    return {"parts": " ".join(parts), "settings": found}


def learning_rate(
    optimizer: optax.GradientTransformation, state: optax.OptState, updates: jax.Array
) -> Any:
    """Return the rate of the update that led to `state`, or None if it can't be told.

    `updates` is the number of updates before that one.
    """
    injected = optax.tree_utils.tree_get_all_with_path(
        state, "learning_rate", filtering=lambda _, value: isinstance(value, jax.Array)
    )
    rates = [value for _, value in injected]
    for part, captured in () if rates else _closures(optimizer.update):
        if part == "scale" and isinstance(captured.get("step_size"), int | float):
            rates.append(abs(captured["step_size"]))
        elif part == "scale_by_schedule" and "step_size_fn" in captured:
            rates.append(abs(captured["step_size_fn"](updates)))
    return rates[0] if len(rates) == 1 else None


def _closures(root: Callable) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the maker's name and the captured values of each Optax function below `root`."""
    seen: set[int] = set()
    waiting: list[Any] = [root]
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, optax.GradientTransformation):
            waiting.append(node.update)
        elif isinstance(node, dict):
            waiting.extend(reversed(node.values()))
        elif isinstance(node, list | tuple):
            waiting.extend(reversed(node))
        elif inspect.isfunction(node) and (node.__module__ or "").startswith("optax."):
            captured = dict(inspect.getclosurevars(node).nonlocals)
            yield node.__qualname__.partition(".")[0], captured
            waiting.extend(reversed(captured.values()))
