"""Errors, limits, safe file writes, notes and figures. Nothing here imports JAX."""

from jaxtrain._base._configuration import differences, flatten, plain
from jaxtrain._base._errors import (
    DivergedError,
    HostError,
    InputError,
    InputTypeError,
    JaxtrainError,
    MissingFileError,
    OccupiedError,
    OutOfMemoryError,
    StorageError,
    WaitingError,
    check_choice,
    check_count,
    check_number,
    check_seed,
    error_named,
    missing_extra,
    some,
    suggest,
)
from jaxtrain._base._figures import add_legend, format_of, new_figure, saved
from jaxtrain._base._files import (
    PathLike,
    beside,
    cache_folder,
    check_not_inputs,
    link_tree,
    local_path,
    locked,
    scratch_folder,
    write_whole,
    writing,
)
from jaxtrain._base._limits import check_limit, check_memory, memory_at_hand
from jaxtrain._base._parts import as_part, describe_part, path_of, restore_part
from jaxtrain._base._process import (
    LOG,
    Abandoned,
    Signals,
    exit_on_sigterm,
    git_commit,
    is_leader,
    note,
    usable_cores,
    versions,
    warning_once,
    without_warnings,
)
from jaxtrain._base._worker import start_worker, work_on
