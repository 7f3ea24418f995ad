"""Text-line recognition."""

from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._predictions import Prediction
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._report import Report
from jaxtrain.ocr._saved import load
from jaxtrain.ocr._synth import synth
from jaxtrain.ocr._train import train

__all__ = ["Codec", "Prediction", "Recognizer", "Report", "load", "synth", "train"]
