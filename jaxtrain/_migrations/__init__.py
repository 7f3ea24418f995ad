"""Converts what earlier releases stored to the newest format, as it is read.

No other module knows that there are older formats. These functions work on JSON data and on the
names of arrays, and never write to a file.
"""

from jaxtrain._migrations._checkpoints import migrate_snapshot
from jaxtrain._migrations._forecasters import migrate_calibration
from jaxtrain._migrations._lora import migrate_parameters, with_wide_factors
from jaxtrain._migrations._recognizers import migrate_exported
from jaxtrain._migrations._runs import FORMAT, migrate_run
from jaxtrain._migrations._tasks import (
    RECORDER_FORMAT,
    migrate_path,
    migrate_recorder,
    migrate_task,
    unmarked_tables,
)
