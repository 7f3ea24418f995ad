"""Explaining a device's errors, and profiling the step."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxtrain._base import OutOfMemoryError, is_leader
from jaxtrain._parallel import host_count, host_lost
from jaxtrain._train._feed import side_by_side
from jaxtrain._train._phases import Phase
from jaxtrain._train._step import Step, TrainState

_STEPS_TO_PROFILE = 5


@contextlib.contextmanager
def explained(accumulate: int) -> Iterator[None]:
    """Turn the errors of the devices that a user can mend into ones that say how."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error)
        if "RESOURCE_EXHAUSTED" in text or "Out of memory" in text:
            raise OutOfMemoryError(
                f"The device ran out of memory ({text.splitlines()[0]:.200}). Use a smaller "
                f"--batch-size, or keep it and work through each batch in parts, with --accumulate "
                f"{2 * accumulate} (accumulate={2 * accumulate})."
            ) from error
        if host_count() > 1 and any(word in text for word in ("Gloo", "NCCL", "UNAVAILABLE")):
            raise host_lost(error) from error
        raise


def write_profile(step: Step, train: Phase, state: TrainState, folder: str) -> None:
    """Trace a few compiled steps. They train a copy of the state, so the run is not changed."""
    call = train.feed.example()._replace(count=np.int32(1))
    if step.members:
        call = next(side_by_side([iter([call])] * step.members))
    state, _ = jax.block_until_ready(train.run(step.devices.replicate(state), train.tables, call))
    with jax.profiler.trace(folder) if is_leader() else contextlib.nullcontext():
        for number in range(_STEPS_TO_PROFILE):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                state, _ = jax.block_until_ready(train.run(state, train.tables, call))
