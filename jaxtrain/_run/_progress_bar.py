"""Progress on standard error: a bar in a terminal or notebook, and plain lines in a log file."""

import sys
import time
from typing import Any

from jaxtrain._base import note
from jaxtrain._run._history import RESERVED, Record

_SECONDS_BETWEEN_LINES = 60


class ProgressBar:
    """Shows how a run is going. With `enabled` false, it shows nothing."""

    def __init__(self, enabled: bool, epochs: int | None, steps: int | None, step: int) -> None:
        """`epochs` and `steps` are the run's totals, where they are known."""
        self._enabled, self._epochs, self._steps = enabled, epochs, steps
        self._last_line = time.monotonic()
        self._bar = _open_bar(steps, step) if enabled else None

    def stepped(self, epoch: int, step: int) -> None:
        if self._bar is not None:
            self._bar.set_description_str(self._place(epoch, step), refresh=False)
            self._bar.update(step - self._bar.n)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            total = f"/{self._steps}" if self._steps else ""
            self.say(self._place(epoch, step) + f"  step {step}{total}" * bool(self._epochs))

    def evaluated(self, record: Record, *, is_best: bool) -> None:
        scores = "  ".join(
            f"{name} {value:.4g}"
            for name, value in record.items()
            if isinstance(value, float) and (name.endswith("loss") or name not in RESERVED)
        )
        if self._bar is not None:
            self._bar.set_postfix_str(scores, refresh=False)
        else:
            place = self._place(record["epoch"], record["step"])
            self.say(f"{place}  {scores}{'  (best)' * is_best}")

    def _place(self, epoch: int, step: int) -> str:
        return f"epoch {epoch}/{self._epochs}" if self._epochs else f"step {step}/{self._steps}"

    def say(self, line: str) -> None:
        self._last_line = time.monotonic()
        if self._bar is not None:
            self._bar.write(line, file=sys.stderr)
        else:
            note(line, self._enabled)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _open_bar(total: int | None, step: int) -> Any:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    if not (in_notebook or (sys.stderr and sys.stderr.isatty())):
        return None
    # A text bar redraws in place in notebooks too, and needs no widget extension.
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}" if total else None
    return tqdm(total=total, initial=step, unit="step", dynamic_ncols=True, bar_format=layout)
