"""Training. `_train.py` chooses the way, and `_from_scratch.py` shows it from top to bottom."""
