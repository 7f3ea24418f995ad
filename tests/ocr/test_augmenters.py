import numpy as np

from jaxtrain.ocr._augmenters import Augmenters


def jobs():
    lines = np.random.default_rng(0).integers(256, size=(5, 48, 900, 1), dtype=np.uint8)
    return [(line, 960, np.random.default_rng(seed)) for seed, line in enumerate(lines)]


def test_processes_give_the_same_lines_even_if_one_is_killed_and_none_is_left(caplog):
    expected = Augmenters()(jobs())
    with Augmenters(2) as augmenters:
        np.testing.assert_equal(augmenters(jobs()), expected)
        first, second = augmenters._processes
        assert not caplog.text
        second.kill()
        second.wait()
        np.testing.assert_equal(augmenters(jobs()), expected)
        assert "augments lines failed" in caplog.text
    assert first.poll() is not None


def test_a_process_ends_quietly_when_its_parent_has_gone():
    with Augmenters(1) as augmenters:
        augmenters(jobs())
        (process,) = augmenters._processes
        process.stdin.close()
        assert process.wait(60) == 0
