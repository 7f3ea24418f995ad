"""Optimisers and learning-rate schedules, by name."""

from jaxtrain.optim._named import named

__all__ = ["named"]
