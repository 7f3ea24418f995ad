"""Probabilistic forecasting of one series or many."""

from jaxtrain.forecast._backtest import backtest
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._saved import load
from jaxtrain.forecast._scores import Scores
from jaxtrain.forecast._scoring import score
from jaxtrain.forecast._train import train

__all__ = ["Forecaster", "Scores", "backtest", "load", "score", "train"]
