"""Deciding whether code, and the values that it reads, are still the same.

There are two ways to tell. `_traces.py` sums up what a traced function computes. `_walk.py` lists
all that Python code can reach, which `_watch.py` compares in memory and `_fingerprint.py` sums up
for other processes. Importing this package does not import JAX.
"""

from jaxtrain._sameness._before_running import Code, code_of, note_run
from jaxtrain._sameness._fingerprint import (
    PYTHON,
    Texts,
    fingerprint,
    libraries_fingerprint,
    own_fingerprint,
    source_files,
    texts_of,
)
from jaxtrain._sameness._traces import program_digest, update_jax_copies
from jaxtrain._sameness._walk import Holder, is_variable
from jaxtrain._sameness._watch import Watch
