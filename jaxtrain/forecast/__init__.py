"""Probabilistic forecasting of one series or many.

Each subpackage imports only from those after it: `_train`, `_predict`, `_evaluate`, `_windows`,
`_model`, `_features`, `_transforms`, `_io` and `_series`. `_train/_from_scratch.py` shows training
from top to bottom, and `_predict/_predictors.py` the path of a forecast.
"""

from jaxtrain.forecast._backtest import Backtest, Rolling, backtest, run_backtest
from jaxtrain.forecast._comparing import compare_backtests, comparison_table
from jaxtrain.forecast._evaluate._metrics import DECILES, METRICS, SCORED_LEVELS
from jaxtrain.forecast._evaluate._scores import Scores, score
from jaxtrain.forecast._export._export import jax_export
from jaxtrain.forecast._io._frames import column_of, long_frame
from jaxtrain.forecast._io._options import COVARIATE_ROLES, DataOptions
from jaxtrain.forecast._io._read import read, read_panel
from jaxtrain.forecast._io._sources import files_of, open_source
from jaxtrain.forecast._predict._forecast import Request
from jaxtrain.forecast._predict._forecaster import Combination, Forecaster
from jaxtrain.forecast._predict._paths import MOST_PATHS, PATHS
from jaxtrain.forecast._pretraining._data_sets import DataSet
from jaxtrain.forecast._pretraining._options import PretrainOptions
from jaxtrain.forecast._pretraining._pretrain import pretrain
from jaxtrain.forecast._pretraining._synthetic import Synthetic, synthetic
from jaxtrain.forecast._pretraining._windows import WindowBatch, Windows, windows
from jaxtrain.forecast._series._cutoffs import CUTOFFS, origins_of, rolling_lengths, warn_of_absent
from jaxtrain.forecast._series._learnt import check_unlearnt
from jaxtrain.forecast._series._panel import Covariate, Origins, Panel, spans
from jaxtrain.forecast._series._statistics import mase_units
from jaxtrain.forecast._train._options import FUNCTIONS, ForecastOptions, describe_parts
from jaxtrain.forecast._train._saved import has_pretrained, load
from jaxtrain.forecast._train._train import (
    check_options,
    is_multivariate,
    learnt_before,
    read_for_training,
    train,
    train_on,
)

# Runs name the built-in transforms as attributes of this package.
from jaxtrain.forecast._transforms._box_cox import BoxCox
from jaxtrain.forecast._transforms._effects._effects import CovariateEffects
from jaxtrain.forecast._transforms._effects._regression import Regression
from jaxtrain.forecast._transforms._effects._terms import Term
from jaxtrain.forecast._transforms._holidays import HolidayEffects
from jaxtrain.forecast._transforms._new_items import NewItems
from jaxtrain.forecast._transforms._outliers import Outliers
from jaxtrain.forecast._transforms._slow_sellers import SlowSellers
from jaxtrain.forecast._transforms._support import Support
from jaxtrain.forecast._transforms._transform import Transform
from jaxtrain.forecast._windows._groups import aligned, group_labels

__all__ = [
    "BoxCox",
    "Combination",
    "CovariateEffects",
    "DataSet",
    "Forecaster",
    "Origins",
    "Outliers",
    "Panel",
    "Scores",
    "Synthetic",
    "Transform",
    "WindowBatch",
    "Windows",
    "backtest",
    "jax_export",
    "load",
    "pretrain",
    "read",
    "score",
    "synthetic",
    "train",
    "windows",
]
