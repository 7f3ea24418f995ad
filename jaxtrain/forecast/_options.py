"""The options of `forecast.train`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain._base import InputTypeError, check_count, check_limit
from jaxtrain._run import run_path
from jaxtrain._train import TrainOptions, check_ensemble, check_learning_rates, option
from jaxtrain.data import DEFAULT_POLICY
from jaxtrain.forecast._heads import HEADS
from jaxtrain.forecast._holidays import checked_code
from jaxtrain.forecast._input._options import COVARIATE_ROLES, DataOptions
from jaxtrain.optim import GRADIENTS, Estimator

SCALINGS = ("standard", "mean")
_MOST_MEMBERS, _LONGEST_SEASON, _HIGHEST_RANK = 1000, 10**12, 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForecastOptions(TrainOptions, DataOptions):
    """Options left at None come from the network's `train_defaults`, or else from the data."""

    patience: int | None = None  # type: ignore[assignment]
    clip_norm: float = 10.0

    horizon: int = option(
        None, "Steps to forecast.  [required, unless --load gives it]", metavar="H"
    )
    model: Any = option(
        "blend", "A network's name or package.module:Class, or several joined by +.", metavar="NAME"
    )
    model_options: Mapping[str, Any] = option(
        None, "A setting of the network, such as width=128.", flags=("--model-option",)
    )
    load: Any = option(None, "Start from this run's parameters and settings.", metavar="RUN")
    allow_learnt: bool = option(
        False, "Validate and score even on steps which that run has learnt."
    )
    holidays: str | None = option(
        None,
        "Learn the holidays of a country, subdivision or market: US, DE-BY, NYSE.",
        metavar="CODE",
    )
    head: str | None = option(None, "What the network predicts.", choices=tuple(HEADS))
    scaling: str = option("standard", "How each window is scaled.", choices=SCALINGS)
    sampling: str | None = option(
        None,
        "Draw all windows equally often, or favour recent ones and even out the series.",
        choices=("uniform", "balanced"),
    )
    context: int | None = option(None, "Steps of history that the network sees.")
    season: int | None = option(None, "Steps in a cycle.  [default: from the frequency]")
    steps_per_epoch: int | None = option(None, "Batches between evaluations.")
    validation: int | None = option(None, "Steps held out at the end of each series.")
    validation_windows: int | None = option(None, "About how many of their windows to score.")
    refit: bool | None = option(None, "Finish with a short fit that includes those steps.")
    ensemble: int = option(1, "Train this many networks at once, and average their quantiles.")
    member_lr: tuple[float, ...] = option((), "Each one's own rate, in turn.", metavar="RATE")
    fine_tune: str = option(
        "lora", "How --epochs trains a pretrained network.", choices=("lora", "full")
    )
    lora_rank: int = option(6, "The rank of its LoRA.")
    together: int = option(
        1, "Let it forecast up to this many series as related ones.", metavar="N"
    )
    gradient: str = option("plain", "The gradient estimator.", choices=GRADIENTS)
    strata: Any = option(
        None,
        "Its strata: series, time:N, cluster:N, phase, a calendar field such as weekday, a static "
        f"column, or several with commas.  [default: {DEFAULT_POLICY}]",
        metavar="POLICY",
    )
    refresh_every: int = option(Estimator.refresh_every, "The most steps from one anchor.")
    gamma: float = option(
        Estimator.gamma, "scott also refreshes once the squared gradient is down to this share."
    )
    full_batch: bool = option(False, "Log the exact loss and gradient norm over all windows.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.horizon is None:
            raise InputTypeError("Give --horizon (horizon=), the number of steps to forecast.")
        check_count("horizon", self.horizon)
        if self.holidays is not None:
            object.__setattr__(self, "holidays", checked_code(self.holidays))
        for name in ("context", "season", "steps_per_epoch", "validation", "validation_windows"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count, 2 if name == "context" else 1)
        if not isinstance(self.model_options or {}, Mapping):
            raise InputTypeError(f"model_options must be a dict; got {self.model_options!r:.60}.")
        object.__setattr__(self, "model_options", dict(self.model_options or {}))
        check_limit("lora_rank", self.lora_rank, _HIGHEST_RANK)
        check_count("together", self.together)
        check_limit("ensemble", self.ensemble, _MOST_MEMBERS)
        check_limit("season", self.season or 1, _LONGEST_SEASON)
        if len(np.atleast_1d(self.member_lr)):
            rates = check_learning_rates(self.member_lr, self.ensemble)
            object.__setattr__(self, "member_lr", rates)
            object.__setattr__(self, "lr", rates[0])
        else:
            object.__setattr__(self, "member_lr", ())
        estimator = self._estimator()
        if self.ensemble > 1:
            check_ensemble(estimator)

    def as_recorded(self) -> dict[str, Any]:
        """A run keeps its networks and how its data was read apart from these."""
        apart = {"model", *vars(DataOptions())} - {"freq", "outliers", *COVARIATE_ROLES}
        recorded = {name: x for name, x in super().as_recorded().items() if name not in apart}
        if self.load is not None:  # A resume may be started in another directory.
            recorded["load"] = str(run_path(self.load))
        return recorded

    def fit_keywords(self) -> dict[str, Any]:
        own = {"gradient": self._estimator(), "strata": self.strata, "full_batch": self.full_batch}
        return super().fit_keywords() | own

    def _estimator(self) -> Estimator:
        return Estimator(self.gradient, refresh_every=self.refresh_every, gamma=self.gamma)

    def data_options(self) -> DataOptions:
        return DataOptions(
            **{f.name: getattr(self, f.name) for f in dataclasses.fields(DataOptions)}
        )
