import os
import subprocess
import sys
import threading

import numpy as np
import psutil

from jaxtrain.ocr._augmenters import Augmenters

# It has no `if __name__ == "__main__"`, and its function can't be imported.
SCRIPT = """
import os, signal, sys
import numpy as np
from jaxtrain.ocr import distort
from jaxtrain.ocr._augmenters import Augmenters

def watched(image, rng):
    print(os.getpid(), "jax" in sys.modules, os.environ["JAX_PLATFORMS"], flush=True)
    os.kill(os.getpid(), signal.SIGINT)
    return distort(image, rng)

augmenters = Augmenters(1, watched)
augmenters([(np.zeros((48, 90, 1), np.uint8), 96, np.random.default_rng(0))])
os.kill(os.getpid(), signal.SIGKILL)
"""


def jobs():
    lines = np.random.default_rng(0).integers(256, size=(5, 48, 900, 1), dtype=np.uint8)
    return [(line, 960, np.random.default_rng(seed)) for seed, line in enumerate(lines)]


def test_processes_give_the_same_lines_even_if_one_is_killed_and_none_is_left(caplog):
    expected = Augmenters()(jobs())
    with Augmenters(2) as augmenters:
        np.testing.assert_equal(augmenters(jobs()), expected)
        first, second = map(psutil.Process, augmenters._pool._processes)
        assert not caplog.text
        second.kill()
        augmenters._pool._executor_manager_thread.join(60)
        np.testing.assert_equal(augmenters(jobs()), expected)
        assert "augment lines failed" in caplog.text
    assert not first.is_running()


def test_a_function_that_cannot_be_sent_runs_in_this_process(caplog):
    lock = threading.Lock()
    with Augmenters(2, lambda image, rng: lock and 255 - image) as augmenters:
        np.testing.assert_equal(augmenters(jobs()), [255 - line for line, _, _ in jobs()])
    assert "cannot pickle" in caplog.text


def test_a_process_runs_a_scripts_function_without_jax_and_ends_with_its_parent(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"JAX_PLATFORMS": "any"}
    # This returns only once the process has ended too, since it shares the pipes.
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.split()[1:] == ["False", "cpu"] and done.returncode == -9, done.stderr
