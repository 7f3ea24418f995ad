"""The options of `forecast.pretrain`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from jaxtrain._base import InputError, InputTypeError, check_count, describe_part
from jaxtrain._train import TrainOptions, option
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._train._options import ForecastOptions, as_head_option
from jaxtrain.zoo import HEADS, Head

DEFAULT_MODEL = "cycles"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainOptions, DataOptions):
    """Options left at None come from the network, or from the length of the run."""

    OBJECTS: ClassVar[Mapping[str, Any]] = ForecastOptions.OBJECTS

    clip_norm: float = 1.0
    quit: str = "fixed"

    horizon: int = option(64, "Steps that the network forecasts in one pass.", metavar="H")
    context: int = option(512, "Steps of history that it sees.")
    steps: int = option(10_000, "Batches to train on.")
    model: Any = option(DEFAULT_MODEL, "A network's name, or package.module:Class.", metavar="NAME")
    model_options: Mapping[str, Any] = option(
        None, "A setting of the network, such as width=128.", flags=("--model-option",)
    )
    head: Any = option(
        None, "What the network predicts, or your own package.module:Class.", choices=tuple(HEADS)
    )
    weights: tuple[float, ...] = option(
        (),
        "How often each data set is drawn from, in turn.  [default: by the root of its size]",
        flags=("--weight",),
        metavar="W",
    )
    shorten: float = option(0.2, "The share of histories that lose their start.")
    validation: int | None = option(None, "Steps held out at the end of each series.")
    steps_per_epoch: int = option(500, "Batches between evaluations.")
    # `pretrain` describes these, which have no flags.
    evaluate: Callable | None = None
    on_step: Callable | None = None
    on_step_every: int = 1
    on_epoch: Callable | None = None

    def __post_init__(self) -> None:
        vars(self).update(head=as_head_option(self.head))
        super().__post_init__()
        check_count("steps", self.steps)
        if self.epochs is not None:
            raise InputError("Pretraining draws its batches without end. Give steps, not epochs.")
        if not isinstance(self.model_options or {}, Mapping):
            raise InputTypeError(f"model_options must be a dict; got {self.model_options!r:.60}.")
        vars(self).update(model_options=dict(self.model_options or {}))
        for name in ("evaluate", "on_step", "on_epoch"):
            value = getattr(self, name)
            if not (value is None or callable(value)):
                raise InputTypeError(f"{name} must be a function; got {value!r:.60}.")

    def columns(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(DataOptions)}

    def as_recorded(self) -> dict[str, Any]:
        """A run keeps its network apart from these, and a resume is given any functions again."""
        head = describe_part(self.head) if isinstance(self.head, Head) else self.head
        apart = {"model", "evaluate", "on_step", "on_epoch"}
        if self.has_own_optimizer:
            apart.add("optimizer")
        recorded = {name: x for name, x in super().as_recorded().items() if name not in apart}
        return recorded | {"head": head}

    def fit_keywords(self) -> dict[str, Any]:
        """With nothing to validate on, the last weights are kept."""
        same = ("steps", "evaluate", "on_step", "on_step_every", "on_epoch")
        keywords = super().fit_keywords() | {name: getattr(self, name) for name in same}
        if self.monitor == "val_loss" and not self.validation:
            keywords["stopper"] = None
        return keywords
