"""Scoring instruments against each other."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx

from jaxtrain._base import InputError, check_count, some
from jaxtrain._model import Model
from jaxtrain._run import load_run
from jaxtrain._train import Forward, Loss, TrainOptions, fit
from jaxtrain.data import arrays, as_weights
from jaxtrain.experiments._builtin._cross_section import KEYS, OUTCOMES, CrossSection
from jaxtrain.experiments._builtin._fitted import RunModel, check_dataset, weights_from
from jaxtrain.zoo import MLP

_KIND, _ROWS, _MOST_DEVIATIONS = "ranker", 4096, 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankerOptions(TrainOptions):
    epochs: int = 20
    batch_size: int = 512
    lr: float = 1e-3
    patience: int = 5
    hidden: Sequence[int] = (64, 32)  # Empty for a linear model.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.hidden, list | tuple):
            raise InputError(f"hidden must be a list of layer sizes; got {self.hidden!r}.")
        for size in self.hidden:
            check_count("A size in hidden", size)


class Ranker(RunModel):
    """The model `ranker`: an MLP that learns each label's rank among those of its date.

    It takes the training options and `hidden`. Features are scaled by the training segment alone.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        RankerOptions.from_keywords(self.options).check(None)

    def fit(
        self, dataset: CrossSection, *, workdir: Path, reweighter: Any = None, **more: Any
    ) -> None:
        check_dataset(dataset, CrossSection, "cross-section")
        options = RankerOptions.from_keywords(self.options | more)
        train, valid = (dataset.segment(x).dropna(subset="label") for x in ("train", "valid"))
        if train.empty:
            raise InputError("The train segment has no row with a label. Lengthen it.")
        if valid.empty and options.monitor == "val_loss":
            options = dataclasses.replace(options, monitor="loss")
        features = train.drop(columns=[*KEYS, *OUTCOMES])
        centre = features.median().fillna(0)
        # The median deviation ignores outliers, but is 0 for a feature that is mostly one value.
        spread = (1.4826 * (features - centre).abs().median()).where(
            lambda x: x > 0, features.std()
        )
        config = {
            "hidden": list(options.hidden),
            "features": list(features),
            "centre": centre.tolist(),
            "spread": spread.where(spread > 0, 1).tolist(),
        }
        self._set_up(config, options.seed)
        weigh = weights_from(reweighter)
        weights = as_weights(weigh(train), len(train), "training rows") if weigh else None
        self._run = fit(
            self.model,
            _objective,
            arrays(self._batch(train, weights), options.batch_size),
            None if valid.empty else arrays(self._batch(valid), _ROWS),
            workdir=workdir,
            config=config,
            kind=_KIND,
            **options.fit_keywords(),
        )

    def predict(self, dataset: CrossSection, segment: str = "test") -> pd.DataFrame:
        """Return `date`, `instrument`, `score`, `label` and `next_return`."""
        check_dataset(dataset, CrossSection, "cross-section")
        self.run  # noqa: B018  (It raises if there is none.)
        rows = dataset.segment(segment)
        inputs = np.split(self._inputs(rows), range(_ROWS, len(rows), _ROWS))
        scores = Forward(self.model, lambda net, x: net(x)[:, 0])(inputs, _ROWS)
        return rows[KEYS].assign(score=np.concatenate(list(scores), dtype=float), **rows[OUTCOMES])

    def load(self, folder: Path) -> None:
        self._run = load_run(folder, kind=_KIND)
        self._set_up(self._run.config["task"], 0)
        self._run.restore(self.model)

    def _set_up(self, config: dict[str, Any], seed: int) -> None:
        sizes = [len(config["features"]), *config["hidden"], 1]
        self._config, self.model = config, Model(_KIND, MLP(sizes, rngs=nnx.Rngs(seed)))

    def _inputs(self, rows: pd.DataFrame) -> np.ndarray:
        names, centre, spread = (self._config[x] for x in ("features", "centre", "spread"))
        if missing := [name for name in names if name not in rows]:
            raise InputError(f"The dataset lacks features that training had: {some(missing)}.")
        scaled = np.nan_to_num((rows[names].to_numpy() - centre) / spread)
        return scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).astype(np.float32)

    def _batch(self, rows: pd.DataFrame, weights: Any = None) -> dict[str, Any]:
        labels = rows.groupby("date")["label"]
        ranks = ((labels.rank() - 0.5) / labels.transform("size") - 0.5) * 12**0.5  # Variance 1.
        weights = np.ones(len(rows)) if weights is None else weights
        return {"x": self._inputs(rows), "y": np.float32(ranks), "weight": np.float32(weights)}


def _objective(net: MLP, batch: dict[str, Any]) -> Loss:
    return Loss((net(batch["x"])[:, 0] - batch["y"]) ** 2, weights=batch["weight"])
