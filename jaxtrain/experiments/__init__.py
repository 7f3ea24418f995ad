"""Training lists of tasks, on one machine or many, and keeping their results."""

from jaxtrain.experiments._experiment import Experiment, list_experiments
from jaxtrain.experiments._generators import grid, seeds
from jaxtrain.experiments._local_trainer import LocalTrainer
from jaxtrain.experiments._pool._trainer import PoolTrainer
from jaxtrain.experiments._portfolio import portfolio_backtest
from jaxtrain.experiments._recorder import Recorder
from jaxtrain.experiments._rolling import join_predictions, rolling
from jaxtrain.experiments._running import run_task
from jaxtrain.experiments._signal import signal_analysis
from jaxtrain.experiments._task_files import read_tasks

__all__ = [
    "Experiment",
    "LocalTrainer",
    "PoolTrainer",
    "Recorder",
    "grid",
    "join_predictions",
    "list_experiments",
    "portfolio_backtest",
    "read_tasks",
    "rolling",
    "run_task",
    "seeds",
    "signal_analysis",
]
