"""Probabilistic forecasting of one series or many."""

from jaxtrain.forecast._backtest import backtest, scorable_backtest
from jaxtrain.forecast._combination import Combination
from jaxtrain.forecast._cutoffs import CUTOFFS, origins_of, rolling_lengths, warn_of_absent
from jaxtrain.forecast._forecaster import Forecaster
from jaxtrain.forecast._frames import column_of, long_frame
from jaxtrain.forecast._heads import normal_scores
from jaxtrain.forecast._input._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._input._read import read_panel
from jaxtrain.forecast._input._sources import files_of, open_source
from jaxtrain.forecast._metrics import DECILES, METRICS, SCORED_LEVELS, mase_units
from jaxtrain.forecast._options import ForecastOptions
from jaxtrain.forecast._outlook import Request
from jaxtrain.forecast._panel import Origins, Panel, spans
from jaxtrain.forecast._predictor import MOST_PATHS, PATHS
from jaxtrain.forecast._saved import has_pretrained, load
from jaxtrain.forecast._scores import Scores
from jaxtrain.forecast._scoring import score
from jaxtrain.forecast._train import check_options, read_for_training, train, train_on

__all__ = ["Combination", "Forecaster", "Scores", "backtest", "load", "score", "train"]
