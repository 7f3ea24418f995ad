"""Recognition tasks."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd

from jaxtrain import ocr
from jaxtrain._base import InputError
from jaxtrain.experiments._builtin._fitted import RunModel, check_dataset, weights_from
from jaxtrain.experiments._builtin._sources import sources_of_model
from jaxtrain.experiments._own_parts import has_its_parts, restore_parts
from jaxtrain.ocr import GT_SUFFIX, OcrOptions, line_files
from jaxtrain.zoo import VGSL


@dataclasses.dataclass(frozen=True)
class Lines:
    """The dataset `lines`. Each part is an input of `jt.ocr.train`. `test` defaults to `valid`."""

    train: Any
    valid: Any = None
    test: Any = None
    gt_suffix: str = GT_SUFFIX
    encoding: str | None = None

    @staticmethod
    def made_from(**arguments: Any) -> dict[str, Any]:
        lines = Lines(**arguments)
        parts = {"train": lines.train, "valid": lines.valid, "test": lines.test}
        notation = lines.gt_suffix, lines.encoding
        return {name: line_files(inputs, *notation) for name, inputs in parts.items() if inputs}


class RecognitionModel(RunModel):
    """The model `recognizer`, which takes the options of `jt.ocr.train`.

    Attributes:
        recognizer: Once fitted or loaded, the `jt.ocr.Recognizer`.
    """

    recognizer: ocr.Recognizer

    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        if has_its_parts(options):  # Another process can still load the fitted model.
            OcrOptions.from_keywords(restore_parts(self.options)).check(None)

    @staticmethod
    def made_from(**options: Any) -> dict[str, Any]:
        return sources_of_model(options.get("model") or VGSL, options)

    def fit(self, dataset: Lines, *, workdir: Path, reweighter: Any = None, **more: Any) -> None:
        check_dataset(dataset, Lines, "lines")
        notation = {"gt_suffix": dataset.gt_suffix, "encoding": dataset.encoding}
        options: dict[str, Any] = notation | restore_parts(self.options) | more
        self.recognizer = ocr.train(
            dataset.train,
            valid=dataset.valid,
            workdir=workdir,
            weights=weights_from(reweighter),
            **options,
        )
        self._run = self.recognizer.run

    def test(self, dataset: Lines, **options: Any) -> ocr.Report:
        self.run  # noqa: B018  (It raises if there is none.)
        if not (lines := dataset.test or dataset.valid):
            raise InputError("The dataset has no lines to test on. Give it test or valid.")
        suffix = self.options.get("gt_suffix", dataset.gt_suffix)
        options.setdefault("encoding", self.options.get("encoding", dataset.encoding))
        options.setdefault("allow_learnt", self.options.get("allow_learnt", False))
        return self.recognizer.test(lines, gt_suffix=suffix, **options)

    def predict(self, dataset: Any) -> pd.DataFrame:
        """Read the test part of a `Lines`, beside its `truth`, or else any images."""
        if isinstance(dataset, Lines):
            return pd.DataFrame(self.test(dataset).readings)
        self.run  # noqa: B018
        return pd.DataFrame(self.recognizer.predict(dataset))[["name", "text"]]

    def load(self, folder: Path) -> None:
        self.recognizer = ocr.load(folder)
        self._run = self.recognizer.run
