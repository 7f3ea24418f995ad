"""What a run keeps: the stopper, its history, checkpoints, its folder and its logs."""

from jaxtrain._run._checkpoints import Checkpoints
from jaxtrain._run._folder import (
    CALIBRATION,
    CONFIG,
    LEARNT,
    LOADED,
    NETWORK_FILES,
    PRETRAINING,
    REFIT,
    TRAINING_TEXT,
    WEIGHTS,
    RunFolder,
    cant_resume,
)
from jaxtrain._run._history import (
    RESERVED,
    Progress,
    Record,
    StepMetrics,
    Totals,
    add_totals,
    as_metric,
    check_monitor,
    has_blown_up,
    loss_of,
    means,
    update_stopper,
)
from jaxtrain._run._learnt import Learnt
from jaxtrain._run._media import BINS, Histogram, entries, is_media
from jaxtrain._run._progress_bar import ProgressBar
from jaxtrain._run._recording import recording_run
from jaxtrain._run._run import Run, load_run, make_run
from jaxtrain._run._stopper import EarlyStopping, better_direction
from jaxtrain._run._storage import changing, exists, read_file, run_path, write_file
from jaxtrain._run._team import Team
from jaxtrain._run._trees import named_arrays, with_arrays
from jaxtrain._run._writer import LEFT_OUT, RunWriter, Snapshot, latest_snapshot
