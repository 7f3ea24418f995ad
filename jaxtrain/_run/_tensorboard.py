"""TensorBoard event files. tensorboardX makes the events."""

import io
import json
import socket
import time
from typing import Any

from etils import epath

from jaxtrain._base import flatten
from jaxtrain._run._history import Record
from jaxtrain._run._storage import GrowingFile


def is_media(value: Any) -> bool:
    """Tell Markdown text and Pillow images from metrics."""
    return isinstance(value, str) or type(value).__module__.startswith("PIL.")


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
        summary = self._summary.Summary
        values = [summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(record["step"], summary=summary(value=values))

    def show(self, name: str, item: Any, step: int) -> None:
        if isinstance(item, str):
            return self._write(step, summary=self._summary.text(name, item))
        summary, png = self._summary.Summary, io.BytesIO()
        item.save(png, "PNG", compress_level=1)
        width, height = item.size
        image = summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
        return self._write(step, summary=summary(value=[summary.Value(tag=name, image=image)]))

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
