"""TensorBoard event files. tensorboardX makes the events."""

import io
import json
import socket
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from jaxtrain._base import flatten
from jaxtrain._run._history import Record
from jaxtrain._run._media import LONGEST_METRIC, Histogram, Png, rendered
from jaxtrain._run._storage import GrowingFile


class Board:
    """One event file. It is written in this thread, so that a failure is raised, not lost."""

    def __init__(self, folder: epath.Path, config: dict[str, Any], step: int) -> None:
        from tensorboardX import summary
        from tensorboardX.proto import event_pb2

        self._events, self._summary = event_pb2, summary
        self._hyperparameters: dict[str, Any] | None = {
            # tensorboardX would silently drop None and lists.
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in flatten(config).items()
            if not key.startswith("model.variables.")
        }
        # The usual name has only whole seconds, so a quick resume would replace the file.
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        self._file = GrowingFile(folder / f"{name}.jaxtrain")
        self._write(0, file_version="brain.Event:2")
        if step:
            # Hides whatever a killed run logged after the checkpoint that is being resumed.
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._write(step + 1, session_log=start)
        else:
            text = f"```json\n{json.dumps(config, indent=2, ensure_ascii=False)}\n```"
            self._write(0, summary=summary.text("config", text))

    def log(self, record: Record, examples_per_second: float) -> None:
        scalars = {
            name: value
            for name, value in (record | {"examples_per_second": examples_per_second}).items()
            if name != "step" and isinstance(value, int | float)
        }
        if self._hyperparameters is not None:
            for part in self._summary.hparams(self._hyperparameters, scalars)[:2]:
                self._write(record["step"], summary=part)
            self._hyperparameters = None
        for name, value in record.items():
            if isinstance(value, list) and np.size(value) <= LONGEST_METRIC:
                scalars |= {f"{name}/{i}": float(x) for i, x in enumerate(np.ravel(value))}
        self.add(scalars, record["step"])

    def show(self, name: str, item: Any, step: int) -> None:
        """Add anything for which `is_media` is true."""
        if isinstance(item, str):
            self._write(step, summary=self._summary.text(name, item))
        else:
            self.add({name: rendered(item)}, step)

    def add(self, items: Mapping[str, float | Png | Histogram], step: int) -> None:
        """Write one event that has all these, each under its tag."""
        summary = self._summary.Summary()
        for tag, item in items.items():
            if isinstance(item, Png):
                image = summary.Image(
                    width=item.width, height=item.height, encoded_image_string=item.content
                )
                summary.value.add(tag=tag, image=image)
            elif not isinstance(item, Histogram):
                summary.value.add(tag=tag, simple_value=item)
            elif item.counts.any():
                summary.value.add(tag=tag, histo=_histogram_fields(item))
        self._write(step, summary=summary)

    def close(self) -> None:
        self._file.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.record_writer import RecordWriter

        event = self._events.Event(wall_time=time.time(), step=step, **content).SerializeToString()
        # It would open a file itself, and knows neither our buckets nor our errors.
        writer, record = RecordWriter.__new__(RecordWriter), io.BytesIO()
        writer._writer = record
        writer.write(event)
        self._file.add(record.getvalue())


def _histogram_fields(histogram: Histogram) -> dict[str, Any]:
    low, high, counts = float(histogram.low), float(histogram.high), histogram.counts.tolist()
    if low == high:
        counts = [sum(counts)]
    return {
        "min": low,
        "max": high,
        "num": sum(counts),
        "sum": float(histogram.total),
        "sum_squares": float(histogram.squares),
        "bucket_limit": np.linspace(low, high, len(counts) + 1)[1:].tolist(),
        "bucket": counts,
    }
