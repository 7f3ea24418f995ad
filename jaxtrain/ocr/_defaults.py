"""The training options that follow from the network and the number of lines."""

from collections.abc import Sequence
from typing import Any

from jaxtrain._base import note
from jaxtrain._run import RunFolder
from jaxtrain.ocr._base_model import NAME, is_in_latin_script
from jaxtrain.ocr._design import is_usual_network
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.zoo import PPOCRv6

# The default number of epochs shows the network about this many lines, within these limits.
_LINES_TO_SEE, _LEAST_EPOCHS, _MOST_EPOCHS = 40_000, 10, 60
_LINES_TO_SEE_FROM_THE_BASE, _EPOCHS_FROM_THE_BASE = 2400, 24
_FEW_LINES = 1000
_STEPS_TO_KEEP = 10_000  # A batch grows to fill an accelerator only while a run has this many.


def with_defaults(
    options: OcrOptions,
    recognizer: Recognizer,
    loaded: Recognizer | None,
    lines: int,
    folder: RunFolder | None,
) -> OcrOptions:
    """A small set is short of steps above all, so it gets small batches."""
    usual: dict[str, Any] = {
        "epochs": min(max(round(_LINES_TO_SEE / lines), _LEAST_EPOCHS), _MOST_EPOCHS),
        "batch_size": 2 if lines < 2000 else 4 if lines < 20_000 else 8,
        "lr": 3e-3,
        "warmup": 100,
    }
    if is_usual_network(recognizer._recipe):
        usual |= {"optimizer": "muon", "robust": True}
        if lines < _FEW_LINES:
            # Such a run often stops while the rate is high, when single epochs are erratic.
            usual["ema"] = 0.99
    if (options.optimizer or usual.get("optimizer")) == "muon":
        # A step of Muon costs half as much as a line, and it makes good use of larger batches.
        usual |= {"batch_size": 2 * usual["batch_size"], "lr": 4e-3}
    usual |= getattr(recognizer.model.module, "train_defaults", {})
    # A base model needs smaller steps than random weights do, or it forgets what it knows.
    if loaded is not None and loaded._is_base:
        enough = max(round(_LINES_TO_SEE_FROM_THE_BASE / lines), _EPOCHS_FROM_THE_BASE)
        usual |= {"lr": usual["lr"] / 2, "epochs": min(usual["epochs"], enough)}
    elif loaded is not None and isinstance(recognizer.model.module, PPOCRv6):
        usual["lr"] = 5e-4  # ketos's.
    affordable = lines * (options.epochs or usual["epochs"]) // _STEPS_TO_KEEP
    return options.with_defaults_for_devices(usual, folder, affordable=affordable)


def suggest_the_base(options: OcrOptions, texts: Sequence[str]) -> None:
    """Name the base model to someone who has few lines, and has chosen no network."""
    has_chosen = any(x is not None for x in (options.load, options.spec, options.model))
    if not has_chosen and len(texts) < _FEW_LINES and is_in_latin_script(texts):
        message = f"With so few lines, --load {NAME} (load={NAME!r}) usually reads far better."
        note(message, options.progress)
