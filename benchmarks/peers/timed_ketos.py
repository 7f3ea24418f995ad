"""Run ketos with these arguments, and write when its epochs end to `probe.json`.

Runs in kraken's own environment.
"""

import atexit
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kraken.ketos import cli
from usage import gigabytes

ends: list[float] = []


def watch_epochs() -> None:
    import lightning

    class Clock(lightning.Callback):
        def on_train_epoch_end(self, *_: Any) -> None:
            ends.append(time.time())

    fit = lightning.Trainer.fit

    def timed_fit(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        trainer.callbacks.append(Clock())
        fit(trainer, *arguments, **keywords)

    lightning.Trainer.fit = timed_fit


def save() -> None:
    versions = {"kraken": version("kraken"), "kraken's torch": version("torch")}
    seen = {"epoch_ends": ends, "peak GB": gigabytes(), "versions": versions}
    Path("probe.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    if "train" in sys.argv:
        watch_epochs()
    atexit.register(save)
    cli()
