"""A digest of the numbers in an array."""

import hashlib
from typing import Any

import numpy as np

from jaxtrain._sameness._walk import is_jax_array

_BLOCK = 2**20  # Elements. No more than these are copied at once.


def array_digest(value: Any) -> str:
    """Return a digest of the shape, dtype and elements of a NumPy, JAX or pandas array."""
    if is_jax_array(value) and not _can_be_read(value):
        return repr((value.shape, value.dtype))
    if is_jax_array(value) and str(value.dtype).startswith("key<"):
        import jax

        return f"{value.dtype} {array_digest(jax.random.key_data(value))}"
    if hasattr(value, "columns"):
        return repr([(name, array_digest(column)) for name, column in value.items()])
    if hasattr(value, "iloc"):
        return f"{array_digest(value.index)} {array_digest(value.to_numpy())}"
    array = np.asarray(value)
    digest = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    if array.dtype.hasobject:  # Its bytes are addresses.
        for item in array.flat:
            text = array_digest(item) if isinstance(item, np.ndarray) else ascii(item)
            digest.update(f"{text}\0".encode())
    elif array.flags.c_contiguous:
        digest.update(array.reshape(-1).view(np.uint8).data)
    else:
        for start in range(0, array.size, _BLOCK):
            digest.update(array.flat[start : start + _BLOCK].tobytes())
    return digest.hexdigest()


def _can_be_read(array: Any) -> bool:
    """Nor can a program have an array compiled in that was donated, or is on other hosts."""
    return not array.is_deleted() and (array.is_fully_addressable or array.is_fully_replicated)
