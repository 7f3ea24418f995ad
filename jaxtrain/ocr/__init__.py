"""Text-line recognition."""

from jaxtrain.ocr._recognizer import Recognizer, load
from jaxtrain.ocr._train import train

__all__ = ["Recognizer", "load", "train"]
