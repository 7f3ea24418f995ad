"""An experiment is a folder of recorders."""

import logging
from collections.abc import Callable
from typing import Any

from jaxtrain._base import JaxtrainError, PathLike, check_choice, local_path
from jaxtrain.experiments._recorder import STATUSES, Recorder, check_name

DEFAULT_ROOT = "runs"
DEFAULT_EXPERIMENT = "default"
REPLACED_BY = "replaced_by"  # The tag of a stale result, with the id of its successor.


class Experiment:
    """The recorders in `root/name`. Making one touches nothing on disk.

    Args:
        name: The experiment's folder.
        root: The folder of all experiments.

    Examples:
        >>> pd.DataFrame({"y": range(40)}).to_csv("sales.csv", index=False)
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": {"horizon": 4}},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ... }
        >>> def pretend(task, recorder):
        ...     recorder.log_metrics(mase=1 + task["model"]["kwargs"]["seed"])
        >>> trainer = jt.experiments.LocalTrainer("sales", progress=False)
        >>> recorders = trainer(jt.experiments.seeds(task, 2), pretend)
        >>> experiment = jt.experiments.Experiment("sales")
        >>> experiment.table()[["status", "model.kwargs.seed", "mase"]].sort_values("mase")
             status  model.kwargs.seed  mase
        0  finished                  0     1
        1  finished                  1     2
        >>> experiment.recorders(where=lambda x: x.metrics["mase"] < 2) == recorders[:1]
        True
    """

    def __init__(self, name: str = DEFAULT_EXPERIMENT, root: PathLike = DEFAULT_ROOT) -> None:
        check_name("An experiment", name)
        self.name, self.root = name, local_path(root).absolute()
        self.path = self.root / name

    def recorder(self, id: str) -> Recorder:
        """Open the recorder with this id. Raises if there is none."""
        check_name("A recorder", id)
        return Recorder(self.path / id)

    def recorders(
        self, *, status: str | None = None, where: Callable[[Recorder], Any] | None = None
    ) -> list[Recorder]:
        """Return the recorders, oldest first, that have this status and for which `where` holds."""
        if status is not None:
            check_choice("status", status, STATUSES)
        found = []
        for file in self.path.glob("[!.]*/recorder.json"):
            try:
                found.append(Recorder(file.parent))
            except JaxtrainError as error:
                logging.getLogger("jaxtrain").warning("A recorder is left out. %s", error)
        found.sort(key=lambda recorder: (recorder.created, recorder.id))
        return [x for x in found if status in (None, x.status) and (where is None or where(x))]

    def table(
        self, *, status: str | None = None, where: Callable[[Recorder], Any] | None = None
    ) -> Any:
        """Return a pandas frame with a row a recorder: id, name, status, parameters and metrics."""
        return table_of(self.recorders(status=status, where=where))

    def __repr__(self) -> str:
        return f"Experiment({self.name}, {len(self.recorders())} recorders, in {self.root})"


def list_experiments(root: PathLike = DEFAULT_ROOT) -> list[Experiment]:
    """Return the experiments under `root`, by name.

    Args:
        root: The folder of all experiments. A folder in it without a recorder is left out.

    Examples:
        >>> pd.DataFrame({"y": range(40)}).to_csv("sales.csv", index=False)
        >>> task = {
        ...     "model": {"class": "forecaster", "kwargs": {"horizon": 4}},
        ...     "dataset": {"class": "series", "kwargs": {"data": "sales.csv"}},
        ... }
        >>> recorders = jt.experiments.LocalTrainer("sales", delay=True).train(task)
        >>> jt.experiments.list_experiments()
        [Experiment(sales, 1 recorders, in ...runs)]
    """
    folders = sorted(local_path(root).glob("[!.]*/"))
    return [Experiment(x.name, root) for x in folders if any(x.glob("[!.]*/recorder.json"))]


def table_of(recorders: list[Recorder], *, only_varying: bool = False) -> Any:
    import pandas as pd

    fixed = {key: [getattr(x, key) for x in recorders] for key in ("id", "name", "status")}
    successors = [x.tags.get(REPLACED_BY) for x in recorders]
    if any(successors):
        fixed[REPLACED_BY] = successors
    params = pd.DataFrame([x.params for x in recorders]).drop(columns=list(fixed), errors="ignore")
    metrics = pd.DataFrame([x.metrics for x in recorders])
    if only_varying:
        own = params[params.get("model.class", params.index) != "joined"]
        params = params[[key for key in own if own[key].map(repr).nunique() > 1]]
    metrics = metrics.rename(columns=lambda x: f"metrics.{x}" if x in {*fixed, *params} else x)
    return pd.concat([pd.DataFrame(fixed), params, metrics], axis=1)
