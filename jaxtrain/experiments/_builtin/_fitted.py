"""What the built-in models share: each is a run folder once it is fitted."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtrain._base import InputError, InputTypeError, MissingFileError, link_tree
from jaxtrain._run import Run


class RunModel:
    """A model that `jt.fit` trains. It always resumes, so a task that is tried again loses little.

    Attributes:
        options: Its training options. Progress is off unless they turn it on.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        if taken := {"resume", "overwrite", "workdir"} & set(options):
            raise InputError(f"Leave out {min(taken)}: a task's run folder is in its recorder.")
        self.options = {"progress": False} | options | {"resume": True}
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        if self._run is None:
            raise InputError(f"This {type(self).__name__} is not fitted yet. Call fit or load.")
        return self._run

    @property
    def fit_metrics(self) -> dict[str, Any]:
        if self.run.members:
            return {}
        best = self.run.best or {}
        scores = {name: value for name, value in best.items() if name.startswith("val_")}
        return scores | {"best_epoch": self.run.best_epoch}

    def save(self, folder: Path) -> None:
        assert self.run.workdir is not None
        link_tree(self.run.workdir, Path(folder))


def start_to_check(options: dict[str, Any], load: Callable[..., Any]) -> Any:
    """Return the model that training starts from, if what it has learnt must be checked."""
    if options.get("load") is None or options.get("allow_learnt"):
        return None
    try:
        return load(options["load"], devices=options.get("devices"))
    except MissingFileError:  # A run that has begun does not need it, and has its record.
        return None


def weights_from(reweighter: Any) -> Callable[[Any], Any] | None:
    """Return the function that takes a frame of samples, and gives a weight for each."""
    function = getattr(reweighter, "reweight", reweighter)
    if function is not None and not callable(function):
        raise InputTypeError(f"{type(reweighter).__name__} needs a method reweight(samples).")
    return function


def check_dataset(dataset: Any, kind: type, name: str) -> None:
    if not isinstance(dataset, kind):
        raise InputTypeError(
            f"This model needs the dataset {name!r}; got a {type(dataset).__name__}."
        )
