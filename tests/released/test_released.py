"""What was released keeps working. Mend the code when one of these fails, not the files."""

import json
import shutil
from pathlib import Path

import pytest
from released import stored, unfinished

import jaxtrain as jt
from jaxtrain._base._configuration import plain

HERE = Path(__file__).parent
CASES = [
    pytest.param(file.parent, name, results, id=f"{file.parent.name}/{name}")
    for file in sorted(HERE.glob("*/results.json"))
    for name, results in json.loads(file.read_text()).items()
]


def assert_holds(found, expected, place):
    """A later release may add keys. Hardware differs in its rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5), place
    else:
        assert found == expected, place


@pytest.mark.parametrize(("folder", "name", "expected"), CASES)
def test_what_a_release_stored_gives_the_same_results(
    folder, name, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "moved"))
    assert_holds(plain(stored.READERS[name]()), expected, name)


@pytest.mark.parametrize("name", unfinished.RUNS)
def test_a_run_that_a_release_left_unfinished_ends_like_an_unbroken_one(name, tmp_path, caplog):
    folder, steps = shutil.copytree(HERE / "format-1-unfinished", tmp_path / "moved"), []
    run = unfinished.RUNS[name](
        workdir=folder / name,
        resume=True,
        on_step=lambda record: steps.append(record["step"]),
        **unfinished.OPTIONS,
    )
    assert steps == [7, 8, 9, 10, 11, 12]
    assert_holds(run.history, json.loads((folder / "unbroken.json").read_text())[name], name)
    assert not [record for record in caplog.records if record.name == "jaxtrain"]


def test_a_default_forecaster_of_format_1_trains_on_as_it_was(tmp_path):
    folder = shutil.copytree(HERE / "format-1", tmp_path / "moved")
    before = jt.load_run(folder / "forecast/blend").history
    options = {"horizon": 3, "context": 14, "steps_per_epoch": 4, "lr": 0.05, "devices": 1}
    forecaster = jt.forecast.train(
        folder / "history.csv",
        workdir=folder / "forecast/blend",
        epochs=2,
        resume=True,
        refit=False,
        progress=False,
        **options,
        **stored.FORECASTERS["blend"],
    )
    assert forecaster.run.history[:1] == before and len(forecaster.run.history) == 2
    assert json.loads((folder / "forecast/blend/run.json").read_text())["format"] == 8
