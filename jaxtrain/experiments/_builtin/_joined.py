"""The predictions of rolling windows, as a model that records can be made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.experiments._recorder import Recorder, check_name
from jaxtrain.experiments._rolling import join_predictions


class Joined:
    """The model `joined`. `recorders` are ids in the same experiment, in the order of time."""

    def __init__(self, recorders: Sequence[str]) -> None:
        for id in recorders:
            check_name("A recorder", id)
        self._ids = recorders

    def fit(self, dataset: Any, *, workdir: Path, reweighter: Any = None) -> None:
        recorders = [Recorder(workdir.parents[1] / id) for id in self._ids]
        self._predictions = join_predictions(recorders)
        self.options = recorders[0].task["model"].get("kwargs", {})

    def predict(self, dataset: Any) -> Any:
        return self._predictions
