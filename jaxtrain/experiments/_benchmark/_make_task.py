"""Writing a task's folder from a user's table."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain._base import OccupiedError, PathLike, local_path, locked, write_whole, writing
from jaxtrain._tables import write_table
from jaxtrain.experiments._benchmark._long_horizon import LongHorizonTask, as_table, split_in_steps
from jaxtrain.experiments._benchmark._tasks import DESCRIPTION, SERIES, ForecastTask, tasks_of
from jaxtrain.experiments._tasks import as_data
from jaxtrain.forecast import COVARIATE_ROLES, DataOptions, group_labels, long_frame, read_panel


def make_task(
    data: Any,
    folder: PathLike,
    *,
    horizon: int | Sequence[int],
    windows: int | None = None,
    split: Sequence[float] | None = None,
    together: str | None = None,
    season: int | None = None,
    **columns: Any,
) -> Path:
    """Write a forecasting task for `benchmark`, and return its folder.

    Args:
        data: The whole series, as for `jt.forecast.train`.
        folder: Gets `task.json` and `series.parquet`. Its name is the task's.
        horizon: Steps to forecast. With `split` it may be a list, and each makes a task.
        windows: This many horizons at the end are the test, by default one. Dated series are cut at
            the same times.
        split: Makes a long-horizon task instead. It gives the training, validation and test parts,
            in steps or in shares such as `(0.7, 0.1, 0.2)`.
        together: A column with one value a series. A multivariate network forecasts the series
            that share a value together.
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
    groups = [together] if isinstance(together, str) else []
    panel = read_panel(data, DataOptions.from_keywords(columns), groups=groups)
    facts: dict[str, Any] = {"horizon": horizon, "windows": windows}
    if split is not None:
        facts["split"] = split_in_steps(as_data(split), int(as_table(panel).lengths[0]))
    elif windows is None:
        facts["windows"] = 1
    facts["season"] = panel.clock.season if season is None else season
    facts |= {"together": together, "freq": panel.clock.freq}
    facts |= {"categorical": panel.schema["categorical"]}
    facts |= {f"{role}_covariates": list(getattr(panel, role)) for role in COVARIATE_ROLES}
    facts = as_data({key: value for key, value in facts.items() if value is not None})
    for task in tasks_of(facts, path):
        if isinstance(task, LongHorizonTask):
            task.three_parts(panel)
        elif isinstance(task, ForecastTask):
            task.before_test(panel)
    if together is not None:
        group_labels(panel, together)  # It raises if there is no such column.
    frame = long_frame(dataclasses.replace(panel, static=panel.static | panel.groups))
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
