"""The options of `forecast.train`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import optax
from jax.sharding import Mesh

from jaxtrain._base import (
    InputError,
    InputTypeError,
    as_part,
    check_count,
    check_limit,
    describe_part,
)
from jaxtrain._run import better_direction, run_path
from jaxtrain._train import (
    TrainOptions,
    check_callback,
    check_ensemble,
    check_learning_rates,
    check_monitor_is_a_name,
    option,
)
from jaxtrain.data import DEFAULT_POLICY
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._model._config import describe_head
from jaxtrain.forecast._series._holiday_calendar import checked_code
from jaxtrain.forecast._transforms._transform import check_transform
from jaxtrain.optim import GRADIENTS, Estimator, NamedOptimizer
from jaxtrain.zoo import HEADS, Head

FUNCTIONS = ("weights", "evaluate", "on_step", "on_epoch")
SCALINGS = ("standard", "mean")
_MOST_MEMBERS, _LONGEST_SEASON, _HIGHEST_RANK = 1000, 10**12, 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForecastOptions(TrainOptions, DataOptions):
    """Options left at None come from the network's `train_defaults`, or else from the data."""

    OBJECTS: ClassVar[Mapping[str, Any]] = {
        "optimizer": (optax.GradientTransformation, NamedOptimizer),
        "head": Head,
    }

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
    effects: bool = option(
        True, "Measure the known covariates' effects around the network, and not only within it."
    )
    head: Any = option(
        None, "What the network predicts, or your own package.module:Class.", choices=tuple(HEADS)
    )
    transforms: tuple[Any, ...] = option(
        (),
        "A transform of the series, such as jaxtrain.forecast:BoxCox.",
        flags=("--transform",),
        metavar="CLASS",
    )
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
    valid: Any = option(None, "Validate on this data instead.", metavar="FILE")
    monitor_mode: str | None = option(
        None,
        "Which way the monitor improves.  [default: by its name, or min]",
        choices=("min", "max"),
    )
    validation_windows: int | None = option(None, "About how many of their windows to score.")
    refit: bool | None = option(None, "Finish with a short fit that includes those steps.")
    ensemble: int = option(1, "Train this many networks at once, and average their quantiles.")
    member_lr: tuple[float, ...] = option((), "Each one's own rate, in turn.", metavar="RATE")
    fine_tune: str = option(
        "lora", "How --epochs trains a pretrained network.", choices=("lora", "full")
    )
    lora_rank: int = option(6, "The rank of its LoRA.")
    together: str | int | None = option(
        None,
        "Forecast together the series that share this column's value, or each N of them. With 1, "
        "each is alone.  [default: those that are related]",
        metavar="COL|N",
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
    # `train` describes these, which have no flags.
    weights: Callable | None = None
    evaluate: Callable | None = None
    on_step: Callable | None = None
    on_step_every: int = 1
    on_epoch: Callable | None = None

    def __post_init__(self) -> None:
        vars(self).update(head=as_head_option(self.head), transforms=as_transforms(self.transforms))
        super().__post_init__()
        self._check_functions()
        if self.valid is not None and self.validation is not None:
            raise InputError("Give either --valid or --validation, not both.")
        if self.horizon is None:
            raise InputTypeError("Give --horizon (horizon=), the number of steps to forecast.")
        check_count("horizon", self.horizon)
        if self.holidays is not None:
            object.__setattr__(self, "holidays", checked_code(self.holidays))
        for name in ("context", "season", "steps_per_epoch", "validation", "validation_windows"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 2 if name == "context" else 1)
        if not isinstance(self.model_options or {}, Mapping):
            raise InputTypeError(f"model_options must be a dict; got {self.model_options!r:.60}.")
        object.__setattr__(self, "model_options", dict(self.model_options or {}))
        check_limit("lora_rank", self.lora_rank, _HIGHEST_RANK)
        if isinstance(self.together, str) and self.together.lstrip("-").isdecimal():
            object.__setattr__(self, "together", int(self.together))
        if not isinstance(self.together, str | None):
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
            if self.shard or isinstance(self.devices, Mesh):
                raise InputError(
                    "An ensemble trains small networks side by side, so it can't be sharded. Leave "
                    "out --shard (shard=True) and any mesh, or train one network."
                )

    def _check_functions(self) -> None:
        for name in FUNCTIONS:
            value = getattr(self, name)
            if value is not None:
                check_callback(name, value, "forecaster")
        check_count("on_step_every", self.on_step_every)
        check_monitor_is_a_name(self.monitor, "forecasts")

    @property
    def grouping_columns(self) -> list[str]:
        return [self.together] if isinstance(self.together, str) else []

    @property
    def placement(self) -> dict[str, Any]:
        """The keywords that say where a network is built or loaded."""
        return {"devices": self.devices, "shard": self.shard}

    def stopper_mode(self) -> str:
        return self.monitor_mode or ("auto" if better_direction(self.monitor) else "min")

    def as_recorded(self) -> dict[str, Any]:
        """A run keeps its networks and how its data was read apart from these.

        `to_give_again` names what it can't store, and a resume can't do without.
        """
        is_a_file = isinstance(self.valid, str | os.PathLike)
        unstored = {
            "optimizer": self.has_own_optimizer,
            "valid": self.valid is not None and not is_a_file,
            "weights": self.weights is not None,
        }
        again = [name for name, is_unstored in unstored.items() if is_unstored]
        left_out: dict[str, Any] = dict.fromkeys([*again, "head", "transforms"])
        stored = dataclasses.replace(self, **left_out)
        apart = {"model", *FUNCTIONS, *vars(DataOptions())} - {"freq", "outliers", *COVARIATE_ROLES}
        recorded = {k: x for k, x in TrainOptions.as_recorded(stored).items() if k not in apart}
        recorded |= describe_parts({"head": self.head, "transforms": self.transforms})
        # A resume may be started in another directory.
        if self.load is not None:
            recorded["load"] = str(run_path(self.load))
        if is_a_file:
            recorded["valid"] = str(run_path(self.valid))
        return recorded | {"to_give_again": again}

    def fit_keywords(self) -> dict[str, Any]:
        own = {"gradient": self._estimator(), "strata": self.strata, "full_batch": self.full_batch}
        return super().fit_keywords() | own

    def _estimator(self) -> Estimator:
        return Estimator(self.gradient, refresh_every=self.refresh_every, gamma=self.gamma)

    def data_options(self) -> DataOptions:
        return DataOptions(
            **{f.name: getattr(self, f.name) for f in dataclasses.fields(DataOptions)}
        )


def as_head_option(given: Any) -> Any:
    """Return a built-in head's name, or else the head itself. Nothing else is changed."""
    if isinstance(given, type | dict) or (isinstance(given, str) and ":" in given):
        given = as_part(given)
    if isinstance(given, Head):
        description = describe_head(given)
        return description if isinstance(description, str) else given
    return given


def as_transforms(given: Any) -> tuple[Any, ...]:
    several = given if isinstance(given, list | tuple) else [given]
    transforms = tuple(as_part(each) for each in several if each is not None)
    for transform in transforms:
        check_transform(transform)
    return transforms


def describe_parts(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return options of `train`, with any `head` and `transforms` as JSON data that it takes."""
    described = dict(keywords)
    if "head" in keywords:
        head = as_head_option(keywords["head"])
        described["head"] = describe_part(head) if isinstance(head, Head) else head
    if "transforms" in keywords:
        described["transforms"] = list(map(describe_part, as_transforms(keywords["transforms"])))
    return described
