"""A benchmark's tasks, which are folders."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import (
    LOG,
    InputError,
    MissingFileError,
    check_choice,
    check_count,
    some,
    suggest,
)
from jaxtrain._text import read_yaml
from jaxtrain.experiments._benchmark import _gift_eval
from jaxtrain.experiments._benchmark._boards import BOARDS, GIFT_EVAL
from jaxtrain.experiments._benchmark._long_horizon import LongHorizonTask, ett_tasks
from jaxtrain.experiments._tasks import located
from jaxtrain.forecast import (
    COVARIATE_ROLES,
    CUTOFFS,
    DataOptions,
    Origins,
    Panel,
    origins_of,
    read_panel,
    rolling_lengths,
)
from jaxtrain.ocr import line_files

DESCRIPTION, SERIES = "task.json", "series.parquet"
LISTS = ("train.txt", "val.txt", "test.txt")
_ROLLING = ("windows", "board", "board_name", "cutoffs")
_READ = {"horizon", "season", "freq", "categorical", "split", "together", *_ROLLING}
_READ |= {f"{role}_covariates" for role in COVARIATE_ROLES}
_NOTES = {"source", "credit", "licence", "published_seasonal_naive"}  # The suite has these.
_DEEPEST = 3  # A folder of folders of GIFT-Eval's sets, each with a folder a frequency.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForecastTask:
    """The last `windows` horizons are to be forecast.

    Attributes:
        board: Whose way of scoring applies. A task of the user's own is scored as on GIFT-Eval.
        board_name: What the board calls the task.
        season: The lag of seasonal naive, and of MASE's unit.
        cutoffs: "shared" cuts dated series at the same times, and "own" counts back from the end
            of each. By default they are shared, unless the task is a board's.
        together: The column that names the groups of variates.
        columns: The `DataOptions` with which the series are read.
    """

    kind = model_kind = "forecasting"

    name: str
    folder: Path
    horizon: int
    windows: int
    season: int
    board: str | None = None
    board_name: str | None = None
    cutoffs: str | None = None
    together: str | None = None
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("horizon", "windows", "season"):
            check_count(name, getattr(self, name))
        if self.board is not None:
            check_choice("board", self.board, BOARDS)
        if self.cutoffs is not None:
            check_choice("cutoffs", self.cutoffs, CUTOFFS)
        DataOptions.from_keywords(self.columns)

    def files(self) -> list[Path]:
        if (self.folder / DESCRIPTION).is_file():
            return [self.folder / SERIES]
        return _gift_eval.files_in(self.folder)

    def read(self) -> Panel:
        is_table = (self.folder / DESCRIPTION).is_file()
        source = self.folder / SERIES if is_table else _gift_eval.read_set(self.folder)
        groups = [self.together] if self.together else []
        panel = read_panel(source, DataOptions.from_keywords(self.columns), groups=groups)
        return dataclasses.replace(panel, name=self.name)

    def before_test(self, panel: Panel) -> Panel:
        """Cut off the test windows."""
        if (tested := self.horizon * self.windows) >= panel.lengths.max():
            raise InputError(
                f"{self.name}: {self.windows} windows take up {tested} points, but the longest "
                f"series has {panel.lengths.max()}. Give fewer windows, or a shorter horizon."
            )
        if self.shares_cutoffs(panel):
            return panel.head(self._shared_cutoffs(panel)[0])
        return panel.head(panel.lengths - tested)

    def origins(self, panel: Panel) -> Origins:
        """Return the test windows, series by series.

        GIFT-Eval scores them all. Elsewhere, a window needs a value before it.
        """
        if self.shares_cutoffs(panel):
            origins = origins_of(panel, self._shared_cutoffs(panel))
            absent = np.setdiff1d(np.arange(len(panel)), origins.series)
            if len(absent):
                LOG.warning(
                    f"{self.name}: {len(absent)} series have no values on one side of the cutoffs, "
                    f"and are not scored: {some(panel.ids[index] for index in absent)}. If their "
                    f'dates are arbitrary, put "cutoffs": "own" in {DESCRIPTION}.'
                )
            return origins
        series = np.repeat(np.arange(len(panel)), self.windows)
        steps_left = self.horizon * np.arange(self.windows, 0, -1)
        positions = (panel.lengths[:, None] - steps_left).ravel()
        kept = positions >= 0
        if self.board != GIFT_EVAL:
            kept &= ~np.isnan(panel.last_values(Origins(series, np.maximum(positions, 0))))
        return Origins(series[kept], positions[kept])

    def shares_cutoffs(self, panel: Panel) -> bool:
        """Otherwise a series that ends early is tested after training on the others' future."""
        usual = "own" if self.board else "shared"
        return panel.clock.dated and (self.cutoffs or usual) == "shared"

    def _shared_cutoffs(self, panel: Panel) -> np.ndarray:
        return rolling_lengths(panel, self.horizon, self.windows, None, "shared")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecognitionTask:
    """Three lists of transcribed lines."""

    kind = model_kind = "recognition"
    board = board_name = None

    name: str
    folder: Path

    def files(self) -> list[Path]:
        lists = [self.folder / name for name in LISTS]
        return [*lists, *(file for each in lists for file in line_files(each))]


BenchmarkTask = ForecastTask | LongHorizonTask | RecognitionTask


def find_tasks(paths: list[Path]) -> list[BenchmarkTask]:
    """Return the tasks in these folders, each of which is a task or holds some."""
    found: dict[str, BenchmarkTask] = {}
    for path in paths:
        if not path.is_dir() and not ett_tasks(path):
            raise MissingFileError(f"{path} is not a folder. Give a task's folder, or one of them.")
        if not (tasks := _tasks_below(path.resolve(), _DEEPEST)):
            raise InputError(
                f"{path} has no tasks. A task is a folder with {DESCRIPTION} and {SERIES}, or with "
                f"{', '.join(LISTS)}. `jaxtrain forecast make-task` makes one from a table."
            )
        for task in tasks:
            if (other := found.setdefault(task.name, task)).folder != task.folder:
                raise InputError(
                    f"{other.folder} and {task.folder} are both called {task.name}. Rename one."
                )
    return list(found.values())


def _tasks_below(folder: Path, depth: int) -> list[BenchmarkTask]:
    if (folder / DESCRIPTION).is_file():
        return _described_in(folder)
    if ett_tasks(folder):
        return [*ett_tasks(folder)]
    if all((folder / name).is_file() for name in LISTS):
        return [RecognitionTask(name=folder.name, folder=folder)]
    # jena_weather has a copy of one of its frequencies beside their folders.
    if _gift_eval.is_set(folder) and not any(map(_gift_eval.is_set, folder.glob("*/"))):
        return [
            ForecastTask(folder=folder, name=terms["board_name"], board=GIFT_EVAL, **terms)
            for terms in _gift_eval.terms_of(folder)
        ]
    if depth < _DEEPEST:
        _check_no_half_task(folder)
    inner = sorted(folder.glob("[!.]*/")) if depth else []
    found = {each.name: _tasks_below(each, depth - 1) for each in inner}
    if any(found.values()) and (others := [name for name, tasks in found.items() if not tasks]):
        LOG.warning(f"These folders of {folder} have no task, and are left out: {some(others)}.")
    return [task for tasks in found.values() for task in tasks]


def _check_no_half_task(folder: Path) -> None:
    """A task that was left out would change every mean."""
    for names in ((DESCRIPTION, SERIES), LISTS):
        missing = [name for name in names if not (folder / name).is_file()]
        if len(missing) == 1:
            raise MissingFileError(
                f"{folder} is a task without its {missing[0]}. Put that back, or move the folder."
            )


def _described_in(folder: Path) -> list[BenchmarkTask]:
    if not (folder / SERIES).is_file():
        raise MissingFileError(f"{folder} has {DESCRIPTION}, but no {SERIES}. Put it back.")
    facts = read_yaml(folder / DESCRIPTION)
    with located(str(folder / DESCRIPTION)):
        if not isinstance(facts, dict) or "horizon" not in facts:
            raise InputError('give at least the horizon, as in {"horizon": 12, "season": 12}.')
        for key in (key for key in facts if key not in _READ | _NOTES):
            if meant := suggest(key, _READ):
                raise InputError(f"there is no key {key!r}.{meant} Correct it, or remove it.")
            LOG.warning(f"{folder / DESCRIPTION}: the key {key!r} is taken for a note.")
        return tasks_of(facts, folder)


def tasks_of(facts: dict[str, Any], folder: Path) -> list[BenchmarkTask]:
    """Return the task that a `task.json` describes, or with a split, one for each horizon."""
    columns = {role: facts.get(f"{role}_covariates") for role in COVARIATE_ROLES}
    columns |= {key: facts.get(key) for key in ("freq", "categorical")}
    common = {"folder": folder, "season": facts.get("season", 1), "together": facts.get("together")}
    common["columns"] = {key: value for key, value in columns.items() if value}
    if not isinstance(common["together"], str | None):
        raise InputError(f"together must be the name of a column; got {facts['together']!r}.")
    rolling = {key: facts[key] for key in _ROLLING if facts.get(key) is not None}
    if facts.get("split") is None:
        rolling.setdefault("windows", 1)
        return [ForecastTask(name=folder.name, horizon=facts["horizon"], **rolling, **common)]
    if rolling:
        raise InputError(f"A task with a split has no {min(rolling)}. Leave one of them out.")
    horizons = facts["horizon"]
    if not isinstance(horizons, list) or not horizons:
        horizons = [horizons]
    common |= {"table": folder.name, "file": SERIES, "split": facts["split"]}
    return [LongHorizonTask(horizon=horizon, **common) for horizon in horizons]
