"""Watching jaxtrain from inside its process: when epochs end, and what is compiled.

As a script it runs a jaxtrain command, and writes what it saw to `probe.json`.
"""

import atexit
import json
import time
from pathlib import Path
from typing import Any

from peers.usage import gigabytes

_COMPILING = ("jaxpr_trace_duration", "jaxpr_to_mlir_module_duration", "backend_compile_duration")


class Probe:
    """Starts to watch when it is made. Times are those of `time.time`."""

    def __init__(self) -> None:
        import jax

        from jaxtrain._train._loop import Loop

        self.epoch_ends: list[float] = []
        self._cpu_at_ends: list[float] = []
        self._starts: list[float] = []
        self._memory: list[float] = []
        self._spans: list[tuple[float, float]] = []
        report, run = Loop._report, Loop.run

        def end_epoch(*given: Any) -> None:
            report(*given)
            self.epoch_ends.append(time.time())
            self._cpu_at_ends.append(time.process_time())
            self._memory.append(gigabytes("VmRSS"))

        def start(loop: Loop) -> Any:
            self._starts.append(time.time())
            return run(loop)

        def compiled(event: str, start: float, end: float, **_: Any) -> None:
            if event.endswith(_COMPILING):
                self._spans.append((start, end))

        Loop._report, Loop.run = end_epoch, start
        jax.monitoring.register_event_time_span_listener(compiled)

    def compile_seconds(self) -> float:
        """Return the time in which anything was traced or compiled. Those spans overlap."""
        total, reached = 0.0, 0.0
        for start, end in sorted(self._spans):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        return total

    def save(self, **more: Any) -> None:
        seen = {"epoch_ends": self.epoch_ends, "loop_starts": self._starts, "memory": self._memory}
        seen |= {"compile s": self.compile_seconds(), "peak GB": gigabytes(), **more}
        Path("probe.json").write_text(json.dumps(seen | {"cpu_at_ends": self._cpu_at_ends}))


if __name__ == "__main__":
    from jaxtrain._cli import main
    from jaxtrain._cli._process import tune_process

    tune_process()  # It must come before JAX is imported.
    atexit.register(Probe().save)
    main()
