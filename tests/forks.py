"""Running a program in a process of its own, without importing JAX and the rest again for each.

Each process is a fork of one that has imported them, and has started no back end.
"""

import multiprocessing
import os
import runpy
import sys

import jax

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "orbax.checkpoint", "jaxtrain._train", "jaxtrain.ocr"])


def start(program, folder, *arguments):
    """Return the process of `python program arguments`, on a CPU. It writes `out` and `err`."""
    process = _FORKS.Process(target=_run, args=(program, folder, arguments, dict(os.environ)))
    process.start()
    return process


def _run(program, folder, arguments, environment):
    os.chdir(folder)
    for number, name in enumerate(("out", "err"), start=1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    os.environ.clear()
    os.environ.update(environment)
    # JAX has read these from the environment already.
    is_quick = environment.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "true"
    jax.config.update("jax_disable_most_optimizations", is_quick)
    jax.config.update("jax_platforms", "cpu")
    sys.argv = [str(program), *map(str, arguments)]
    runpy.run_path(str(program), run_name="__main__")
