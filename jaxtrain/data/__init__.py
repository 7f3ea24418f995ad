"""Batch sources for `jt.fit`."""

from jaxtrain.data._arrays import arrays

__all__ = ["arrays"]
