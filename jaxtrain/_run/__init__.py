"""What a run keeps: the stopper, its history, checkpoints, its folder and its logs."""

from jaxtrain._run._checkpoints import Snapshot, read_snapshot
from jaxtrain._run._journal import Journal
from jaxtrain._run._ledger import (
    RESERVED,
    Ledger,
    Record,
    Totals,
    add_totals,
    as_metric,
    check_monitor,
    judge,
    mean_record,
    means,
)
from jaxtrain._run._progress import Progress
from jaxtrain._run._report import Outcome, Report, Sums
from jaxtrain._run._run import Run, load_run, make_run
from jaxtrain._run._run_folder import REFIT, RunFolder
from jaxtrain._run._stopper import EarlyStopping
from jaxtrain._run._storage import exists, put, read, run_path
from jaxtrain._run._tensorboard import is_exhibit
