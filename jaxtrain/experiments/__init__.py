"""Training lists of tasks, on one machine or many, and keeping their results."""

from jaxtrain.experiments._benchmark._entrants import parse_forecaster
from jaxtrain.experiments._benchmark._gift_eval import TERMS
from jaxtrain.experiments._benchmark._make_task import make_task
from jaxtrain.experiments._benchmark._report import folder_names
from jaxtrain.experiments._benchmark._run import benchmark, run_benchmark, table_folders
from jaxtrain.experiments._experiment import (
    DEFAULT_EXPERIMENT,
    DEFAULT_ROOT,
    Experiment,
    list_experiments,
    table_of,
)
from jaxtrain.experiments._generators import grid, seeds
from jaxtrain.experiments._local_trainer import LocalTrainer
from jaxtrain.experiments._pool._states import STATES
from jaxtrain.experiments._pool._trainer import ATTEMPTS, LEASE, PoolTrainer
from jaxtrain.experiments._portfolio import portfolio_backtest
from jaxtrain.experiments._processes import pin
from jaxtrain.experiments._recorder import STATUSES, Recorder
from jaxtrain.experiments._rolling import join_predictions, rolling
from jaxtrain.experiments._running import Work, run_task
from jaxtrain.experiments._signal import signal_analysis
from jaxtrain.experiments._task_files import joining_tasks, read_studies, read_tasks, tasks_of

__all__ = [
    "Experiment",
    "LocalTrainer",
    "PoolTrainer",
    "Recorder",
    "benchmark",
    "grid",
    "join_predictions",
    "list_experiments",
    "make_task",
    "portfolio_backtest",
    "read_tasks",
    "rolling",
    "run_task",
    "seeds",
    "signal_analysis",
]
