"""Calling a function in a new process, which may be pinned to one accelerator.

Processes are spawned, never forked: a fork of a process that has started JAX can hang.
"""

import concurrent.futures
import multiprocessing
import os
import pickle
import queue
import signal
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrain._base import InputError, InputTypeError, check_count, exit_on_sigterm


class ProcessDiedError(Exception):
    """The process ended without an answer."""


def pin(accelerator: int) -> None:
    """Show JAX only this one of the visible GPUs or TPU chips. JAX must not have started."""
    check_count("accelerator", accelerator, 0)
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS"):
        visible = os.environ[name].split(",") if name in os.environ else None
        if visible is not None and accelerator >= len(visible):
            raise InputError(f"There is no accelerator {accelerator} in {name}={os.environ[name]}.")
        os.environ[name] = visible[accelerator] if visible else str(accelerator)
    os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] = os.environ["TPU_PROCESS_BOUNDS"] = "1,1,1"


def call_in_process(
    call: Callable[[], Any], accelerator: int | None = None, running: set[Any] | None = None
) -> Any:
    """Return or raise what `call` does. The process is in `running` while it runs."""
    try:
        packed = pickle.dumps(call)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputTypeError(
            f"The train function and its keywords can't be sent to a new process ({error}). "
            "Define the function at the top level of a module."
        ) from None
    context, running = multiprocessing.get_context("spawn"), set() if running is None else running
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(packed, accelerator, sender))
    outcome: Any
    process.start()
    running.add(process)
    sender.close()
    try:
        # Something that the task started may keep the pipe open after the process has died.
        while not receiver.poll(0.5) and process.is_alive():
            pass
        raised, outcome = receiver.recv() if receiver.poll() else (None, None)
    except EOFError:
        raised, outcome = None, None
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()
        running.discard(process)
        receiver.close()
    if raised is None:
        raise ProcessDiedError(f"The task's process died with exit code {process.exitcode}.")
    if raised:
        raise outcome
    return outcome


def _serve(packed: bytes, accelerator: int | None, sender: Any) -> None:
    # Ctrl-C reaches the parent too, which passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_on_sigterm()
    try:
        if accelerator is not None:
            pin(accelerator)
        sender.send((False, pickle.loads(packed)()))
    except Exception as error:
        sender.send((True, error))


class Processes(concurrent.futures.ThreadPoolExecutor):
    """Gives each call a new process, so one that dies takes no other with it.

    There is one process at a time for each of `accelerators`. None stands for no pinning.
    """

    def __init__(self, accelerators: Sequence[int | None]) -> None:
        super().__init__(len(accelerators))
        self._free: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._running: set[Any] = set()
        for accelerator in accelerators:
            self._free.put(accelerator)

    def submit(self, call: Callable[[], Any]) -> concurrent.futures.Future:  # type: ignore[override]
        return super().submit(self._call, call)

    def stop(self) -> None:
        """Drop the waiting calls, and ask the running ones to save their work and end."""
        self.shutdown(wait=False, cancel_futures=True)
        for process in list(self._running):
            process.terminate()
        self.shutdown()

    def _call(self, call: Callable[[], Any]) -> Any:
        accelerator = self._free.get()
        try:
            return call_in_process(call, accelerator, self._running)
        finally:
            self._free.put(accelerator)
