"""The training options that every job shares. The command line builds its flags from them."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from jaxtrain._base import (
    InputError,
    InputTypeError,
    PathLike,
    check_choice,
    check_count,
    check_limit,
    check_number,
    check_seed,
    plain,
    suggest,
)
from jaxtrain._parallel import Devices, host_count, on_leader
from jaxtrain._run import EarlyStopping, RunFolder
from jaxtrain._train._objective import PRECISIONS
from jaxtrain.optim import OPTIMIZERS, SCHEDULES, named

OPTIMIZER_SETTINGS = ("lr", "schedule", "warmup", "momentum", "weight_decay")
_ROWS_FOR_AN_ACCELERATOR = 32
_MOST_RATE_GAIN = 2.0
# These say how to run a command, and not what it trains.
_NOT_RECORDED = (
    *("devices", "shard", "resume", "force_resume", "overwrite"),
    *("progress", "profile", "watch", "verbose"),
)
_LIMITS = {"batch_size": 10_000_000, "accumulate": 100_000}


def option(
    default: Any,
    help: str,
    *,
    choices: Collection[str] | None = None,
    flags: tuple[str, ...] = (),
    metavar: str | None = None,
) -> Any:
    """Declare a dataclass field that is also a command-line flag, with `flags` as aliases."""
    metadata = {"help": help, "choices": choices, "flags": flags, "metavar": metavar}
    return dataclasses.field(default=default, metadata=metadata)


def declaration(options: type, name: str) -> Mapping[str, Any]:
    """Return what `option` was told of a field, even where a subclass gave it a new default."""
    for cls in options.__mro__:
        field = getattr(cls, "__dataclass_fields__", {}).get(name)
        if field is not None and field.metadata:
            return field.metadata
    return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options, which checks the names it is given and each field that has choices.

    Attributes:
        OBJECTS: The classes of what a field takes besides its choices.
    """

    OBJECTS: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            choices = declaration(type(self), name).get("choices")
            if choices and value is not None and not isinstance(value, self.OBJECTS.get(name, ())):
                check_choice(name, value, choices)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in names:
                hint = suggest(name, names) or f" The options are {', '.join(names)}."
                raise InputTypeError(f"There is no option {name!r}.{hint}")
        return cls(**keywords)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    """How to train. Each job subclasses this with its own options and defaults."""

    seed: int = option(0, "Seeds the network, the batches and dropout.")
    epochs: int | None = option(None, "The most epochs.  [default: from the data]")
    batch_size: int | None = option(
        None, "Examples in a step, over all devices.  [default: from the data and devices]"
    )
    optimizer: str | None = option("adamw", "The optimiser.", choices=OPTIMIZERS)
    lr: float | None = option(None, "The peak learning rate.")
    schedule: str = option("cosine", "The learning-rate schedule.", choices=SCHEDULES)
    warmup: int | None = option(None, "Steps in which the rate rises to its peak.")
    momentum: float | None = option(None, "Momentum, or Adam's first decay.")
    weight_decay: float | None = option(None, "Weight decay.")
    clip_norm: float = option(0.0, "Clip gradients to this global norm; 0 does not clip.")
    accumulate: int = option(1, "Work through each batch in this many parts.")
    precision: str = option(
        "float32",
        "The dtype to train in, and to run a pretrained forecaster in.",
        choices=tuple(PRECISIONS),
    )
    ema: float | None = option(
        None, "Use a moving average of the weights with this decay; 0 is off."
    )
    quit: str = option("early", "Stop early, or run every epoch.", choices=("early", "fixed"))
    monitor: str = option("val_loss", "The metric that chooses the best epoch.", metavar="METRIC")
    patience: int = option(10, "Stop after this many epochs without improvement.")
    min_delta: float = option(0.0, "The smallest change that counts as an improvement.")
    min_epochs: int = option(0, "Never stop before this epoch.")
    keep_every: int | None = option(None, "Also keep the parameters of every Nth epoch.")
    devices: int | None = option(None, "How many devices each process uses.")
    shard: bool = option(False, "Split the network and the optimiser's state over the devices.")
    resume: bool = option(False, "Continue the run in the folder, if there is one.")
    force_resume: bool = option(False, "Resume, even with edited code or optimiser settings.")
    overwrite: bool = option(False, "Replace the run in the folder, if there is one.")
    progress: bool = option(True, "Show progress on standard error.")
    profile: bool = option(False, "Write a JAX profiler trace of a few steps to the run folder.")
    watch: bool = option(False, "Log each layer's norms and histograms to TensorBoard.")

    def __post_init__(self) -> None:
        """`resume="force"` is kept as `force_resume`, so that it also reaches a refit."""
        super().__post_init__()
        resume: Any = self.resume
        if isinstance(resume, str):
            check_choice("resume", resume, ["force"])
        if resume == "force" or self.force_resume:
            vars(self).update(resume=True, force_resume=True)

    def check(self, workdir: PathLike | None) -> None:
        """Raise now, before any data is read, for what would stop `fit` later."""
        check_seed(self.seed)
        for name in ("epochs", "keep_every"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)
        for name, most in _LIMITS.items():
            if (count := getattr(self, name)) is not None:
                check_limit(name, count, most)
        check_number("clip_norm", self.clip_norm, 0)
        check_number("ema", self.ema or 0, 0, 0.999999)
        self.named_optimizer()
        self.stopper()
        if workdir is not None:
            folder = RunFolder(workdir)
            on_leader(lambda: folder.check_free(resume=self.resume, overwrite=self.overwrite))

    def as_recorded(self) -> dict[str, Any]:
        """Return the options that are JSON data, for the `options` of a job's configuration."""
        recorded = {}
        for name, value in vars(self).items():
            if name not in _NOT_RECORDED:
                with contextlib.suppress(InputTypeError):  # A class, say. A resume is given it.
                    recorded[name] = plain(value)
        return recorded

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in the options that were left at None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)

    def with_defaults_for_devices(
        self, usual: Mapping[str, Any], folder: RunFolder | None, *, affordable: int = 0
    ) -> Self:
        """Fill in the `usual` options, but with a batch that leaves no device idle.

        On accelerators it also grows towards `affordable` rows. The rate follows the square root of
        the growth. A resumed run keeps the batch that it recorded.
        """
        if self.batch_size is not None:
            return self.with_defaults(**usual)
        size = None
        if self.resume and folder is not None:
            size = on_leader(folder.recorded_batch_size)
        if size is None:
            size = _batch_for(Devices(self.devices), usual["batch_size"], affordable)
        gain = min(math.sqrt(size / usual["batch_size"]), _MOST_RATE_GAIN)
        return self.with_defaults(**{**usual, "batch_size": size, "lr": gain * usual["lr"]})

    @classmethod
    def check_own_optimizer(cls, keywords: Mapping[str, Any], *more: str) -> None:
        """Raise if the keywords have an optimiser itself, and also a setting of a named one."""
        if isinstance(keywords.get("optimizer"), cls.OBJECTS.get("optimizer", ())):
            for name in (*OPTIMIZER_SETTINGS, *more):
                if keywords.get(name) is not None:
                    raise InputError(
                        f"An optimiser of your own has its own settings. Leave out {name}."
                    )

    @property
    def has_own_optimizer(self) -> bool:
        return isinstance(self.optimizer, self.OBJECTS.get("optimizer", ()))

    def named_optimizer(self) -> Any:
        if self.has_own_optimizer:
            return self.optimizer
        settings = {name: getattr(self, name) for name in OPTIMIZER_SETTINGS}
        given = {name: value for name, value in settings.items() if value is not None}
        return named(self.optimizer or "adamw", **given)

    def stopper_mode(self) -> str:
        return "auto"

    def stopper(self) -> EarlyStopping:
        """With `quit="fixed"` the stopper never stops, but still chooses the best epoch."""
        return EarlyStopping(
            self.monitor,
            mode=self.stopper_mode(),
            patience=self.patience if self.quit == "early" else None,
            min_delta=self.min_delta,
            min_epochs=self.min_epochs,
        )

    def fit_keywords(self) -> dict[str, Any]:
        """Return these options as arguments of `fit`."""
        same = "seed epochs accumulate precision keep_every devices overwrite progress profile"
        return {name: getattr(self, name) for name in same.split()} | {
            "watch": self.watch,
            "resume": "force" if self.force_resume else self.resume,
            "optimizer": self.named_optimizer(),
            "stopper": self.stopper(),
            "clip_norm": self.clip_norm or None,
            "ema": self.ema or None,
            "shard": self.shard or None,
        }


def recorded_options(workdir: PathLike | None, kind: str) -> dict[str, Any]:
    """Return the defaults of a resume: the options of the run, if it has anything to go on from."""

    def read(folder: RunFolder) -> dict[str, Any]:
        if not folder.has_progress() or (info := folder.read_info())["kind"] != kind:
            return {}
        return info["config"]["task"].get("options", {})

    return {} if workdir is None else on_leader(lambda: read(RunFolder(workdir)))


def _batch_for(devices: Devices, usual: int, affordable: int) -> int:
    count = len(devices.local) * host_count()
    rows = math.ceil(usual / count)
    if devices.platform != "cpu":
        rows = max(rows, min(affordable // count, _ROWS_FOR_AN_ACCELERATOR))
    return count * rows
