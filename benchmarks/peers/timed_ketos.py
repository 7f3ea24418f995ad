"""Run ketos with these arguments, and write when its epochs end to `probe.json`.

Runs in kraken's own environment. With `--ctc-alone`, PP-OCRv6 trains without the attention decoder
that ketos adds to guide it.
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
cpu_at_ends: list[float] = []


def watch_epochs() -> None:
    import lightning

    class Clock(lightning.Callback):
        def on_train_epoch_end(self, *_: Any) -> None:
            ends.append(time.time())
            cpu_at_ends.append(time.process_time())

    fit = lightning.Trainer.fit

    def timed_fit(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        trainer.callbacks.append(Clock())
        fit(trainer, *arguments, **keywords)

    lightning.Trainer.fit = timed_fit


def drop_the_decoder() -> None:
    from kraken.lib.ppocr import MODEL_VARIANTS
    from kraken.train import PPOCRv6RecognitionModel

    for variant in MODEL_VARIANTS.values():
        variant["nrtr"] = {"dim": 32, "num_decoder_layers": 0}  # So that it costs nothing to save.
    PPOCRv6RecognitionModel._gtc_loss = lambda self, features, *_: features.new_zeros(())


def save() -> None:
    versions = {"kraken": version("kraken"), "kraken's torch": version("torch")}
    seen = {"epoch_ends": ends, "peak GB": gigabytes(), "versions": versions}
    Path("probe.json").write_text(json.dumps(seen | {"cpu_at_ends": cpu_at_ends}))


if __name__ == "__main__":
    if "--ctc-alone" in sys.argv:
        sys.argv.remove("--ctc-alone")
        drop_the_decoder()
    if "train" in sys.argv:
        watch_epochs()
    atexit.register(save)
    cli()
