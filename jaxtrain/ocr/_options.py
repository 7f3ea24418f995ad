"""The options of `ocr.train`."""

import dataclasses

from jaxtrain._core._errors import check_number
from jaxtrain._core._options import TrainOptions, option
from jaxtrain.ocr._text import FORMS

GT_SUFFIX = ".gt.txt"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OcrOptions(TrainOptions):
    batch_size: int = 4
    lr: float = 2e-3
    warmup: int = 100
    clip_norm: float = 10.0
    monitor: str = "val_cer"

    partition: float = option(0.9, "Without validation lines: the share of lines to train on.")
    normalization: str | None = option(
        None, "The Unicode form.  [default: the one that most lines are in]", choices=FORMS
    )
    gt_suffix: str = option(GT_SUFFIX, "How transcription files end.", metavar="SUFFIX")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("partition", self.partition, 0, 1, strict=True)
