"""Showing an Optax optimiser the parameters as a nested tree, so that masks by path work.

A step keeps arrays in flat dicts, under names such as `"encoder/bias"`, and so does the state of
the optimiser that is made here. Only Optax's own `init` and `update` see them nested.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.traverse_util import unflatten_dict

from jaxtrain._base import InputError, some
from jaxtrain.optim._optax import Params, extra_arguments
from jaxtrain.optim._treatments import Treatments, treatments

Path = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A way to arrange named arrays as a tree.

    Attributes:
        paths: The place of each array.
        kind: Makes the tree from nested dicts.
        empty: Places that hold None, for a mask that also covers frozen parameters.
    """

    paths: Mapping[str, Path]
    kind: Callable[[dict], Any] = dict
    empty: tuple[Path, ...] = ()

    def tree(self, arrays: Params) -> Any:
        leaves = dict.fromkeys(self.empty) | {self.paths[name]: x for name, x in arrays.items()}
        return self.kind(unflatten_dict(leaves))

    def arrays(self, tree: Any) -> Params:
        return {name: functools.reduce(_child, path, tree) for name, path in self.paths.items()}

    def flattened(self, state: optax.OptState) -> optax.OptState:
        """Return an optimiser's state with each tree of this layout as a flat dict."""

        def flatten(node: Any) -> Any:
            if not self._is_tree(node):
                return node
            return {name: self.flattened(x) for name, x in self.arrays(node).items()}

        return jax.tree.map(flatten, state, is_leaf=self._is_tree)

    def unflattened(self, state: optax.OptState, like: optax.OptState) -> optax.OptState:
        """Undo `flattened`, given a state of the structure that is wanted."""
        structure: Any = jax.tree.structure(like)
        places = jax.tree.leaves(self.flattened(structure.unflatten(range(structure.num_leaves))))
        leaves = dict(zip(places, jax.tree.leaves(state), strict=True))
        return structure.unflatten(leaves[place] for place in sorted(leaves))

    def _is_tree(self, node: Any) -> bool:
        roots = {path[0] for path in (*self.paths.values(), *self.empty)}
        if not isinstance(node, dict | nnx.State) or set(node) != roots:
            return False
        try:
            self.arrays(node)
        except (KeyError, TypeError, IndexError):  # Such as groups that are named after layers.
            return False
        return True


def with_nested_tree(
    optimizer: optax.GradientTransformation, paths: Mapping[str, Path]
) -> optax.GradientTransformation:
    """Return an optimiser of flat dicts, which shows `optimizer` what `nnx.Optimizer` would.

    Args:
        optimizer: Any Optax optimiser.
        paths: Each parameter's place in its module, by name. Frozen ones are included.
    """

    @functools.cache
    def for_shapes(*shapes: tuple[str, jax.ShapeDtypeStruct]) -> Any:
        return _arranged(optimizer, _choose_layout(optimizer, dict(shapes), paths))

    def for_params(params: Params) -> Any:
        named = sorted(params.items())
        return for_shapes(*((name, jax.ShapeDtypeStruct(x.shape, x.dtype)) for name, x in named))

    def init(params: Params) -> optax.OptState:
        return for_params(params).init(params)

    def update(grads: Params, state: Any, params: Any = None, **extra: Any) -> Any:
        return for_params(params).update(grads, state, params, **extra)

    update.stands_for = optimizer.update  # type: ignore[attr-defined]
    return optax.GradientTransformationExtraArgs(init, update)


def _arranged(optimizer: Any, layout: Layout) -> optax.GradientTransformationExtraArgs:
    def init(params: Params) -> optax.OptState:
        return layout.flattened(optimizer.init(layout.tree(params)))

    def update(grads: Params, state: Any, params: Any = None, **extra: Any) -> Any:
        tree = layout.tree(params)
        state = layout.unflattened(state, like=jax.eval_shape(optimizer.init, tree))
        extra = {name: _for_trees(name, argument, layout) for name, argument in extra.items()}
        inner = optax.with_extra_args_support(optimizer)
        updates, state = inner.update(layout.tree(grads), state, tree, **extra)
        return layout.arrays(updates), layout.flattened(state)

    return optax.GradientTransformationExtraArgs(init, update)


def _for_trees(name: str, argument: Any, layout: Layout) -> Any:
    """Convert one of `extra_arguments`."""
    if name == "grad":
        return layout.tree(argument)
    if name == "grad_fn":
        return lambda tree, index: layout.tree(argument(layout.arrays(tree), index))
    if callable(argument):
        return lambda tree: argument(layout.arrays(tree))
    return argument


def _choose_layout(optimizer: Any, params: Params, paths: Mapping[str, Path]) -> Layout:
    """Return the layout that the optimiser's masks and labels were written for.

    That is an `nnx.State`, unless only plain dicts fit them: nested ones, as in Linen, or the flat
    one of `get_parameters`.
    """
    trained = {name: paths[name] for name in params}
    frozen = tuple(path for name, path in paths.items() if name not in params)
    flat = Layout({name: (name,) for name in params})
    if not params:
        return flat

    @functools.cache
    def nameless() -> Treatments | Exception:
        return attempt(Layout({name: (_number(place),) for place, name in enumerate(params)}))

    def minds_nesting() -> bool:
        """Say whether a mask changes with nesting alone, as one over a flat dict's items does."""
        if isinstance(by_name, Exception) or isinstance(nameless(), Exception):
            return False
        nested = Layout({name: (_number(place),) * 2 for place, name in enumerate(params)})
        return attempt(nested) != nameless()

    def attempt(layout: Layout) -> Treatments | Exception:
        try:
            return treatments(functools.partial(_first_update, optimizer, layout), params)
        except Exception as error:  # A mask's own code, or Optax on finding that it does not fit.
            return error

    def misread(layout: Layout, by_path: Treatments) -> list[str]:
        """Return the parameters that a mask for flat names would get wrong in this layout."""
        if isinstance(by_name, Exception) or by_name == by_path:
            return []
        if isinstance(unpicked := nameless(), Exception):
            return []
        differing = [name for name in params if by_name[name] != by_path[name]]
        picked = {name for name in params if by_name[name] != unpicked[name]}
        # It may take one key for the whole name. Then no other key changes what it does.
        for end in (0, -1):
            keys = [{trained[x][end] for x in group} for group in (picked, params.keys() - picked)]
            if keys[0] & keys[1] and attempt(_with_one_key(layout, end)) == by_path:
                return differing
        return [name for name in differing if by_path[name] == unpicked[name]]

    by_name, errors = attempt(flat), []
    for kind in (nnx.State, dict):
        for empty in dict.fromkeys([(), frozen]):
            layout = Layout(trained, kind, empty)
            if isinstance(by_path := attempt(layout), Exception):
                errors.append(by_path)
            elif wrong := misread(layout, by_path):
                if kind is nnx.State:
                    raise _ambiguity(wrong, paths)
            elif kind is dict and by_path != by_name and minds_nesting():
                raise InputError(
                    "A mask or label of the optimiser picks other parameters from a nested dict "
                    "than from a flat one, and could be meant for either. Build it with "
                    "jax.tree.map or jax.tree.map_with_path."
                )
            else:
                return layout
    if isinstance(by_name, dict) and (by_name != nameless() or minds_nesting()):
        return flat
    raise InputError(
        f"The optimiser fails on the trainable parameters ({errors[0]!r:.400}). Like "
        "nnx.Optimizer, jaxtrain gives it a nested nnx.State, with paths such as "
        f"{some(trained.values(), 2)}. Build any mask or labels from that tree, with jax.tree.map "
        "or jax.tree.map_with_path."
    ) from errors[0]


def _with_one_key(layout: Layout, end: int) -> Layout:
    """Keep the first key (0) or the last (-1) of each path, and make the rest a mere number."""
    paths = {}
    for place, (name, path) in enumerate(layout.paths.items()):
        paths[name] = (path[0], _number(place)) if end == 0 else (_number(place), path[-1])
    return Layout(paths, layout.kind)


def _number(place: int) -> str:
    return f"{place:09}"  # These sort as the numbers do.


def _first_update(optimizer: Any, layout: Layout, params: Params) -> Params:
    loss, arranged = jnp.zeros(()), _arranged(optimizer, layout)
    extra = extra_arguments(optimizer, loss, params, lambda params: (loss, params))
    updates, _ = arranged.update(params, arranged.init(params), params, **extra)
    return updates


def _ambiguity(wrong: list[str], paths: Mapping[str, Path]) -> InputError:
    name, path = wrong[0], paths[wrong[0]]
    return InputError(
        f"A mask or label of the optimiser takes one key for a parameter's whole name, and so "
        f"would get {some(wrong, 3)} wrong. Like nnx.Optimizer, jaxtrain gives Optax a nested "
        f"tree, where {name!r} is at {path}. Get the name from "
        "jax.tree_util.keystr(path, simple=True, separator='/')."
    )


def _child(node: Any, key: str | int) -> Any:
    """Optax puts one `MaskedNode` in the place of a whole part that a mask leaves out."""
    return node if isinstance(node, optax.MaskedNode) else node[key]
