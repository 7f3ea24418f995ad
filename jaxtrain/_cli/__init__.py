"""The command line. Nothing here imports JAX until a command needs it."""

from jaxtrain._cli._main import main

__all__ = ["main"]
