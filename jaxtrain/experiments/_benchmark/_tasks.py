"""A benchmark's tasks, which are folders."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain._base import (
    LOG,
    InputError,
    MissingFileError,
    OccupiedError,
    PathLike,
    check_choice,
    check_count,
    local_path,
    locked,
    some,
    suggest,
    write_whole,
    writing,
)
from jaxtrain._tables import write_table
from jaxtrain._text import read_yaml
from jaxtrain.experiments._benchmark import _gift_eval
from jaxtrain.experiments._benchmark._boards import BOARDS, GIFT_EVAL
from jaxtrain.experiments._tasks import located
from jaxtrain.forecast import (
    COVARIATE_ROLES,
    CUTOFFS,
    DataOptions,
    Origins,
    Panel,
    long_frame,
    origins_of,
    read_panel,
    rolling_lengths,
)
from jaxtrain.ocr import line_files

DESCRIPTION, SERIES = "task.json", "series.parquet"
LISTS = ("train.txt", "val.txt", "test.txt")
_READ = {"horizon", "windows", "season", "freq", "categorical", "board", "board_name", "cutoffs"}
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
        columns: The `DataOptions` with which the series are read.
    """

    kind = "forecasting"

    name: str
    folder: Path
    horizon: int
    windows: int
    season: int
    board: str | None = None
    board_name: str | None = None
    cutoffs: str | None = None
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
        panel = read_panel(source, DataOptions.from_keywords(self.columns))
        return dataclasses.replace(panel, name=self.name)

    def before_test(self, panel: Panel) -> Panel:
        """Cut off the test windows."""
        if (tested := self.horizon * self.windows) >= panel.lengths.max():
            raise InputError(
                f"{self.name}: {self.windows} windows take up {tested} points, but the longest "
                f"series has {panel.lengths.max()}. Give fewer windows, or a shorter horizon."
            )
        if self._shares_cutoffs(panel):
            return panel.head(self._shared_cutoffs(panel)[0])
        return panel.head(panel.lengths - tested)

    def origins(self, panel: Panel) -> Origins:
        """Return the test windows, series by series.

        GIFT-Eval scores them all. Elsewhere, a window needs a value before it.
        """
        if self._shares_cutoffs(panel):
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

    def _shares_cutoffs(self, panel: Panel) -> bool:
        """Otherwise a series that ends early is tested after training on the others' future."""
        usual = "own" if self.board else "shared"
        return panel.clock.dated and (self.cutoffs or usual) == "shared"

    def _shared_cutoffs(self, panel: Panel) -> np.ndarray:
        return rolling_lengths(panel, self.horizon, self.windows, None, "shared")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecognitionTask:
    """Three lists of transcribed lines."""

    kind = "recognition"
    board = board_name = None

    name: str
    folder: Path

    def files(self) -> list[Path]:
        lists = [self.folder / name for name in LISTS]
        return [*lists, *(file for each in lists for file in line_files(each))]


BenchmarkTask = ForecastTask | RecognitionTask


def find_tasks(paths: list[Path]) -> list[BenchmarkTask]:
    """Return the tasks in these folders, each of which is a task or holds some."""
    found: dict[str, BenchmarkTask] = {}
    for path in paths:
        if not path.is_dir():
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
        return [_described_in(folder)]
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


def _described_in(folder: Path) -> ForecastTask:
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
        columns = {role: facts.get(f"{role}_covariates") for role in COVARIATE_ROLES}
        columns |= {key: facts.get(key) for key in ("freq", "categorical")}
        return ForecastTask(
            name=folder.name,
            folder=folder,
            horizon=facts["horizon"],
            windows=facts.get("windows", 1),
            season=facts.get("season", 1),
            board=facts.get("board"),
            board_name=facts.get("board_name"),
            cutoffs=facts.get("cutoffs"),
            columns={key: value for key, value in columns.items() if value},
        )


def make_task(
    data: Any,
    folder: PathLike,
    *,
    horizon: int,
    windows: int = 1,
    season: int | None = None,
    **columns: Any,
) -> Path:
    """Write a forecasting task for `benchmark`, and return its folder.

    Args:
        data: The whole series, as for `jt.forecast.train`.
        folder: Gets `task.json` and `series.parquet`. Its name is the task's.
        horizon: Steps to forecast.
        windows: This many horizons at the end are the test. Dated series are cut at the same times.
        season: The lag of seasonal naive, and of MASE's unit. By default, from the frequency.
        **columns: How to read `data`, such as `id`, `time`, `target` and `known`.

    Examples:
        >>> sales = np.tile([10.0, 20.0, 30.0, 40.0], 16)
        >>> task = jt.experiments.make_task(sales, "tasks/sales", horizon=4, windows=2, season=4)
        >>> sorted(file.name for file in task.iterdir())
        ['series.parquet', 'task.json']
    """
    path = local_path(folder)
    _check_no_task_in(path)
    panel = read_panel(data, DataOptions.from_keywords(columns))
    sizes = {"horizon": horizon, "windows": windows}
    sizes["season"] = panel.clock.season if season is None else season
    ForecastTask(name=panel.name, folder=path, **sizes).before_test(panel)  # type: ignore[arg-type]
    facts = {**sizes, "freq": panel.clock.freq, "categorical": panel.schema["categorical"]}
    facts |= {f"{role}_covariates": list(getattr(panel, role)) for role in COVARIATE_ROLES}
    frame = long_frame(panel)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with locked(path) as is_free:
        if not is_free:
            raise OccupiedError(f"Another process is making a task in {path}. Choose another.")
        _check_no_task_in(path)
        write_table(frame, path / SERIES)
        write_whole(path / DESCRIPTION, json.dumps(facts, indent=2, ensure_ascii=False).encode())
    return path


def _check_no_task_in(folder: Path) -> None:
    if taken := [folder / name for name in (DESCRIPTION, SERIES) if (folder / name).exists()]:
        raise OccupiedError(f"{taken[0]} exists. Remove it, or choose another folder.")
