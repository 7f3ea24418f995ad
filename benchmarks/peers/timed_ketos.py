"""Run ketos with these arguments, and write when its epochs end to `probe.json`.

Runs in kraken's own environment.
"""

import atexit
import importlib.metadata
import json
import sys
import time
from pathlib import Path
from typing import Any

from kraken.ketos import cli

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
    versions = {"kraken": importlib.metadata.version("kraken")}
    Path("probe.json").write_text(json.dumps({"epoch_ends": ends, "versions": versions}))


if __name__ == "__main__":
    if "train" in sys.argv:
        watch_epochs()
    atexit.register(save)
    cli()
