"""TensorBoard event files, written through tensorboardX."""

import io
import json
import time
from pathlib import Path
from typing import Any

from jaxtrain._core._configuration import flatten
from jaxtrain._core._files import writing
from jaxtrain._core._ledger import Record


def is_exhibit(value: Any) -> bool:
    """Tell Markdown text and Pillow images from metrics."""
    return isinstance(value, str) or type(value).__module__.startswith("PIL.")


class Board:
    """One event file. It is written in this thread, so that a failure is raised, not lost."""

    def __init__(self, folder: Path, config: dict[str, Any], step: int) -> None:
        from tensorboardX import event_file_writer, summary
        from tensorboardX.proto import event_pb2

        self._folder, self._events, self._summary = folder, event_pb2, summary
        self._hyperparameters: dict[str, Any] | None = {
            # tensorboardX would silently drop None and lists.
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in flatten(config).items()
            if not key.startswith("model.variables.")
        }
        with writing(folder):
            folder.mkdir(exist_ok=True)
            # The stock name has only whole seconds, so a quick resume would replace the file.
            suffix = f".{time.time_ns()}.jaxtrain"
            self._file = event_file_writer.EventsWriter(str(folder / "events"), suffix)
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

    def show(self, name: str, exhibit: Any, step: int) -> None:
        if isinstance(exhibit, str):
            return self._write(step, summary=self._summary.text(name, exhibit))
        summary, png = self._summary.Summary, io.BytesIO()
        exhibit.save(png, "PNG", compress_level=1)
        width, height = exhibit.size
        image = summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
        return self._write(step, summary=summary(value=[summary.Value(tag=name, image=image)]))

    def close(self) -> None:
        with writing(self._folder):
            self._file.close()

    def _write(self, step: int, **content: Any) -> None:
        with writing(self._folder):
            self._file.write_event(self._events.Event(wall_time=time.time(), step=step, **content))
            self._file.flush()
