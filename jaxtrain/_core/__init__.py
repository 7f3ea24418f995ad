"""The engine. It knows nothing of series or text."""
