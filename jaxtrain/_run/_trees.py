"""From a pytree to the named arrays that a checkpoint holds, and back."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxtrain._base import InputError, InputTypeError, some
from jaxtrain._model import Arrays, LoraScales, mismatches
from jaxtrain._parallel import put
from jaxtrain._run._orbax import Stored

_ON_DEVICES = jax.Array | jax.ShapeDtypeStruct


def named_leaves(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def named_arrays(tree: Any) -> Arrays:
    """Return each leaf as an array, named by its path. No array is copied or moved."""
    return {name: _as_array(leaf) for name, leaf in named_leaves(tree).items()}


def named_shardings(tree: Any) -> dict[str, Sharding | None]:
    return {name: _sharding_of(leaf) for name, leaf in named_leaves(tree).items()}


def with_arrays(tree: Any, arrays: Arrays) -> Any:
    """Undo `named_arrays`. Each leaf comes back as the kind of thing that `tree` has there."""

    def restore(path: tuple, leaf: Any) -> Any:
        array = arrays[jax.tree_util.keystr(path)]
        if isinstance(leaf, str):
            return array.tobytes().decode(errors="surrogatepass")
        if isinstance(leaf, bytes):
            return array.tobytes()
        if isinstance(leaf, _ON_DEVICES):
            sharding = _sharding_of(leaf)
            array = put(array, sharding) if sharding else jax.device_put(array)
            return jax.random.wrap_key_data(array, impl=_key_impl(leaf)) if _is_key(leaf) else array
        if isinstance(leaf, np.ndarray | np.generic):
            return array[()]
        return int(array.tobytes()) if array.ndim else array.item()

    return jax.tree.map_with_path(restore, tree)


def flatten(tree: Any) -> Stored:
    arrays = named_arrays(tree)
    for name, array in arrays.items():
        if isinstance(array, jax.ShapeDtypeStruct):
            raise InputTypeError(f"tree{name} can't be saved, since it has a shape but no values.")
        if array.dtype.kind in "OSUMm":
            raise InputTypeError(
                f"tree{name} can't be saved, since nothing is pickled. A checkpoint holds arrays, "
                "numbers, text and bytes. For a jt.Model, save its step's state."
            )
    return Stored(arrays, {"lora_scales": _lora_scales_in(tree)})


def check_fit(stored: Stored, tree: Any, folder: Any) -> None:
    """Raise unless `tree` is like the one that was saved. This looks at no array's values."""
    expected = {}
    for name, leaf in named_leaves(tree).items():
        expected[name] = jax.eval_shape(_as_array, leaf) if _is_key(leaf) else _as_array(leaf)
        # Text may have any length, and a plain number may stand for a scalar of any dtype.
        saved = stored.arrays.get(name)
        if saved is None or hasattr(leaf, "dtype"):
            continue
        axes = len(saved.shape)
        is_long_integer = isinstance(leaf, int) and (saved.dtype, axes) == (np.uint8, 1)
        if axes == np.ndim(leaf) + isinstance(leaf, str | bytes) or is_long_integer:
            expected[name] = saved
    if problems := mismatches(expected, stored.arrays, "the tree"):
        listing = some(problems, 8, "\n  ")
        raise InputError(
            f"The checkpoint in {folder} does not fit the given tree:\n  {listing}\n"
            "Give a tree like the one that was saved, or use another folder."
        )
    _check_lora_scales(stored, tree, folder)


def _lora_scales_in(tree: Any) -> dict[str, float]:
    """Return the scales of LoRA's corrections in each step's state that `tree` holds."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, LoraScales))
    return {
        f"{jax.tree_util.keystr(path)} {name}": scale
        for path, node in nodes
        if isinstance(node, LoraScales)
        for name, scale in node.items
    }


def _check_lora_scales(stored: Stored, tree: Any, folder: Any) -> None:
    """The optimiser's state fits only its own scale, so the corrections can't just be rescaled."""
    saved = stored.notes.get("lora_scales", {})
    for name, scale in _lora_scales_in(tree).items():
        if saved.get(name, scale) != scale:
            raise InputError(
                f"The checkpoint in {folder} was trained with another alpha of LoRA: alpha / rank "
                f"was {saved[name]:g}, and is now {scale:g} (tree{name}). Call add_lora with the "
                "same alpha. To change it, move the corrections with save_parameters and "
                "load_parameters, which rescale them."
            )


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) and _is_key(leaf):
        return jax.random.key_data(leaf)
    if isinstance(leaf, _ON_DEVICES):
        return leaf
    if isinstance(leaf, int) and abs(leaf) >= 2**63:  # As in a NumPy generator's state.
        leaf = str(leaf)
    if isinstance(leaf, str):
        leaf = leaf.encode(errors="surrogatepass")
    if isinstance(leaf, bytes):
        return np.frombuffer(leaf, np.uint8)
    return np.asarray(leaf)


def _sharding_of(leaf: Any) -> Sharding | None:
    if isinstance(leaf, jax.Array):
        return leaf.sharding if leaf.committed else None
    sharding = leaf.sharding if isinstance(leaf, jax.ShapeDtypeStruct) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # As from `jax.eval_shape`. It names no devices, so it means those of the mesh that is set.
        if sharding.mesh.empty or (jax.sharding.get_mesh().empty and not any(sharding.spec)):
            return None
        if jax.sharding.get_mesh().shape != sharding.mesh.shape:
            raise InputError(
                f"The tree has a sharding over {sharding.mesh}, which names no devices. "
                "Restore it under jax.set_mesh, or give it a sharding over a real mesh."
            )
        return NamedSharding(jax.sharding.get_mesh(), sharding.spec)
    return sharding


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, _ON_DEVICES) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_impl(leaf: Any) -> Any:
    """`jax.random.key_impl`, which takes a tracer but no `ShapeDtypeStruct`."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), leaf)
    return found[0]
