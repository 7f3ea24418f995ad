"""The options of training, predicting and testing."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import optax
from jax.sharding import Mesh

from jaxtrain._base import (
    InputError,
    InputTypeError,
    check_choice,
    check_count,
    check_limit,
    check_number,
    check_seed,
)
from jaxtrain._run import EarlyStopping, better_direction
from jaxtrain._text import ENCODING_HELP, check_encoding
from jaxtrain._train import (
    OPTIMIZER_SETTINGS,
    Options,
    TrainOptions,
    check_callback,
    check_monitor_is_a_name,
    option,
)
from jaxtrain.ocr._input._layout import check_types, of_types
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._input._transcriptions import GT_SUFFIX
from jaxtrain.ocr._text import FORMS, TextSettings
from jaxtrain.optim import OPTIMIZERS, NamedOptimizer

Settings = TypeVar("Settings", ImageSettings, TextSettings)

# Other spellings of values, in lower case. Most are ketos's.
_SPELLINGS = {
    "normalization": {form.lower(): form for form in FORMS},
    "base_dir": {"l": "L", "ltr": "L", "r": "R", "rtl": "R"},
    "quit": {"dumb": "fixed"},
    "resize": {"union": "add", "new": "both"},
    "schedule": {"1cycle": "one-cycle", "reduceonplateau": "reduce-on-plateau"},
}
_MOST_PADDING, _WIDEST_BEAM, _MOST_MEMBERS = 1024, 10_000, 1000
# While CTC emits nothing but blanks and a stray letter or two, a metric stays above this.
_BLANK_LEVELS = {"val_cer": 0.9, "val_wer": 0.99}
_OUR_METRICS = (*_BLANK_LEVELS, "loss")
_CALLBACKS = ("evaluate", "on_step", "on_epoch")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineOptions(Options):
    """How images and texts are prepared. What is left unset follows the model, if there is one."""

    normalization: str | None = option(
        None, "The Unicode form.  [default: the model's, or that of most lines]", choices=FORMS
    )
    normalize_whitespace: bool | None = option(
        None, "Make each run of whitespace one space.  [default: yes]"
    )
    reorder: bool | None = option(None, "Reorder right-to-left text.  [default: yes]")
    base_dir: str | None = option(
        None, "The direction of every line.  [default: auto]", choices=("auto", "L", "R")
    )
    padding: int | None = option(None, "White columns on each side of a line.  [default: 16]")
    dewarp: bool | None = option(
        None,
        "Level each line along its centre, as kraken does.  [default: the model's, or by trial]",
    )
    band: bool | None = option(
        None, "Cut a band along a baseline, not the polygon.  [default: the model's, or yes]"
    )
    clip_band: bool | None = option(
        None, "Cut off ink that the polygon holds outside the band.  [default: the model's, or no]"
    )
    encoding: str | None = option(None, ENCODING_HELP, metavar="NAME")
    line_type: tuple[str, ...] = option((), "Only a page's lines of this type.", metavar="NAME")
    region_type: tuple[str, ...] = option((), "Only those in regions of this type.", metavar="NAME")

    def __post_init__(self) -> None:
        for name in ("line_type", "region_type"):
            types = getattr(self, name) or ()
            object.__setattr__(self, name, (types,) if isinstance(types, str) else tuple(types))
        for name, spellings in (*_SPELLINGS.items(), ("optimizer", {})):
            if isinstance(value := getattr(self, name, None), str):
                object.__setattr__(self, name, spellings.get(value.lower(), value.lower()))
        super().__post_init__()
        check_encoding(self.encoding)
        check_count("padding", self.padding or 0, 0)
        check_number("padding", self.padding or 0, 0, _MOST_PADDING)

    def chosen(self, lines: Sequence[Line], *, among: Sequence[Line] = ()) -> list[Line]:
        """Keep the lines of the wanted types. Each must be theirs, or one of `among`."""
        check_types([*lines, *among], self.line_type, self.region_type)
        return of_types(lines, self.line_type, self.region_type)

    def applied_to(self, settings: Settings) -> Settings:
        given = {name: x for name in vars(settings) if (x := getattr(self, name, None)) is not None}
        if isinstance(settings, ImageSettings) and self.dewarp and not settings.may_dewarp:
            raise InputError("Only grey lines of any width can be dewarped: [1,48,0,1 ...].")
        return dataclasses.replace(settings, **given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(LineOptions):
    beam: int | None = option(
        None, "Prefixes kept in a beam search.  [default: greedy, or 10 with --ngram]"
    )
    ngram: int = option(0, "Guide the beam with a character model of this order, such as 6.")
    ngram_weight: float = option(0.3, "The weight of that model.")
    ngram_text: Any = option(
        None, "Build that model from this text.  [default: the training text]", metavar="FILE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limit("beam", 1 if self.beam is None else self.beam, _WIDEST_BEAM)
        check_count("ngram", self.ngram, 0)
        check_number("ngram", self.ngram, 0, 12)
        check_number("ngram_weight", self.ngram_weight, 0, 10)
        if self.ngram_text is not None and not self.ngram:
            raise InputError("--ngram-text needs an order, such as --ngram 6.")

    @property
    def searches(self) -> bool:
        """Whether they ask for more than each frame's likeliest class."""
        return bool(self.ngram) or (self.beam or 1) > 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class WriteOptions(LineOptions):
    write: Any = option(None, "Write a copy of each page file into this folder.", metavar="DIR")
    overwrite: bool = option(False, "Replace copies that differ, such as corrected ones.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictOptions(WriteOptions, ReadOptions):
    keep_text: bool = option(False, "Keep the lines that have a text, and fill in the others.")
    plain_text: bool = option(False, "Write each page as a .txt file, in reading order.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.keep_text or self.plain_text) and self.write is None:
            raise InputError("--keep-text and --plain-text need a folder: --write DIR.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TruthOptions(LineOptions):
    gt_suffix: str = option(GT_SUFFIX, "How transcription files end.", metavar="SUFFIX")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(TruthOptions):
    """Which lines a score may come from."""

    allow_learnt: bool = option(False, "Also score lines that the model has learnt.")
    allow_uncorrected: bool = option(
        False, "Take what predict --write wrote for a transcription, even if nobody corrected it."
    )
    fixed_splits: bool = option(True, "Follow the validation and test marks of an .arrow file.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestOptions(ScoreOptions, ReadOptions):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlignOptions(WriteOptions, TruthOptions):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchOptions(ScoreOptions):
    """Those of `lines`, which describes them."""

    batch_size: int
    augment: bool | Callable
    partition: float | None
    seed: int
    cache: Any = None
    progress: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch_size", self.batch_size)
        check_seed(self.seed)
        _check_augment(self.augment)
        if self.partition is not None:
            check_number("partition", self.partition, 0, 1, strict=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OcrOptions(ScoreOptions, TrainOptions):
    OBJECTS: ClassVar[Mapping[str, Any]] = {
        "optimizer": (optax.GradientTransformation, NamedOptimizer)
    }

    optimizer: str | None = option(
        None,
        "The optimiser.  [default: muon for the usual network and ppocrv6, else adamw]",
        choices=OPTIMIZERS,
    )
    clip_norm: float = 10.0
    monitor: str = "val_cer"

    spec: str | None = option(
        None, "The network, or a preset's name.  [default: residual]", metavar="VGSL"
    )
    model: Any = option(
        None,
        "conformer, ppocrv6, or your own network: a name, or package.module:Class.",
        metavar="NAME",
    )
    model_options: Mapping[str, Any] | None = option(None, "An argument of that network.")
    codec: Any = option(None, "A JSON file that maps text to labels.", metavar="FILE")
    load: Any = option(None, "Start from a run, a kraken model or handwriting.", metavar="MODEL")
    append: int | None = option(None, "Keep this many layers of it, and add --spec after them.")
    resize: str | None = option(
        None,
        "What to do about new characters.  [default: add for handwriting, else fail]",
        choices=("fail", "add", "both"),
    )
    freeze_backbone: int = option(0, "Train only the output, or what was appended, for N steps.")
    partition: float = option(0.9, "Without validation lines: the share of lines to train on.")
    ensemble: int = option(1, "Train this many networks on different folds, and let them vote.")
    augment: bool | Callable = option(True, "Distort the training lines at random.")
    robust: bool | None = option(
        None, "Learn less from texts that don't fit their image.  [default: for the usual network]"
    )
    cache: Any = option(
        None, "Keep prepared lines here.  [default: ~/.cache, for large sets]", metavar="DIR"
    )
    verbose: bool = option(False, "Show the alphabet with its frequencies.")
    # `train` describes these, which have no flags.
    evaluate: Callable | None = None
    monitor_mode: str | None = None
    on_step: Callable | None = None
    on_step_every: int = 1
    on_epoch: Callable | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_functions()
        check_number("partition", self.partition, 0, 1, strict=True)
        check_limit("ensemble", self.ensemble, _MOST_MEMBERS)
        if self.ensemble > 1 and (self.shard or isinstance(self.devices, Mesh)):
            raise InputError(
                "An ensemble is of small networks, so it can't be sharded. Leave out --shard "
                "(shard=True) and any mesh, or train one network."
            )
        check_count("freeze_backbone", self.freeze_backbone, 0)
        for name in ("append", "resize"):
            if getattr(self, name) is not None and self.load is None:
                raise InputError(f"--{name} changes a loaded model, so it needs --load.")
        if self.append is not None and self.spec is None:
            raise InputError("--append needs the layers to add, as in --spec '[Lbx100 Do]'.")
        if self.load is not None and self.spec is not None and self.append is None:
            raise InputError("A loaded model has its own spec. To add --spec to it, give --append.")
        if self.model is not None and (self.spec is not None or self.load is not None):
            raise InputError("--model can't be combined with --spec or --load.")
        if self.model_options and self.model is None:
            raise InputError("--model-option needs --model.")

    def _check_functions(self) -> None:
        _check_augment(self.augment)
        for name in _CALLBACKS:
            if getattr(self, name) is not None:
                check_callback(name, getattr(self, name), "recognizer")
        check_count("on_step_every", self.on_step_every)
        check_monitor_is_a_name(self.monitor, "readings")
        if self.evaluate is None:
            check_choice("monitor", self.monitor, _OUR_METRICS)
        if self.monitor_mode is not None:
            check_choice("monitor_mode", self.monitor_mode, ("min", "max"))

    @property
    def monitors_own_metric(self) -> bool:
        return self.monitor not in _OUR_METRICS

    def stopper_mode(self) -> str:
        return self.monitor_mode or ("auto" if better_direction(self.monitor) else "min")

    def stopper(self) -> EarlyStopping:
        return dataclasses.replace(super().stopper(), start_after=_BLANK_LEVELS.get(self.monitor))

    def as_recorded(self) -> dict[str, Any]:
        """`to_give_again` names what a run can't store, and a resume can't do without."""
        unstored = {
            "optimizer": self.has_own_optimizer,
            "augment": callable(self.augment),
            "evaluate": self.monitors_own_metric,
        }
        again = [name for name, is_unstored in unstored.items() if is_unstored]
        apart = {*again, *_CALLBACKS, *(OPTIMIZER_SETTINGS if self.has_own_optimizer else ())}
        recorded = {name: x for name, x in super().as_recorded().items() if name not in apart}
        # The cache belongs to a machine, not to the run.
        return recorded | {"cache": None, "to_give_again": again}


def _check_augment(augment: Any) -> None:
    if callable(augment):
        try:
            inspect.signature(augment).bind(None, None)
        except ValueError:  # Some built-in functions have no signature.
            return
        except TypeError as error:
            raise InputTypeError(
                "augment is True or False, or a function that takes two arguments: a line's image, "
                "and a NumPy random generator."
            ) from error
    elif augment not in (True, False, None):
        raise InputTypeError(f"augment must be True, False or a function; got {augment!r:.60}.")
