"""Rolling windows: tasks that retrain as time moves on, and their predictions as one."""

import copy
from collections.abc import Iterable
from typing import Any

from jaxtrain._base import InputError, check_choice, check_count
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._segments import locate
from jaxtrain.experiments._specs import build
from jaxtrain.experiments._tasks import Task, as_data, check_tasks

PREDICTIONS = "predictions.parquet"
_KEYS = (["date", "instrument"], ["unique_id", "ds"])


def rolling(
    tasks: Any, *, step: int, mode: str = "sliding", gap: int = 0, calendar: Any = None
) -> list[Task]:
    """Cut each task's test segment into windows, and move its other segments along with them.

    The segments are the dataset's `segments` argument. The last window ends with the test segment
    or with the calendar, whichever comes first.

    Args:
        tasks: One task or a list.
        step: Times of the calendar in a window.
        mode: `"sliding"` keeps the training segment's length, and `"expanding"` its start.
        gap: The fewest times between one segment and the next, for labels that look ahead.
        calendar: All the times. By default, what the dataset's `calendar()` returns.

    Returns:
        A task for each window of each task, in order.

    Examples:
        >>> segments = {"train": [0, 59], "test": [60, 79]}
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": {"horizon": 5}},
        ...     "dataset": {"class": "series", "kwargs": {"data": "y.csv", "segments": segments}},
        ... }
        >>> for window in jt.experiments.rolling(task, step=10, calendar=range(80)):
        ...     print(window["dataset"]["kwargs"]["segments"])
        {'train': [0, 59], 'test': [60, 69]}
        {'train': [10, 69], 'test': [70, 79]}
    """
    import pandas as pd

    check_count("step", step)
    check_count("gap", gap, 0)
    check_choice("mode", mode, ("sliding", "expanding"))
    made = []
    for task in check_tasks(tasks):
        times = pd.Index(_calendar_of(task) if calendar is None else calendar)
        times = times if times.dtype.kind in "iufM" else pd.to_datetime(times)
        times = times.unique().sort_values()
        parts = locate(task["dataset"].get("kwargs", {}).get("segments"), times)
        for shift in range(0, len(parts["test"]), step):
            made.append(copy.deepcopy(task))
            made[-1]["dataset"]["kwargs"]["segments"] = {
                part: [_written(times, places[0]), _written(times, places[-1])]
                for part, places in _window(parts, shift, step, gap, mode).items()
            }
    return made


def _calendar_of(task: Task) -> Any:
    dataset = build(task["dataset"], "dataset")
    if not hasattr(dataset, "calendar"):
        raise InputError(f"{task['dataset']['class']} has no calendar(). Give rolling a calendar.")
    return dataset.calendar()


def _window(
    parts: dict[str, range], shift: int, step: int, gap: int, mode: str
) -> dict[str, range]:
    window = {"test": parts["test"][shift : shift + step]}
    for part in reversed(list(parts)[:-1]):
        following = min(places.start for places in window.values())
        start = parts[part].start + (0 if (part, mode) == ("train", "expanding") else shift)
        window[part] = range(start, min(parts[part].stop + shift, following - gap))
        if not window[part]:
            raise InputError(f"A gap of {gap} leaves nothing of the {part} segment. Lengthen it.")
    return dict(reversed(window.items()))


def _written(times: Any, place: int) -> Any:
    # A bare date would stand for its whole day.
    has_hours = times.dtype.kind == "M" and not times.is_normalized
    return str(times[place]) if has_hours else as_data(times[place])


def join_predictions(recorders: Iterable[Recorder]) -> Any:
    """Return the stored predictions of rolling windows as one frame, in order.

    Where windows overlap, the later recorder's prediction is kept.

    Args:
        recorders: Each has the artifact `predictions.parquet`. Rows are matched by `date` and
            `instrument`, by `unique_id` and `ds`, or else by an index that is not a plain count.

    Examples:
        >>> pd.DataFrame({"y": range(40)}).to_csv("sales.csv", index=False)
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": {"horizon": 2}},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ... }
        >>> early, late = jt.experiments.LocalTrainer(delay=True).train([task, task])
        >>> for recorder, steps, value in ((early, [1, 2], 10), (late, [2, 3], 20)):
        ...     frame = pd.DataFrame({"unique_id": "shop", "ds": steps, "forecast": value})
        ...     file = recorder.save_artifact("predictions", frame)
        >>> jt.experiments.join_predictions([early, late])
          unique_id  ds  forecast
        0      shop   1        10
        1      shop   2        20
        2      shop   3        20
    """
    import pandas as pd

    frames = [recorder.load_artifact(PREDICTIONS) for recorder in recorders]
    if not frames:
        raise InputError("There are no recorders to join.")
    joined = pd.concat(frames)
    for keys in _KEYS:
        if set(keys) <= set(joined.columns):
            return joined.drop_duplicates(keys, keep="last").sort_values(keys, ignore_index=True)
    if all(isinstance(frame.index, pd.RangeIndex) for frame in frames):
        return joined.reset_index(drop=True)
    return joined[~joined.index.duplicated(keep="last")].sort_index()
