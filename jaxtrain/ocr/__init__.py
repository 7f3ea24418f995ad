"""Text-line recognition."""

from jaxtrain.ocr._augment import distort
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._design import count_learnt
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._input._find import line_files
from jaxtrain.ocr._input._transcriptions import GT_SUFFIX
from jaxtrain.ocr._jax_export import jax_export
from jaxtrain.ocr._line_batch import LineBatch
from jaxtrain.ocr._lines import Lines, lines
from jaxtrain.ocr._options import AlignOptions, OcrOptions, PredictOptions, ReadOptions, TestOptions
from jaxtrain.ocr._predictions import Prediction
from jaxtrain.ocr._readers import check_decoding
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._render import default_fonts, render
from jaxtrain.ocr._report import Report
from jaxtrain.ocr._saved import load
from jaxtrain.ocr._score import score
from jaxtrain.ocr._synth import SynthOptions, synth
from jaxtrain.ocr._train import train
from jaxtrain.ocr._unsure import unsure_pages

__all__ = [
    "Codec",
    "Ensemble",
    "LineBatch",
    "Lines",
    "Prediction",
    "Recognizer",
    "Report",
    "distort",
    "jax_export",
    "lines",
    "load",
    "score",
    "synth",
    "train",
    "unsure_pages",
]
